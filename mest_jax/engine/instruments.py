"""Recognising moments of the form instruments times a residual."""

from typing import Any

import jax
import numpy as np

from mest_jax.engine import jaxprs
from mest_jax.engine.rows import Rows
from mest_jax.engine.tile import Tile

_CANDIDATES = 8


def find_instruments(rows: Rows, theta: np.ndarray) -> np.ndarray | None:
    """z, with rows on the last axis, if the moments are `z(row) * r(theta, row)` for a scalar r."""
    if _residual(rows.program) is None:
        return None
    some = rows.take(rows.typical_positions, (1, 64))
    at_zero, at_one, at_three = (some.by_column(_with_residual, theta, r) for r in (0.0, 1.0, 3.0))
    is_linear = not at_zero.any() and np.allclose(at_three, 3 * at_one, rtol=1e-12, atol=0)
    return rows.by_column(_with_residual, theta, 1.0) if is_linear else None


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


def _with_residual(tile: Tile, theta: jax.Array, value: jax.Array) -> jax.Array:
    residual = _residual(tile.program)

    def rule(eqn: Any, operands: list[Any]) -> list[Any]:
        outputs = zip(eqn.outvars, jaxprs.bind(eqn, operands), strict=True)
        return [value.astype(x.dtype) if v is residual else x for v, x in outputs]

    return tile.each_row(lambda *row: tile.function(theta, *row, rule=rule))
