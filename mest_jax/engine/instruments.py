"""Recognising moments of the form instruments times a residual."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs
from mest_jax.engine.rows import Rows
from mest_jax.engine.tile import Tile

_CANDIDATES = 8


def find_instruments(rows: Rows, theta: np.ndarray) -> np.ndarray | None:
    """z, with rows on the last axis, if the moments are `z(row) * r(theta, row)` for a scalar r."""
    if _residual(rows.program) is None:
        return None
    at_zero, at_one, at_three = rows.by_column(_with_residuals, theta)
    is_linear = not at_zero.any() and np.allclose(at_three, 3 * at_one, rtol=1e-12, atol=0)
    return at_one if is_linear else None


def _residual(program: Any) -> Any:
    """The last scalar through which all dependence on the parameters passes."""
    jaxpr = program.closed.jaxpr
    theta = jaxpr.invars[program.n_consts]
    varying = jaxprs.dependents(jaxpr, [theta])
    scalars = [v for eqn in jaxpr.eqns for v in eqn.outvars if v in varying and not v.aval.shape]
    for candidate in scalars[::-1][: _CANDIDATES + 2 * program.outputs]:
        if jaxpr.outvars[0] not in jaxprs.dependents(jaxpr, [theta], blocked=candidate):
            return candidate
    return None


def _with_residuals(tile: Tile, theta: jax.Array) -> jax.Array:
    residual = _residual(tile.program)

    def moments(value: jax.Array) -> jax.Array:
        def rule(eqn: Any, operands: list[Any]) -> list[Any]:
            outputs = zip(eqn.outvars, jaxprs.bind(eqn, operands), strict=True)
            return [value.astype(x.dtype) if v is residual else x for v, x in outputs]

        return tile.each_row(lambda *row: tile.function(theta, *row, rule=rule))

    return jax.vmap(moments)(jnp.array([0.0, 1.0, 3.0]))
