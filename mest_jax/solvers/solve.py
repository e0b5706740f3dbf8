"""Choosing the route to a solution."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mest_jax.engine import faults, kinks
from mest_jax.engine.kinks import Surface
from mest_jax.engine.rows import Rows
from mest_jax.errors import EstimationError, InputError
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers import failure, first_order, nonsmooth, singular
from mest_jax.solvers.newton import Newton
from mest_jax.solvers.search import Searcher
from mest_jax.solvers.solution import Solution
from mest_jax.solvers.starts import Starts, explore
from mest_jax.solvers.system import System
from mest_jax.solvers.verdict import Judge

# From this many parameters on, it pays to set aside those that no row reads before solving.
_MANY_PARAMETERS = 200
_NEWTON = Newton()


def solve(
    rows: Rows,
    parameters: Parameters,
    is_loss: bool,
    solver: Any = _NEWTON,
    starts: Starts | None = None,
    seed: int = 0,
) -> Solution:
    """Solve from the start point, and from `starts` if there are any."""
    system = System.of(rows, parameters)
    faults.check_indexing(rows, parameters.start)
    max_steps = (solver if isinstance(solver, Newton) else _NEWTON).max_steps
    judge = Judge(parameters, Searcher(max_steps, is_loss))

    survey = partial(kinks.find_surfaces, rows)

    def solve_with(surfaces: tuple[Surface, ...], system: System) -> Solution:
        if not surfaces:
            return _solve_smooth(system, judge, solver, starts, seed)
        if isinstance(solver, Newton):
            return nonsmooth.solve(system, surfaces, judge, starts, seed)
        with suppress(EstimationError):
            solution = _solve_smooth(system, judge, solver, starts, seed)
            if kinks.are_untouched(rows, surfaces, solution.estimate):
                return solution
        raise InputError("The function has kinks or jumps, which only the default solver handles.")

    at_start, _ = survey(parameters.start)
    try:
        solution = solve_with(at_start, system)
    except EstimationError as error:
        at_end, _ = survey(error.estimate) if np.isfinite(error.estimate).all() else (at_start, 0)
        if at_end == at_start:
            raise
        at_start, solution = at_end, solve_with(at_end, replace(system, base=error.estimate))
    # What a switch does can depend on where the parameters are, and the solution is what counts.
    at_solution, has_unknown_kinks = survey(solution.estimate)
    if _changes(rows, at_start, at_solution, solution):
        solution = solve_with(at_solution, replace(system, base=solution.estimate))
    if has_unknown_kinks and solution.roughness is None:
        failure.refuse_hidden_kinks(solution)
    faults.check_indexing(rows, solution.estimate)
    return solution


def _changes(
    rows: Rows, before: tuple[Surface, ...], after: tuple[Surface, ...], solution: Solution
) -> bool:
    """Whether surfaces that the rows meet have appeared, or turned out to be of another kind."""
    known = {(surface.leader, surface.kind) for surface in before}
    new = tuple(surface for surface in after if (surface.leader, surface.kind) not in known)
    is_seamless = not after and solution.roughness is not None
    return is_seamless or (bool(new) and not kinks.are_untouched(rows, new, solution.estimate))


def _solve_smooth(
    system: System, judge: Judge, solver: Any, starts: Starts | None, seed: int
) -> Solution:
    init = start = system.base[system.free]
    optima: Any = ()
    if starts is not None:
        start, optima = explore(judge.searcher.first(system, start), starts, seed)
    if isinstance(solver, Newton):
        active = _without_unread(system, start)
        first = judge.searcher.first(active, system.full(start)[active.free])
    else:
        first = first_order.run(system, start, solver)
    system = replace(system, rows=first.system.rows)
    if start is not init:
        first = first.after(partial(system.trace_through, [init]))
    return replace(judge.conclude(system, first), optima=optima)


def _without_unread(system: System, start: np.ndarray) -> System:
    if not system.is_objective or len(start) < _MANY_PARAMETERS:
        return system
    unread = singular.unread(system, start)
    return system.holding(unread, system.full(start)) if len(unread) < len(start) else system
