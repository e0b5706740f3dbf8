"""Solving a function with kinks, jumps or walls."""

from dataclasses import replace
from functools import partial

import numpy as np

from mest_jax.engine.nonsmooth import kinks
from mest_jax.engine.nonsmooth.kinks import Break, Surface
from mest_jax.errors import EstimationError
from mest_jax.runtime.settings import Route
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.gap import standard_errors
from mest_jax.solvers.irregular import messages
from mest_jax.solvers.irregular.classify import classify
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods import newton
from mest_jax.solvers.nonsmooth import annealing, exact_finish, interior_point
from mest_jax.solvers.nonsmooth.continuation import follow, levels, solve_at
from mest_jax.solvers.nonsmooth.smoothed_bread import with_bread
from mest_jax.solvers.smoothing_path import LAST_LEVEL, SmoothingPath
from mest_jax.solvers.solution import Optimum, Solution
from mest_jax.solvers.strategy.multistart import Starts, other_points, tally
from mest_jax.solvers.strategy.proposers import Budget, Searcher
from mest_jax.solvers.system import System

_MAX_LINEARISATIONS = 6
_SMALLEST_PILOT = 2000
_COARSE_STEPS = 100
_NARROW_LEVEL = 1e-3
_HANGS = 1.0  # In standard errors.
# Differences that mean nothing, as shares: of an objective or an estimate, and between two optima.
_RESOLUTION, _SAME_OPTIMUM = 1e-9, 1e-6


def solve(
    system: System,
    surfaces: tuple[Surface, ...],
    searcher: Searcher,
    starts: Starts | None,
    seed: int,
) -> Solution:
    if any(surface.kind == Break.JUMP for surface in surfaces):
        solution = annealing.solve(system, surfaces, searcher.parameters, starts, seed)
    elif starts is None and (plain := _if_untouched(system, surfaces, system.start)):
        return classify(searcher, system, plain)
    else:
        solution = _by_smoothing(system, surfaces, searcher, starts, seed)
        solution = _no_worse_than_start(system, surfaces, searcher, solution)
    if solution.flat_set is None and (
        plain := _if_untouched(system, surfaces, solution.estimate[system.free])
    ):
        regular = classify(searcher, system, plain.after(solution.path))
        return replace(regular, optima=solution.optima)
    return solution


def _no_worse_than_start(
    system: System, surfaces: tuple[Surface, ...], searcher: Searcher, solution: Solution
) -> Solution:
    """Wide smoothing can carry a non-convex fit out of the basin in which it was started."""
    start = system.start
    here = system.first_order(start)
    if not solution.value > here.value + _RESOLUTION * here.size:
        return solution
    smoothing = SmoothingPath.around(system, surfaces, start)
    narrow = newton.propose(smoothing.at(system, _NARROW_LEVEL), start, 100)
    nearer = _descend(smoothing, narrow, narrow.theta, _NARROW_LEVEL, searcher, rescale=False)
    return nearer if nearer.value < solution.value else solution


def _if_untouched(
    system: System, surfaces: tuple[Surface, ...], start: np.ndarray
) -> Candidate | None:
    """A regular solve, if every row stays on one side of each surface, as with a guard."""
    if not kinks.are_untouched(system.rows, surfaces, system.full(start)):
        return None
    if not system.plain_second_order(start).jacobian.any():
        return None
    found = newton.solve(system, start, 60)
    end = system.full(found.theta)
    return found if found.is_verified and kinks.are_untouched(system.rows, surfaces, end) else None


def _by_smoothing(
    system: System,
    surfaces: tuple[Surface, ...],
    searcher: Searcher,
    starts: Starts | None,
    seed: int,
) -> Solution:
    if starts is None and (solution := _by_way_of_a_subsample(system, surfaces, searcher)):
        return solution
    smoothing, coarse = _coarsest(system, surfaces, searcher)
    verdict = None
    if coarse.stop in (Stop.FLAT, Stop.DRIFTING) and not smoothing.is_wall.any():
        verdict = classify(searcher, coarse.system, coarse)
        coarse = verdict.candidate
    start = coarse.system.start if coarse.stop == Stop.DRIFTING else coarse.theta
    solution = _descend(smoothing, coarse, start, 1.0, searcher)
    if starts is not None:
        solution = _best_of_starts(smoothing, coarse, solution, searcher, starts, seed)
    if verdict is None or verdict.flat_set is None:
        return solution
    witness = verdict.flat_set.witness - verdict.estimate + solution.estimate
    flat_set = verdict.flat_set._replace(witness=witness)
    return replace(solution, flat_set=flat_set, unidentified=verdict.unidentified)


def _by_way_of_a_subsample(
    system: System, surfaces: tuple[Surface, ...], searcher: Searcher
) -> Solution | None:
    """A subsample's solution settles the side of most rows (Portnoy and Koenker's idea)."""
    n_rows, size = system.rows.sample.n_rows, len(system.free)
    n_chosen = max(int((np.sqrt(size) * n_rows) ** (2 / 3)), _SMALLEST_PILOT)
    is_enabled = Route.SUBSAMPLE.is_enabled and Route.INTERIOR_POINT.is_enabled
    if 4 * n_chosen > n_rows or not is_enabled:
        return None
    pilot = system.on(system.rows.subsample(n_chosen, system.rows.shape))
    smoothing, coarse = _coarsest(pilot, surfaces, searcher)
    if not coarse.is_verified:
        return None
    model = interior_point.linearise(smoothing, pilot, coarse.theta, coarse.factors)
    if model is None:
        return None
    start = system.clip(model.propose(pilot, 1.0))
    smoothing = replace(smoothing, exact=system.rows)
    coarse = replace(coarse, system=smoothing.at(system, 1.0))
    undecided = 4 * np.sqrt(size / n_chosen)
    return _descend(smoothing, coarse, start, 0.3, searcher, undecided).by_way_of(Route.SUBSAMPLE)


def _coarsest(
    system: System, surfaces: tuple[Surface, ...], searcher: Searcher
) -> tuple[SmoothingPath, Candidate]:
    """Solve with each bandwidth as wide as its argument's spread, which shrinks on the way."""
    theta = system.start
    smoothing = SmoothingPath.around(system, surfaces, theta)
    searcher = replace(searcher, budget=Budget(_COARSE_STEPS), is_loss=False)
    for rounds in range(20):
        found = searcher.first(smoothing.at(system, 1.0), theta)
        if found.stop == Stop.DRIFTING:
            break
        theta, old = found.theta, smoothing
        smoothing = SmoothingPath.around(system, surfaces, theta, found)
        # In a tail, smoothing shifts the fit by many bandwidths, so their growth would feed itself.
        if rounds:
            smoothing = replace(smoothing, scales=np.minimum(smoothing.scales, old.scales))
        if (np.abs(np.log(smoothing.scales / old.scales)) < 1.5).all():
            break
    return smoothing, found


def _descend(
    smoothing: SmoothingPath,
    coarse: Candidate,
    start: np.ndarray,
    level: float,
    searcher: Searcher,
    undecided: float = 1.0,
    rescale: bool = True,
) -> Solution:
    """Take the smoothing away, finish on the exact function, and estimate the bread."""
    system, exact = coarse.system, smoothing.unsmoothed(coarse.system)
    stages = _by_interior_point(smoothing, coarse, start, level, undecided)
    route = Route.INTERIOR_POINT if stages else Route.CONTINUATION
    stages = stages or [*follow(smoothing, system, start, levels(level / 10), coarse.factors)]
    finest, limit = replace(stages[-1][0], route=(route,)), stages[-1][1]
    # The finest level counts as exact only next to the spread at the solution itself.
    actual = SmoothingPath.around(exact, smoothing.surfaces, finest.theta, coarse)
    if (smoothing.scales > 100 * actual.scales).any() and rescale:
        return _descend(actual, coarse, finest.theta, 1.0, searcher, rescale=False)
    if not finest.is_stationary:
        raise messages.explain(finest.after(coarse), searcher.names, None)
    shared, is_unique = exact_finish.finish(smoothing, exact, finest, limit)
    theta = exact_finish.with_exact_followers(smoothing, exact, shared)
    path = [system.start, start, *(stage.theta for stage, _ in stages), theta]
    trace = partial(exact.trace_through, path)
    solution = with_bread(smoothing, coarse, finest, theta, trace, is_unique, searcher.parameters)
    if theta is shared or solution.cause is not None:
        return solution
    # What hangs on the side that many tied rows take jumps when the estimate leaves them.
    jump = np.abs(exact.full(theta) - exact.full(shared))
    errors = standard_errors(solution.right, solution.meat)
    hangs = jump > _HANGS * errors + _RESOLUTION * abs(solution.estimate)
    assert solution.nonsmooth is not None
    nonsmooth = solution.nonsmooth._replace(cause="ties" if hangs.any() else None)
    return replace(solution, not_normal=hangs, nonsmooth=nonsmooth)


def _by_interior_point(
    smoothing: SmoothingPath, coarse: Candidate, theta: np.ndarray, level: float, undecided: float
) -> list[tuple[Candidate, np.ndarray]]:
    """The verified solve at the finest level, by repeated linearisation; empty if that fails.

    At first only the share `undecided` of the rows, those nearest to a kink, may change sides.
    """
    system = coarse.system
    for k in range(_MAX_LINEARISATIONS):
        share = min(undecided * 2.5**k, 1.0)
        model = interior_point.linearise(smoothing, system, theta, coarse.factors, share)
        if model is None:
            break
        proposal = model.propose(system, level)
        found = solve_at(smoothing, system, proposal, LAST_LEVEL, coarse.factors, 5)
        if found.is_stationary:
            return [(found, found.theta)]
        if share == 1 and (system.clip(proposal) != proposal).any():
            break
        theta = proposal if share == 1 else theta
    return []


def _best_of_starts(
    smoothing: SmoothingPath,
    coarse: Candidate,
    best: Solution,
    searcher: Searcher,
    starts: Starts,
    seed: int,
) -> Solution:
    """Each further start begins with less smoothing, so that it keeps to its own basin."""
    solutions = [best]
    for start in other_points(coarse, starts, seed):
        try:
            solutions.append(_descend(smoothing, coarse, start, 0.1, searcher))
        except EstimationError:
            continue
    resolution = _RESOLUTION * coarse.derivatives.size
    is_objective = coarse.system.is_objective
    if is_objective:
        limit = min(solution.value for solution in solutions) + resolution
        solutions.sort(key=lambda solution: max(solution.value, limit))

    def is_same(known: Optimum, k: int) -> bool:
        # A flat-bottomed minimum is one optimum, wherever on it a start ends.
        is_level = is_objective and abs(known.objective - solutions[k].value) <= resolution
        return is_level or np.allclose(known.estimate, solutions[k].estimate, _SAME_OPTIMUM, 0)

    optima = tally([Optimum(s.estimate, s.value, 1) for s in solutions], is_same)
    return replace(solutions[0], optima=optima).by_way_of(Route.MULTISTART)
