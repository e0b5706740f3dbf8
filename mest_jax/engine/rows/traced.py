"""Rows under the caller's own transformations, where any array may be traced."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.rows.passes import sum_over
from mest_jax.engine.rows.source import RowSource
from mest_jax.engine.rows.store import chunk_shape
from mest_jax.engine.tile import Kernel, Sums, Tile
from mest_jax.engine.tracing.program import Program
from mest_jax.runtime.scope import default_device
from mest_jax.types import Array


class Inputs(NamedTuple):
    """All that the function's mean depends on besides the parameters."""

    consts: list[Value]
    columns: list[jax.Array]
    weights: jax.Array

    def tile(self, program: Program) -> Tile:
        weights = self.weights / self.weights.sum()
        return Tile(program, self.consts, self.columns, weights, jnp.ones(len(weights)))


class TracedRows(RowSource):
    """Summed in tiles that fit a cache. One tile in every `stride` stands for them all."""

    is_traced = True

    def __init__(self, program: Program, inputs: Inputs, stride: int | Array = 1) -> None:
        self.program, self.consts = program, inputs.consts
        self._all, self._stride = inputs.tile(program), stride
        width = max(program.size, program.width)
        shape = chunk_shape(self.n_rows, program.size, width, default_device())
        self._size = min(shape[1], self.n_rows)
        self.n_tiles = -(-self.n_rows // self._size)

    @property
    def n_rows(self) -> int:
        return len(self._all.count)

    n_obs = n_rows

    def sum(self, kernel: Kernel, *args: Value) -> Sums:
        size, n_used = self._size, -(-self.n_tiles // self._stride)

        def on_tile(k: jax.Array) -> Sums:
            # The last tile ends with the last row, and does not count those that it repeats.
            start = jnp.minimum(k * size, self.n_rows - size)
            arrays = (self._all.unit_weight, *self._all.columns)
            weights, *columns = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in arrays)
            count = (start + jnp.arange(size) >= k * size).astype(float)
            weights *= self.n_tiles / n_used
            return kernel(Tile(self.program, self.consts, columns, weights, count), *args)

        if self.n_tiles == 1:
            return kernel(self._all, *args)
        return sum_over(np.int64(0) + n_used, lambda k: on_tile(k * self._stride))
