"""Many small sets of rows on a device: data sets, clusters or small resamples.

Every member's rows are copied side by side and cut into short tiles, so that its sum is a matrix
product. A pack always has room for the same number of tiles and of members, so one compiled kernel
serves members of any size and any number. Padding repeats a member's last row with count zero.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from threading import Lock
from typing import NamedTuple
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.source import RowSource
from mest_jax.engine.rows.store import aligned, gathered, power_of_two
from mest_jax.engine.tile import Kernel, Sums, Tile
from mest_jax.engine.tracing.program import Program
from mest_jax.problem.sample import Sample
from mest_jax.runtime import settings
from mest_jax.runtime.scope import in_parallel, workers
from mest_jax.types import PyTree

_PACK_SIZE = 2**22
# With fewer rows in a cluster, it is quicker to add up the rows' own values.
_FEWEST_ROWS = 8
_TEMPORARY_SIZE = 2**22
# A CPU takes this many rows at a time: they stay in its cache, and are not split over threads.
_CPU_ROWS = 2**11
_TILES_IN_CACHE = 256

_called: WeakSet[Callable[..., Sums]] = WeakSet()
_first_call = Lock()


class Room(NamedTuple):
    """A pack's capacity. `block` tiles are evaluated at once."""

    members: int
    tiles: int
    tile_rows: int
    block: int


class Pool(NamedTuple):
    """The rows of all members. Member m has `order[edges[m]:edges[m + 1]]`.

    Attributes:
        order: None if the rows are in order already.
        tile_rows: By default, what suits the program.
        counts: The observations at each place of `order`, in place of the sample's.
        total: The weight by which to divide every sum; by default, each member's own.
    """

    program: Program
    consts: Sequence[Value]
    columns: Sequence[np.ndarray]
    sample: Sample
    order: np.ndarray | None
    edges: np.ndarray
    device: jax.Device
    tile_rows: int | None = None
    counts: np.ndarray | None = None
    total: float | None = None

    @property
    def room(self) -> Room:
        program, size = self.program, self.program.size
        tile_rows = self.tile_rows or (64 if size <= 12 else 256)
        row_size = 1 + sum(math.prod(row.shape) for row in program.row_shapes)
        tiles = min(_at_most(_PACK_SIZE / (tile_rows * row_size)), settings.current().pack_tiles)
        directions = size**2 if program.forward_mode else size
        width = directions * program.width + program.switches.count**2
        rows = min(_TEMPORARY_SIZE / width, _CPU_ROWS if self.device.platform == "cpu" else np.inf)
        members = min(_at_most(2**17 / size**2), 512)
        return Room(members, tiles, tile_rows, min(_at_most(rows / tile_rows), tiles))

    def packed(self, sizes: np.ndarray, at_most: int | None = None) -> list[np.ndarray]:
        """The places of `sizes`, in runs that fit one pack each. Those too large are left out."""
        room = self.room
        members = np.flatnonzero(sizes <= room.tiles * room.tile_rows)
        needs = -(-sizes[members] // room.tile_rows)
        ends, limit = np.cumsum(np.r_[0, needs]), min(at_most or room.members, room.members)
        # Equal runs, as many for each thread.
        count, threads = max(ends[-1] / room.tiles, len(members) / limit, 1), workers(self.device)
        count = count if count == 1 else math.ceil(count / threads) * threads
        runs, begin, limit = [], 0, math.ceil(len(members) / count)
        while begin < len(members):
            end = int(np.searchsorted(ends, ends[begin] + room.tiles, "right")) - 1
            runs.append(members[begin : min(end, begin + limit)])
            begin += len(runs[-1])
        return runs


class Segments(RowSource):
    """Some members of a pool, none of them empty. A batch has a member's rows behind each point.

    Args:
        is_kept: Whether to keep the copy for further sums.
    """

    def __init__(self, pool: Pool, members: np.ndarray | None = None, is_kept: bool = True) -> None:
        self.program, self.consts, self._pool = pool.program, pool.consts, pool
        members = np.arange(len(pool.edges) - 1) if members is None else members
        # A member too large for a pack is cut into pieces.
        pieces = -(-np.diff(pool.edges)[members] // self.n_rows)
        self._owners = np.arange(len(members)).repeat(pieces)
        self._firsts = pieces.cumsum() - pieces
        place = np.arange(len(self._owners)) - self._firsts[self._owners]
        owners = members[self._owners]
        begin = pool.edges[owners] + self.n_rows * place
        end = np.minimum(begin + self.n_rows, pool.edges[owners + 1])
        self._runs = runs = pool.packed(end - begin)

        def pack(k: int) -> _Pack:
            return _Pack(pool, begin[runs[k]], end[runs[k]])

        self._pack = cache(pack) if is_kept else pack

    @staticmethod
    def of(
        rows: Rows,
        order: np.ndarray,
        edges: np.ndarray,
        counts: np.ndarray | None = None,
        total: float | None = None,
        is_kept: bool = True,
    ) -> "Segments":
        """Groups of a fit's rows, as in a `Pool`. By default each sum is a share of the mean."""
        tile_rows = min(max(power_of_two(edges[-1] / len(edges) / 4), 16), 256)
        parts = rows.program, rows.consts, rows.columns, rows.sample, order, edges, rows.device
        return Segments(Pool(*parts, tile_rows, counts, total or rows.n_obs), None, is_kept)

    @staticmethod
    def of_clusters(rows: Rows, is_kept: bool = True) -> "Segments | None":
        """None if `Rows.unit_sums` is the better way, or the only one."""
        if (clusters := rows.sample.clusters) is None or not suits_clusters(rows):
            return None
        return Segments.of(rows, *side_by_side(clusters), is_kept=is_kept)

    @cached_property
    def n_rows(self) -> int:
        """Those of a full pack, so that members of any size take the same routes."""
        return self._pool.room.tiles * self._pool.room.tile_rows

    @property
    def n_obs(self) -> float:
        return self._pool.total or float(self.observations.max())

    @cached_property
    def observations(self) -> np.ndarray:
        """Each member's."""
        return self._joined(*(self._pack(k).n_obs for k in range(len(self._runs))))

    def sum_batch(self, kernel: Kernel, *args: Value, shared: Sequence[Value] = ()) -> Sums:
        def run(k: int) -> Sums:
            own = [np.asarray(arg)[self._owners[self._runs[k]]] for arg in args]
            return self._pack(k).sums(self, kernel, own, shared)

        parts = in_parallel(run, range(len(self._runs)), self._pool.device)
        return jax.tree.map(self._joined, *parts)

    def _joined(self, *parts: np.ndarray) -> np.ndarray:
        sums = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return sums if len(sums) == len(self._firsts) else np.add.reduceat(sums, self._firsts)


class _Pack:
    """A private copy of the places from each `begin` to its `end` in a pool."""

    def __init__(self, pool: Pool, begin: np.ndarray, end: np.ndarray) -> None:
        room = pool.room
        self._room = room.members
        needs = -(-(end - begin) // room.tile_rows)
        blocks = -(-needs.sum() // room.block)
        # The last block's spare tiles belong to the last member, and lie past its end.
        owner = np.full(blocks * room.block, len(begin) - 1)
        owner[: needs.sum()] = np.repeat(np.arange(len(begin)), needs)
        place = np.arange(len(owner)) - (needs.cumsum() - needs)[owner]
        rows = (begin[owner] + place * room.tile_rows)[:, None] + np.arange(room.tile_rows)
        count = rows < end[owner, None]
        np.minimum(rows, end[owner, None] - 1, out=rows)
        places, rows, sample = rows, rows if pool.order is None else pool.order[rows], pool.sample
        if pool.counts is not None:
            count = count * pool.counts[places]
        elif sample.counts is not None:
            count = count * sample.counts[rows]
        totals = self.n_obs = np.bincount(owner, count.sum(1))
        weight = np.ones((len(owner), 1))
        if sample.weights is not None:
            weight = sample.weights[rows]
            totals = np.bincount(owner, np.vecdot(weight, count))
        columns = [
            _by_tile(room, column, rows, row.dtype)
            for column, row in zip(pool.columns, pool.program.row_shapes, strict=True)
        ]
        weight = weight / (pool.total or totals[owner, None])
        tiles = columns, _in_blocks(room, weight), _in_blocks(room, count)
        arrays = blocks, _in_blocks(room, owner), tiles
        self._arrays = jax.device_put(arrays, pool.device, may_alias=True)

    def sums(self, source: RowSource, kernel: Kernel, args: list[Value], shared: Value) -> Sums:
        size, padded = len(self.n_obs), [np.zeros((self._room, *arg.shape[1:])) for arg in args]
        for target, arg in zip(padded, args, strict=True):
            target[:size] = arg
        compiled = source.program.compiled(_sum_members, kernel, self._room)
        # The first call goes alone, or every thread would compile the same kernel.
        with nullcontext() if compiled in _called else _first_call:
            sums = compiled(source.consts, *self._arrays, padded, shared)
            _called.add(compiled)
        return jax.tree.map(lambda total: np.asarray(total)[:size], sums)


def suits_clusters(rows: Rows) -> bool:
    return rows.is_resident and rows.n_rows >= _FEWEST_ROWS * rows.sample.n_units


def side_by_side(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order and edges that make a member of each code's rows."""
    sizes = np.bincount(codes)
    # NumPy sorts short integers by their digits, which is several times faster.
    order = np.argsort(codes.astype(np.min_scalar_type(len(sizes))), kind="stable")
    return order, np.r_[0, sizes.cumsum()]


def _in_blocks(room: Room, values: np.ndarray) -> np.ndarray:
    target = aligned((room.tiles, *values.shape[1:]), values.dtype)
    target[: len(values)] = values
    return target.reshape(room.tiles // room.block, room.block, *values.shape[1:])


def _by_tile(room: Room, column: np.ndarray, rows: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """With rows on the last axis, where XLA's batched products are several times faster."""
    target = aligned((room.tiles, *column.shape[1:], room.tile_rows), dtype)
    for begin in range(0, len(rows), _TILES_IN_CACHE):
        some = rows[begin : begin + _TILES_IN_CACHE]
        target[begin : begin + len(some)] = np.moveaxis(gathered(column, some), 1, -1)
    return target.reshape(room.tiles // room.block, room.block, *target.shape[1:])


def _sum_members(
    program: Program,
    kernel: Kernel,
    members: int,
    consts: Sequence[Value],
    blocks: jax.Array,
    owners: jax.Array,
    tiles: PyTree,
    args: Sequence[Value],
    shared: Sequence[Value],
) -> Sums:
    def on_tile(
        columns: Sequence[jax.Array], weight: jax.Array, count: jax.Array, *own: jax.Array
    ) -> Sums:
        columns = [jnp.moveaxis(column, -1, 0) for column in columns]
        weight = jnp.broadcast_to(weight, count.shape)
        return kernel(Tile(program, consts, columns, weight, count.astype(float)), *own, *shared)

    @jax.jit  # So that finding the shape and the loop share one trace.
    def on_block(k: jax.Array) -> tuple[jax.Array, Sums]:
        owner, block = jax.tree.map(lambda array: array[k], (owners, tiles))
        return owner, jax.vmap(on_tile)(*block, *(arg[owner] for arg in args))

    def add(k: jax.Array, totals: Sums) -> Sums:
        owner, parts = on_block(k)
        return jax.tree.map(lambda total, part: total.at[owner].add(part), totals, parts)

    shapes = jax.eval_shape(on_block, blocks)[1]
    zeros = jax.tree.map(lambda part: jnp.zeros((members, *part.shape[1:])), shapes)
    return jax.lax.fori_loop(np.int64(0), blocks, add, zeros)


def _at_most(size: float) -> int:
    """A power of two."""
    return 2 ** int(math.log2(max(size, 1)))
