"""The one check that decides whether a proposed point is an isolated solution.

Newton's step from it must be within the promised tolerance, in standard errors, and no direction
may be flat. A small step is not proof, though. It is small also on a curved flat set, and where the
scores have underflowed on the way to infinity. So the score must also respond to a probe as the
Jacobian says, which it does in neither case.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mest_jax.runtime.perturb import irregular_pattern
from mest_jax.solvers import loop
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.linalg import namespace
from mest_jax.solvers.loop import Stop
from mest_jax.types import Array

# The probes to try in turn, in standard errors, and the share of one by which a response may miss.
_LENGTHS = np.array([1.0, 1e-3, 1e-5, 1e-7])
_PROBE_ERROR = 0.05
# A probe is at least these multiples of the step that is left, and of rounding error.
_OVER_STEP, _OVER_ROUNDING = 100, 1000
# On this many rows the score is straight enough for the first length, which also shows its real
# slope to the check of the bread.
_ROWS_FOR_A_LONG_PROBE = 10_000
# Where the score is rounding error, one probe in twenty succeeds by luck. So a doubted point must
# pass at each of these multiples.
_STRETCHES = np.array([1.0, -1.7, 2.9])
# A point is doubted after more steps than a well-posed problem takes; or if rounding can rule a
# direction, because its worth to a row is under this share of the objective.
_MANY_STEPS, _FAINT = 12, 1e-5
# A witness must miss by less than the first share. The Hessian, taken just short of the solution,
# may then differ from the one there by the second.
_WITNESS_ERROR, CURVATURE_ERROR = 1e-3, 2e-7
# Without a Hessian, the next step is taken to shrink this many times less than the last did.
_CAUTION, _SLOWEST_RATE = 4, 0.9


class Witness(NamedTuple):
    """A point nearby whose score is known already, and can stand in for a probe."""

    theta: Array
    score: Array


class _Probing(NamedTuple):
    """So many probes are `done`, and `is_wrong` marks the members that missed at this length."""

    done: Array
    is_wrong: Array
    stop: Array


def verify(found: Candidate, witness: Witness | None = None, is_doubted: bool = False) -> Candidate:
    """`found`, with its verdict. It runs on one point, on a batch, and under a trace."""
    xp = namespace(found.theta)
    is_isolated = found.has_converged & found.factors.is_definite
    if witness is not None and is_isolated and _is_borne_out(found, witness):
        return replace(found, is_verified=is_isolated)
    is_near = is_isolated & found.gap.is_within_promise & xp.isfinite(found.derivatives.value)
    is_verified = _responds(found, is_near, is_doubted | (is_near & _is_doubtful(found)).any())
    is_refuted = (found.stop == Stop.CONVERGED) & ~is_verified
    return replace(found, is_verified=is_verified, is_refuted=is_refuted)


def distance_left(step: Array, ratio: Array, least_rate: float) -> Array:
    """The same distance where no Hessian is at hand, as in a replicate: from the last two steps.

    If steps shrink by a factor r, what is left after one of `step` standard errors is at most
    `step r / (1 - r)`. That they shrink at all is the response that a probe would ask for.
    """
    xp = namespace(step)
    rate = xp.clip(_CAUTION * xp.nan_to_num(ratio), least_rate, _SLOWEST_RATE)
    return step * rate / (1 - rate)


def _is_doubtful(found: Candidate) -> Array:
    factors, system, xp = found.factors, found.system, namespace(found.theta)
    worth = xp.where(factors.pinned, np.inf, found.gap.se**2 * abs(factors.curvature)).min(-1)
    is_faint = system.is_objective & (worth * system.n_obs < _FAINT * found.derivatives.size)
    return is_faint | (found.flags.accepted > _MANY_STEPS)


def _responds(found: Candidate, is_near: Array, is_doubted: Array) -> Array:
    """Whether the probes of any one length all succeed."""
    source, xp = found.system.source, namespace(found.theta)
    each = 1 + (len(_STRETCHES) - 1) * is_doubted
    is_single = found.theta.ndim == 1 and not source.is_traced
    is_long = is_single and source.n_rows >= _ROWS_FOR_A_LONG_PROBE

    def probe(state: _Probing) -> _Probing:
        length, stretch = divmod(state.done, each)
        is_wrong = _misses(found, xp.asarray(_LENGTHS)[length], xp.asarray(_STRETCHES)[stretch])
        is_wrong |= state.is_wrong & (stretch > 0)
        ends = (state.stop == Stop.RUNNING) & (stretch == each - 1)
        stop = xp.where(ends & (length == len(_LENGTHS) - 1), Stop.STALLED, state.stop)
        return _Probing(state.done + 1, is_wrong, xp.where(ends & ~is_wrong, Stop.CONVERGED, stop))

    stop = xp.where(found.factors.pinned.all(-1), np.int64(Stop.CONVERGED), Stop.RUNNING)
    skipped = each * (is_doubted | (not is_long))
    first = _Probing(skipped, is_near, xp.where(is_near, stop, Stop.STALLED))
    last = loop.run(probe, first, _LENGTHS.size * _STRETCHES.size, source.is_traced)
    return last.stop == Stop.CONVERGED


def _misses(found: Candidate, length: Array, stretch: Array) -> Array:
    system, theta, factors, gap = found.system, found.theta, found.factors, found.gap
    xp, moves = namespace(theta), ~factors.pinned
    pooled = xp.sqrt((gap.se**2).sum(-1, keepdims=True) / xp.maximum(moves.sum(-1)[..., None], 1))
    floor = xp.maximum(_OVER_STEP * abs(gap.step), _OVER_ROUNDING * gap.rounding)
    sizes = xp.maximum(length * xp.maximum(gap.se, pooled), floor)
    sizes = xp.where(sizes > 0, sizes, length) * stretch
    move = factors.move(moves * irregular_pattern(theta.shape[-1]) * sizes)
    move *= xp.where((system.clip(theta + move) == theta + move).all(-1), 1, -1)[..., None]
    probe = system.clip(theta + move)
    error = factors.prediction_error(probe - theta, system.score(probe))
    return (moves & ~(abs(error) <= _PROBE_ERROR * abs(sizes))).any(-1)


def _is_borne_out(found: Candidate, witness: Witness) -> bool:
    """Its miss also measures how fast the Hessian changes, and so how good the last step is."""
    factors, move = found.factors, witness.theta - found.theta
    length = np.linalg.norm(factors.step_of(move))
    error = np.linalg.norm(factors.prediction_error(move, witness.score)[~factors.pinned]) / length
    share = np.linalg.norm(found.gap.step) / length
    return bool(share < 0.5 and error < _WITNESS_ERROR and 2 * error * share < CURVATURE_ERROR)
