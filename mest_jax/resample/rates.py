"""The rate at which an estimator converges, for rescaling resamples smaller than the sample."""

from collections.abc import Mapping

import numpy as np

from mest_jax.errors import InputError

# The rates that theory allows, by why the estimate is not asymptotically normal.
_POSSIBLE = {"wall": (1 / 2, 1.0), "jump": (1 / 3, 1.0)}
# Once a sharp change point is found at rate 1, the levels on either side converge as means do.
_BESIDE_A_SHARP_JUMP = (1 / 3, 1 / 2, 1.0)
_VANISHING = 1e-4  # As a share of the largest error at any size.
_UPPER_HALF = np.linspace(0.5, 0.9, 9)


def needs_estimating(cause: str | None) -> bool:
    return cause in _POSSIBLE


def other_sizes(size: int, population: int) -> set[int]:
    """The sizes of the further resamples from which a rate is estimated."""
    sizes = {max(size // 3, 2), min(2 * size, population - 1)} - {size}
    if not sizes or max(sizes) >= population:
        raise InputError(f"A sample of {population} is too small to estimate a rate. Pass rate=.")
    return sizes


def estimate(deviations: Mapping[int, np.ndarray], population: int, replace: bool) -> np.ndarray:
    """Each a in `error ~ m^-a`, from the deviations of replicates of several sizes m.

    The error's size is the mean of the upper half of its quantiles. If that vanishes at some
    size, as when nearly all resamples hold the sample's maximum, the rate is NaN.
    """
    upper = [np.nanquantile(np.abs(own), _UPPER_HALF, axis=0) for own in deviations.values()]
    factors = [[finite_population_factor(size, population, replace)] for size in deviations]
    errors = np.array([quantiles.mean(0) for quantiles in upper]) * factors
    logs = np.log(np.where(errors > _VANISHING * errors.max(0), errors, np.nan))
    sizes = np.log(list(deviations)) - np.log(list(deviations)).mean()
    return -(sizes @ logs) / (sizes @ sizes)


def nearest_possible(rates: np.ndarray, cause: str | None, of_parameters: np.ndarray) -> np.ndarray:
    """The slowest, which gives the widest interval, where a rate is NaN."""
    possible = np.array(_POSSIBLE[str(cause)])
    if cause == "jump" and (of_parameters > possible.mean()).any():
        possible = np.array(_BESIDE_A_SHARP_JUMP)
    return possible[np.abs(np.nan_to_num(rates)[:, None] - possible).argmin(1)]


def finite_population_factor(size: int, population: int, replace: bool) -> float:
    """Subsamples overlap the sample, so they stray from its estimate less than from the truth."""
    return 1.0 if replace else 1 / np.sqrt(1 - size / population)
