"""Solutions that are not isolated.

A singular problem is a regular one with some parameters held, plus evidence that their values
do not matter. Flatness alone is not that evidence: an objective is also flat, in float64, on a
plateau and on the way to infinity.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.structure import group_effects
from mest_jax.runtime.perturb import irregular_pattern, perturbed
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.gap import PROMISED_TOLERANCE
from mest_jax.solvers.linalg import EPS, PERTURBATION
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods import newton
from mest_jax.solvers.solution import FlatSet, Solution
from mest_jax.solvers.system import System

# Curvature relative to the parameters' own. On a curved flat set it is small but not zero.
_WEAKNESS_LADDER = (0.0, 1e-13, 1e-9, 1e-6)
_NO_VARIANCE = 1e-13
_TRIED_SINGLY = 8
_MAX_STEPS = 200
# Ordinary points are perturbed by these shares: from the start, and from a tenth of it.
_ORDINARY, _ORDINARY_NEAR_ZERO = 0.01, 1e-4
# In standard errors: how near a solution must be for parameters to be held singly.
_NEARLY_STATIONARY = 1e-3
# The shares of a move along a flat set to try.
_WALKS = (0.05, -0.05, 1e-3, -1e-3)
# Equations are still solved within this share of their spread plus this amount.
_SOLVED_SHARE, _SOLVED_AMOUNT = 1e-8, 1e-14


@dataclass(frozen=True)
class Reduction:
    """A stationary point of `system`, regular once the parameters `held` are taken as given.

    Attributes:
        reduced: The solve with those parameters held.
        dead: The held parameters to which no row responds at all.
        better: A point with a lower objective, if moving the held parameters found one.
        is_level: Whether moving them left the objective unchanged.
    """

    system: System
    reduced: Candidate
    held: np.ndarray
    dead: np.ndarray
    flat_set: FlatSet
    better: np.ndarray | None
    is_level: bool

    @property
    def estimate(self) -> np.ndarray:
        return self.reduced.system.full(self.reduced.estimate)


def reduce(system: System, found: Candidate, depth: int = 3) -> Reduction | None:
    """Find the fewest parameters of `found.system` whose holding makes the problem regular."""
    if found.is_verified and len(found.theta) < len(system.free):
        return _off_the_bounds(system, _examine(system, found))
    if found.is_verified:
        return _flat_set_ending_on_a_bound(system, found)
    if not depth or found.stop in (Stop.NOT_FINITE, Stop.DRIFTING):
        return None
    for held, dropped in _weak_sets(found):
        retry = _solve_holding(found, held, dropped)
        if (retry.is_verified or retry.stop == Stop.FLAT) and (
            reduction := reduce(system, retry, depth - 1)
        ):
            return reduction
    return None


def _solve_holding(found: Candidate, held: np.ndarray, dropped: np.ndarray) -> Candidate:
    at = found.system.full(found.theta)
    smaller = found.system.holding(held, at, dropped)
    return newton.solve(smaller, at[smaller.free], _MAX_STEPS).after(found)


def _off_the_bounds(system: System, reduction: Reduction | None) -> Reduction | None:
    """Where a flat set leaves the region, a bound holds nothing; so take a point further in."""
    if reduction is None or not reduction.is_level:
        return reduction
    reduced, witness = reduction.reduced, reduction.flat_set.witness
    if not (touching := _touching(reduced)):
        return reduction
    moved = reduced.system.holding(np.array([], int), witness)
    there = newton.solve(moved, witness[moved.free], _MAX_STEPS).after(reduced)
    is_inside = there.is_verified and _touching(there) < touching
    return (is_inside and _examine(system, there)) or reduction


def _touching(found: Candidate) -> int:
    """How many of the parameters that were solved for lie on a bound."""
    if (bounds := found.system.bounds) is None:
        return 0
    near = PROMISED_TOLERANCE * found.standard_errors()[found.system.free]
    return int(((found.estimate <= bounds[0] + near) | (found.estimate >= bounds[1] - near)).sum())


def _flat_set_ending_on_a_bound(system: System, found: Candidate) -> Reduction | None:
    """A bound that does not have to push may only be where a flat set leaves the region."""
    factors = found.factors
    if system.bounds is None or not factors.pinned.any():
        return None
    variance = np.sum(factors.right_inverse * (factors.meat @ factors.right_inverse), axis=0)
    touching = (found.theta <= system.bounds[0]) | (found.theta >= system.bounds[1])
    noise = PROMISED_TOLERANCE * np.sqrt(np.abs(variance))
    loose = touching & (np.abs(found.derivatives.score) <= noise)
    if not 0 < loose.sum() < len(loose):
        return None
    retry = _solve_holding(found, system.free[loose], system.free[loose])
    reduction = _examine(system, retry) if retry.is_verified else None
    return reduction if reduction and (reduction.is_level or reduction.better is not None) else None


def unread(system: System, start: np.ndarray) -> np.ndarray:
    """The parameters of an objective to which no row responds, at the start or near it."""

    def responds(point: np.ndarray) -> np.ndarray:
        full = system.full(system.clip(point))
        return group_effects.absolute_score(system.rows, full)[system.free] != 0

    if system.score(system.clip(perturbed(start, _ORDINARY))).all():
        return system.free[:0]
    is_read = responds(start) | responds(perturbed(start, _ORDINARY))
    if start[~is_read].any():
        # Far from zero, a response may only have underflowed.
        is_read |= responds(perturbed(start * is_read, _ORDINARY))
    return system.free[~is_read]


def without_unread(system: System, start: np.ndarray) -> System:
    """The system in which those keep their start values; a solver would let them drift."""
    held = unread(system, start) if system.is_objective else system.free[:0]
    return system.holding(held, system.full(start)) if 0 < len(held) < len(start) else system


def with_idle_at_start(solution: Solution, exact: System) -> Solution:
    """Put back at its start each unidentified parameter that changes no digit of the function."""
    estimate, start = solution.estimate, exact.base
    assert solution.flat_set is not None
    moves = solution.flat_set.moves()
    is_alone = moves[:, moves.sum(0) == 1].any(1) & (estimate != start)
    reset = np.where(is_alone, start, estimate)
    if not is_alone.any():
        return solution
    before, after = (exact.first_order(point[exact.free]) for point in (estimate, reset))
    if not all(map(np.array_equal, before, after)):
        return solution
    solved = solution.candidate
    system = replace(solved.system, base=np.where(is_alone, start, solved.system.base))
    witness = np.where(is_alone, start, solution.flat_set.witness)
    solved, flat_set = replace(solved, system=system), solution.flat_set._replace(witness=witness)
    return replace(solution, estimate=reset, candidate=solved, flat_set=flat_set)


def holds_only_unread(reduction: Reduction, start: np.ndarray) -> bool:
    held = reduction.held
    return len(reduction.dead) == len(held) and set(held) <= set(unread(reduction.system, start))


def is_structural(reduction: Reduction, start: np.ndarray) -> bool:
    """Whether the information is as deficient at ordinary points as at the solution."""
    system = reduction.system
    if system.is_objective and len(reduction.dead) == len(reduction.held):
        return holds_only_unread(reduction, start)
    near_zero = perturbed(start / 10, _ORDINARY_NEAR_ZERO), perturbed(start * 0, PERTURBATION)
    for point in (perturbed(start, _ORDINARY), *near_zero):
        there = newton.evaluate(system, point)
        if there.stop != Stop.NOT_FINITE and _deficiency(there) < len(reduction.held):
            return False
    return True


def _deficiency(there: Candidate) -> int:
    if not there.system.is_objective:
        return int(there.factors.flat.sum())
    # Away from the solution a curved flat set has curvature, but no row's score points along it.
    variances = np.linalg.eigvalsh(np.nan_to_num(there.factors.meat))
    return int((variances <= _NO_VARIANCE * variances.max()).sum())


def _weak_sets(found: Candidate) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Growing sets of parameters to hold, each with as many equations to drop."""
    from scipy.linalg import qr

    def leading(directions: np.ndarray) -> np.ndarray:
        return qr(directions, mode="r", pivoting=True)[1][: len(directions)]

    factors, system = found.factors, found.system
    if not np.isfinite(factors.right).all() or not np.isfinite(factors.right_inverse).all():
        return
    right = factors.right.T * np.linalg.norm(factors.right_inverse, axis=0)
    weakness = np.where(factors.flat, 0.0, np.abs(factors.curvature) / (right**2).sum(1))
    # Each set of directions is given as rows in the frame's coordinates.
    identity = np.eye(len(weakness))
    variances, vectors = np.linalg.eigh(np.nan_to_num(factors.meat))
    sets = [identity[(weakness <= limit) & ~factors.pinned] for limit in _WEAKNESS_LADDER]
    if system.is_objective:
        sets.insert(1, vectors.T[variances <= _NO_VARIANCE * variances.max()])
    tried = set()
    for weak in sets:
        if 0 < len(weak) < len(identity):
            held = np.sort(leading(weak @ right))
            scaled_left = weak @ factors.left * factors.equation_scale
            dropped = held if system.is_objective else leading(scaled_left)
            if tuple(held) not in tried:
                tried.add(tuple(held))
                yield system.free[held], system.equations[dropped]
    # Scaling hides curvature that vanishes along one parameter's axis, so try those singly.
    if found.gap.distance < _NEARLY_STATIONARY and len(identity) > 1:
        unrest = np.abs(factors.move(found.gap.step)) / (np.abs(factors.right) @ found.gap.se)
        for j in np.argsort(-unrest)[:_TRIED_SINGLY]:
            if (j,) not in tried:
                yield system.free[[j]], system.equations[[j]]


def _examine(system: System, reduced: Candidate) -> Reduction | None:
    held = np.setdiff1d(system.free, reduced.system.free)
    dropped = np.setdiff1d(system.equations, reduced.system.equations)
    theta = reduced.system.full(reduced.estimate)
    left, right, _ = reduced.unit_frame()
    rank, identity = len(left), np.eye(len(theta))
    both = np.vstack([left, identity[dropped]]), np.hstack([right, identity[:, held]])
    derivatives = system.rows.sum(kernels.second_order, theta, *both)

    variance = np.diag(derivatives.meat)[rank:]
    inverse = reduced.factors.right_inverse[~reduced.factors.pinned]
    grain = np.abs(inverse) @ np.abs(reduced.estimate)
    coupling = np.abs(derivatives.jacobian[rank:])
    rounding = 16 * EPS * coupling @ np.r_[grain, np.abs(theta[held])]
    room = PROMISED_TOLERANCE * np.sqrt(variance) + rounding
    stationary = np.abs(derivatives.score[dropped]) <= room
    if system.is_objective:
        stationary |= (theta[held] <= system.lower[held]) & (derivatives.score[held] > 0)
        stationary |= (theta[held] >= system.upper[held]) & (derivatives.score[held] < 0)
    if not stationary.all():
        return None

    response = derivatives.jacobian[:rank, rank:]
    directions = identity[:, held] - right @ response
    is_dead = ~derivatives.jacobian[:, rank:].any(0) & ((variance == 0) | (not system.is_objective))
    scale = np.ones(len(theta))
    scale[reduced.system.free] = 1 / np.linalg.norm(reduced.factors.right_inverse, axis=0)
    scale[held] = np.where(response.any(0), 1 / np.linalg.norm(response, axis=0), 1.0)
    witness, better, is_level = theta, None, True
    if not is_dead.all():
        reach = np.maximum(np.abs(theta[held]), scale[held] * reduced.gap.se.max(initial=0.0))
        reach = np.minimum(reach, np.maximum(np.abs(theta), np.abs(system.base)).max() + 1.0)
        move = directions @ (~is_dead * reach * irregular_pattern(len(held)))
        witness, better, is_level = _walk(system, reduced, move)
    flat_set = FlatSet(directions, scale, witness)
    return Reduction(system, reduced, held, held[is_dead], flat_set, better, is_level)


def _walk(
    system: System, reduced: Candidate, move: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """Move the held parameters and solve again: a point as good, a better one, and if level."""
    theta = reduced.system.full(reduced.estimate)
    held = np.setdiff1d(system.free, reduced.system.free)
    for share in _WALKS:
        at = np.clip(theta + share * move, system.lower, system.upper)
        if (at[held] == theta[held]).all():
            continue
        moved = reduced.system.holding(np.array([], int), at)
        there = newton.solve(moved, at[moved.free], _MAX_STEPS)
        point = moved.full(there.estimate)
        if system.is_objective:
            change = there.merit - reduced.merit
            if change < -reduced.resolution:
                return theta, point, False
            level = change <= reduced.resolution
        else:
            derivatives = system.plain_second_order(point[system.free])
            room = _SOLVED_SHARE * np.sqrt(derivatives.spread) + _SOLVED_AMOUNT
            level = (np.abs(derivatives.score) <= room).all()
        if there.is_verified and level:
            return point, None, True
    return theta, None, False
