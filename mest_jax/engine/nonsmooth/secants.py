"""A function's real changes between points, to set beside its derivatives or in their place."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing import compose
from mest_jax.engine.tracing.program import Program


def slope_and_change(
    tile: Tile, theta: jax.Array, move: jax.Array
) -> tuple[kernels.FirstOrder, jax.Array]:
    """`kernels.first_order`, and autodiff's derivative of the score along `move`."""
    slope, change = jax.jvp(lambda t: kernels.first_order(tile, t), (theta,), (move,))
    return slope, change.score


def score_moments(tile: Tile, theta: jax.Array, left: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums of the squares and fourth powers of the observations' shares of `left @ score`."""
    squares = (tile.masked(tile.projected_scores(theta, left)) * tile.unit_weight) ** 2
    return squares @ tile.count, squares**2 @ tile.count


def linearised(rows: Rows, origin: np.ndarray, moves: np.ndarray, dual: np.ndarray) -> Rows:
    """The same rows, with each one's psi replaced by its secant through `origin +- moves[k]`.

    `dual @ (theta - origin)` says how much of each move leads to theta. An objective becomes the
    quadratic whose Hessian is the symmetric part of the secant.
    """
    return rows.under(rows.program.derived(_build), [*rows.consts, origin, moves, dual])


def _build(program: Program) -> Program:
    def function(
        consts: Sequence[Value], window: Sequence[Value], theta: jax.Array, row: Sequence[Value]
    ) -> jax.Array:
        def output(t: jax.Array) -> jax.Array:
            return program.graph.run([*consts, t, *row])[0]

        origin, moves, dual = window
        psi = jax.jacfwd(output) if program.is_objective else output
        above, below = (jax.vmap(psi)(origin + side * moves) for side in (1, -1))
        change = (dual @ (theta - origin)) @ (above - below) / 2
        if not program.is_objective:
            return psi(origin) + change
        return output(origin) + jnp.dot(theta - origin, psi(origin) + change / 2)

    square = np.zeros((program.size,) * 2)
    window = [square[0], square, square]
    return compose.build(
        function, [program.const_shapes, window], program.size, [program.row_shapes]
    )
