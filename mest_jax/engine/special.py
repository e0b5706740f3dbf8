"""JAX's own functions, with derivatives that are cheaper and keep their digits in the tails."""

import math
from typing import Any

import jax
import jax.numpy as jnp

_FAR_TAIL = -30.0


@jax.custom_jvp
def logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    """JAX's own rule evaluates the logarithm in every derivative, and loses curvature by 40."""
    return jnp.logaddexp(a, b)


@logaddexp.defjvp
def _logaddexp_rule(operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    share_a, share_b = _shares(*operands)
    return logaddexp(*operands), share_a * tangents[0] + share_b * tangents[1]


@jax.custom_jvp
def _shares(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """expit(a - b) and expit(b - a), each to full relative precision, from one exponential."""
    small = jnp.exp(jnp.where(a == b, 0.0, -jnp.abs(a - b)))
    large = 1 / (1 + small)
    return jnp.where(a < b, small, 1.0) * large, jnp.where(a < b, 1.0, small) * large


@_shares.defjvp
def _shares_rule(operands: Any, tangents: Any) -> tuple[Any, Any]:
    up, down = _shares(*operands)
    slope = up * down * (tangents[0] - tangents[1])
    return (up, down), (slope, -slope)


@jax.custom_jvp
def log_ndtr(x: jax.Array) -> jax.Array:
    from jax.scipy import special

    return special.log_ndtr(x, series_order=6)


@log_ndtr.defjvp
def _log_ndtr_rule(operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return log_ndtr(*operands), _hazard(*operands)[0] * tangents[0]


@jax.custom_jvp
def _hazard(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`phi(x) / Phi(x)`, and that plus x. Far out, the second comes from its asymptotic series."""
    is_far = x < _FAR_TAIL
    near, far = jnp.where(is_far, 0.0, x), -1 / jnp.where(is_far, x, _FAR_TAIL)
    ratio = math.sqrt(2 / math.pi) * jnp.exp(-near * near / 2) / jax.lax.erfc(-near / math.sqrt(2))
    series = 0.0
    for coefficient in (-8162, 706, -74, 10, -2, 1):
        series = series * far * far + coefficient  # type: ignore[assignment]
    return jnp.where(is_far, series * far - x, ratio), jnp.where(is_far, series * far, ratio + near)


@_hazard.defjvp
def _hazard_rule(operands: Any, tangents: Any) -> tuple[Any, Any]:
    hazard, excess = _hazard(*operands)
    # Where x is infinite the hazard is 0, and so is its slope.
    slope = -jnp.where(hazard == 0, 0.0, hazard * excess)
    return (hazard, excess), (slope * tangents[0], (1 + slope) * tangents[0])
