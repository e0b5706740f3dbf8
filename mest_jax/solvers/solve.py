"""From a problem to a verified solution, a named irregularity, or an error that says why not."""

from dataclasses import replace
from typing import Any

import numpy as np

from mest_jax.engine import faults
from mest_jax.engine.rows import Rows
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers import divergence, failure, first_order, plateau, singular
from mest_jax.solvers.attempt import Attempt
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.newton import PROMISED_TOLERANCE, Newton
from mest_jax.solvers.search import Searcher, best_of
from mest_jax.solvers.singular import Reduction
from mest_jax.solvers.solution import Solution, is_real_change, standard_errors, unit_frame
from mest_jax.solvers.starts import explore
from mest_jax.solvers.system import System

# From this many parameters on, it pays to set aside those that no row reads before solving.
_MANY_PARAMETERS = 200
_MAX_ESCAPES = 6


def solve(
    rows: Rows,
    parameters: Parameters,
    is_loss: bool,
    solver: Any,
    starts: np.ndarray | int,
    seed: int,
) -> Solution:
    """Solve from the start point, and from `starts` if there are any."""
    system = System.of(rows, parameters)
    start = parameters.start[system.free]
    faults.check_indexing(rows, parameters.start)
    searcher = Searcher((solver if isinstance(solver, Newton) else Newton()).max_steps, is_loss)
    optima: tuple[Any, ...] = ()
    if not np.isscalar(starts) or starts > 1:
        start, optima = explore(system, searcher.first(system, start), starts, seed, parameters)
    if isinstance(solver, Newton):
        active = _without_unread(system, start)
        first = searcher.first(active, system.full(start)[active.free])
    else:
        first = first_order.run(system, start, solver)
    solution = _conclude(replace(system, rows=first.system.rows), first, searcher, parameters)
    faults.check_indexing(rows, solution.estimate)
    return replace(solution, optima=optima)


def _without_unread(system: System, start: np.ndarray) -> System:
    if not system.is_objective or len(start) < _MANY_PARAMETERS:
        return system
    unread = singular.unread(system, start)
    return system.holding(unread, system.full(start)) if len(unread) < len(start) else system


def _conclude(
    system: System, first: Attempt, searcher: Searcher, parameters: Parameters
) -> Solution:
    names, start = parameters.layout.names, parameters.start[system.free]
    found, others = first, searcher.others(first, parameters.start[first.system.free])
    for _ in range(_MAX_ESCAPES):
        reduction = singular.reduce(system, found)
        if reduction is None and found.regular and len(found.theta) == len(start):
            return _solution(found, parameters)
        escape, responds = _way_out(system, found, reduction)
        if escape is not None:
            found = searcher.descend(system, escape).after(found)
            continue
        if reduction and not responds and singular.is_structural(reduction, start):
            return _solution(reduction.reduced, parameters, reduction)
        # With no sign of non-convexity, another route could only arrive at the same infinity.
        is_convex = system.is_objective and not found.watch.met_concavity
        if is_convex and found.stop != Stop.RUNNING:
            _refuse_divergent(found, reduction, parameters)
        better = _first_improvement(found, others, parameters.start[first.system.free])
        if better is not found:
            found = better
        elif reduction is None:
            break
        else:
            _refuse_divergent(found, reduction, parameters)
            return _solution(reduction.reduced, parameters, reduction)
    raise failure.explain(found, names, searcher.max_steps)


def _way_out(
    system: System, found: Attempt, reduction: Reduction | None
) -> tuple[np.ndarray | None, bool]:
    """A start beyond the flat region, and whether parameters dead here matter elsewhere."""
    if reduction is None:
        stuck = found.diagonal.flat.all() and system.is_objective
        return plateau.scan(system, found, system.free) if stuck else (None, False)
    if reduction.better is not None:
        return reduction.better[system.free], True
    if len(reduction.dead):
        return plateau.scan(system, reduction.reduced, reduction.dead)
    return None, False


def _first_improvement(found: Attempt, others: Any, start: np.ndarray) -> Attempt:
    """The first other attempt that is verified and as good; failing that, a clearly better one."""
    best = found
    for other in others:
        if len(other.theta) != len(found.theta):
            continue
        if other.regular and best_of([best, other], start) is other:
            return other
        if other.badness < best.badness - max(best.resolution, 1e-6 * abs(best.badness)):
            best = other
    return best


def _refuse_divergent(found: Attempt, reduction: Reduction | None, parameters: Parameters) -> None:
    """Raise if the point is flat, or nearly, because it is on the way to infinity."""
    rays, free = None, found.system.free
    if reduction is not None:
        tangents = reduction.ridge.directions * reduction.ridge.moves()
        homes = parameters.start, np.zeros_like(parameters.start)
        rays = np.array([tangents @ (reduction.estimate - home)[reduction.held] for home in homes])
    signs = divergence.along_rays(found, None if rays is None else rays[:, free])
    if reduction is not None and not signs.any():
        # A curved way to infinity has no ray, but it leaves the start far behind.
        path = np.abs(found.trace.estimates)
        signs = divergence.along_path(found) * (path[-1] > 1e4 * path[:4].max(0))
    if signs.any():
        raise failure.no_finite_solution(found, parameters.layout.names, signs)


def _solution(
    found: Attempt, parameters: Parameters, reduction: Reduction | None = None
) -> Solution:
    system = found.system
    estimate = system.full(found.estimate).copy()
    left, right, meat = unit_frame(found)
    on_bound = np.zeros(len(estimate), bool)
    if system.bounds is not None:
        near = PROMISED_TOLERANCE * standard_errors(right, meat)
        solved = np.isin(np.arange(len(estimate)), system.free)
        low = solved & (estimate <= system.lower + near)
        high = solved & (estimate >= system.upper - near)
        estimate = np.where(low, parameters.lower, np.where(high, parameters.upper, estimate))
        on_bound = low | high
        if system.is_objective and on_bound.any():
            _refuse_unbounded(found, estimate, on_bound, parameters)
    if reduction is None:
        return Solution(found, estimate, left, right, meat, on_bound, np.zeros_like(on_bound))
    ridge = reduction.ridge
    moved = is_real_change(ridge.witness - reduction.estimate, estimate, right, meat)
    unidentified = ridge.moves().any(1) | moved
    return Solution(found, estimate, left, right, meat, on_bound, unidentified, ridge)


def _refuse_unbounded(
    found: Attempt, estimate: np.ndarray, on_bound: np.ndarray, parameters: Parameters
) -> None:
    """Towards a finite limit the gains die out; towards infinity each factor gains as much."""
    system = found.system
    inside = system.full(found.estimate)
    gap = np.where(on_bound, inside - estimate, 0.0)
    points = [np.where(on_bound, estimate + factor * gap, inside) for factor in (1, 1e2, 1e4)]
    nearest, near, far = (system.slope(point[system.free]).value for point in points)
    if near - nearest > max(1e-11 * found.local.size, (far - near) / 2):
        limits = {j: float(estimate[j]) for j in np.flatnonzero(on_bound).tolist()}
        raise failure.unbounded(found, parameters.layout.names, limits)
