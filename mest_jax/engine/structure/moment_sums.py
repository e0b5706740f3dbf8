"""The sums that GMM needs of its moments, and the instruments in them if there are any."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs.graph import Var, replacing
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tile import Sums, Tile, outer_sum
from mest_jax.engine.tracing.program import Program

_CANDIDATES = 8
_LINEARITY_TOLERANCE = 1e-12  # Relative.


class MomentSums(NamedTuple):
    """The moments' mean and Jacobian; and with squared weights, the sums of g g', of g and of 1."""

    mean: Sums
    jacobian: Sums
    meat: Sums
    total: Sums
    total_weight: Sums

    def meat_about(self, centre: np.ndarray) -> np.ndarray:
        shift = np.outer(centre, self.total - centre * self.total_weight / 2)
        return self.meat - shift - shift.T


def sums(tile: Tile, theta: jax.Array) -> MomentSums:
    values, squares = tile.masked(tile.outputs(theta)), tile.weight * tile.unit_weight
    jacobian = tile.derivatives(tile.score, theta, jnp.eye(len(theta))).T
    return MomentSums(
        values @ tile.weight, jacobian, tile.meat(values), values @ squares, squares.sum()
    )


def instrument_products(rows: Rows, theta: np.ndarray) -> np.ndarray | None:
    """The mean of z z', if the moments are `z(row) * r(theta, row)` for a scalar r."""
    if _residual(rows.program) is None:
        return None
    some = rows.take(rows.typical_positions, (1, 64))
    at_zero, at_one, at_three = (some.by_column(_with_residual, theta, r) for r in (0.0, 1.0, 3.0))
    is_linear = not at_zero.any() and np.allclose(at_three, 3 * at_one, _LINEARITY_TOLERANCE, 0)
    return rows.sum(_instrument_products, theta) if is_linear else None


def row_instruments(tile: Tile, theta: jax.Array) -> jax.Array:
    """z in each row, for moments in which `instrument_products` finds it."""
    return _with_residual(tile, theta, jnp.ones(()))


def _instrument_products(tile: Tile, theta: jax.Array) -> jax.Array:
    z = tile.masked(row_instruments(tile, theta))
    return outer_sum(z, tile.weight)


def _residual(program: Program) -> Var | None:
    """The last scalar through which all dependence on the parameters passes."""
    graph = program.graph
    theta = graph.inputs[program.n_consts]
    varying = graph.dependents([theta])
    scalars = [v for op in graph.ops for v in op.outputs if v in varying and not v.shape]
    for candidate in scalars[::-1][: _CANDIDATES + 2 * program.outputs]:
        if graph.outputs[0] not in graph.dependents([theta], blocked=candidate):
            return candidate
    return None


def _with_residual(tile: Tile, theta: jax.Array, value: jax.Array) -> jax.Array:
    residual = _residual(tile.program)
    assert residual is not None
    rule = replacing({residual: value.astype(residual.dtype)})
    return tile.each_row(lambda *row: tile.function(theta, *row, rule=rule))
