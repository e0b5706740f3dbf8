"""Solving replicates of a function with kinks, jumps or walls."""

import numpy as np

from mest_jax.inference.fitted import Fitted
from mest_jax.resample.records import Outcome
from mest_jax.resample.refit import by_newton
from mest_jax.resample.scheme import Proposer, Scheme
from mest_jax.runtime.settings import Route
from mest_jax.solvers.gap import standard_errors
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.nonsmooth import annealing, interior_point
from mest_jax.solvers.nonsmooth.continuation import follow, levels, solve_at
from mest_jax.solvers.smoothing_path import LAST_LEVEL
from mest_jax.solvers.system import System

_ANNEALING_LEVELS = (0.03, 0.15, 0.5)
_SAME_KINK = 1e-7  # In standard errors.


def proposers(fitted: Fitted, scheme: Scheme) -> list[Proposer]:
    nonsmooth, solved = fitted.solution.nonsmooth, fitted.solution.system
    assert nonsmooth is not None
    if nonsmooth.smoothing is None:
        return [by_newton.safeguarded(fitted, scheme)]
    smoothing, theta = nonsmooth.smoothing, fitted.solution.estimate[solved.free]
    like = nonsmooth.coarse
    # Smoothing starts as wide as a replicate's typical move.
    level = min(5 * np.sqrt(len(theta) / scheme.size), 1.0)
    model = None
    if scheme.keeps_rows:
        model = interior_point.linearise(smoothing, solved, theta, like, for_batches=True)

    def batch(numbers: np.ndarray) -> tuple[System, np.ndarray]:
        return solved.on(scheme.rows_of(numbers, solved.rows)), np.tile(theta, (len(numbers), 1))

    def snapped(thetas: np.ndarray) -> np.ndarray:
        """Many replicates end on the estimate's own kinks, but for the last trace of smoothing."""
        solution = fitted.solution
        slack = _SAME_KINK * standard_errors(solution.right, solution.meat)
        return np.where(np.abs(thetas - solution.estimate) <= slack, solution.estimate, thetas)

    def by_interior_point(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        system = solved.on(solved.rows.resampled(scheme.counts(numbers)))
        assert model is not None
        found = solve_at(smoothing, system, model.propose(system, level), LAST_LEVEL, like, 3)
        outcomes = np.where(found.stop == Stop.CONVERGED, Outcome.SOLVED, Outcome.NO_SOLUTION)
        return snapped(system.full(found.theta)), outcomes

    def by_continuation(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        system, starts = batch(numbers)
        (coarsest, _), *_, (finest, limit) = follow(smoothing, system, starts, levels(level), like)
        outcomes = np.where(finest.is_stationary, Outcome.SOLVED, Outcome.NO_SOLUTION)
        return system.full(limit), np.where(coarsest.stop == Stop.FLAT, Outcome.SINGULAR, outcomes)

    def by_annealing(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        system, starts = batch(numbers)
        best = annealing.anneal(smoothing, system, starts, _ANNEALING_LEVELS)
        return system.full(best), np.full(len(numbers), Outcome.SOLVED)

    if nonsmooth.cause == "jump":
        return [Proposer(Route.ANNEALING, by_annealing)]
    quick = [Proposer(Route.INTERIOR_POINT, by_interior_point)] * (model is not None)
    return [*quick, Proposer(Route.CONTINUATION, by_continuation)]
