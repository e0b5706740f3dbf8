"""Tail probabilities of the test statistics."""

import numpy as np

_SMALLEST_WEIGHT = 1e-4
# The mixture runs past its mean by this many decay lengths, and by up to this many terms for x.
_DECAY_LENGTHS, _MOST_TERMS_FOR_X = 80, 1500
_TERMS_FOR_FFT = 3000


def chi_square_tail(x: float, k: float | np.ndarray, df: float = np.inf) -> float | np.ndarray:
    """P(chi2_k > x); with a variance estimated on `df` degrees of freedom, P(k F > x)."""
    from scipy.special import chdtrc, fdtrc

    x = max(x, 0.0)
    return chdtrc(k, x) if np.isinf(df) else fdtrc(k, df, x / k)


def weighted_chi_square_tail(x: float, weights: np.ndarray, df: float = np.inf) -> float:
    """P(sum_j weights_j Z_j^2 > x), by Ruben's mixture.

    With b the smallest weight, the sum is `b chi2_(k + 2N)`, where N is a sum of independent
    negative binomials of size 1/2 and probability `b / weights_j`. Every term is positive, so
    small probabilities keep their digits. Weights below 1e-4 of the largest are raised to that.
    """
    from scipy.signal import fftconvolve
    from scipy.special import gammaln, xlog1py

    weights = np.maximum(weights, _SMALLEST_WEIGHT * weights.max())
    chances = weights.min() / weights
    reach = np.sum(1 / chances - 1) + _DECAY_LENGTHS / chances.min()
    counts = np.arange(int(reach + min(x / weights.min(), _MOST_TERMS_FOR_X)))
    coefficients = gammaln(counts + 0.5) - gammaln(counts + 1) - gammaln(0.5)
    mixture = np.ones(1)
    for chance in chances:
        masses = np.exp(coefficients + xlog1py(counts, -chance) + np.log(chance) / 2)
        convolve = np.convolve if len(counts) < _TERMS_FOR_FFT else fftconvolve
        mixture = np.maximum(convolve(mixture, masses)[: len(counts)], 0.0)
    degrees = len(weights) + 2 * counts
    return min(float(mixture @ chi_square_tail(x / weights.min(), degrees, df)), 1.0)
