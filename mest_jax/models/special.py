"""Log densities that keep their accuracy in the tails, and have no branch on a parameter."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_SHIFT = 8
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def softplus(x: Any) -> Any:
    return jnp.logaddexp(0.0, x)


def log_expit(x: Any) -> Any:
    return -softplus(-x)


def log_normal_density(z: Any) -> Any:
    return -(z**2) / 2 - LOG_ROOT_TWO_PI


def is_whole(values: np.ndarray) -> np.ndarray:
    return np.asarray(values == np.floor(values))


def log_factorial(y: np.ndarray) -> np.ndarray:
    """Of whole numbers in the data: once, and not in every pass over the rows."""
    from scipy.special import gammaln

    if (largest := y.max()) < len(y):
        return gammaln(np.arange(largest + 1) + 1)[y.astype(np.intp)]
    return gammaln(y + 1)


def poisson_kernel(y: Any, eta: Any) -> Any:
    """The Poisson log probability of mean exp(eta), plus log(y!)."""
    return y * eta - jnp.exp(eta)


def negative_binomial_kernel(y: Any, eta: Any, log_theta: Any) -> Any:
    """The same for variance `mu + mu^2 / theta`. It tends smoothly to Poisson's as theta grows."""
    theta = jnp.exp(log_theta)
    return _log_rising(y, theta) + y * eta - (y + theta) * softplus(eta - log_theta)


def _log_rising(y: Any, theta: Any) -> Any:
    """`lgamma(theta + y) - lgamma(theta) - y log(theta)`, whose terms cancel for large theta.

    The recurrence of the gamma function moves theta to where Stirling's series is exact.
    """
    shifted = theta + _SHIFT
    steps = math.prod(1 + y * (1 / (theta + k)) for k in range(_SHIFT))
    leading = (shifted + y - 0.5) * jnp.log1p(y / shifted) - y + y * jnp.log1p(_SHIFT / theta)
    return leading + _stirling(shifted + y) - _stirling(shifted) - jnp.log(steps)


def _stirling(x: Any) -> Any:
    inverse, total = 1 / x, _STIRLING[-1]
    square = inverse * inverse
    for coefficient in _STIRLING[-2::-1]:
        total = total * square + coefficient
    return total * inverse
