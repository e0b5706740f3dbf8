"""Solving replicates of a smooth function: by gradients alone, and by Newton's method."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mest_jax.engine import kernels
from mest_jax.errors import InputError
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import predictor
from mest_jax.resample.outcome import Outcome, Solver
from mest_jax.resample.parametric import Parametric
from mest_jax.resample.schemes import Scheme
from mest_jax.solvers import secant
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.solution import standard_errors
from mest_jax.solvers.system import System

_MAX_NEWTON_STEPS = 300
_ROUNDING_PROBES = 16
_product = jax.jit(predictor.product)


def one_step(fitted: Fitted, scheme: Scheme) -> Solver:
    """The estimate, moved by its units' influence times the scheme's multipliers."""
    solution = fitted.solution
    totals = scheme.rows.unit_sums(kernels.row_projected_scores, fitted.theta, solution.left)
    table = scheme.rows.put(scheme.padded(totals))

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moves = np.asarray(_product(scheme.unit_counts(numbers), table)) @ solution.right.T
        return solution.estimate - moves, np.full(len(numbers), Outcome.SOLVED)

    return solve


def fast_path(fitted: Fitted, scheme: Scheme, tolerance: float, dtype: Any) -> Solver | None:
    rows, solution = scheme.rows, fitted.solution
    # The fast path knows nothing of bounds, and counts on a replicate resembling the sample.
    if solution.on_bound.any() or scheme.size < scheme.population or isinstance(scheme, Parametric):
        return None
    table = predictor.build(fitted, scheme, dtype)
    if table is None:
        return None
    meat = solution.meat
    if rows.sample.clusters is not None:
        totals = rows.unit_sums(kernels.row_projected_scores, fitted.theta, solution.left)
        meat = totals.T @ totals + 1e-4 * meat
    floor = np.linalg.norm(solution.right * solution.rounding, axis=1) * 4 / tolerance
    system = solution.attempt.system
    gauge = secant.gauge(solution.right, meat, floor)
    frame = solution.left, solution.right
    chart = rows.put(secant.Chart(fitted.theta, *frame, gauge, system.lower, system.upper))
    # Without each replicate's own Jacobian, a step may understate the distance that is left.
    least_rate = 0.1 if table.units is None else 0.6
    if dtype == np.float32:
        _check_rounding(fitted, scheme, meat, gauge, tolerance)
        rows, tolerance = rows.in_float32(), tolerance / 2

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        unit_counts = scheme.unit_counts(numbers)
        counts = scheme.row_counts(unit_counts)
        state = predictor.predict(rows.program.is_objective, table, chart, unit_counts)
        for _ in range(secant.MAX_PASSES):
            if (np.asarray(state.stop) != Stop.RUNNING).all():
                break
            scores = rows.sum_batch(kernels.score, counts, state.theta)
            state = secant.step_batch(state, scores, chart, tolerance, least_rate)
        solved = np.asarray(state.stop) == Stop.CONVERGED
        return np.asarray(state.theta), np.where(solved, Outcome.SOLVED, Outcome.NO_SOLUTION)

    return solve


def _check_rounding(
    fitted: Fitted, scheme: Scheme, meat: np.ndarray, gauge: np.ndarray, tolerance: float
) -> None:
    """Refuse float32 unless its scores, at points like the replicates, err by far less than tol."""
    solution, rows = fitted.solution, scheme.rows
    normal = np.random.default_rng(0).normal(size=(_ROUNDING_PROBES, len(meat)))
    moves = normal * standard_errors(np.eye(len(meat)), meat) @ solution.right.T
    system, counts = solution.attempt.system, scheme.counts(np.arange(_ROUNDING_PROBES))
    points = np.clip(fitted.theta + moves, system.lower, system.upper)
    single, double = (r.sum_batch(kernels.score, counts, points) for r in (rows.in_float32(), rows))
    errors = np.abs((single - double) @ solution.left.T @ gauge.T)[np.isfinite(double).all(1)]
    if not (error := errors.max(initial=0.0)) <= tolerance / 4:
        size = f"by {error:.1g} standard errors" if np.isfinite(error) else "to NaN or infinity"
        raise InputError(
            f"float32 cannot meet tol={tolerance:g} here: its rounding moves a replicate {size}. "
            "The design is ill-conditioned or the data are far from zero. Centre and scale the "
            "columns, raise tol, or use float64."
        )


def safeguarded(fitted: Fitted, scheme: Scheme) -> Solver:
    solution, solved = fitted.solution, fitted.solution.attempt
    negligible = 1e-30 * standard_errors(solution.right, solution.meat)[solved.system.free]

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        system = replace(solved.system, counts=scheme.counts(numbers))
        start = np.tile(solved.estimate, (len(numbers), 1))
        found = attempt(system, start, _MAX_NEWTON_STEPS, like=solved.diagonal)
        thetas, outcomes = found.estimate, _outcomes(found)

        def retry(which: np.ndarray, system: System, start: np.ndarray) -> None:
            again = attempt(system, start, _MAX_NEWTON_STEPS, like=solved.diagonal)
            thetas[which], outcomes[which] = again.estimate[which], _outcomes(again)[which]

        # Rows that were not drawn can still turn the sums to NaN, and so wall a replicate in.
        walled = ~found.regular & found.watch.met_nan
        if walled.any() and not system.rows.program.careful:
            system = replace(system, rows=system.rows.carefully())
            retry(walled, system, start)
        # Rounding keeps Newton's method from reaching an exact fit at zero, as of all-zero rows.
        vanishes = (np.abs(thetas) < negligible) & (outcomes == Outcome.NO_SOLUTION)[:, None]
        if vanishes.any():
            retry(vanishes.any(1), system, np.where(vanishes, 0.0, thetas))
        return system.full(thetas), outcomes

    return solve


def _outcomes(found: Attempt) -> np.ndarray:
    failure = np.where(found.stop == Stop.FLAT, Outcome.SINGULAR, Outcome.NO_SOLUTION)
    return np.where(found.regular, Outcome.SOLVED, failure)
