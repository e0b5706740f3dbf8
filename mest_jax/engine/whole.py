"""The function on all rows at once, under the caller's own transformations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import faults, lookups, smoothness
from mest_jax.engine.passes import Kernel, sum_over
from mest_jax.engine.program import Program
from mest_jax.engine.runtime import default_device
from mest_jax.engine.store import chunk_shape
from mest_jax.engine.tile import Tile


class Inputs(NamedTuple):
    """All that the function's mean depends on besides the parameters. Any may be traced."""

    consts: list[Any]
    columns: list[Any]
    weights: Any

    def tile(self, program: Program) -> Tile:
        weights = self.weights / self.weights.sum()
        return Tile(program, self.consts, self.columns, weights, jnp.ones(len(weights)))

    def tile_rows(self, program: Program) -> int:
        n_rows, width = len(self.weights), max(program.size, program.width)
        return min(chunk_shape(n_rows, program.size, width, default_device())[1], n_rows)

    def summer(self, program: Program, stride: Any = 1) -> Callable[..., Any]:
        """Like `Rows.sum`, in tiles that fit a cache. One in every `stride` stands for them all."""
        whole, n_rows, size = self.tile(program), len(self.weights), self.tile_rows(program)
        n_tiles = -(-n_rows // size)
        n_used = -(-n_tiles // stride)

        def add_up(kernel: Kernel, *args: Any) -> Any:
            def on_tile(k: Any) -> Any:
                # The last tile ends with the last row, and does not count those that it repeats.
                start = jnp.minimum(k * size, n_rows - size)
                arrays = (whole.unit_weight, *self.columns)
                weights, *columns = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in arrays)
                count = (start + jnp.arange(size) >= k * size).astype(float)
                weights *= n_tiles / n_used
                return kernel(Tile(program, self.consts, columns, weights, count), *args)

            if size == n_rows:
                return kernel(whole, *args)
            return sum_over(np.int64(0) + n_used, lambda k: on_tile(k * stride))

        return add_up


def is_sound(tile: Tile, theta: jax.Array) -> jax.Array:
    """Whether the rows pass the checks that `fit` makes of values, which a trace cannot raise."""
    holds = [(tile.unit_weight >= 0).all(), *(~jnp.isnan(c).any() for c in tile.columns)]
    if tile.program.primitives & lookups.PRIMITIVES:
        holds.append(~faults.row_reads_out_of_range(tile, theta).any())
    if tile.program.switches.count:
        holds.append(smoothness.is_smooth(smoothness.census(tile, theta)))
    return jnp.stack(holds).all()
