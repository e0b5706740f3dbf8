"""Checking against the model the replicates that were stored without checksums."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from mest_jax.engine import kernels
from mest_jax.inference.delta_method import estimates
from mest_jax.resample.batches import Batch
from mest_jax.resample.distribution import LiveJob
from mest_jax.resample.records import Outcome, Replicates

_LARGEST_BATCH = 32
_PROBES = 8
# In standard errors. Far from the estimate, a score may vanish on a plateau.
_REACH = 6
# A replicate comes again if it is within this many tolerances, plus this share of itself.
_SLACK, _RTOL = 10, 1e-9


def confirmed(source: LiveJob, stored: Replicates, tolerance: float) -> Iterator[Batch]:
    """Those that solve their own equations, where that is quicker to check than to solve."""
    scheme, fitted = source.solver.scheme, source.solver.fitted
    solution, rows, estimate = fitted.solution, scheme.rows, fitted.theta
    if not solution.is_regular or not scheme.is_refit or scheme.is_smaller:
        return
    se, thetas = _standard_errors(source), stored.thetas
    # A zeroed entry, or one of the other sign, may be a root too if the function is symmetric.
    is_same_root = (thetas * estimate > 0) | ((np.abs(estimate) <= 2 * se) & (thetas != 0))
    is_near = (np.abs(thetas - estimate) <= _REACH * se) & (is_same_root | (se == 0))
    places = np.flatnonzero(is_near.all(1) & (stored.outcomes == Outcome.SOLVED))
    size = int(np.clip(rows.working_bytes // scheme.bytes_per_replicate, 1, _LARGEST_BATCH))
    for begin in range(0, len(places), size):
        batch = places[begin : begin + size]
        filled = np.resize(batch, size)
        resamples = scheme.rows_of(stored.numbers[filled], rows)
        scores = resamples.sum_batch(kernels.score, thetas[filled])
        steps = scores[: len(batch)] @ solution.left.T @ solution.right.T
        batch = batch[(np.abs(steps) <= tolerance * se).all(1)]
        yield Batch(stored.numbers[batch], thetas[batch], stored.outcomes[batch])


def come_again(source: LiveJob, stored: Replicates, tolerance: float, dtype: DTypeLike) -> bool:
    """Whether solving a few again reproduces any, which only the same rows in order would do."""
    places = np.flatnonzero(stored.outcomes == Outcome.SOLVED)
    places = places[:: len(places) // _PROBES + 1]
    slack = _SLACK * tolerance * np.nan_to_num(_standard_errors(source))
    for batch in source.solver.solve(stored.numbers[places], tolerance, dtype):
        theirs = stored.thetas[np.searchsorted(stored.numbers, batch.numbers)]
        if np.isclose(batch.thetas, theirs, _RTOL, slack).all(1).any():
            return True
    return not len(places)


def _standard_errors(source: LiveJob) -> np.ndarray:
    fit = source.solver.fitted.linearised
    return estimates.estimates(fit, estimates.all_parameters(fit), source.sandwich).se
