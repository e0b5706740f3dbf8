"""Plots of a fit and its bootstrap. Each takes axes, or makes them, and returns them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mest_jax.errors import InputError
from mest_jax.inference.delta_method.estimates import Estimand
from mest_jax.inference.testing import wald
from mest_jax.inference.testing.profile import Profile
from mest_jax.report.axes import axes, plain
from mest_jax.resample.distribution import Distribution
from mest_jax.solvers.loop import Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COEFFICIENTS = 100
_MOST_POINTS = 5000
_LABELLED_ROWS = 3


def _guide(draw: Callable[..., object], at: float, label: str | None = None) -> None:
    draw(at, label=label, color="0.5", linewidth=0.8, linestyle="--")


def coefficients(
    target: Estimand,
    ends: np.ndarray,
    names: str | Sequence[str] | None,
    level: float,
    ax: "Axes | None",
) -> "Axes":
    layout, chosen = target.layout, [names] if isinstance(names, str) else names
    shown = list(range(layout.size))
    if chosen is not None:
        shown = [j for name in chosen for j in layout.positions(name, "names")]
    if len(shown) > _MOST_COEFFICIENTS:
        raise InputError(f"A plot has room for {_MOST_COEFFICIENTS} estimates. Choose by names=.")
    ax, heights = axes(ax, (6.4, 1.0 + 0.3 * max(len(shown), 3))), np.arange(len(shown))
    ax.hlines(heights, *ends[shown].T)
    ax.plot(np.where(target.unidentified, np.nan, target.estimate)[shown], heights, "o")
    if np.nanmin(ends[shown], initial=np.inf) < 0 or len(shown) > 1:
        _guide(ax.axvline, 0)
    remarks = np.where(np.isnan(ends).any(1), " (no interval)", "")
    ax.set_yticks(heights, [plain(layout.names[j]) + remarks[j] for j in shown])
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"Estimate and {100 * level:g}% interval")
    return ax


def bootstrap(draws: Distribution, j: int, ax: "Axes | None") -> "Axes":
    subject, values = draws.subject, draws.rescaled[:, j]
    name, estimate, se = subject.layout.names[j], subject.estimate[j], subject.se[j]
    if not np.isfinite(values).any():
        raise InputError(f"{name} has no replicates to plot. {' '.join(draws.notes)}")
    ax, failed = axes(ax), int((~draws.ok).sum())
    label = f"{len(values):,} replicates" + f" ({failed:,} more failed)" * (failed > 0)
    ax.hist(
        values, int(np.clip(np.sqrt(len(values)), 10, 80)), density=True, alpha=0.6, label=label
    )
    if se > 0:
        z = np.linspace(-4, 4, 201)
        density = np.exp(-z * z / 2) / (se * np.sqrt(2 * np.pi))
        ax.plot(estimate + se * z, density, color="black", label="Sandwich normal")
    _guide(ax.axvline, estimate, "Estimate")
    ax.set(xlabel=plain(name), ylabel="Density")
    ax.legend(frameon=False)
    return ax


def influence(name: str, rows: np.ndarray, moves: np.ndarray, ax: "Axes | None") -> "Axes":
    if np.isnan(moves).any():
        raise InputError(f"{name} has no standard error, so its rows have no influence to plot.")
    ax, largest = axes(ax), np.argsort(-np.abs(moves))[:_MOST_POINTS]
    ax.vlines(rows[largest], 0, moves[largest], linewidth=0.8)
    for k in largest[:_LABELLED_ROWS]:
        ax.annotate(f" {rows[k]}", (rows[k], moves[k]), va="center")
    ax.set(xlabel="Row", ylabel=f"Influence on {plain(name)}, in standard errors")
    return ax


def profile(curve: Profile, level: float, ax: "Axes | None") -> "Axes":
    ax, cutoff = axes(ax), wald.critical_value(level, curve.df) ** 2
    ax.plot(curve.values, curve.statistics, label="Profile")
    _guide(ax.axhline, cutoff, f"{100 * level:g}% interval")
    ax.set(xlabel=plain(curve.name), ylabel="Likelihood-ratio statistic")
    ax.legend(frameon=False)
    return ax


def trace(path: Trace, ax: "Axes | None") -> "Axes":
    ax, norms = axes(ax), np.where(path.gradient_norms > 0, path.gradient_norms, np.nan)
    ax.semilogy(norms, marker="o" if len(path) <= 50 else None)
    ax.locator_params("x", integer=True)
    ax.set(xlabel="Iteration", ylabel="Norm of the mean gradient or equations")
    return ax
