"""The long-run variance of a series of scores."""

from dataclasses import dataclass

import numpy as np

from mest_jax.engine.tile import outer_sum
from mest_jax.errors import InputError, listing
from mest_jax.solvers.linalg import TINY

# The constant in each kernel's optimal bandwidth.
_CONSTANTS = {"bartlett": 1.1447, "parzen": 2.6614, "quadratic-spectral": 1.3221}
_ALIASES = {"qs": "quadratic-spectral", "quadratic_spectral": "quadratic-spectral"}
_LEAST_BANDWIDTH = 1e-6
_SERIES_BELOW = 1e-2  # Near 0, the quadratic spectral kernel's own formula cancels.


@dataclass(frozen=True)
class HAC:
    """A covariance for rows in time order: cross-products at lag j get weight `K(j / (lag + 1))`.

    Args:
        lag: By default, Newey and West's (1994) for Bartlett's kernel, and for the others the
            bandwidth of Andrews (1991) from an AR(1) fit to each score.
        kernel: "bartlett", "parzen" or "quadratic-spectral".
        adjust: Whether to multiply by n / (n - p).
    """

    lag: int | None = None
    kernel: str = "bartlett"
    adjust: bool = False

    def __post_init__(self) -> None:
        name = str(self.kernel).lower()
        object.__setattr__(self, "kernel", _ALIASES.get(name, name))
        if self.kernel not in _CONSTANTS:
            raise InputError(f"kernel must be one of {listing(_CONSTANTS)}, not {name!r}.")
        if self.lag is not None and (not isinstance(self.lag, int | np.integer) or self.lag < 0):
            raise InputError(f"lag must be a whole number from 0, or None, not {self.lag!r}.")


def automatic_bandwidth(kernel: str, series: np.ndarray) -> float:
    """From the scores in their own units, one row for each; as in R's sandwich package."""
    n = series.shape[1]
    if kernel == "bartlett":
        total = series.sum(0)
        lags = np.arange(min(int(4 * (n / 100) ** (2 / 9)), n - 1) + 1)
        products = np.array([total[j:] @ total[: n - j] for j in lags])
        ratio = 2 * lags @ products / (2 * products.sum() - products[0])
        bandwidth = np.floor(_CONSTANTS[kernel] * (n * ratio**2) ** (1 / 3)) + 1
    else:
        past, present = (x - x.mean(1, keepdims=True) for x in (series[:, :-1], series[:, 1:]))
        slope = np.nan_to_num(np.vecdot(past, present) / np.vecdot(past, past))
        variance = np.vecdot(present, present) - slope * np.vecdot(past, present)
        weights = variance**2 / (1 - slope) ** 4
        ratio = np.average(4 * slope**2 / (1 - slope) ** 4, weights=weights + TINY)
        bandwidth = _CONSTANTS[kernel] * (n * ratio) ** (1 / 5)
    return float(np.clip(np.nan_to_num(bandwidth, nan=1.0), _LEAST_BANDWIDTH, n))


def long_run(series: np.ndarray, kernel: str, bandwidth: float) -> np.ndarray:
    """`sum_st K((s - t) / bandwidth) x_s x_t'`, in time that does not grow with the bandwidth."""
    n = series.shape[1]
    if kernel == "bartlett":
        # Bartlett's weights count the windows that hold both rows.
        width, running = int(bandwidth), np.cumsum(series, axis=1)
        windows = np.concatenate([running, np.repeat(running[:, -1:], width - 1, axis=1)], axis=1)
        windows[:, width:] -= running[:, :-1]
        return outer_sum(windows) / width

    from scipy import fft

    reach = min(int(bandwidth), n - 1) if kernel == "parzen" else n - 1
    size = fft.next_fast_len(n + reach + 1, real=True)
    weights = np.zeros(size)
    weights[: reach + 1] = _weights(kernel, np.arange(reach + 1) / bandwidth)
    window = 2 * fft.rfft(weights).real - 1
    window[1 : (size + 1) // 2] *= 2
    spectra = fft.rfft(series, size, workers=-1)
    return outer_sum(spectra.view(float), np.repeat(window / size, 2))


def _weights(kernel: str, x: np.ndarray) -> np.ndarray:
    if kernel == "parzen":
        return np.where(x <= 0.5, 1 - 6 * x**2 * (1 - x), 2 * (1 - x) ** 3)
    u = 6 * np.pi * x / 5
    series = 1 - u**2 / 10 + u**4 / 280
    return np.where(u < _SERIES_BELOW, series, 3 * (np.sin(u) / u - np.cos(u)) / u**2)
