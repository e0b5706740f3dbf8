"""The data on a device, and the one loop that runs a kernel over them.

Rows are cut into tiles, which a compiled loop walks through, and tiles are grouped into chunks,
which threads share out. Sizes come from a short ladder, so that a similar n reuses the same
compiled code. Padding repeats a real row with count zero, because zero times NaN is NaN.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.program import Program
from mest_jax.engine.runtime import in_parallel
from mest_jax.engine.tile import Tile
from mest_jax.problem.sample import Sample

Kernel = Callable[..., Any]

# XLA's CPU backend uses host memory in place when it starts on such a boundary.
_ALIGNMENT = 64
_TABLE_CHUNK_SIZE = 2**20


class Chunk(NamedTuple):
    """Arrays with leading axes (tiles, rows in a tile).

    Attributes:
        place: How many of the tiles hold rows, and the number of the first row.
    """

    columns: tuple[jax.Array, ...]
    unit_weight: jax.Array
    counts: jax.Array
    place: jax.Array


class Rows:
    """A private copy of the data, bound to a program and its constants.

    Args:
        select: The rows of `columns` to copy; by default, all.
    """

    def __init__(
        self,
        program: Program,
        consts: Sequence[Any],
        columns: Sequence[np.ndarray],
        sample: Sample,
        device: Any,
        shape: tuple[int, int] | None = None,
        select: np.ndarray | None = None,
    ) -> None:
        self.program = program
        self.consts = jax.device_put(list(consts), device)
        self.sample = sample
        self.device = device
        widths = [math.prod(column.shape[1:]) for column in columns]
        self.shape = shape or _chunk_shape(
            sample.n_rows, max(program.size, program.width, sum(widths)), device
        )
        self._chunk_rows = math.prod(self.shape)
        # One allocation for each column, which lets the system use huge pages.
        self._columns = [
            _aligned((len(self._starts()) * self._chunk_rows, *shape.shape), shape.dtype)
            for shape in program.row_shapes
        ]
        upload = partial(self._upload, columns, select, sample.n_obs)
        self.chunks = list(in_parallel(upload, self._starts(), device))

    @property
    def padded_rows(self) -> int:
        """The rows in all live tiles."""
        return -(-self.sample.n_rows // self.shape[1]) * self.shape[1]

    def under(self, program: Program, consts: Sequence[Any]) -> "Rows":
        """The same rows, bound to another function of them."""
        twin = copy.copy(self)
        twin.program, twin.consts = program, list(consts)
        return twin

    def carefully(self) -> "Rows":
        """The same rows, differentiated the slow and safe way. See `Program.careful`."""
        return self.under(self.program.carefully, self.consts)

    def in_one_chunk(self) -> "Rows":
        """The same rows in a form that one compiled program can loop over many times."""
        if len(self.chunks) == 1:
            return self
        shape = (self.shape[0] * _power_of_two(len(self.chunks)), self.shape[1])
        return self.take(np.arange(self.sample.n_rows), shape)

    def take(self, rows: np.ndarray, shape: tuple[int, int] | None = None) -> "Rows":
        """Some of the rows, in increasing order, as a sample of their own."""
        sample = self.sample.take(rows)
        return Rows(self.program, self.consts, self._columns, sample, self.device, shape, rows)

    def subsample(self, size: int, shape: tuple[int, int] | None = None) -> "Rows":
        """One row at random from each of `size` runs: spread out, whatever the order or period."""
        edges = np.linspace(0, self.sample.n_rows, size + 1).astype(np.int64)
        return self.take(np.random.default_rng(0).integers(edges[:-1], edges[1:]), shape)

    def clustered_by(self, clusters: np.ndarray | None) -> "Rows":
        twin = copy.copy(self)
        twin.sample = replace(self.sample, clusters=clusters, more_ways=())
        return twin

    @property
    def columns(self) -> list[np.ndarray]:
        return [column[: self.sample.n_rows] for column in self._columns]

    @property
    def typical_positions(self) -> np.ndarray:
        return np.unique(np.linspace(0, self.sample.n_rows - 1, 64).astype(np.int64))

    def typical_rows(self) -> np.ndarray:
        """A few dozen rows from all over the data, each as one vector."""
        chosen = self.typical_positions
        columns = [column[chosen].reshape(len(chosen), -1) for column in self._columns]
        return np.nan_to_num(
            np.hstack(columns or [np.zeros((len(chosen), 1))]).astype(float), posinf=0, neginf=0
        )

    def sum(self, kernel: Kernel, *args: Any) -> Any:
        """The sum of `kernel(tile, *args)` over all tiles, as NumPy."""
        compiled = self.program.compiled(sum_chunk, kernel)
        return self._add_up(lambda chunk: compiled(self.consts, chunk, *args))

    def sum_batch(self, kernel: Kernel, counts: Any, *args: Any) -> Any:
        """`sum` for a batch: each argument has a leading axis of members.

        `counts`, members by `padded_rows`, replaces the rows' own counts unless it is None.
        """
        compiled = self.program.compiled(_sum_chunk_batch, kernel)
        return self._add_up(lambda chunk: compiled(self.consts, chunk, counts, *args))

    def map_chunks(self, kernel: Kernel, *args: Any) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield a span of rows and the kernel's output for them, with rows on the last axis."""
        compiled = self.program.compiled(_map_chunk, kernel)

        def run(item: tuple[int, Chunk]) -> tuple[slice, np.ndarray]:
            start, chunk = item
            stop = min(start + self._chunk_rows, self.sample.n_rows)
            output = np.asarray(compiled(self.consts, chunk, *args))
            return slice(start, stop), output[..., : stop - start]

        return in_parallel(run, list(zip(self._starts(), self.chunks, strict=True)), self.device)

    def by_column(self, kernel: Kernel, *args: Any) -> np.ndarray:
        """The kernel's output for every row, with rows on the last axis."""
        output = np.empty(0)
        for span, piece in self.map_chunks(kernel, *args):
            if span.start == 0:
                output = np.empty((*piece.shape[:-1], self.sample.n_rows), piece.dtype)
            output[..., span] = piece
        return output

    def map(self, kernel: Kernel, *args: Any) -> np.ndarray:
        """The same, with rows on the first axis."""
        return np.moveaxis(self.by_column(kernel, *args), -1, 0)

    def unit_sums(self, kernel: Kernel, *args: Any) -> np.ndarray:
        """A per-row kernel, weighted as in the mean and summed over each cluster.

        Without clusters, each row's entry is that of one of its observations.
        """
        return self._unit_sums(self, np.arange(self.sample.n_rows), kernel, *args)

    def unit_table(self, kernel: Kernel, units: Any, row_size: int, *args: Any) -> np.ndarray:
        """`unit_sums` for some units, or all, of a kernel that needs `row_size` numbers a row."""
        rows = np.arange(self.sample.n_rows)
        if units is not None:
            clusters = self.sample.clusters
            rows = units if clusters is None else rows[np.isin(clusters, units)]
        chunk_rows = max(_power_of_two(_TABLE_CHUNK_SIZE / row_size), 8)
        if units is None and self._chunk_rows <= chunk_rows:
            return self._unit_sums(self, rows, kernel, *args)
        shape = (1, min(chunk_rows, self.shape[1]))
        if not len(rows):
            return self._unit_sums(self.take(np.arange(1), shape), np.arange(1), kernel, *args)[:0]
        return self._unit_sums(self.take(rows, shape), rows, kernel, *args)

    def put(self, tree: Any) -> Any:
        return jax.device_put(tree, self.device)

    def _unit_sums(self, part: "Rows", rows: np.ndarray, kernel: Kernel, *args: Any) -> np.ndarray:
        sample, clusters = self.sample, part.sample.clusters
        weights = np.broadcast_to(sample.unit_weights, sample.n_rows)[rows]
        if clusters is None:
            values = part.map(kernel, *args)
            np.multiply(values.T, weights, out=values.T)
            return values
        weights *= 1.0 if sample.counts is None else sample.counts[rows]
        totals = np.empty(0)
        for span, piece in part.map_chunks(kernel, *args):
            if span.start == 0:
                totals = np.zeros((part.sample.n_units, *piece.shape[:-1]))
            order = np.argsort(clusters[span], kind="stable")
            present, starts = np.unique(clusters[span][order], return_index=True)
            totals[present] += np.add.reduceat(
                np.moveaxis(piece * weights[span], -1, 0)[order], starts
            )
        return totals

    def _add_up(self, run: Callable[[Chunk], Any]) -> Any:
        def fetched(chunk: Chunk) -> Any:
            return jax.tree.map(np.asarray, run(chunk))

        parts = in_parallel(fetched, self.chunks, self.device)
        return reduce(lambda total, part: jax.tree.map(np.add, total, part), parts)

    def _starts(self) -> range:
        return range(0, self.sample.n_rows, self._chunk_rows)

    def _upload(self, sources: Sequence[np.ndarray], select: Any, n_obs: int, start: int) -> Chunk:
        sample, size = self.sample, self._chunk_rows
        span = slice(start, min(start + size, sample.n_rows))
        filled = span.stop - start
        pieces = [column[start : start + size] for column in self._columns]
        for piece, source in zip(pieces, sources, strict=True):
            if select is None:
                piece[:filled] = source[span]
            else:
                source.take(select[span], axis=0, out=piece[:filled], mode="clip")
            piece[filled:] = piece[0]
        weight, count = _aligned((2, size), float)
        weight[:], count[:] = 1 / n_obs, 0
        weight[:filled] *= 1 if sample.weights is None else sample.weights[span]
        count[:filled] = 1 if sample.counts is None else sample.counts[span]
        *data, weight, count = (
            piece.reshape(*self.shape, *piece.shape[1:]) for piece in (*pieces, weight, count)
        )
        chunk: Any = tuple(data), weight, count, np.array([-(-filled // self.shape[1]), start])
        return Chunk(*jax.device_put(chunk, self.device, may_alias=True))


def sum_chunk(program: Program, kernel: Kernel, consts: Any, chunk: Chunk, *args: Any) -> Any:
    """The sum of a kernel over one chunk. Traceable."""
    return _over_tiles(chunk, lambda k: kernel(_tile(program, consts, chunk, k), *args))


def _sum_chunk_batch(
    program: Program, kernel: Kernel, consts: Any, chunk: Chunk, counts: Any, *args: Any
) -> Any:
    tile_rows = chunk.counts.shape[1]

    def on_tile(k: Any) -> Any:
        def member(count: Any, *own: Any) -> Any:
            return kernel(_tile(program, consts, chunk, k, count), *own)

        if counts is None:
            return jax.vmap(member)(None, *args)
        start = chunk.place[1] + k * tile_rows
        count = jax.lax.dynamic_slice_in_dim(counts, start, tile_rows, axis=1)
        return jax.vmap(member)(count.astype(float), *args)

    return _over_tiles(chunk, on_tile)


def _map_chunk(program: Program, kernel: Kernel, consts: Any, chunk: Chunk, *args: Any) -> Any:
    tiles = jnp.arange(len(chunk.counts))
    output = jax.lax.map(lambda k: kernel(_tile(program, consts, chunk, k), *args), tiles)
    return jnp.moveaxis(output, 0, -2).reshape(*output.shape[1:-1], -1)


def _over_tiles(chunk: Chunk, on_tile: Callable[[Any], Any]) -> Any:
    if len(chunk.counts) == 1:
        return on_tile(0)
    live = chunk.place[0]
    on_tile = jax.jit(on_tile)  # So that finding the shape and the loop share one trace.
    shapes = jax.eval_shape(on_tile, live)
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return jax.lax.fori_loop(
        np.int64(0), live, lambda k, total: jax.tree.map(jnp.add, total, on_tile(k)), zeros
    )


def _tile(program: Program, consts: Any, chunk: Chunk, k: Any, count: Any = None) -> Tile:
    columns, weight, own_count = jax.tree.map(
        lambda tiles: jax.lax.dynamic_index_in_dim(tiles, k, keepdims=False), chunk[:3]
    )
    return Tile(program, consts, columns, weight, own_count if count is None else count)


def _chunk_shape(n_rows: int, width: int, device: Any) -> tuple[int, int]:
    """How many tiles a chunk has, and how many rows a tile."""
    if device.platform == "cpu":
        tile_rows = min(max(_power_of_two(2**14 / width), 512), 1024)
        tiles = _power_of_two(n_rows / tile_rows)
        tiles = min(max(tiles // 16, 16), 64, tiles)
    else:
        tile_rows = min(max(_power_of_two(2**21 / width), 512), 2**15)
        tiles = min(_power_of_two(n_rows / tile_rows), 64)
    if n_rows <= tile_rows:
        return 1, max(_power_of_two(n_rows), 64)
    return tiles, tile_rows


def rounded_up(size: int) -> int:
    """A number at most a sixteenth larger, shared by similar sizes."""
    step = max(2 ** (size.bit_length() - 5), 16)
    return int(-(-size // step) * step)


def _power_of_two(at_least: float) -> int:
    return 2 ** max(math.ceil(math.log2(at_least)), 0)


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)
