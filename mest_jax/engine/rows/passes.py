"""The compiled loops that run a kernel over the tiles of one chunk."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs.float32 import in_float32
from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.rows.store import Chunk
from mest_jax.engine.tile import Kernel, Sums, Tile
from mest_jax.engine.tracing.program import Program


class Simulated(NamedTuple):
    """In place of a batch's counts: each member's own version of some columns, by position."""

    columns: dict[int, Value]


_Counts: TypeAlias = jax.Array | Simulated | None


def sum_chunk(
    program: Program, kernel: Kernel, consts: Sequence[Value], chunk: Chunk, *args: Value
) -> Sums:
    """The sum of a kernel over one chunk. Traceable."""
    return _over_tiles(chunk, lambda k: kernel(_tile(program, consts, chunk, k), *args))


def sum_chunk_batch(
    program: Program,
    kernel: Kernel,
    is_single: bool,
    consts: Sequence[Value],
    chunk: Chunk,
    counts: _Counts,
    args: Sequence[Value],
    shared: Sequence[Value],
) -> Sums:
    tile_rows = chunk.counts.shape[1]

    def member(k: Value, own: _Counts, *args: Value) -> Sums:
        tile = _tile(program, consts, chunk, k)
        if isinstance(own, Simulated):
            tile = replace(tile, columns=[own.columns.get(*c) for c in enumerate(tile.columns)])
        elif own is not None:
            tile = replace(tile, count=own.astype(float))
        return kernel(tile, *args, *shared)

    def on_tile(k: Value) -> Sums:
        start = chunk.place[1] + k * tile_rows
        own = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, tile_rows, 1), counts)
        members = jax.vmap(lambda *own: member(k, *own))
        return in_float32(members, own, *args) if is_single else members(own, *args)

    return _over_tiles(chunk, on_tile)


def map_chunk(
    program: Program, kernel: Kernel, consts: Sequence[Value], chunk: Chunk, *args: Value
) -> jax.Array:
    """The kernel's output in the live tiles, with rows on the last axis."""

    def on_tile(k: Value) -> Sums:
        return kernel(_tile(program, consts, chunk, k), *args)

    if len(chunk.counts) == 1:
        return on_tile(0)
    on_tile = jax.jit(on_tile)
    tile = jax.eval_shape(on_tile, chunk.place[0])

    def fill(k: Value, output: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(output, on_tile(k), k * tile.shape[-1], -1)

    empty = jnp.zeros((*tile.shape[:-1], chunk.counts.size), tile.dtype)
    return jax.lax.fori_loop(np.int64(0), chunk.place[0], fill, empty)


def _over_tiles(chunk: Chunk, on_tile: Callable[[Value], Sums]) -> Sums:
    return on_tile(0) if len(chunk.counts) == 1 else sum_over(chunk.place[0], on_tile)


def sum_over(live: Value, on_tile: Callable[[Value], Sums]) -> Sums:
    """The sum of `on_tile(k)` for k below `live`, which may be traced."""
    on_tile = jax.jit(on_tile)  # So that finding the shape and the loop share one trace.
    shapes = jax.eval_shape(on_tile, live)
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return jax.lax.fori_loop(
        np.int64(0), live, lambda k, total: jax.tree.map(jnp.add, total, on_tile(k)), zeros
    )


def _tile(program: Program, consts: Sequence[Value], chunk: Chunk, k: Value) -> Tile:
    arrays = jax.tree.map(
        lambda tiles: jax.lax.dynamic_index_in_dim(tiles, k, keepdims=False), chunk[:3]
    )
    return Tile(program, consts, *arrays)
