"""Log densities that keep their digits at extremes, and have no branch on a parameter.

A log density is often a small difference of huge terms, such as `y log(mu)` and `log(y!)`. Written
as its value at `mu = y` less half a deviance, every term is as small as the result.
"""

import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# Up to here, the plain and faster form of a log density loses less than 1e-9.
MODERATE = 1e5
_LARGE_COUNT = 100  # From here, Stirling's series replaces log(y!).
_BLEND = 1e-16  # The t^8 at which a series and the direct formula have equal weight.

_SHIFT = 8
# Stirling's series in the odd powers of 1 / x, and rearranged into the powers of 1 / (1 + x).
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_REARRANGED = [sum(c * math.comb(k, 2 * j) for j, c in enumerate(_STIRLING)) for k in range(7)]

_Numbers = TypeVar("_Numbers", np.ndarray, jax.Array)
Elementwise: TypeAlias = Callable[[jax.Array], jax.Array]


def softplus(x: jax.Array) -> jax.Array:
    return jnp.logaddexp(0.0, x)


def log_expit(x: jax.Array) -> jax.Array:
    return -softplus(-x)


def log_normal_density(z: jax.Array) -> jax.Array:
    return -(z**2) / 2 - LOG_ROOT_TWO_PI


def log_factorial(y: np.ndarray) -> np.ndarray:
    """Of whole numbers in the data: once, and not in every pass over the rows."""
    from scipy.special import gammaln

    if (largest := y.max()) < len(y):
        return gammaln(np.arange(largest + 1) + 1)[y.astype(np.intp)]
    return gammaln(y + 1)


def saturated(y: np.ndarray) -> np.ndarray:
    """The Poisson log probability of each count in the data at its own mean."""
    if (largest := y.max()) + 1 < len(y):
        return saturated(np.arange(largest + 1))[y.astype(np.intp)]
    small, large = np.minimum(y, _LARGE_COUNT), np.maximum(y, _LARGE_COUNT)
    error = _stirling_series(large)
    direct = small * np.log(np.maximum(small, 1)) - small - log_factorial(small)
    return np.where(y < _LARGE_COUNT, direct, -np.log(large) / 2 - LOG_ROOT_TWO_PI - error)


def poisson_kernel(y: jax.Array, eta: jax.Array) -> jax.Array:
    """The Poisson log probability of mean exp(eta), plus log(y!)."""
    return y * eta - jnp.exp(eta)


def poisson_excess(y: jax.Array, eta: jax.Array) -> jax.Array:
    """The same less `saturated(y)`."""
    size = jnp.where(y > 0, y, 1.0)
    return -jnp.where(y > 0, size * _exp_remainder(eta - jnp.log(size)), jnp.exp(eta))


def negative_binomial_kernel(y: jax.Array, eta: jax.Array, log_theta: jax.Array) -> jax.Array:
    """The plain form for the variance `mu + mu^2 / theta`, plus log(y!), for moderate y and theta.

    The recurrence of the gamma function moves theta to where Stirling's series is exact.
    """
    theta = jnp.exp(log_theta)
    shifted = theta + _SHIFT
    steps = math.prod(1 + y * (1 / (theta + k)) for k in range(_SHIFT))
    leading = (shifted + y - 0.5) * jnp.log1p(y / shifted) - y + y * jnp.log1p(_SHIFT / theta)
    rising = leading + _stirling_series(shifted + y) - _stirling_series(shifted) - jnp.log(steps)
    return rising + y * eta - (y + theta) * softplus(eta - log_theta)


def negative_binomial_excess(y: jax.Array, eta: jax.Array, log_theta: jax.Array) -> jax.Array:
    """The log probability less `saturated(y)`, for any y and theta.

    Half the deviance is `y h(a) + theta h(b)`, where `h(t) = t - log(1 + t)`,
    `b = (y - mu) / (mu + theta)` and `a = -b theta / y`. Each term that involves theta fades like
    1 / theta with all its digits, so the slope in `log_theta` keeps its sign however large that is.
    """
    theta, inverse, mu = jnp.exp(log_theta), jnp.exp(-log_theta), jnp.exp(eta)
    p = 1 / (1 + mu * inverse)
    error, one_plus_b = p * (mu - y), p * (1 + y * inverse)
    # log(1 + a), which log1p would lose near a = -1, and log near a = 0.
    size, other = (jnp.where(y > 0, x, 1.0) for x in (y, mu * one_plus_b))
    log_ratio = jnp.arcsinh(error * (0.5 / size + 0.5 / other))
    deviance = error - y * log_ratio + theta * _log_remainder(-error * inverse, one_plus_b)
    spread = _stirling_error(y + theta) - _stirling_error(theta) - jnp.log1p(y * inverse) / 2
    return spread - deviance


def gamma_log_density(y: jax.Array, eta: jax.Array, log_shape: jax.Array) -> jax.Array:
    """Of mean exp(eta)."""
    shape, log_y = jnp.exp(log_shape), jnp.log(y)
    constant = log_shape / 2 - LOG_ROOT_TWO_PI - _stirling_error(shape)
    return constant - log_y - shape * _exp_remainder(log_y - eta)


def beta_log_density(
    y: jax.Array, eta: jax.Array, log_precision: jax.Array, is_moderate: bool
) -> jax.Array:
    """Of mean expit(eta). The plain form serves if the precision `is_moderate`."""
    logs, log_means = (jnp.log(y), jnp.log1p(-y)), (log_expit(eta), log_expit(-eta))
    precision, shapes = jnp.exp(log_precision), [jnp.exp(log_precision + x) for x in log_means]
    sides = list(zip(shapes, logs, log_means, strict=True))
    if is_moderate:
        return gammaln(precision) + sum((a - 1) * log_y - gammaln(a) for a, log_y, _ in sides)
    constant = log_precision / 2 - LOG_ROOT_TWO_PI + _stirling_error(precision)
    return constant + sum(
        log_mu / 2 - log_y - _stirling_error(a) - a * _exp_remainder(log_y - log_mu)
        for a, log_y, log_mu in sides
    )


def _exp_remainder(s: jax.Array) -> jax.Array:
    return jnp.expm1(s) - s


def _log_remainder(t: jax.Array, one_plus_t: jax.Array) -> jax.Array:
    """`t - log(1 + t)`. The logarithm is twice the inverse tanh of r."""
    r = t / (2 + t)
    square = r * r
    series = r * (t - square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))
    return _blended(series, t - jnp.log(one_plus_t), r)


def _stirling_series(x: _Numbers) -> _Numbers:
    inverse = 1 / x
    square = inverse * inverse
    total = _STIRLING[-1] * square + _STIRLING[-2]
    for coefficient in _STIRLING[-3::-1]:
        total = total * square + coefficient
    return total * inverse


def _stirling_error(x: jax.Array) -> jax.Array:
    """`lgamma(x)` less `(x - 1/2) log(x) - x + log(2 pi) / 2`."""
    t = 1 / (1 + x)
    series = _REARRANGED[-1] * t
    for coefficient in _REARRANGED[-2::-1]:
        series = (series + coefficient) * t
    return _blended(series, gammaln(x) - (x - 0.5) * jnp.log(x) + x - LOG_ROOT_TWO_PI, t)


def _blended(series: jax.Array, direct: jax.Array, t: jax.Array) -> jax.Array:
    """A series whose error is of order t^8, or beyond t = 0.01 the formula that cancels near 0.

    The weight is smooth, and leaves at most 1e-16 of the series' error.
    """
    power = t**8
    return series + power / (power + _BLEND) * (direct - series)
