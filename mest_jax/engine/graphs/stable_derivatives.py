"""JAX's own functions, with derivatives that are cheaper and keep their digits in the tails."""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
from numpy.polynomial import Polynomial

_Arrays = tuple[jax.Array, ...]
_Pair = tuple[jax.Array, jax.Array]

# Beyond these, the logarithm of the normal distribution function comes from a series.
_FAR_TAIL, _UPPER_TAIL = -30.0, 3
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_RECURRENCE_STEPS = 10
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@jax.custom_jvp
def logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    """JAX's own rule evaluates the logarithm in every derivative, and loses curvature by 40."""
    return jnp.maximum(a, b) + jnp.log1p(_smaller_over_larger(a, b))


@logaddexp.defjvp
def _logaddexp_rule(operands: _Arrays, tangents: _Arrays) -> _Pair:
    share_a, share_b = _shares(*operands)
    return logaddexp(*operands), share_a * tangents[0] + share_b * tangents[1]


@jax.custom_jvp
def _shares(a: jax.Array, b: jax.Array) -> _Pair:
    """expit(a - b) and expit(b - a), each to full relative precision, from one exponential."""
    small = _smaller_over_larger(a, b)
    large = 1 / (1 + small)
    return jnp.where(a < b, small, 1.0) * large, jnp.where(a < b, 1.0, small) * large


@_shares.defjvp
def _shares_rule(operands: _Arrays, tangents: _Arrays) -> tuple[_Pair, _Pair]:
    up, down = _shares(*operands)
    slope = up * down * (tangents[0] - tangents[1])
    return (up, down), (slope, -slope)


@jax.custom_jvp
def log_ndtr(x: jax.Array) -> jax.Array:
    tail, (hazard, _) = _tail(x), _hazard(x)
    is_far, probability = x < _FAR_TAIL, jnp.where(x > 0, 1 - tail, tail)
    # One logarithm serves all three ranges; it is most of the cost.
    log = jnp.log(jnp.where(is_far, _ROOT_TWO_PI * hazard, probability))
    near_one = -tail * _polynomial([1 / k for k in range(6, 0, -1)], tail)
    return jnp.where(is_far, -x * x / 2 - log, jnp.where(x > _UPPER_TAIL, near_one, log))


@log_ndtr.defjvp
def _log_ndtr_rule(operands: _Arrays, tangents: _Arrays) -> _Pair:
    return log_ndtr(*operands), _hazard(*operands)[0] * tangents[0]


@jax.custom_jvp
def _hazard(x: jax.Array) -> _Pair:
    """`phi(x) / Phi(x)`, and that plus x. Far out, the second comes from its asymptotic series."""
    is_far = x < _FAR_TAIL
    near, far, tail = jnp.where(is_far, 0.0, x), -1 / jnp.where(is_far, x, _FAR_TAIL), _tail(x)
    ratio = jnp.exp(-near * near / 2) / (_ROOT_TWO_PI * jnp.where(x > 0, 1 - tail, tail))
    excess = far * _polynomial([-8162, 706, -74, 10, -2, 1], far * far)
    return jnp.where(is_far, excess - x, ratio), jnp.where(is_far, excess, ratio + near)


@_hazard.defjvp
def _hazard_rule(operands: _Arrays, tangents: _Arrays) -> tuple[_Pair, _Pair]:
    hazard, excess = _hazard(*operands)
    # Where x is infinite the hazard is 0, and so is its slope.
    slope = -jnp.where(hazard == 0, 0.0, hazard * excess)
    return (hazard, excess), (slope * tangents[0], (1 + slope) * tangents[0])


@jax.custom_jvp
def lgamma(x: jax.Array) -> jax.Array:
    return jax.lax.lgamma(x)


@lgamma.defjvp
def _lgamma_rule(operands: _Arrays, tangents: _Arrays) -> _Pair:
    return lgamma(*operands), polygamma(0, *operands) * tangents[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def polygamma(order: int, x: jax.Array) -> jax.Array:
    """By reflection of negative x, recurrence past 10, and there the asymptotic series."""
    is_reflected, factorial = x < 0, math.factorial
    positive = jnp.where(is_reflected, 1 - x, x)
    near = sum((1 / (positive + k)) ** (order + 1) for k in range(_RECURRENCE_STEPS))
    inverse = 1 / (positive + _RECURRENCE_STEPS)
    series = [
        number * factorial(2 * k + order - 1) / factorial(2 * k)
        for k, number in enumerate(_BERNOULLI, 1)
    ]
    far = inverse * (factorial(order) / 2 + inverse * _polynomial(series[::-1], inverse**2))
    leading = factorial(order - 1) if order else jnp.log(inverse)
    size = factorial(order) * near + inverse**order * (leading + far)
    return jnp.where(is_reflected, -size - _cot_derivative(order, x), (-1) ** (order + 1) * size)


@polygamma.defjvp
def _polygamma_rule(order: int, operands: _Arrays, tangents: _Arrays) -> _Pair:
    return polygamma(order, *operands), polygamma(order + 1, *operands) * tangents[0]


def _cot_derivative(order: int, x: jax.Array) -> jax.Array:
    """Of `pi cot(pi x)`. Series for the sine and cosine vectorise, where XLA's own do not."""
    angle = math.pi * (x - jnp.round(x))
    sine, cosine = (
        _polynomial([(-1) ** k / math.factorial(2 * k + odd) for k in range(11, -1, -1)], angle**2)
        for odd in (1, 0)
    )
    in_cot = Polynomial([0, math.pi])
    for _ in range(order):
        in_cot = -math.pi * Polynomial([1, 0, 1]) * in_cot.deriv()
    return _polynomial(in_cot.coef[::-1].tolist(), cosine / (angle * sine))


def _smaller_over_larger(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.exp(jnp.where(a == b, 0.0, -jnp.abs(a - b)))


def _tail(x: jax.Array) -> jax.Array:
    return jax.lax.erfc(jnp.abs(x) / math.sqrt(2)) / 2


def _polynomial(coefficients: list[float], x: jax.Array) -> jax.Array:
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients)  # type: ignore[arg-type,return-value]
