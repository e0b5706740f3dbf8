"""The rate at which an estimator converges, for rescaling resamples smaller than the sample."""

from collections.abc import Mapping

import numpy as np

# The rates that theory allows, by why the estimate is not asymptotically normal.
_POSSIBLE = {"wall": (1 / 2, 1.0), "jump": (1 / 3, 1.0)}


def needs_estimating(cause: str | None) -> bool:
    return cause in _POSSIBLE


def estimate(deviations: Mapping[int, np.ndarray], population: int, replace: bool) -> np.ndarray:
    """Each a in `error ~ m^-a`, from the deviations of replicates of several sizes m.

    The error's size is the mean of its logarithm over the upper half of its quantiles.
    """
    logs = []
    for size, values in deviations.items():
        typical = np.nanquantile(np.abs(values), np.linspace(0.5, 0.9, 9), axis=0)
        logs.append(np.log(typical * finite_population_factor(size, population, replace)).mean(0))
    sizes = np.log(list(deviations)) - np.log(list(deviations)).mean()
    return -(sizes @ np.array(logs)) / (sizes @ sizes)


def nearest_possible(rates: np.ndarray, cause: str | None) -> np.ndarray:
    slow, fast = _POSSIBLE[str(cause)]
    return np.where(rates > (slow + fast) / 2, fast, slow)


def finite_population_factor(size: int, population: int, replace: bool) -> float:
    """Subsamples overlap the sample, so they stray from its estimate less than from the truth."""
    return 1.0 if replace else 1 / np.sqrt(1 - size / population)
