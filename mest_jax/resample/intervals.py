"""Bootstrap confidence intervals, defined as in R's boot package."""

from collections.abc import Callable

import numpy as np

from mest_jax.errors import InputError, listing

_METHODS = ("percentile", "basic", "normal", "bca")


def check_method(method: str) -> None:
    if method not in _METHODS:
        raise InputError(f"method must be one of {listing(_METHODS)}, not {method!r}.")


def interval(
    method: str,
    estimate: np.ndarray,
    replicates: np.ndarray,
    tail: float,
    acceleration: Callable[[], np.ndarray],
) -> np.ndarray:
    """p by 2, with `q(a)` the replicates' quantile and a = tail, 1 - tail.

    percentile: `q(a)`. basic: `2 estimate - q(1 - a)`. normal: `2 estimate - mean + z_a sd`.
    bca: `q(Phi(z0 + z / (1 - acceleration z)))`, where `z = z0 + z_a` and `Phi(z0)` is the
    share of replicates below the estimate.
    """
    from scipy.special import ndtr, ndtri

    levels = np.tile([tail, 1 - tail], (len(estimate), 1))
    if method == "normal":
        centre, spread = 2 * estimate - replicates.mean(0), replicates.std(0, ddof=1)
        return centre[:, None] + ndtri(levels) * spread[:, None]
    if tail * (len(replicates) + 1) < 1 - 1e-9:
        raise InputError(
            f"{len(replicates)} replicates are too few for a {100 - 200 * tail:g}% {method} "
            f"interval; it needs at least {int(np.ceil(1 / tail - 1 - 1e-9))}."
        )
    if method == "bca":
        # Ties, to the accuracy of a refit, count half; discrete data would otherwise skew z0.
        width = 2e-5 * replicates.std(0)
        below = (replicates < estimate - width).mean(0) + (replicates <= estimate + width).mean(0)
        bias = ndtri(np.clip(below / 2, 1e-9, 1 - 1e-9))[:, None]
        shifted = bias + ndtri(levels)
        levels = ndtr(bias + shifted / np.maximum(1 - acceleration()[:, None] * shifted, 1e-9))
    ends = quantiles(replicates, levels)
    return 2 * estimate[:, None] - ends[:, ::-1] if method == "basic" else ends


def quantiles(replicates: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Order statistics of rank `(R + 1) level`, interpolated on the normal scale."""
    from scipy.special import ndtri

    count = len(replicates)
    scores = ndtri(np.arange(1, count + 1) / (count + 1))
    columns = np.sort(replicates, axis=0).T
    return np.array([np.interp(ndtri(a), scores, c) for a, c in zip(levels, columns, strict=True)])


def acceleration(influence: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """`sum L^3 / (6 (sum L^2)^1.5)` over units; 0 where no unit has influence."""
    influence = influence / np.abs(influence).max(0)
    return np.nan_to_num(repeats @ influence**3 / (6 * (repeats @ influence**2) ** 1.5))
