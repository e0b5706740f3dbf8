"""Where the rows are kept: on one device, shared among several, or read afresh on each pass.

Rows are cut into tiles, which a compiled loop walks through, and tiles are grouped into chunks,
which threads and devices share out. Sizes come from a short ladder, so that a similar n reuses
the same compiled code. Padding repeats a real row with count zero, because zero times NaN is NaN.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_128

from mest_jax.engine.graphs.graph import Value
from mest_jax.errors import InputError
from mest_jax.problem.columns import LARGEST_EXACT
from mest_jax.problem.mapped import is_mapped, require_readable
from mest_jax.problem.sample import Sample
from mest_jax.runtime import settings
from mest_jax.runtime.devices import capacity, is_host
from mest_jax.runtime.scope import in_parallel, workers

# XLA's CPU backend uses host memory in place when it starts on such a boundary.
_ALIGNMENT = 64
_FEWEST_TILES_FOR_A_THREAD = 8


class Chunk(NamedTuple):
    """Arrays with leading axes (tiles, rows in a tile): JAX's on a device, or NumPy's on the host.

    Attributes:
        place: How many of the tiles hold rows, and where they start in a batch's counts.
    """

    columns: tuple[Value, ...]
    unit_weight: Value
    counts: Value
    place: Value


class Store:
    """The rows that this process holds.

    Args:
        shapes: The shape and type of one row of each column.
        select: The rows of `sources` to use; by default, all.
        own: Which rows of the sample those are, if other processes hold the rest.
        is_shared: Whether to cut the rows into chunks for threads even if one would hold them.

    Attributes:
        spans: The rows of the sample in each chunk.
        is_resident: Whether all of the sample stays on one device.
    """

    def __init__(
        self,
        sources: Sequence[np.ndarray],
        shapes: Sequence[jax.ShapeDtypeStruct],
        sample: Sample,
        devices: Sequence[jax.Device],
        shape: tuple[int, int],
        select: np.ndarray | None,
        own: range | None,
        is_shared: bool = True,
    ) -> None:
        self.shape, self.own, self._shapes = shape, own, shapes
        self._sample, self._n_obs = sample, sample.n_obs
        rows, size = own or range(sample.n_rows * (own is None)), math.prod(shape)
        step = self._step = _rows_in_each(len(rows), shape, workers(devices[0]) * is_shared)
        self.spans = [slice(k, min(k + step, rows.stop)) for k in rows[::step]]
        self._first, self._n_rows = rows.start, len(rows)

        widths = [math.prod(s.shape) * s.dtype.itemsize for s in shapes]
        mapped = [is_mapped(source) for source in sources]
        if len(rows) * np.dot(widths, mapped) <= settings.current().largest_copy:
            mapped = [False] * len(sources)
        self._mapped = {k: source for k, source in enumerate(sources) if mapped[k]}
        self._select = select if self._mapped else None
        self._digests: dict[int, bytes] = {}
        self._plain_weights: dict[tuple[int, jax.Device], tuple[Value, Value]] = {}
        # One allocation for each column, which lets the system use huge pages. A chunk's spare
        # tiles overlap the next chunk.
        self._copies = {
            k: aligned((max(len(self.spans) - 1, 0) * step + size, *s.shape), s.dtype)
            for k, s in enumerate(shapes)
            if not mapped[k]
        }

        needed = len(rows) * (sum(widths) + 16)
        self.devices = tuple(devices[: 1 if needed <= capacity(devices[0]) else None])
        stays = not self._mapped and needed <= sum(map(capacity, self.devices))
        self.is_resident = stays and len(self.devices) == 1 and own is None

        def fill(number: int) -> Chunk | None:
            for k, column in self._copies.items():
                self._read(sources[k], select, number, column[number * step :])
            return self._upload(number) if stays else None

        self._chunks = list(in_parallel(fill, range(len(self.spans)), *self.devices))
        self._twins: dict[jax.Device, Store] = {}

    def chunk(self, number: int) -> Chunk:
        return self._chunks[number] or self._upload(number)

    def on(self, device: jax.Device) -> "Store":
        """A resident store, repeated on another device."""
        if device not in (*self.devices, *self._twins):
            twin = self._twins[device] = copy.copy(self)
            twin.devices, twin._twins = (device,), {}
            twin._chunks = [twin._upload(number) for number in range(len(self.spans))]
        return self._twins.get(device, self)

    def weighted_as(self, sample: Sample) -> "Store":
        twin = copy.copy(self)
        twin._sample, twin._plain_weights, twin._twins = sample, {}, {}
        twin._chunks = [None] * len(self.spans)
        return twin

    def pieces(self) -> Iterator[list[np.ndarray]]:
        """The columns' values, a chunk at a time, in bytes that do not depend on their types."""
        for number, span in enumerate(self.spans):
            yield [_typeless(piece[: span.stop - span.start]) for piece in self._pieces(number)]

    def locate(self, rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Arrays that hold some of this process's rows, counted from its first; and where."""
        if not self._mapped:
            return list(self._copies.values()), rows
        sources = [np.empty((len(rows), *s.shape), s.dtype) for s in self._shapes]
        edges = np.searchsorted(rows, np.arange(len(self.spans) + 1) * self._step)

        def fill(number: int) -> None:
            part = slice(edges[number], edges[number + 1])
            for source, piece in zip(sources, self._pieces(number), strict=True):
                source[part] = piece[rows[part] - number * self._step]

        list(in_parallel(fill, np.flatnonzero(np.diff(edges)).tolist(), *self.devices))
        return sources, None

    def columns(self) -> list[np.ndarray]:
        if self._mapped:
            for number in range(len(self.spans)):
                self._pieces(number)  # Reading checks that they are unchanged.
        select = slice(None) if self._select is None else self._select
        return [
            self._mapped[k][select] if k in self._mapped else self._copies[k][: self._n_rows]
            for k in range(len(self._shapes))
        ]

    def _read(
        self, source: np.ndarray, select: np.ndarray | None, number: int, piece: np.ndarray
    ) -> None:
        span = self.spans[number]
        here = slice(span.start - self._first, span.stop - self._first)
        filled = here.stop - here.start
        require_readable(source, "the data")
        piece[:filled] = source[here] if select is None else gathered(source, select[here])
        piece[filled : -(-filled // self.shape[1]) * self.shape[1]] = piece[0]

    def _pieces(self, number: int) -> list[np.ndarray]:
        size, span = math.prod(self.shape), self.spans[number]
        pieces = {k: column[number * self._step :][:size] for k, column in self._copies.items()}
        digest = xxh3_128()
        for k, source in self._mapped.items():
            pieces[k] = aligned((size, *self._shapes[k].shape), self._shapes[k].dtype)
            self._read(source, self._select, number, pieces[k])
            digest.update(pieces[k][: span.stop - span.start])  # type: ignore[arg-type]
        if self._digests.setdefault(number, digest.digest()) != digest.digest():
            raise InputError(
                "The memory-mapped data have changed since the fit first read them. Fit again."
            )
        return [pieces[k] for k in range(len(pieces))]

    def _upload(self, number: int) -> Chunk:
        span, device = self.spans[number], self.devices[number % len(self.devices)]
        filled = span.stop - span.start
        data = tuple(piece.reshape(*self.shape, *piece.shape[1:]) for piece in self._pieces(number))
        place = np.array([-(-filled // self.shape[1]), span.start * self.is_resident])
        weight, count = self._plain_weights.get((filled, device)) or self._weights(span)
        chunk = Chunk(data, weight, count, place)
        if not is_host(device):
            chunk = jax.device_put(chunk, device, may_alias=True)
        if self._sample.weights is None and self._sample.counts is None:
            self._plain_weights[filled, device] = chunk.unit_weight, chunk.counts
        return chunk

    def _weights(self, span: slice) -> tuple[np.ndarray, np.ndarray]:
        sample, filled = self._sample, span.stop - span.start
        weight, count = aligned((2, math.prod(self.shape)), float)
        weight[:], count[:] = 1 / self._n_obs, 0
        weight[:filled] *= 1 if sample.weights is None else sample.weights[span]
        count[:filled] = 1 if sample.counts is None else sample.counts[span]
        return weight.reshape(self.shape), count.reshape(self.shape)


def _rows_in_each(n_rows: int, shape: tuple[int, int], threads: int) -> int:
    """The rows in a chunk that give each thread as many chunks, and those equally full."""
    tiles = max(-(-n_rows // shape[1]), 1)
    threads = max(min(threads, tiles // _FEWEST_TILES_FOR_A_THREAD), 1)
    chunks = -(-tiles // (shape[0] * threads)) * threads
    return -(-tiles // chunks) * shape[1]


def chunk_shape(n_rows: int, size: int, width: int, device: jax.Device) -> tuple[int, int]:
    """How many tiles a chunk has, and how many rows a tile, for `size` parameters."""
    if shape := settings.current().chunk_shape:
        return shape
    if device.platform == "cpu" and size > 128:
        # Carrying a tile's sums into the frame costs as much as `size` of its rows do.
        tile_rows = min(power_of_two(4 * size), 4096)
        tiles = min(power_of_two(n_rows / tile_rows / 8), 16)
    elif device.platform == "cpu":
        tile_rows = min(max(power_of_two(2**14 / width), 512), 1024)
        tiles = power_of_two(n_rows / tile_rows)
        tiles = min(max(tiles // 16, 16), max(power_of_two(2**9 / width), 64), tiles)
    else:
        tile_rows = min(max(power_of_two(2**21 / width), 512), 2**15)
        tiles = min(power_of_two(n_rows / tile_rows), 64)
    if n_rows <= tile_rows:
        return 1, max(power_of_two(n_rows), 64)
    return tiles, tile_rows


def rounded_up(size: int) -> int:
    """A number at most a sixteenth larger, shared by similar sizes."""
    step = max(2 ** (size.bit_length() - 5), 16)
    return int(-(-size // step) * step)


def power_of_two(at_least: float) -> int:
    return 2 ** max(math.ceil(math.log2(at_least)), 0)


def gathered(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # `take` is the faster, but would first copy the whole of a strided array.
    return column.take(rows, 0) if column.flags.c_contiguous else column[rows]


def _typeless(values: np.ndarray) -> np.ndarray:
    """Each value's bytes as a float64; or as an int64, if a float64 could round it."""
    floats = values.astype(float, copy=False)
    if values.dtype.kind not in "iu":
        return floats
    return np.where(np.abs(floats) < LARGEST_EXACT, floats.view(np.int64), values.astype(np.int64))


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)
