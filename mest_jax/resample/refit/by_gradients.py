"""The fast path for replicates of a smooth function: a predicted start, then gradients alone."""

from functools import partial

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows.sample import Rows
from mest_jax.errors import InputError
from mest_jax.inference.covariances.meat import of_units
from mest_jax.inference.fitted import Fitted
from mest_jax.resample.records import Outcome
from mest_jax.resample.refit import taylor_start
from mest_jax.resample.scheme import Proposer, Scheme, Solve
from mest_jax.runtime.settings import Route
from mest_jax.solvers.gap import gauge, standard_errors
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods import broyden

_ROUNDING_PROBES = 16
# For `verify.distance_left`. Without its own Jacobian, a replicate's step may be too short.
_LEAST_RATE, _LEAST_RATE_UNSEEN = 0.1, 0.6
# Few clusters leave some directions no variance, so those are measured by this share of the rows'.
_OF_ROWS = 1e-4


def proposers(fitted: Fitted, scheme: Scheme, tolerance: float, dtype: np.dtype) -> list[Proposer]:
    """None where the fast path does not apply. It knows nothing of bounds."""
    if fitted.solution.on_bound.any() or not Route.BROYDEN.is_enabled:
        return []
    if scheme.keeps_rows and not scheme.is_smaller:
        solve = _from_a_table(fitted, scheme, tolerance, dtype)
    else:
        solve = _on_own_rows(fitted, scheme, tolerance) if scheme.rows.is_resident else None
    return [] if solve is None else [Proposer(Route.BROYDEN, solve, holds_matrices=False)]


def _from_a_table(
    fitted: Fitted, scheme: Scheme, tolerance: float, dtype: np.dtype
) -> Solve | None:
    rows = scheme.rows
    table = taylor_start.build(fitted, scheme, dtype)
    if table is None:
        return None
    chart, meat = _chart(fitted, rows, tolerance)
    least_rate = _LEAST_RATE if table.units is None else _LEAST_RATE_UNSEEN
    if dtype == np.float32:
        _check_rounding(fitted, scheme, meat, np.asarray(chart.gauge), tolerance)
        rows, tolerance = rows.in_float32(), tolerance / 2

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        unit_counts = scheme.unit_counts(numbers)
        scores = partial(rows.resampled(scheme.row_counts(unit_counts)).sum_batch, kernels.score)
        state = taylor_start.predict(rows.program.is_objective, table, chart, unit_counts)
        return _outcomes(broyden.run(scores, state, chart, tolerance, least_rate))

    return solve


def _on_own_rows(fitted: Fitted, scheme: Scheme, tolerance: float) -> Solve:
    """For simulated rows, or a few of the sample's. A pass over them gives g and H."""
    rows, frame = scheme.rows, (fitted.theta, fitted.solution.left, fitted.solution.right)
    chart, second = _chart(fitted, rows, tolerance)[0], taylor_start.second_derivatives(fitted)

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = scheme.rows_of(numbers, rows, rows.n_obs * scheme.size / scheme.population).sum_batch
        first = sums(kernels.score_and_jacobian, shared=frame)
        state = taylor_start.starts(rows.program.is_objective, second, chart, *first)
        scores = partial(sums, kernels.score)
        return _outcomes(broyden.run(scores, state, chart, tolerance, _LEAST_RATE))

    return solve


def _chart(fitted: Fitted, rows: Rows, tolerance: float) -> tuple[broyden.Chart, np.ndarray]:
    """Coordinates around the estimate, and the meat whose standard errors they measure by."""
    solution, system = fitted.solution, fitted.solution.system
    meat = solution.meat
    if rows.sample.clusters is not None:
        totals = rows.unit_sums(kernels.row_projected_scores, fitted.theta, solution.left)
        meat = of_units(totals.T, rows.sample) + _OF_ROWS * meat
    floor = np.linalg.norm(solution.right * solution.rounding, axis=1) * 4 / tolerance
    frame = solution.left, solution.right, gauge(solution.right, meat, floor)
    return rows.put(broyden.Chart(fitted.theta, *frame, system.lower, system.upper)), meat


def _outcomes(state: broyden.State) -> tuple[np.ndarray, np.ndarray]:
    solved = np.asarray(state.stop) == Stop.CONVERGED
    return np.asarray(state.theta), np.where(solved, Outcome.SOLVED, Outcome.NO_SOLUTION)


def _check_rounding(
    fitted: Fitted, scheme: Scheme, meat: np.ndarray, sizes: np.ndarray, tolerance: float
) -> None:
    """Refuse float32 unless its scores, at points like the replicates, err by far less than tol."""
    solution, rows = fitted.solution, scheme.rows
    normal = np.random.default_rng(0).normal(size=(_ROUNDING_PROBES, len(meat)))
    moves = normal * standard_errors(np.eye(len(meat)), meat) @ solution.right.T
    system, counts = solution.system, scheme.counts(np.arange(_ROUNDING_PROBES))
    points = np.clip(fitted.theta + moves, system.lower, system.upper)
    single, double = (
        r.resampled(counts).sum_batch(kernels.score, points) for r in (rows.in_float32(), rows)
    )
    errors = np.abs((single - double) @ solution.left.T @ sizes.T)[np.isfinite(double).all(1)]
    if not (error := errors.max(initial=0.0)) <= tolerance / 4:
        size = f"by {error:.1g} standard errors" if np.isfinite(error) else "to NaN or infinity"
        raise InputError(
            f"float32 cannot meet tol={tolerance:g} here: its rounding moves a replicate {size}. "
            "The design is ill-conditioned or the data are far from zero. Centre and scale the "
            "columns, raise tol, or use float64."
        )
