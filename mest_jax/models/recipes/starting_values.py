"""Rough coefficients from which a regression starts."""

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError
from mest_jax.models.stages.plan import StageData

# Starts come from about this many of the rows.
START_ROWS = 2000
_BLOCK = 2**14
_LARGE_COUNT = 20
TINY = 1e-300  # The least scale, so that a column of zeros can be divided by its own.
_COLLINEAR = 1e-7  # The relative singular value below which a start ignores a direction.
_SETTLED = 0.1  # The chi-square between two steps' means at which a Poisson fit is close enough.
# Overdispersion is beyond doubt this many standard errors above `mu + mu^2 / _LARGE_THETA`.
_CLEAR_Z, _LARGE_THETA = 5, 1000


def varying(x: np.ndarray) -> np.ndarray:
    """Which columns are not constant."""
    result = (x[:: len(x) // 64 + 1] != x[0]).any(0)
    for start in range(0, len(x), _BLOCK):
        undecided = np.flatnonzero(~result)
        result[undecided] = (x[start : start + _BLOCK, undecided] != x[0, undecided]).any(0)
    return result


def offsets(seen: StageData) -> np.ndarray:
    """What the linear predictor adds to `x @ beta` in each row, or 0 for all."""
    total = seen["offset"] if "offset" in seen else np.zeros(())
    with np.errstate(divide="ignore"):
        return total + np.log(seen["exposure"]) if "exposure" in seen else total


def least_squares(x: np.ndarray, target: ArrayLike) -> np.ndarray:
    """Rough coefficients for a start, from some of the rows."""
    step = len(x) // max(START_ROWS, 4 * x.shape[1]) + 1
    x, target = x[::step], np.broadcast_to(target, len(x))[::step]
    scale = np.abs(x).max(0)
    scale[scale == 0] = 1.0
    return np.linalg.lstsq(x / scale, target, rcond=_COLLINEAR)[0] / scale


def level(x: np.ndarray, value: float) -> np.ndarray:
    """Coefficients that give about `value` in every row."""
    for j in np.flatnonzero(~varying(x[:: len(x) // START_ROWS + 1]) & (x[0] != 0))[:1]:
        return np.eye(1, x.shape[1], j)[0] * value / x[0, j]
    return least_squares(x, value)


def log_level(seen: StageData) -> np.ndarray:
    """The start for a log link: the overall rate."""
    if not seen["y"].any():
        raise InputError(f"{seen.readers['y'].what} is zero in every row, so it has no log mean.")
    shift = offsets(seen)
    exposure = np.log(seen.mean(np.exp(shift - shift.max()))) + shift.max()
    return level(seen["x"], np.log(seen.mean(seen["y"])) - exposure)


def negative_binomial_start(
    seen: StageData, without_zeros: bool = False
) -> tuple[np.ndarray, float]:
    """The coefficients and log_theta from which a negative binomial starts.

    Large counts pin the mean down so tightly that their overall rate is far too rough. Their logs
    have about the variance `1 / mu + 1 / theta`.
    """
    y, start = seen["y"], log_level(seen)
    rows = np.flatnonzero(y)
    if y[rows].min() < _LARGE_COUNT or not (without_zeros or len(rows) == len(y)):
        return start, 0.0
    x, target = seen["x"][rows], np.log(y[rows]) - np.broadcast_to(offsets(seen), len(y))[rows]
    beta, poisson = least_squares(x, target), np.mean(1 / y[rows])
    return beta, -float(np.log(max(np.mean((target - x @ beta) ** 2) - poisson, poisson)))


def is_overdispersed(seen: StageData) -> bool:
    """Whether a Poisson fit to some rows leaves no doubt that theta is finite and moderate."""
    n_rows, width = seen["x"].shape
    count = max(START_ROWS, 10 * width)
    rows = slice(None) if n_rows <= count else np.random.default_rng(0).choice(n_rows, count)
    x, y, shift = seen["x"][rows], seen["y"][rows], np.broadcast_to(offsets(seen), n_rows)[rows]
    weights = np.ones(len(y)) if seen.weights is None else seen.weights[rows] * n_rows
    x, mu = x / np.maximum(np.abs(x).max(0), TINY), y + 0.5
    with np.errstate(all="ignore"):
        for _ in range(10):
            weighted, before = x.T * (weights * mu), mu
            score = weighted @ (np.log(mu) - shift + y / mu - 1)
            if not np.isfinite(score).all():
                return False
            mu = np.exp(x @ np.linalg.lstsq(weighted @ x, score)[0] + shift)
            if weights @ ((mu - before) ** 2 / before) < _SETTLED:
                excess = weights * ((y - mu) ** 2 - y) / (1 + mu) ** 2
                least = excess.sum() - _CLEAR_Z * np.linalg.norm(excess)
                return bool(least > weights.sum() / _LARGE_THETA)
    return False


def location_and_spread(seen: StageData, y: np.ndarray) -> tuple[np.ndarray, float]:
    """Least-squares coefficients, and the log of the residuals' root mean square."""
    target = y - offsets(seen) if "offset" in seen or "exposure" in seen else y
    beta = least_squares(seen["x"], target)
    residuals = seen["x"] @ beta
    residuals -= target
    spread = np.sqrt(seen.mean(np.square(residuals, out=residuals)))
    return beta, float(np.log(spread or 1.0))
