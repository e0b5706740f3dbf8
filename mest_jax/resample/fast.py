"""The fast path for replicates of a smooth function: a predicted start, then gradients alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows import Rows
from mest_jax.errors import InputError
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import drawn, predictor
from mest_jax.resample.outcome import Outcome, Solver
from mest_jax.resample.parametric import Parametric
from mest_jax.resample.schemes import Scheme
from mest_jax.solvers import secant
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.solution import standard_errors

_ROUNDING_PROBES = 16


def solver(fitted: Fitted, scheme: Scheme, tolerance: float, dtype: Any) -> Solver | None:
    """None where the fast path does not apply. It knows nothing of bounds."""
    rows, solution = scheme.rows, fitted.solution
    if solution.on_bound.any():
        return None
    if scheme.size < scheme.population or isinstance(scheme, Parametric):
        return _on_own_rows(fitted, scheme, tolerance) if rows.is_whole else None
    table = predictor.build(fitted, scheme, dtype)
    if table is None:
        return None
    chart, meat = _chart(fitted, rows, tolerance)
    # Without each replicate's own Jacobian, a step may understate the distance that is left.
    least_rate = 0.1 if table.units is None else 0.6
    if dtype == np.float32:
        _check_rounding(fitted, scheme, meat, np.asarray(chart.gauge), tolerance)
        rows, tolerance = rows.in_float32(), tolerance / 2

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        unit_counts = scheme.unit_counts(numbers)
        scores = partial(rows.sum_batch, kernels.score, scheme.row_counts(unit_counts))
        state = predictor.predict(rows.program.is_objective, table, chart, unit_counts)
        return _iterate(state, scores, chart, tolerance, least_rate)

    return solve


def _on_own_rows(fitted: Fitted, scheme: Scheme, tolerance: float) -> Solver:
    """For simulated rows, or a few of the sample's. A pass over them gives g and H."""
    rows, frame = scheme.rows, (fitted.theta, fitted.solution.left, fitted.solution.right)
    chart, second = _chart(fitted, rows, tolerance)[0], predictor.second_derivatives(fitted)

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums: Callable[..., Any]
        if isinstance(scheme, Parametric):
            sums = partial(_simulated_sums, rows, scheme.counts(numbers))
        else:
            total = rows.sample.n_obs * scheme.size / scheme.population
            sums = drawn.own_rows(scheme, numbers, total).sum
        first = sums(kernels.score_and_jacobian, shared=frame)
        state = predictor.starts(rows.program.is_objective, second, chart, *first)
        return _iterate(state, partial(sums, kernels.score), chart, tolerance, 0.1)

    return solve


def _simulated_sums(rows: Rows, columns: Any, kernel: Any, *args: Any, shared: Any = ()) -> Any:
    return rows.sum_batch(kernel, columns, *args, shared=shared)


def _chart(fitted: Fitted, rows: Rows, tolerance: float) -> tuple[secant.Chart, np.ndarray]:
    """Coordinates around the estimate, and the meat whose standard errors they measure by."""
    solution, system = fitted.solution, fitted.solution.attempt.system
    meat = solution.meat
    if rows.sample.clusters is not None:
        totals = rows.unit_sums(kernels.row_projected_scores, fitted.theta, solution.left)
        meat = totals.T @ totals + 1e-4 * meat
    floor = np.linalg.norm(solution.right * solution.rounding, axis=1) * 4 / tolerance
    frame = solution.left, solution.right, secant.gauge(solution.right, meat, floor)
    return rows.put(secant.Chart(fitted.theta, *frame, system.lower, system.upper)), meat


def _iterate(
    state: secant.State,
    scores: Callable[[Any], np.ndarray],
    chart: secant.Chart,
    tolerance: float,
    least_rate: float,
) -> tuple[np.ndarray, np.ndarray]:
    for _ in range(secant.MAX_PASSES):
        if (np.asarray(state.stop) != Stop.RUNNING).all():
            break
        state = secant.step_batch(state, scores(state.theta), chart, tolerance, least_rate)
    solved = np.asarray(state.stop) == Stop.CONVERGED
    return np.asarray(state.theta), np.where(solved, Outcome.SOLVED, Outcome.NO_SOLUTION)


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
