"""Refitting the model on every replicate: the fast path first, then Newton for the rest."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.runtime import in_parallel, working_bytes
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import predictor, rough
from mest_jax.resample.outcome import Outcome, Solver
from mest_jax.resample.schemes import Scheme
from mest_jax.solvers import secant, starts
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.loop import Stop

_MAX_NEWTON_STEPS = 300
# Replicates times rows in one tile's temporaries, which a CPU should keep in its cache.
_CPU_TILE_ENTRIES = 2**17


Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # Replicate numbers, estimates, outcomes.


def solve_replicates(
    fitted: Fitted,
    scheme: Scheme,
    reps: int,
    tolerance: float,
    batch_size: int | None,
    report: Callable[[int], object],
) -> tuple[np.ndarray, np.ndarray]:
    """Each replicate's estimate, NaN where it failed, and its `Outcome`."""
    estimates = np.full((reps, len(fitted.theta)), np.nan)
    outcomes = np.full(reps, Outcome.NO_SOLUTION, np.int8)
    size = batch_size or _batch_size(fitted, scheme, reps)

    def store(batches: Iterator[Batch], is_final: bool) -> None:
        for numbers, thetas, results in batches:
            solved = results == Outcome.SOLVED
            estimates[numbers[solved]], outcomes[numbers] = thetas[solved], results
            report(len(numbers) if is_final else int(solved.sum()))

    system = fitted.solution.attempt.system
    newton_size = starts.batch_size(
        system, min(size, 16 if system.rows.device.platform == "cpu" else 256)
    )
    if fitted.solution.roughness is not None:
        fast, thorough = rough.solvers(fitted, scheme)
        size = newton_size
    else:
        fast, thorough = _fast_path(fitted, scheme, tolerance), _safeguarded(fitted, scheme)
    if fast is not None:
        store(_in_batches(fitted, fast, np.arange(reps), size), is_final=False)
    stragglers = np.flatnonzero(outcomes != Outcome.SOLVED)
    store(_in_batches(fitted, thorough, stragglers, newton_size), is_final=True)
    parameters = fitted.parameters
    estimates = np.where(parameters.free & (estimates <= system.lower), parameters.lower, estimates)
    return np.where(
        parameters.free & (estimates >= system.upper), parameters.upper, estimates
    ), outcomes


def _in_batches(fitted: Fitted, solve: Solver, numbers: np.ndarray, size: int) -> Iterator[Batch]:
    def run(begin: int) -> Batch:
        batch = numbers[begin : begin + size]
        thetas, outcomes = solve(np.resize(batch, size))
        return batch, thetas[: len(batch)], outcomes[: len(batch)]

    return in_parallel(run, range(0, len(numbers), size), fitted.rows.device)


def _fast_path(fitted: Fitted, scheme: Scheme, tolerance: float) -> Solver | None:
    rows, solution = fitted.rows, fitted.solution
    # The fast path knows nothing of bounds, and counts on a replicate resembling the sample.
    if solution.on_bound.any() or scheme.size < scheme.population:
        return None
    table = predictor.build(fitted, scheme)
    if table is None:
        return None
    meat = solution.meat
    if fitted.sample.clusters is not None:
        totals = rows.unit_sums(kernels.row_projected_scores, fitted.theta, solution.left)
        meat = totals.T @ totals + 1e-4 * meat
    floor = np.linalg.norm(solution.right * solution.rounding, axis=1) * 4 / tolerance
    system = solution.attempt.system
    gauge = secant.gauge(solution.right, meat, floor)
    frame = solution.left, solution.right
    chart = rows.put(secant.Chart(fitted.theta, *frame, gauge, system.lower, system.upper))
    # Without each replicate's own Jacobian, a step may understate the distance that is left.
    least_rate = 0.1 if table.units is None else 0.6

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


def _safeguarded(fitted: Fitted, scheme: Scheme) -> Solver:
    solved = fitted.solution.attempt

    def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        system = replace(solved.system, counts=scheme.row_counts(scheme.unit_counts(numbers)))
        start = np.tile(solved.estimate, (len(numbers), 1))
        found = attempt(system, start, _MAX_NEWTON_STEPS, like=solved.diagonal)
        thetas, outcomes = found.estimate, _outcomes(found)
        # Rows that were not drawn can still turn the sums to NaN, and so wall a replicate in.
        walled = ~found.regular & found.watch.met_nan
        if walled.any() and not system.rows.program.careful:
            careful = replace(system, rows=system.rows.carefully())
            found = attempt(careful, start, _MAX_NEWTON_STEPS, like=solved.diagonal)
            thetas = np.where(walled[:, None], found.estimate, thetas)
            outcomes = np.where(walled, _outcomes(found), outcomes)
        return system.full(thetas), outcomes

    return solve


def _outcomes(found: Attempt) -> np.ndarray:
    failure = np.where(found.stop == Stop.FLAT, Outcome.SINGULAR, Outcome.NO_SOLUTION)
    return np.where(found.regular, Outcome.SOLVED, failure)


def _batch_size(fitted: Fitted, scheme: Scheme, reps: int) -> int:
    rows, size = fitted.rows, len(fitted.theta)
    tile_entries = rows.shape[1] * rows.program.width * (size if rows.program.careful else 1)
    each = scheme.bytes_per_replicate + 8 * (rows.padded_rows + 8 * tile_entries + 8 * size**2)
    wanted = _CPU_TILE_ENTRIES // rows.shape[1] if rows.device.platform == "cpu" else 2 * reps - 1
    return 2 ** int(np.log2(max(min(working_bytes(rows.device) // each, wanted, 2**14), 1)))
