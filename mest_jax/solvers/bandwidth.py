"""How widely to smooth a kink in order to estimate the derivative of the expected score."""

from statistics import NormalDist

import numpy as np

from mest_jax.problem.sample import Sample

_NORMAL = NormalDist()
# The normal kernel's standard deviation, as a share of the window's width. A uniform kernel of
# equal variance would give 0.29; the wider one offsets the rows that a fit puts on the kink.
_KERNEL_SHARE = 0.4


def bandwidth(u: np.ndarray, sample: Sample) -> float:
    """A bandwidth in the units of u, from the quantiles of u around its kink at 0.

    With a share t of the rows below the kink and z its normal quantile, the window runs between
    the quantiles t - d and t + d, where d is Hall and Sheather's
    `n^(-1/3) 1.96^(2/3) (1.5 phi(z)^2 / (2 z^2 + 1))^(1/3)`. Ties widen it until it has a width.
    """
    weights = np.ones(len(u))
    for factor in (sample.weights, sample.counts):
        weights = weights if factor is None else weights * factor
    order = np.argsort(u)
    values, weights = u[order], weights[order] / weights.sum()
    ends = np.cumsum(weights)
    n = (
        sample.n_obs
        if sample.weights is None
        else 1 / np.sum(weights * sample.weights[order]) * sample.n_obs
    )
    on_kink = np.abs(values) <= 1e-9 * np.abs(values).mean()
    below = weights[(values < 0) & ~on_kink].sum() + weights[on_kink].sum() / 2
    below = float(np.clip(below, 0.5 / n, 1 - 0.5 / n))
    z = _NORMAL.inv_cdf(below)
    reach = (1.96**2 * 1.5 * _NORMAL.pdf(z) ** 2 / (2 * z * z + 1) / n) ** (1 / 3)
    while True:
        window = np.clip([below - reach, below + reach], 0, 1)
        low, high = values[np.minimum(np.searchsorted(ends, window), len(values) - 1)]
        if high - low > 1e-9 * np.abs(values).mean() or reach > 1:
            return _KERNEL_SHARE * float(high - low)
        reach *= 1.5
