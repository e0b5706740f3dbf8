"""The covariance from a survey's replicate weights: one verified refit under each of them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mest_jax.engine.tile import outer_sum
from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.inference import procedure
from mest_jax.inference.covariances import meat
from mest_jax.inference.covariances.leverage_one import leverage_one_directions
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.sample import Sample

# A replicate moves the estimate by about `sum(scales)^(-1/2)` standard errors. The sum is 1 for
# BRR and the bootstrap, 11 for Fay's method at rho = 0.7, and about R for a jackknife.
_MOST_SCALE_AT_KINKS = 12.0
_LINEARISED = (
    "These replicate weights change the sample too little for refits to cross the kinks, so they "
    "are applied to the scores instead, as in Woodruff's method for a quantile."
)


class Refits(NamedTuple):
    """In the solution's frame, as the fields of a `Covariance`."""

    meat: np.ndarray
    leverage_one: np.ndarray | None
    notes: list[str]
    problem: str | None = None


def refit(fitted: Fitted) -> Refits:
    """`sum_r scale_r z_r z_r'`, where replicate r moves the estimate by `right @ z_r`.

    A replicate is never left out of the sum, which would lose the largest deviations.
    """
    solution, sample, replicates = fitted.solution, fitted.sample, fitted.sample.replicates
    assert replicates is not None
    if len(empty := np.flatnonzero((replicates.matrix.max(1) == 0) & (replicates.scales > 0))):
        problem = f"replicate {listing(empty)} (counting from 0) gives the rows used no weight."
        return Refits(solution.meat, None, [], problem)
    leverage_one = leverage_one_directions(fitted, solution.meat)
    is_slight = replicates.scales.sum() > _MOST_SCALE_AT_KINKS
    if solution.nonsmooth is not None and (is_slight or solution.not_normal.any()):
        matrix, _ = meat.variance(fitted.projected_scores(solution.left), sample, meat.Estimator())
        return Refits(matrix, leverage_one, [_LINEARISED] * (not solution.not_normal.any()))

    if fitted.moments is None or fitted.moments.method != "fixed" or not procedure.applies(fitted):
        return _by_refits(fitted, leverage_one)
    # The fit's own equations hold the first stage of two-stage least squares, and recentre.
    stacked, change = procedure.with_change_of_frame(fitted, None)
    found = _by_refits(stacked, None)
    if found.leverage_one is not None:
        leverage_one = _together(leverage_one, found.leverage_one @ change.T)
    return found._replace(meat=change @ found.meat @ change.T, leverage_one=leverage_one)


def _by_refits(fitted: Fitted, leverage_one: np.ndarray | None) -> Refits:
    solution, sample, replicates = fitted.solution, fitted.sample, fitted.sample.replicates
    assert replicates is not None
    weights, counted = replicates.matrix, np.flatnonzero(replicates.scales)
    # Whatever the fit holds, on a bound or along a flat set, every replicate holds too.
    moves = solution.right.any(1) & ~solution.on_bound
    parameters = replace(fitted.parameters, start=fitted.theta, free=moves)
    rows, deviations = fitted.rows_as_written, np.zeros((len(weights), len(moves)))
    flat, singular = [], []
    for r in counted if moves.any() else ():
        own = rows.seen_as(Sample(sample.positions, weights[r], sample.counts))
        try:
            found = fitted.refit(parameters, own.take(np.flatnonzero(weights[r]), rows.shape))
        except (EstimationError, InputError) as error:
            problem = f"replicate {r} (counting from 0) has no solution. {error}"
            return Refits(solution.meat, None, [], problem)
        deviations[r] = found.solution.estimate - solution.estimate
        if (flat_set := found.solution.flat_set) is not None:
            flat.append((flat_set.directions * flat_set.moves()).T)
            singular.append(r)

    steps = _in_frame(solution.right, deviations * moves)
    notes = []
    if singular:
        leverage_one = _together(leverage_one, _in_frame(solution.right, np.vstack(flat)).T)
        notes.append(
            f"Replicate {listing(singular)} (counting from 0) does not identify every parameter, "
            "as when it leaves out all rows of a category."
        )
    return Refits(outer_sum(steps, replicates.scales), leverage_one, notes)


def _together(known: np.ndarray | None, more: np.ndarray) -> np.ndarray:
    return more if known is None else np.vstack([known, more])


def _in_frame(right: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The columns z for which `right @ z` is each row of `changes`."""
    lengths = np.linalg.norm(right, axis=1)
    used = lengths > 0
    scaled = right[used] / lengths[used, None], (changes[:, used] / lengths[used]).T
    return np.linalg.lstsq(*scaled, rcond=0.0)[0]
