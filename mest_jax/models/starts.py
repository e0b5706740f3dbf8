"""Rough coefficients from which a regression starts."""

from typing import Any

import numpy as np

from mest_jax.errors import InputError
from mest_jax.models.plan import Seen

# Starts come from about this many of the rows.
START_ROWS = 2000
_BLOCK = 2**14


def varying(x: np.ndarray) -> np.ndarray:
    """Which columns are not constant."""
    result = (x[:: len(x) // 64 + 1] != x[0]).any(0)
    for start in range(0, len(x), _BLOCK):
        undecided = np.flatnonzero(~result)
        result[undecided] = (x[start : start + _BLOCK, undecided] != x[0, undecided]).any(0)
    return result


def offsets(seen: Seen) -> Any:
    """What the linear predictor adds to `x @ beta` in each row, or 0 for all."""
    total = seen["offset"] if "offset" in seen else np.zeros(())
    return total + np.log(seen["exposure"]) if "exposure" in seen else total


def least_squares(x: np.ndarray, target: Any) -> np.ndarray:
    """Rough coefficients for a start, from some of the rows."""
    step = len(x) // max(START_ROWS, 4 * x.shape[1]) + 1
    x, target = x[::step], np.broadcast_to(target, len(x))[::step]
    scale = np.abs(x).max(0)
    scale[scale == 0] = 1.0
    return np.linalg.lstsq(x / scale, target, rcond=1e-7)[0] / scale


def level(x: np.ndarray, value: float) -> np.ndarray:
    """Coefficients that give about `value` in every row."""
    for j in np.flatnonzero(~varying(x[:: len(x) // START_ROWS + 1]) & (x[0] != 0))[:1]:
        return np.eye(1, x.shape[1], j)[0] * value / x[0, j]
    return least_squares(x, value)


def log_level(seen: Seen) -> np.ndarray:
    """The start for a log link: the overall rate."""
    if not seen["y"].any():
        raise InputError(f"{seen.readers['y'].what} is zero in every row, so it has no log mean.")
    shift = offsets(seen)
    exposure = np.log(seen.mean(np.exp(shift - shift.max()))) + shift.max()
    return level(seen["x"], np.log(seen.mean(seen["y"])) - exposure)


def location_and_spread(seen: Seen, y: np.ndarray) -> tuple[np.ndarray, float]:
    """Least-squares coefficients, and the log of the residuals' root mean square."""
    target = y - offsets(seen) if "offset" in seen or "exposure" in seen else y
    beta = least_squares(seen["x"], target)
    residuals = seen["x"] @ beta
    residuals -= target
    spread = np.sqrt(seen.mean(np.square(residuals, out=residuals)))
    return beta, float(np.log(spread or 1.0))
