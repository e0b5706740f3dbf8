"""Whether a job is the one that a checkpoint, or another process, began.

Data are compared by digest. Functions are compared by their values, because the text of a traced
function changes with the version of JAX, and its last digits with the hardware. Checkpoints hold
these keys and values, so a change here must leave those of a stored job as they were.
"""

from typing import NamedTuple

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs.graph import digest
from mest_jax.inference.delta_method.estimates import Estimand
from mest_jax.inference.fitted import Fitted
from mest_jax.resample.scheme import Scheme
from mest_jax.runtime.perturb import irregular_pattern
from mest_jax.solvers.gap import standard_errors
from mest_jax.storage.container import Entries

# Probes lie this many standard errors from the estimate, around the region that replicates fill.
_DISTANCES = (0.31, -1.3, 4.1, -4.3)
_STEP_WITHOUT_SE = 1e-3  # As a share of the parameter.
# How far machines may differ: in a function's values, as a share; and in the estimate, in standard
# errors and as a share.
_VALUE_RTOL, _ESTIMATE_TOL, _ESTIMATE_RTOL = 1e-9, 1e-4, 1e-7
# How a message names a key whose value would tell a reader nothing.
_WORDS = {
    "rows": "data",
    "data": "data",
    "weights": "weights",
    "frequencies": "freq_weights",
    "strata": "strata",
    "clusters": "clusters",
    "absent_units": "count of the sampled units that have no rows",
    "sampling_fractions": "fpc",
    "replicate_weights": "replicate weights",
    "constraints": "bounds or fixed values",
    "scores": "function",
    "objectives": "function",
    "draws": "random draws",
}


class Identity(NamedTuple):
    """Settings and digests that must be equal, and values at `points` that must be close."""

    exact: Entries
    close: dict[str, np.ndarray]
    points: np.ndarray
    tolerances: dict[str, np.ndarray | float]

    def stored(self) -> Entries:
        return {"exact": self.exact, "close": self.close, "points": self.points}

    def differences(self, known: Entries) -> dict[str, str]:
        """From each key in which a stored identity differs to the words for that."""
        found = {}
        for key in self.exact | known["exact"]:
            theirs, ours = known["exact"].get(key), self.exact.get(key)
            if theirs != ours:
                found[key] = _WORDS.get(key, f"{key} ({theirs}, not {ours})")
        for key, values in self.close.items():
            theirs, tolerance = known["close"].get(key), np.nan_to_num(self.tolerances[key])
            is_alike = theirs is not None and theirs.shape == values.shape
            if not is_alike or not np.allclose(theirs, values, 0, tolerance, equal_nan=True):
                found[key] = _WORDS.get(key, key)
        return found


def identify(
    fitted: Fitted,
    target: Estimand,
    scheme: Scheme,
    options: Entries,
    points: np.ndarray | None = None,
) -> Identity:
    """Pass the `points` of the identity with which this one is to be compared."""
    solution, rows, parameters = fitted.solution, fitted.rows_as_written, fitted.parameters
    se = np.nan_to_num(standard_errors(solution.right, solution.meat))
    if points is None or np.shape(points)[1:] != se.shape or not np.isfinite(points).all():
        scale = np.where(se > 0, se, _STEP_WITHOUT_SE * np.abs(fitted.theta))
        steps = scale * irregular_pattern(len(se))
        points = np.array([parameters.admissible(fitted.theta + d * steps) for d in _DISTANCES])
    points = np.array(points)
    slopes = [rows.sum(kernels.first_order, point) for point in points]
    sizes = np.array([rows.sum(kernels.absolute_score, point) for point in points])
    values = target.at(points)
    # Each entry holds values, and how far they may differ.
    probes = {
        "scores": ([slope.score for slope in slopes], _VALUE_RTOL * sizes),
        "estimate": (
            solution.estimate,
            _ESTIMATE_TOL * se + _ESTIMATE_RTOL * np.abs(solution.estimate),
        ),
        "transform": (values, _VALUE_RTOL * np.abs(values)),
        "draws": _draws(scheme),
    }
    if solution.cause in ("jump", "wall"):  # Their scores say little about the function.
        objectives = np.array([slope.value for slope in slopes])
        probes["objectives"] = objectives, _VALUE_RTOL * np.abs(objectives)
    exact = {**_problem(fitted), **scheme.identity(), "seed": int(scheme.seed), **options}
    close = {key: np.array(values, float) for key, (values, _) in probes.items()}
    return Identity(exact, close, points, {key: slack for key, (_, slack) in probes.items()})


def _problem(fitted: Fitted) -> Entries:
    sample, parameters = fitted.sample, fitted.parameters
    fixed = np.where(parameters.free, np.inf, parameters.start)

    def of(values: np.ndarray | None, dtype: str) -> str | None:
        return None if values is None else digest([values.astype(dtype, copy=False)]).hex()

    return {
        "rows": sample.n_rows,
        "data": fitted.rows_as_written.digests(),
        # Weights are normalised by a sum, whose last digit may differ between machines.
        "weights": of(sample.weights, "<f4"),
        "frequencies": of(sample.counts, "<f8"),
        "strata": of(sample.strata, "<i8"),
        "clusters": [of(way, "<i8") for way in sample.ways] or None,
        "absent_units": of(sample.absent if sample.absent.any() else None, "<i8"),
        "sampling_fractions": of(sample.fractions, "<f8"),
        "constraints": digest([parameters.lower, parameters.upper, fixed]).hex(),
    }


def _draws(scheme: Scheme) -> tuple[float, float]:
    """A sum over the first replicate's counts or simulated data, and how far it may differ."""
    drawn, share = scheme.first_draws()
    first = np.hstack([np.asarray(a, float)[:, : len(scheme.expected)].ravel() for a in drawn])
    return first @ irregular_pattern(len(first)), share * float(np.linalg.norm(first))
