"""Whether a job is the one that a checkpoint, or another process, began.

Data are compared by digest. Functions are compared by their values, because the text of a traced
function changes with the version of JAX, and its last digits with the hardware.
"""

from typing import Any

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.jaxprs import digest
from mest_jax.engine.nudges import irregular_pattern
from mest_jax.inference.estimates import Target
from mest_jax.inference.fitted import Fitted
from mest_jax.resample.given import Given
from mest_jax.resample.parametric import Parametric
from mest_jax.resample.schemes import Scheme
from mest_jax.solvers.solution import standard_errors

# Probes lie this many standard errors from the estimate, around the region that replicates fill.
_DISTANCES = (0.31, -1.3, 4.1, -4.3)
_SIMULATED_ROWS = 2**16


def identify(
    fitted: Fitted, target: Target, scheme: Scheme, options: dict[str, Any], points: Any = None
) -> dict[str, Any]:
    """Pass the `points` of the identity with which this one is to be compared."""
    solution, sample, rows = fitted.solution, fitted.sample, fitted.rows_as_written
    parameters = fitted.parameters
    se = np.nan_to_num(standard_errors(solution.right, solution.meat))
    if np.shape(points)[1:] != se.shape:
        steps = np.where(se > 0, se, 1e-3 * np.abs(fitted.theta)) * irregular_pattern(len(se))
        points = [parameters.admissible(fitted.theta + d * steps) for d in _DISTANCES]
    points = np.array(points)
    design = [sample.weights, sample.counts, sample.strata, *sample.ways]
    design += [scheme.matrix] if isinstance(scheme, Given) else []
    # Weights are normalised by a sum, whose last digit may differ between machines.
    design[0] = None if sample.weights is None else sample.weights.astype(np.float32)
    limits = parameters.lower, parameters.upper, np.where(parameters.free, np.inf, parameters.start)
    exact = {
        "data": [sample.n_rows, *rows.digests()],
        "weights, clusters or strata": [a is not None and digest([a]).hex() for a in design],
        "parameter names": list(target.layout.names),
        "bounds or fixed values": digest(limits).hex(),
        "scheme": scheme.description,
        "seed": int(scheme.seed),
        **options,
    }
    slopes = [rows.sum(kernels.slope, point) for point in points]
    sizes = np.array([rows.sum(kernels.absolute_score, point) for point in points])
    is_simulated = isinstance(scheme, Parametric)
    # Two samplers of discrete data can agree on one small sample.
    count = np.clip(_SIMULATED_ROWS // sample.n_rows, 1, 256) if is_simulated else 1
    drawn = scheme.unit_counts(np.arange(count))
    drawn = [*drawn.columns.values()] if is_simulated else [drawn]
    first = np.hstack([np.asarray(a, float)[:, : len(scheme.expected)].ravel() for a in drawn])
    # Some schemes' weights are drawn in float32.
    slack = (1e-10 if is_simulated else 1e-5) * np.linalg.norm(first)
    values = target.at(points)
    # Each entry holds values, and how far they may differ.
    close = {
        "function": ([slope.score for slope in slopes], 1e-9 * sizes),
        "estimate": (solution.estimate, 1e-4 * se + 1e-7 * np.abs(solution.estimate)),
        "transform": (values, 1e-9 * np.abs(values)),
        "random draws": (first @ irregular_pattern(len(first)), slack),
    }
    if solution.cause in ("jump", "wall"):  # Their scores say little about the function.
        objectives = np.array([slope.value for slope in slopes])
        close["objective"] = objectives, 1e-9 * np.abs(objectives)
    return {"exact": exact, "close": close, "points": points}


def difference(known: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """The first thing in which two identities differ."""
    for name, value in ours["exact"].items():
        if known["exact"][name] != value:
            is_readable = name in ("scheme", "seed", "tol", "dtype", "studentize", "rate")
            return name + f" ({known['exact'][name]}, not {value})" * is_readable
    for name, (values, tolerance) in ours["close"].items():
        theirs = np.array(known["close"].get(name, [None])[0], float)
        if theirs.shape != np.shape(values) or not np.allclose(
            theirs, values, 0, np.nan_to_num(tolerance), equal_nan=True
        ):
            return name
    return None
