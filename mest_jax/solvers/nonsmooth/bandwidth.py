"""How to smooth a kink in order to estimate the derivative of the expected score."""

from statistics import NormalDist

import numpy as np

from mest_jax.problem.sample import Sample
from mest_jax.solvers.smoothing_path import typical_size

_NORMAL = NormalDist()
# The normal kernel's standard deviation, as a share of the window's width.
_KERNEL_SHARE = 0.4
# The far side of a window over a normal sample's last rows is about this many times the near side.
_MOST_LOPSIDED = 2.5
# A row within this share of the argument's typical size is on the kink.
_NEGLIGIBLE = 1e-9


def step_between_ties(u: np.ndarray, sample: Sample, n_parameters: int, h: float) -> float:
    """The data's step at the kink, in the units of u: the share tied there, over the density.

    A fit puts one row on the kink for each parameter, and those are no ties.
    """
    masses, is_on_kink = sample.row_weights, np.abs(u) <= _NEGLIGIBLE * typical_size(u[:, None])[0]
    tied = is_on_kink.sum() if sample.counts is None else sample.counts @ is_on_kink
    if tied <= n_parameters:
        return 0.0
    return float(masses @ is_on_kink * (1 - n_parameters / tied) / _density(u, masses, h))


def _density(u: np.ndarray, masses: np.ndarray, h: float) -> float:
    return float(masses @ np.exp(-((u / h) ** 2) / 2) / (h * np.sqrt(2 * np.pi)))


def bandwidth(u: np.ndarray, sample: Sample, n_parameters: int) -> tuple[float, float]:
    """A normal kernel's bandwidth in the units of u, and a factor for the density that it gives.

    With a share t of the rows below the kink at u = 0, and z its normal quantile, take the window
    between the quantiles t - d and t + d of u, where d is Hall and Sheather's
    `n^(-1/3) 1.96^(2/3) (1.5 phi(z)^2 / (2 z^2 + 1))^(1/3)`. Ties widen it until it has a width.
    A side that takes in most of a tail is at most 2.5 times as long as the other.

    The kernel overstates the density: in a tail, and because a fit puts one row on the kink for
    each parameter. The window's share of the other rows, over its width, understates it in a
    tail. The factor gives the geometric mean of the two.
    """
    masses = sample.row_weights
    n = sample.n_obs / (1.0 if sample.weights is None else masses @ sample.weights)
    negligible = _NEGLIGIBLE * typical_size(u[:, None])[0]
    on_kink = masses @ (np.abs(u) <= negligible)
    below = float(np.clip(masses @ (u < -negligible) + on_kink / 2, 0.5 / n, 1 - 0.5 / n))
    z = _NORMAL.inv_cdf(below)
    reach = (1.96**2 * 1.5 * _NORMAL.pdf(z) ** 2 / (2 * z * z + 1) / n) ** (1 / 3)
    fitted = min(on_kink, n_parameters / n)
    weights = None if sample.weights is None and sample.counts is None else masses
    while True:
        window = np.clip(below + np.array([-1, 1]) * (reach + fitted / 2), 0, 1)
        low, high = np.quantile(u, window, weights=weights, method="inverted_cdf")
        if high - low > negligible or reach > 1:
            break
        reach *= 1.5
    # Where the window holds most of a tail, its far end is an extreme row, and may be an outlier.
    if min(-low, high) > negligible:
        is_extreme = 2 * reach + fitted > np.array([below, 1 - below])
        longest = np.where(is_extreme, _MOST_LOPSIDED * np.array([high, -low]), np.inf)
        low, high = max(low, -longest[0]), min(high, longest[1])
    h = _KERNEL_SHARE * (high - low)
    inside = masses @ ((low < u) & (u < high)) + masses @ ((u == low) | (u == high)) / 2
    by_window = max(inside - fitted, inside / 2) / (high - low)
    return float(h), float(np.sqrt(by_window / _density(u, masses, h)))
