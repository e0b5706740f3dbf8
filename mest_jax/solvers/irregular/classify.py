"""From a candidate to a verified solution, a named irregularity, or an error that says why not."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import tee

import numpy as np

from mest_jax.problem.parameters import Parameters
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.gap import is_real_change
from mest_jax.solvers.irregular import (
    boundary,
    divergence,
    messages,
    plateau,
    unidentified,
    zero_curvature,
)
from mest_jax.solvers.irregular.unidentified import Reduction
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.solution import Solution, locate
from mest_jax.solvers.strategy.proposers import Searcher, best_of
from mest_jax.solvers.system import System
from mest_jax.solvers.verify import verify

_MAX_ESCAPES = 6
# The share by which an unverified fit must be better; and the growth that leaves a start behind.
_CLEAR_GAIN, _RUNAWAY_GROWTH = 1e-6, 1e4


def classify(searcher: Searcher, system: System, first: Candidate) -> Solution:
    """Accept `first`, or look further until the problem is solved or understood."""
    parameters = searcher.parameters
    start = parameters.start[system.free]
    found, others = first, searcher.others(first, parameters.start[first.system.free])
    others, again = tee(others)
    for _ in range(_MAX_ESCAPES):
        found = found if found is first else verify(found, is_doubted=True)
        found = boundary.backed_off(found, parameters)
        reduction = unidentified.reduce(system, found)
        if reduction is None and found.is_verified and len(found.theta) == len(start):
            return _solution(found, parameters)
        # A start on a solution without curvature looks like a plateau.
        is_isolated = reduction is None or not (
            (reduction.is_level and len(reduction.held) > len(reduction.dead))
            or (system.is_objective and unidentified.holds_only_unread(reduction, start))
        )
        if is_isolated and (flat := zero_curvature.solution(system, found, parameters)):
            return flat
        escape, responds = _way_out(system, found, reduction)
        if escape is not None:
            found = searcher.descend(system, escape).after(found)
            continue
        if reduction and not responds and unidentified.is_structural(reduction, start):
            return _solution(reduction.reduced, parameters, reduction)
        # With no sign of non-convexity, another route could only arrive at the same infinity.
        is_convex = system.is_objective and not found.flags.met_concavity
        if is_convex and found.stop != Stop.RUNNING:
            _refuse_divergent(found, reduction, parameters)
        better = _first_improvement(found, others, parameters.start[first.system.free])
        if better is not found:
            found = better
        elif reduction is None:
            break
        else:
            _refuse_divergent(found, reduction, parameters)
            held = np.isin(found.system.free, reduction.held)
            if not reduction.is_level and divergence.is_noisy(found, held):
                break
            return _solution(reduction.reduced, parameters, reduction)
    witnesses = (own for own in again if own.stop != Stop.NOT_FINITE and not own.is_verified)
    raise messages.explain(found, searcher.names, searcher.max_steps, witnesses)


def _way_out(
    system: System, found: Candidate, reduction: Reduction | None
) -> tuple[np.ndarray | None, bool]:
    """A start beyond the flat region, and whether parameters dead here matter elsewhere."""
    if reduction is None:
        stuck = found.factors.flat.all() and system.is_objective
        return plateau.scan(system, found, system.free) if stuck else (None, False)
    if reduction.better is not None:
        return reduction.better[system.free], True
    if len(reduction.dead):
        return plateau.scan(system, reduction.reduced, reduction.dead)
    return None, False


def _first_improvement(
    found: Candidate, others: Iterable[Candidate], start: np.ndarray
) -> Candidate:
    """The first of `others` that is verified and as good; failing that, a clearly better one."""
    best = found
    for other in others:
        if len(other.theta) != len(found.theta):
            continue
        if other.is_verified and best_of([best, other], start) is other:
            return other
        if other.merit < best.merit - max(best.resolution, _CLEAR_GAIN * abs(best.merit)):
            best = other
    return best


def _refuse_divergent(
    found: Candidate, reduction: Reduction | None, parameters: Parameters
) -> None:
    """Raise if the point is flat, or nearly, because it is on the way to infinity."""
    rays, free = None, found.system.free
    if reduction is not None:
        tangents = reduction.flat_set.directions * reduction.flat_set.moves()
        homes = parameters.start, np.zeros_like(parameters.start)
        rays = np.array([tangents @ (reduction.estimate - home)[reduction.held] for home in homes])
    if not (signs := divergence.into_noise(found)).any():
        signs = divergence.along_rays(found, None if rays is None else rays[:, free])
    if reduction is not None and not signs.any():
        # A curved way to infinity has no ray, but it leaves the start far behind.
        path = np.abs(found.trace.estimates)
        signs = divergence.along_path(found) * (path[-1] > _RUNAWAY_GROWTH * path[:4].max(0))
    if reduction is not None and not signs.any():
        signs = divergence.along_asymptotes(found) * reduction.flat_set.moves().any(1)
    if divergence.goes_on(found, signs):
        raise messages.no_finite_solution(found, parameters.layout.names, signs)


def _solution(
    found: Candidate, parameters: Parameters, reduction: Reduction | None = None
) -> Solution:
    solution = locate(found, parameters, found.estimate)
    if reduction is None:
        return solution
    flat_set = reduction.flat_set
    change = flat_set.witness - reduction.estimate
    moved = is_real_change(change, solution.estimate, solution.right, solution.meat)
    return replace(solution, unidentified=flat_set.moves().any(1) | moved, flat_set=flat_set)
