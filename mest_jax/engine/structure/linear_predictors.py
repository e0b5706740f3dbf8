"""Objectives that see the parameters only through a few linear indexes, such as `x @ beta`.

With f = h(eta, row) and Z the slopes of eta, a row's score is `Z' h'` and its Hessian `Z' h'' Z`.
Z is the same for every member of a batch, so their sums are one matrix product.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs.graph import LINEAR, Var, among, replacing
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing.program import Program

_SCALINGS = {"mul", "dot_general"}
_MAX_INDEXES = 3
_MAX_TABLE_ENTRIES = 2**21


def find_indexes(program: Program) -> list[Var] | None:
    """The last variables that are affine in the parameters, if they are few."""
    graph = program.graph
    theta = graph.inputs[program.n_consts]
    varying, affine, exits = graph.dependents([theta]), {theta}, set()
    for op in graph.ops:
        name, moving = op.name, among(op.inputs, varying)
        is_scaling = name in _SCALINGS or (name == "div" and moving == [op.inputs[0]])
        is_linear = name in LINEAR or name == "reduce_sum" or (is_scaling and len(moving) == 1)
        if moving and is_linear and affine.issuperset(moving):
            affine.update(op.outputs)
        else:
            exits.update(affine.intersection(moving))
    exits.update(among(graph.outputs, affine))
    # An exit that follows from the others alone, as `y * eta` does from eta, is part of h.
    indexes, unexplained = [], {theta}
    for op in graph.ops:
        if among(op.inputs, unexplained):
            indexes += [v for v in op.outputs if v in exits]
            unexplained.update(v for v in op.outputs if v in affine and v not in exits)
    count = sum(v.size for v in indexes)
    return indexes if theta not in exits and 0 < count <= _MAX_INDEXES else None


def indexes_of(program: Program) -> list[Var] | None:
    """`find_indexes`, for the programs that may be differentiated through them."""
    is_allowed = program.is_objective and not program.forward_mode
    return program.derived(find_indexes) if is_allowed else None


def has_one_index(program: Program) -> bool:
    return sum(v.size for v in indexes_of(program) or ()) == 1


def etas(tile: Tile, theta: jax.Array, *row: jax.Array) -> jax.Array:
    """One row's indexes."""
    inputs, wanted = [*tile.consts, theta, *row], indexes_of(tile.program)
    values = tile.program.graph.run(inputs, wanted=wanted)
    return jnp.concatenate([value.ravel() for value in values])


def outer_derivatives(tile: Tile, theta: jax.Array, *row: jax.Array) -> tuple[jax.Array, jax.Array]:
    """h' and h'' for one row."""
    indexes = tile.program.derived(find_indexes)
    ends = np.cumsum([v.size for v in indexes])

    def h(eta: jax.Array) -> jax.Array:
        given = {
            v: x.reshape(v.shape) for v, x in zip(indexes, jnp.split(eta, ends[:-1]), strict=True)
        }
        return tile.function(theta, *row, rule=replacing(given))

    eta = etas(tile, theta, *row)
    return jax.jacfwd(h)(eta), jax.jacfwd(jax.jacfwd(h))(eta)


def triangle(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix stands in its upper triangle, read row by row."""
    entry, upper = np.zeros((size, size), np.int64), np.triu_indices(size)
    entry[upper] = entry.T[upper] = np.arange(len(upper[0]))
    return entry


def slopes(tile: Tile, directions: jax.Array) -> jax.Array:
    """Z along each row of `directions`: directions by indexes by rows."""

    def all_etas(theta: jax.Array) -> jax.Array:
        return tile.each_row(lambda *row: etas(tile, theta, *row))

    return tile.derivatives(all_etas, jnp.zeros(tile.program.size), directions)


def sandwich(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`kernels.sandwich`, for a batch whose members share the frame and the data."""
    if not _can_tabulate(tile, len(left)):
        return kernels.sandwich(tile, theta, left, right)
    slope, bending = tile.each_row(partial(outer_derivatives, tile, theta))
    squares = slope[:, None] * slope * tile.unit_weight
    table, entry = _products(slopes(tile, left)), triangle(len(left))
    jacobian, meat = (((own * tile.weight).ravel() @ table)[entry] for own in (bending, squares))
    return jacobian, meat


def jacobian(tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """The first of `sandwich`; the compiler drops the other."""
    return sandwich(tile, theta, left, right)[0]


def jacobian_derivatives(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array, directions: jax.Array
) -> jax.Array:
    """`kernels.jacobian_derivatives`, with one matrix product for all the directions."""
    if not _can_tabulate(tile, len(left)):
        return kernels.jacobian_derivatives(tile, theta, left, right, directions)
    return tile.derivatives(lambda t: jacobian(tile, t, left, right), theta, directions)


def row_leveraged_scores(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array, power: jax.Array
) -> jax.Array:
    """`kernels.row_leveraged_scores` for a power of 1/2 or 1. One index gives a closed form."""
    if not has_one_index(tile.program):
        return kernels.row_leveraged_scores(tile, theta, left, right, power)
    slope, bending = tile.each_row(partial(outer_derivatives, tile, theta))
    framed = slopes(tile, left)[:, 0]
    rest = 1 - bending[0, 0] * tile.unit_weight * (jnp.ones(len(left)) @ framed**2)
    adjusted = slope[0] / jnp.where(power == 1, rest, jnp.sqrt(rest))
    return framed * jnp.where(jnp.abs(1 - rest) > kernels.MAX_SERIES_LEVERAGE, jnp.nan, adjusted)


def _can_tabulate(tile: Tile, size: int) -> bool:
    return indexes_of(tile.program) is not None and size**2 * len(tile.count) <= _MAX_TABLE_ENTRIES


def _products(slopes: jax.Array) -> jax.Array:
    """For each pair of indexes and each row, the upper triangle of the slopes' outer product."""
    (i, j), slopes = np.triu_indices(len(slopes)), slopes.transpose(1, 2, 0)
    products = slopes[:, None, :, i] * slopes[..., j]
    return jax.lax.optimization_barrier(products.reshape(-1, len(i)))
