"""Choosing the route to a solution."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from mest_jax.engine import faults, kinks
from mest_jax.engine.kinks import Surface
from mest_jax.engine.nudges import nudged
from mest_jax.engine.rows import Rows
from mest_jax.engine.settings import Route
from mest_jax.errors import EstimationError, InputError
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers import first_order, nonsmooth, singular, slope_check
from mest_jax.solvers.agreement import Disagreement
from mest_jax.solvers.first_order import Solver
from mest_jax.solvers.newton import Newton
from mest_jax.solvers.search import Budget, Searcher
from mest_jax.solvers.solution import Optimum, Solution
from mest_jax.solvers.starts import Starts, explore
from mest_jax.solvers.system import System
from mest_jax.solvers.verdict import classify

# From this many parameters on, it pays to set aside those that no row reads before solving.
_MANY_PARAMETERS = 200
_NEWTON = Newton()


def solve(
    rows: Rows,
    parameters: Parameters,
    is_loss: bool,
    solver: Solver = _NEWTON,
    starts: Starts | None = None,
    seed: int = 0,
    budget: Budget | None = None,
) -> Solution:
    """Solve from the start point, and from `starts` if there are any."""
    system = System.of(rows, parameters)
    faults.check_indexing(rows, parameters.start)
    budget = budget or Budget((solver if isinstance(solver, Newton) else _NEWTON).max_steps)
    searcher = Searcher(parameters, budget, is_loss)

    def solve_with(surfaces: tuple[Surface, ...], system: System) -> Solution:
        if not surfaces:
            return _solve_smooth(system, searcher, solver, starts, seed)
        if isinstance(solver, Newton):
            return nonsmooth.solve(system, surfaces, searcher, starts, seed)
        failure = None
        try:
            solution = _solve_smooth(system, searcher, solver, starts, seed)
            if kinks.are_untouched(rows, surfaces, solution.estimate):
                return solution
        except EstimationError as error:
            # Breaks that no row has met did not cause it.
            is_finite = np.isfinite(error.estimate).all()
            if is_finite and all(
                kinks.are_untouched(rows, surfaces, at) for at in (system.base, error.estimate)
            ):
                raise
            failure = error
        raise InputError(
            "The function has kinks or jumps, which only the default solver handles."
        ) from failure

    try:
        solution, disagreement = _with_all_kinks(system, solve_with)
    except EstimationError as error:
        slope_check.refuse_misderived(system, error.estimate, error.trace)
        raise slope_check.with_suspects(error, system) from None
    if solution.ridge is not None:
        slope_check.refuse_misderived(system, solution.estimate, solution.trace)
        solution = singular.with_idle_at_start(solution, system)
    solution = slope_check.mended(solution, disagreement)
    faults.check_indexing(rows, solution.estimate)
    return solution


def _with_all_kinks(
    system: System, solve_with: Callable[[tuple[Surface, ...], System], Solution]
) -> tuple[Solution, Disagreement]:
    """Solve again whenever a survey finds breaks that the solver did not know of.

    Surveys see a sample of the rows, unless the solver fails or the bread is not the real slope.
    """
    rows = system.rows
    survey, is_whole = partial(_surfaces_that_move, system), kinks.is_surveyed_whole(rows)
    known = survey(system.base)
    try:
        solution = solve_with(known, system)
    except EstimationError as error:
        is_usable = np.isfinite(error.estimate).all()
        if not is_usable or (at_end := survey(error.estimate, not is_whole)) == known:
            raise
        known, solution = at_end, solve_with(at_end, replace(system, base=error.estimate))
    # What a switch does can depend on where the parameters are, and the solution is what counts.
    for on_all_rows in (False, True)[: 2 - is_whole]:
        found = survey(solution.estimate, on_all_rows)
        if not (on_all_rows or is_whole) and solution.roughness and len(found) < len(known):
            found = survey(solution.estimate, True)
        if _changes(rows, known, found, solution):
            solution = solve_with(found, replace(system, base=solution.estimate))
        elif on_all_rows:
            break
        known, disagreement = found, slope_check.find(solution, found)
        if not disagreement.slope and not disagreement.value:
            break
    return solution, disagreement


def _surfaces_that_move(
    system: System, theta: np.ndarray, on_all_rows: bool = False
) -> tuple[Surface, ...]:
    """A threshold that only fixed parameters set is no break."""
    found = kinks.find_surfaces(system.rows, theta, on_all_rows)
    if not found or len(system.free) == len(theta):
        return found
    moves = np.diag(np.isin(np.arange(len(theta)), system.free) * 1.0)
    spreads = kinks.argument_spreads(system.rows, found, nudged(theta, 1e-6), moves)
    return tuple(compress(found, spreads.max(0) > 0))


def _changes(
    rows: Rows, before: tuple[Surface, ...], after: tuple[Surface, ...], solution: Solution
) -> bool:
    """Whether surfaces that the rows meet have appeared, or turned out to be of another kind."""
    known = {(surface.leader, surface.kind) for surface in before}
    new = tuple(surface for surface in after if (surface.leader, surface.kind) not in known)
    is_seamless = not after and solution.roughness is not None
    return is_seamless or (bool(new) and not kinks.are_untouched(rows, new, solution.estimate))


def _solve_smooth(
    system: System, searcher: Searcher, solver: Solver, starts: Starts | None, seed: int
) -> Solution:
    init = start = system.base[system.free]
    optima: tuple[Optimum, ...] = ()
    if starts is not None:
        start, optima = explore(searcher.first(system, start), starts, seed)
    if isinstance(solver, Newton):
        is_many = len(start) >= _MANY_PARAMETERS
        active = singular.without_unread(system, start) if is_many else system
        narrow = None if is_many else singular.without_unread
        first = searcher.first(active, system.full(start)[active.free], narrow)
    else:
        first = first_order.solve(system, start, solver)
    system = system.on(first.system.rows)
    if start is not init:
        first = first.after(partial(system.trace_through, [init])).by_way_of(Route.MULTISTART)
    return replace(classify(searcher, system, first), optima=optima)
