"""Choosing the route to a solution."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from mest_jax.engine.nonsmooth import kinks
from mest_jax.engine.nonsmooth.kinks import Surface
from mest_jax.engine.rows import checks
from mest_jax.engine.rows.sample import Rows
from mest_jax.errors import EstimationError, InputError
from mest_jax.problem.parameters import Parameters
from mest_jax.runtime.perturb import perturbed
from mest_jax.runtime.settings import Route
from mest_jax.solvers.irregular import unidentified
from mest_jax.solvers.irregular.classify import classify
from mest_jax.solvers.linalg import PERTURBATION
from mest_jax.solvers.methods import first_order
from mest_jax.solvers.methods.first_order import Solver
from mest_jax.solvers.methods.newton import Newton
from mest_jax.solvers.nonsmooth import kinked
from mest_jax.solvers.slope import slope_check
from mest_jax.solvers.slope.agreement import Disagreement
from mest_jax.solvers.solution import Optimum, Solution
from mest_jax.solvers.strategy.multistart import Starts, explore
from mest_jax.solvers.strategy.proposers import Budget, Searcher
from mest_jax.solvers.system import System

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
    checks.check_indexing(rows, parameters.start)
    budget = budget or Budget((solver if isinstance(solver, Newton) else _NEWTON).max_steps)
    searcher = Searcher(parameters, budget, is_loss)

    def solve_with(surfaces: tuple[Surface, ...], system: System) -> Solution:
        if not surfaces:
            return _solve_smooth(system, searcher, solver, starts, seed)
        if isinstance(solver, Newton):
            return kinked.solve(system, surfaces, searcher, starts, seed)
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
    if solution.flat_set is not None:
        slope_check.refuse_misderived(system, solution.estimate, solution.trace)
        solution = unidentified.with_idle_at_start(solution, system)
    solution = slope_check.mended(solution, disagreement)
    checks.check_indexing(rows, solution.estimate)
    return solution


def _with_all_kinks(
    system: System, solve_with: Callable[[tuple[Surface, ...], System], Solution]
) -> tuple[Solution, Disagreement]:
    """Solve again whenever a survey finds breaks that the solver did not know of.

    Surveys see a sample of the rows, unless the solver fails or the bread is not the real slope.
    """
    rows = system.rows
    survey, is_surveyed = partial(_surfaces_that_move, system), kinks.is_surveyed_fully(rows)
    known = survey(system.base)
    try:
        solution = solve_with(known, system)
    except EstimationError as error:
        is_usable = np.isfinite(error.estimate).all()
        if not is_usable or (at_end := survey(error.estimate, not is_surveyed)) == known:
            raise
        known, solution = at_end, solve_with(at_end, replace(system, base=error.estimate))
    # What a switch does can depend on where the parameters are, and the solution is what counts.
    for on_all_rows in (False, True)[: 2 - is_surveyed]:
        found = survey(solution.estimate, on_all_rows)
        if not (on_all_rows or is_surveyed) and solution.nonsmooth and len(found) < len(known):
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
    moves = np.diag(system.is_free * 1.0)
    spreads = kinks.argument_spreads(system.rows, found, perturbed(theta, PERTURBATION), moves)
    return tuple(compress(found, spreads.max(0) > 0))


def _changes(
    rows: Rows, before: tuple[Surface, ...], after: tuple[Surface, ...], solution: Solution
) -> bool:
    """Whether surfaces that the rows meet have appeared, or turned out to be of another kind."""
    known = {(surface.leader, surface.kind) for surface in before}
    new = tuple(surface for surface in after if (surface.leader, surface.kind) not in known)
    is_seamless = not after and solution.nonsmooth is not None
    return is_seamless or (bool(new) and not kinks.are_untouched(rows, new, solution.estimate))


def _solve_smooth(
    system: System, searcher: Searcher, solver: Solver, starts: Starts | None, seed: int
) -> Solution:
    init = start = system.start
    optima: tuple[Optimum, ...] = ()
    if starts is not None:
        start, optima = explore(searcher.first(system, start), starts, seed)
    if isinstance(solver, Newton):
        is_many = len(start) >= _MANY_PARAMETERS
        active = unidentified.without_unread(system, start) if is_many else system
        narrow = None if is_many else unidentified.without_unread
        first = searcher.first(active, system.full(start)[active.free], narrow)
    else:
        first = first_order.solve(system, start, solver)
    system = system.on(first.system.rows)
    if start is not init:
        first = first.after(partial(system.trace_through, [init])).by_way_of(Route.MULTISTART)
    return replace(classify(searcher, system, first), optima=optima)
