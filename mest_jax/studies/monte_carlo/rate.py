"""The exponent a in `error ~ n^-a`, by simulation."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import EstimationError, InputError
from mest_jax.inference.testing import wald
from mest_jax.problem.arguments import read_count, read_seed
from mest_jax.problem.definition import AnyModel, Recipe, SolverOptions
from mest_jax.problem.model import Model
from mest_jax.report import study_plots
from mest_jax.report.numbers import columns_table, with_error
from mest_jax.report.summary import Summary, summary
from mest_jax.runtime.memory import require_room
from mest_jax.runtime.progress import Bar
from mest_jax.runtime.scope import float64
from mest_jax.studies.common import (
    BYTES_PER_FIT,
    BYTES_PER_ROW,
    Frozen,
    sample_sizes,
    slope_weights,
)
from mest_jax.studies.monte_carlo import fitting
from mest_jax.studies.monte_carlo.drawing import Draw, Sampler
from mest_jax.studies.monte_carlo.simulation import root_mean
from mest_jax.types import PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MEASURES = {"rmse": "root mean square error", "median": "median error"}
_FEWEST_REPS = 10
_MISFIT_P = 0.01  # The p-value below which the errors do not lie on a line.
_DIFFERENT_Z = 4  # The standard errors by which a parameter's exponent stands out.


@dataclass(frozen=True, eq=False, repr=False)
class Rate(Frozen):
    """What `rate` returns. The error is the Euclidean distance from the estimate to the truth.

    Attributes:
        exponent, se: Minus the slope of log error on log n, and its Monte Carlo error.
        exponents, exponents_se: The same for each parameter alone.
        errors, errors_se, failures: At each of `sizes`.
    """

    names: tuple[str, ...]
    sizes: np.ndarray
    reps: int
    measure: str
    exponent: float
    se: float
    exponents: np.ndarray
    exponents_se: np.ndarray
    errors: np.ndarray
    errors_se: np.ndarray
    failures: np.ndarray
    notes: tuple[str, ...]

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """For `exponent` over these sizes. It allows for Monte Carlo error only."""
        return self.exponent + np.array([-1, 1]) * wald.critical_value(level, np.inf) * self.se

    def summary(self) -> Summary:
        low, high = self.conf_int()
        facts = {
            "Exponent": f"{self.exponent:.3f}, 95% interval {low:.3f} to {high:.3f}",
            "Replicates": f"{self.reps:,} at each size",
        }
        if len(self.names) > 1:
            each = zip(self.names[:12], self.exponents, self.exponents_se, strict=False)
            facts.update({f"Exponent of {name}": with_error(a, se) for name, a, se in each})
        columns = {
            _MEASURES[self.measure]: list(map(with_error, self.errors, self.errors_se)),
            "failures": [f"{count:,}" for count in self.failures],
        }
        table = columns_table((f"{n:,}" for n in self.sizes), columns, "n")
        return summary("Rate of convergence", facts, table, self.notes)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The error against n on log scales, with the fitted line."""
        line = np.exp(_line(self.sizes, self.errors, self.exponent)), f"slope {-self.exponent:.3f}"
        spread, labels = self.errors_se / self.errors, ("n", _MEASURES[self.measure])
        return study_plots.power_law(self.sizes, self.errors, spread, line, labels, ax)


@float64()
def rate(
    model: AnyModel | Callable[[int], AnyModel],
    init: PyTree,
    draw: Draw,
    *,
    sizes: ArrayLike,
    truth: PyTree = None,
    reps: int = 200,
    seed: int = 0,
    measure: Literal["rmse", "median"] = "rmse",
    progress: bool | None = None,
    **options: Unpack[SolverOptions],
) -> Rate:
    """Fit `reps` samples at each of `sizes`, and regress the log of their error on log n.

    Args:
        model, init, truth: As in `simulate`. Each may instead be a function of n alone that
            returns one, as when a bandwidth shrinks with n.
        measure: "rmse", or "median" for errors with heavy tails.
        options: Those of `fit`.
    """
    sizes, reps, seed = sample_sizes(sizes), read_count(reps, "reps", _FEWEST_REPS), read_seed(seed)
    require_room(reps, BYTES_PER_FIT * len(sizes), "reps")
    require_room(int(sizes[-1]), BYTES_PER_ROW, "sizes")
    if measure not in _MEASURES:
        raise InputError(f'measure must be "rmse" or "median", not {measure!r}.')
    samplers = {n: Sampler(draw, n, seed, options) for n in sizes.tolist()}
    if len({sampler.n_rows for sampler in samplers.values()}) == 1:
        raise InputError("draw returns as many rows whatever n is.")

    def experiment(n: int, sampler: Sampler) -> fitting.Experiment:
        return fitting.Experiment(_at(model, n), _at(init, n), sampler, {**options})

    largest, notes = int(sizes[-1]), []
    fitting.check_truth(*(_at(value, largest) for value in (truth, model, init)))
    large = fitting.large_size(samplers[largest], largest, 1) if truth is None else None
    with Bar("Rate", reps * len(sizes), progress) as bar:
        fits = {n: experiment(n, sampler).run(reps, bar.update) for n, sampler in samplers.items()}
    names = fits[largest].names
    if any(own.names != names for own in fits.values()):
        raise InputError("The model must have the same parameters at every n.")
    if large is not None:
        limit = experiment(large, samplers[largest])
        truth = fitting.population_target(limit, draw, large, seed, names)[0]
        notes.append(f"The truth is the estimate from a sample of {large:,}.")
        if np.isnan(truth).any():
            raise EstimationError("The parameters are not identified, so they have no rate.")

    levels = []
    for n, own in fits.items():
        gaps = np.abs(own.estimates - fitting.read_truth(_at(truth, n), own))
        gaps = gaps[np.isfinite(gaps).all(1)]
        if len(gaps) < _FEWEST_REPS:
            reason = next(own.reasons[status] for status in own.failures)
            raise EstimationError(f"At n = {n:,}, {len(gaps)} replicates have estimates. {reason}")
        levels.append([_level(gap, measure) for gap in (np.linalg.norm(gaps, axis=1), *gaps.T)])
    errors, errors_se = np.moveaxis(np.array(levels), -1, 0)
    weights = slope_weights(np.log(sizes))
    exponents = np.where(errors.all(0), -weights @ np.log(errors), np.nan)
    se = np.sqrt(weights**2 @ (errors_se / errors) ** 2)
    failures = np.array([sum(own.failures.values()) for own in fits.values()])
    notes += _doubts(sizes, errors[:, 0], errors_se[:, 0], exponents, se, failures)
    overall, each = (float(exponents[0]), float(se[0])), (exponents[1:], se[1:])
    by_size = errors[:, 0], errors_se[:, 0], failures
    return Rate(names, sizes, reps, measure, *overall, *each, *by_size, tuple(notes))


def _at(value: PyTree, n: int) -> PyTree:
    """`value(n)` if it is a function of one argument. A model's function has two."""
    if not callable(value) or isinstance(value, Model | Recipe):
        return value
    try:
        inspect.signature(value).bind(n)
    except TypeError:
        return value
    arguments = inspect.signature(value).parameters.values()
    return value if any(a.kind == a.VAR_POSITIONAL for a in arguments) else value(n)


def _level(errors: np.ndarray, measure: str) -> tuple[float, float]:
    if measure == "rmse":
        return root_mean(errors**2)
    # The median's rank has a standard error of half the root of the count.
    reach = 1 / np.sqrt(len(errors))
    low, middle, high = np.quantile(errors, [0.5 - reach, 0.5, 0.5 + reach])
    return middle, (high - low) / 4


def _line(sizes: np.ndarray, errors: np.ndarray, exponent: float) -> np.ndarray:
    return np.log(errors).mean() - exponent * (np.log(sizes) - np.log(sizes).mean())


def _doubts(
    sizes: np.ndarray,
    errors: np.ndarray,
    errors_se: np.ndarray,
    exponents: np.ndarray,
    se: np.ndarray,
    failures: np.ndarray,
) -> list[str]:
    from scipy.special import chdtrc

    residuals = (np.log(errors) - _line(sizes, errors, exponents[0])) * errors / errors_se
    is_curved = len(sizes) > 2 and chdtrc(len(sizes) - 2, np.sum(residuals**2)) < _MISFIT_P
    are_mixed = (np.abs(exponents[1:] - exponents[0]) > _DIFFERENT_Z * se[1:]).any()
    doubts = {
        "The error is zero at some size, so there is no exponent.": not errors.all(),
        "The errors do not lie on a line, so the exponent is an average over these sizes and "
        "not the limit. Try larger ones.": is_curved,
        "The parameters converge at different rates. The overall exponent mixes them, in a way "
        "that depends on their units.": are_mixed,
        "Replicates that failed are left out, which can bias the exponent.": failures.any(),
    }
    return [doubt for doubt, holds in doubts.items() if holds]
