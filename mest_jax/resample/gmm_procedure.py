"""Replicates of GMM in which every step is done again, the weight matrix included."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from mest_jax.engine import kernels
from mest_jax.errors import EstimationError, InputError
from mest_jax.inference import gmm, procedure
from mest_jax.inference.fitted import Fitted
from mest_jax.resample.batches import Batch, ReplicateSolver
from mest_jax.resample.records import Outcome
from mest_jax.resample.scheme import Scheme


def solver_for(fitted: Fitted, scheme_of: Callable[[Fitted], Scheme]) -> ReplicateSolver:
    """For a scheme that leaves units out, as the jackknife does."""
    parts = fitted, scheme_of(fitted), (fitted.rows.device,)
    if not procedure.applies(fitted):
        return ReplicateSolver(*parts)
    stacked = _stacked(fitted)
    return _Procedure(*parts, stacked=None if stacked is None else solver_for(stacked, scheme_of))


@dataclass(frozen=True)
class _Procedure(ReplicateSolver):
    """Batches of the stacked equations, then one refit each for the rest. Multipliers are zero."""

    stacked: ReplicateSolver | None = None

    def solve(
        self,
        numbers: np.ndarray,
        tolerance: float,
        dtype: DTypeLike = np.float64,
        is_urgent: Callable[[], bool] = bool,
    ) -> Iterator[Batch]:
        fitted, places = self.fitted, procedure.shared(self.fitted)
        is_waiting = np.ones(len(numbers), bool)
        for batch in (
            self.stacked.solve(numbers, tolerance, dtype, is_urgent) if self.stacked else ()
        ):
            solved = Batch(*(part[batch.outcomes == Outcome.SOLVED] for part in batch))
            thetas = np.zeros((len(solved.numbers), len(fitted.theta)))
            thetas[:, places] = solved.thetas[:, places]
            is_waiting &= ~np.isin(numbers, solved.numbers)
            yield solved._replace(thetas=thetas)
        for number in numbers[is_waiting, None]:
            theta = np.full(len(fitted.theta), np.nan)
            with suppress(EstimationError, InputError):
                theta = _refit(fitted, self.scheme.observations(number.item()))
            outcome = Outcome.SOLVED if np.isfinite(theta).all() else Outcome.NO_SOLUTION
            yield Batch(number, theta[None], np.array([outcome]))


def _stacked(fitted: Fitted) -> Fitted | None:
    """The equations of the whole procedure, if counts on their rows give its replicates."""
    sample, moments = fitted.sample, fitted.moments
    assert moments is not None
    if moments.method == "fixed" or (not sample.ways and sample.strata is None):
        with suppress(EstimationError):
            stacked = procedure.stacked(fitted, None)
            return stacked.fitted if stacked.is_exact else None
    return None


def _refit(fitted: Fitted, counts: np.ndarray) -> np.ndarray:
    moments, sample = fitted.moments, fitted.sample
    assert moments is not None
    factors = counts if sample.counts is None else counts / sample.counts
    scaled = factors / (factors @ sample.row_weights)
    rows = moments.rows.reweighted(scaled)
    found = gmm.repeated(fitted, rows, partial(_without, factors, sample.row_weights))
    theta = np.r_[found, np.zeros(len(fitted.theta) - len(found))]
    if fitted.averaged is not None:
        means = slice(-fitted.averaged.outputs, None)
        theta[means] = fitted.rows.reweighted(scaled).sum(kernels.score, theta)[means]
    return theta


def _without(factors: np.ndarray, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Values whose variance, under the sample's own design, lacks the unit that was left out.

    In a stratum that unit takes the mean of the rest. A zero would count as a large deviation.
    """
    is_gone, values = factors == 0, values * np.sqrt(np.minimum(factors, 1))
    if not is_gone.any():
        return values
    mean_of_rest = values @ (weights * np.maximum(factors - 1, 0))
    return values + np.outer(mean_of_rest / weights[is_gone].sum(), is_gone)
