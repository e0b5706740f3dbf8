"""The plots of solver, sampling and likelihood studies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Protocol

import numpy as np

from mest_jax.errors import InputError, optional
from mest_jax.report.axes import axes, plain
from mest_jax.types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_GREY = "0.35"
_MAX_POINTS, _MAX_MARKERS, _MAX_LATTICE_BARS = 2000, 60, 150
# The errors that are shown, as multiples of the first.
_LEAST_ERROR, _MOST_ERROR = 1e-13, 1e3
_TIE = 1e-6  # In standard deviations.


class _Run(Protocol):
    @property
    def errors(self) -> Array: ...
    @property
    def seconds(self) -> Array: ...
    @property
    def bound(self) -> Array: ...


def panels(ax: Sequence[Axes] | np.ndarray | None) -> Sequence[Axes] | np.ndarray:
    """The caller's pair of axes, or those of a new figure."""
    if ax is None:
        pyplot = optional("matplotlib.pyplot", "plot")
        return pyplot.subplots(1, 2, figsize=(9.6, 3.8), layout="constrained")[1]
    if np.asarray(ax).shape != (2,):
        raise InputError("This plot has two panels, so ax must be a pair of axes.")
    return ax


def paths(runs: Mapping[str, _Run], ax: Sequence[Axes] | np.ndarray | None) -> Figure | SubFigure:
    left, right = panels(ax)
    for name, run in runs.items():
        marker = "." if len(run.errors) < _MAX_MARKERS else ""
        (line,) = left.semilogy(run.errors, marker=marker, label=plain(name))
        right.loglog(1e3 * run.seconds, run.errors, marker=marker, color=line.get_color())
        if np.isfinite(run.bound).any():
            left.semilogy(run.bound, "--", color=line.get_color(), lw=1, label="its bound")
    start = next(iter(runs.values())).errors[0]
    shown = np.concatenate([run.errors[run.errors > 0] for run in runs.values()])
    ylim = max(shown.min(), _LEAST_ERROR * start) / 3, min(shown.max(), _MOST_ERROR * start) * 3
    for panel, label in ((left, "iteration"), (right, "time, ms")):
        panel.set(xlabel=label, ylabel="distance to the estimate", ylim=ylim)
    # One slow solver would squeeze the others against the axis.
    lengths = sorted(len(run.errors) for run in runs.values())
    left.set_xlim(0, min(lengths[-1], max(1.2 * lengths[-2:][0], 30)))
    right.legend(
        *left.get_legend_handles_labels(), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    return left.figure


def sweep(
    steps: Array, rates: Array, predicted: Array, marks: Mapping[str, float], ax: Axes | None
) -> Axes:
    ax, order = axes(ax), np.argsort(steps)
    if np.isfinite(predicted).any():
        ax.semilogx(steps[order], predicted[order], color=_GREY, lw=1, label="predicted")
    ax.semilogx(steps, rates, "o", ms=4, label="measured")
    for (label, step), style in zip(marks.items(), (":", "--"), strict=False):
        ax.axvline(step, color=_GREY, ls=style, lw=1, label=label)
    ax.set(xlabel="step", ylabel="factor on the error at each step", ylim=(0, 1.3))
    ax.legend(frameon=False)
    return ax


def basin_map(grid: Mapping[str, Array], basin: Array, optima: Array, ax: Axes | None) -> Axes:
    """`optima` holds the coordinates in `grid` of each optimum."""
    ax, colours = axes(ax), optional("matplotlib.colors", "plot")
    names, values = [plain(name) for name in grid], list(grid.values())
    palette = ["0.85", *(f"C{k % 10}" for k in range(len(optima)))]
    if len(values) == 1:
        ends = np.where(basin < 0, values[0], np.r_[0.0, optima[:, 0]][basin + 1])
        ax.scatter(values[0], ends, c=[palette[k + 1] for k in basin], s=12)
        ax.set(xlabel=f"{names[0]} at the start", ylabel=f"{names[0]} at the end")
    else:
        shades = {"cmap": colours.ListedColormap(palette), "vmin": -1.5, "vmax": len(optima) - 0.5}
        ax.pcolormesh(*values, basin.T, shading="nearest", alpha=0.6, **shades)
        ax.set(xlabel=f"{names[0]} at the start", ylabel=f"{names[1]} at the start")
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
        ax.scatter(optima[:, 0], optima[:, 1], c=palette[1:], marker="*", s=160, edgecolors="black")
    ax.set_title("Starts by the optimum reached (grey: none)", fontsize="medium")
    return ax


def normality(
    name: str, values: Array, centre: float, sd: float, ax: Sequence[Axes] | np.ndarray | None
) -> Figure | SubFigure:
    left, right = panels(ax)
    ordered = np.sort(values)
    distinct = ordered[np.diff(ordered, prepend=-np.inf) > _TIE * sd]
    bins: int | list[float] = int(np.clip(np.sqrt(len(values)), 10, 60))
    if 1 < len(distinct) <= min(len(values) / 3, _MAX_LATTICE_BARS):
        # Estimates on a lattice get a bar each.
        edges = np.r_[2 * distinct[0] - distinct[1], distinct, 2 * distinct[-1] - distinct[-2]]
        bins = ((edges[1:] + edges[:-1]) / 2).tolist()
    left.hist(values, bins, density=True, alpha=0.6, label="estimates")
    z = np.linspace(-4, 4, 201)
    density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) / sd
    left.plot(centre + sd * z, density, color=_GREY, label="normal")
    left.set(xlabel=plain(name), ylabel="density")
    left.locator_params("x", nbins=6)
    left.legend(frameon=False, fontsize="small")
    ranks = np.unique(np.linspace(0, len(values) - 1, _MAX_POINTS).astype(int))
    quantiles = [NormalDist().inv_cdf((rank + 0.5) / len(values)) for rank in ranks]
    right.plot(quantiles, (ordered[ranks] - centre) / sd, ".", ms=3)
    right.axline((0, 0), slope=1, color=_GREY, lw=1)
    right.set(xlabel="normal quantile", ylabel="standardised error")
    return left.figure


def power_law(
    x: Array,
    y: Array,
    spread: Array | float,
    line: tuple[Array, str],
    labels: Sequence[str],
    ax: Axes | None,
) -> Axes:
    """Measurements with relative standard errors `spread`, and a line through them."""
    ax = axes(ax)
    reach = y * np.abs(np.exp(np.outer([-1.96, 1.96], spread * np.ones(len(y)))) - 1)
    ax.errorbar(x, y, reach, fmt="o", ms=4, capsize=2, label="measured")
    ax.plot(x, line[0], color=_GREY, lw=1, label=line[1])
    ax.set(xscale="log", yscale="log", xlabel=labels[0], ylabel=labels[1])
    ax.set_xticks(x, [f"{value:g}" for value in x])
    ax.set_xticks([], minor=True)
    ax.legend(frameon=False)
    return ax
