"""A program bound to its data, and the sums and maps of a kernel over them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeVar

import jax
import numpy as np
from xxhash import xxh3_128

from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.rows.passes import Simulated, map_chunk, sum_chunk, sum_chunk_batch
from mest_jax.engine.rows.source import RowSource
from mest_jax.engine.rows.store import Chunk, Store, chunk_shape, power_of_two
from mest_jax.engine.tile import Kernel, Sums
from mest_jax.engine.tracing.program import Program
from mest_jax.errors import InputError
from mest_jax.problem.sample import Sample
from mest_jax.runtime import processes
from mest_jax.runtime.progress import count_pass
from mest_jax.runtime.scope import in_parallel, working_bytes
from mest_jax.types import Array, PyTree

Item = TypeVar("Item")

_TABLE_CHUNK_SIZE = 2**20
_SMALL_PASS = 2**12


class Rows(RowSource):
    """A private copy of the data, bound to a program and its constants.

    Args:
        devices: They share the rows if those are too many for the first.
        select, own: As for `Store`.

    Attributes:
        counts: In a batch, each member's in place of the rows' own; or its simulated columns.
    """

    counts: Array | Simulated | None = None

    def __init__(
        self,
        program: Program,
        consts: Sequence[Value],
        columns: Sequence[np.ndarray],
        sample: Sample,
        devices: tuple[jax.Device, ...],
        shape: tuple[int, int] | None = None,
        select: np.ndarray | None = None,
        own: range | None = None,
    ) -> None:
        self.program, self.sample, self.is_single = program, sample, False
        self.devices = devices
        width = max(program.size, program.width, sum(math.prod(c.shape[1:]) for c in columns))
        self.shape = shape or chunk_shape(sample.n_rows, program.size, width, self.device)
        self._store = Store(
            columns, program.row_shapes, sample, self.devices, self.shape, select, own
        )
        self.consts = self.put(list(consts))

    @property
    def n_rows(self) -> int:
        return self.sample.n_rows

    @property
    def n_obs(self) -> int:
        return self.sample.n_obs

    @property
    def device(self) -> jax.Device:
        return self.devices[0]

    @property
    def is_resident(self) -> bool:
        """Whether all of the rows stay on one device."""
        return self._store.is_resident

    @property
    def is_spread(self) -> bool:
        """Whether other processes hold some of the rows, and so must make the same calls."""
        return self._store.own is not None

    @property
    def chunks(self) -> list[Chunk]:
        return [self._store.chunk(number) for number in range(len(self._store.spans))]

    @property
    def padded_rows(self) -> int:
        """The rows in all live tiles."""
        return -(-self.sample.n_rows // self.shape[1]) * self.shape[1]

    @property
    def working_bytes(self) -> int:
        return min(self._everywhere(working_bytes(self.device)))

    def resampled(self, counts: Array | Simulated | None) -> "Rows":
        """The same rows for a batch of resamples. Counts are members by `padded_rows`."""
        return self._with(counts=counts)

    def in_float32(self) -> "Rows":
        """The same rows, on which `sum_batch` computes each tile in single precision."""
        return self._with(is_single=True)

    def clustered_by(self, clusters: np.ndarray | None) -> "Rows":
        sample = replace(self.sample, clusters=clusters, more_ways=())
        # The sizes of a survey's strata count its own units.
        is_same = clusters is self.sample.clusters
        return self.seen_as(sample if is_same else replace(sample, sizes=None))

    def seen_as(self, sample: Sample) -> "Rows":
        """The same rows and weights, under another account of how they were sampled."""
        return self._with(sample=sample)

    def reweighted(self, factors: np.ndarray) -> "Rows":
        """The same rows with their weights multiplied, and not scaled back to a mean of 1."""
        weights = self.sample.weights
        sample = replace(self.sample, weights=factors if weights is None else factors * weights)
        return self._with(sample=sample, _store=self._store.weighted_as(sample))

    def on(self, device: jax.Device) -> "Rows":
        """The same resident rows, on another device."""
        consts = jax.device_put(self.consts, device)
        return self._with(devices=(device,), consts=consts, _store=self._store.on(device))

    def in_one_chunk(self) -> "Rows":
        """The same rows in a form that one compiled program can loop over many times."""
        self.require_resident("This solver")
        if len(self._store.spans) == 1:
            return self
        shape = (power_of_two(self.padded_rows / self.shape[1]), self.shape[1])
        parts = self.columns, self.program.row_shapes, self.sample, self.devices
        return self._with(shape=shape, _store=Store(*parts, shape, None, None, is_shared=False))

    def require_resident(self, what: str) -> None:
        if not self.is_resident:
            raise InputError(
                f"{what} needs all of the rows in one device's memory, and these are "
                "memory-mapped, or shared among devices or processes."
            )

    def take(self, rows: np.ndarray, shape: tuple[int, int] | None = None) -> "Rows":
        """Some of the rows, in increasing order, as a sample of their own."""
        sample, own = self.sample.take(rows), self._store.own
        if own is not None:
            start, stop = np.searchsorted(rows, [own.start, own.stop])
            rows, own = rows[start:stop] - own.start, range(start, stop)
        columns, select = self._store.locate(rows)
        return Rows(self.program, self.consts, columns, sample, self.devices, shape, select, own)

    def subsample(self, size: int, shape: tuple[int, int] | None = None) -> "Rows":
        """One row at random from each of `size` runs: spread out, whatever the order or period."""
        edges = np.linspace(0, self.sample.n_rows, size + 1).astype(np.int64)
        return self.take(np.random.default_rng(0).integers(edges[:-1], edges[1:]), shape)

    @property
    def columns(self) -> list[np.ndarray]:
        """All rows of each column, whichever process holds them."""
        parts = zip(*self._everywhere(self._store.columns()), strict=True)
        return [np.concatenate(part) if self.is_spread else part[0] for part in parts]

    @property
    def typical_positions(self) -> np.ndarray:
        return np.unique(np.linspace(0, self.sample.n_rows - 1, 64).astype(np.int64))

    def typical_rows(self) -> np.ndarray:
        """A few dozen rows from all over the data, each as one vector."""
        chosen = self.typical_positions
        columns = [column.reshape(len(chosen), -1) for column in self.take(chosen).columns]
        values = np.hstack(columns or [np.zeros((len(chosen), 1))]).astype(float)
        return np.nan_to_num(values, posinf=0, neginf=0)

    def digests(self) -> list[str]:
        """For each process, a digest of the values in its rows."""
        digests = [xxh3_128() for _ in self.program.row_shapes]
        for pieces in self._store.pieces():
            for digest, piece in zip(digests, pieces, strict=True):
                digest.update(piece)  # type: ignore[arg-type]
        return self._everywhere(xxh3_128(b"".join(sorted(d.digest() for d in digests))).hexdigest())

    def sum(self, kernel: Kernel, *args: Value) -> Sums:
        compiled = self.program.compiled(sum_chunk, kernel, is_brief=self._is_small)
        consts, args = self._movable((self.consts, args))
        return self._add_up(lambda chunk, _: compiled(consts, chunk, *args))

    def sum_batch(self, kernel: Kernel, *args: Value, shared: Sequence[Value] = ()) -> Sums:
        compiled = self.program.compiled(sum_chunk_batch, kernel, self.is_single)
        consts, counts, args = self._movable((self.consts, self.counts, (args, shared)))

        def run(chunk: Chunk, span: slice) -> Sums:
            if self.is_resident or counts is None:
                return compiled(consts, chunk, counts, *args)
            padding = chunk.counts.size - (span.stop - span.start)
            return compiled(consts, chunk, np.pad(counts[:, span], ((0, 0), (0, padding))), *args)

        return self._add_up(run)

    def by_column(self, kernel: Kernel, *args: Value) -> np.ndarray:
        """The kernel's output for every row, with rows on the last axis."""
        pieces: Iterable[tuple[slice, np.ndarray]] = self._map_chunks(kernel, *args)
        if self.is_spread:
            pieces = (piece for part in processes.gather(list(pieces)) for piece in part)
        output = np.empty(0)
        for span, piece in pieces:
            if span.start == 0:
                output = np.empty((*piece.shape[:-1], self.sample.n_rows), piece.dtype)
            output[..., span] = piece
        return output

    def map(self, kernel: Kernel, *args: Value) -> np.ndarray:
        """The same, with rows on the first axis."""
        return np.moveaxis(self.by_column(kernel, *args), -1, 0)

    def unit_sums(self, kernel: Kernel, *args: Value) -> np.ndarray:
        """A per-row kernel, weighted as in the mean and summed over each cluster.

        Without clusters, each row's entry is that of one of its observations.
        """
        return self._unit_sums(self, slice(None), kernel, *args)

    def unit_table(
        self, kernel: Kernel, units: np.ndarray | None, row_size: int, *args: Value
    ) -> np.ndarray:
        """`unit_sums` for some units, or all, of a kernel that needs `row_size` numbers a row."""
        chunk_rows = max(power_of_two(_TABLE_CHUNK_SIZE / row_size), 8)
        if units is None and math.prod(self.shape) <= chunk_rows:
            return self.unit_sums(kernel, *args)
        rows = np.arange(self.n_rows) if units is None else units
        if units is not None and self.sample.clusters is not None:
            rows = np.flatnonzero(np.isin(self.sample.clusters, units))
        shape = (1, min(chunk_rows, self.shape[1]))
        if not len(rows):
            return self._unit_sums(self.take(np.arange(1), shape), np.arange(1), kernel, *args)[:0]
        return self._unit_sums(self.take(rows, shape), rows, kernel, *args)

    def put(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, self.device)

    @property
    def _is_small(self) -> bool:
        program = self.program
        is_cheap = math.prod(self.shape) * program.size * program.width <= _SMALL_PASS
        is_once = len(self._store.spans) == 1 and not program.primitives & {"scan", "while"}
        return is_cheap and is_once and self.device.platform == "cpu"

    def _everywhere(self, item: Item) -> list[Item]:
        return processes.gather(item) if self.is_spread else [item]

    def _movable(self, tree: PyTree) -> PyTree:
        """Arrays that can go to whichever device holds a chunk."""
        return tree if self.is_resident else jax.tree.map(np.asarray, tree)

    def _each_chunk(self, work: Callable[[Chunk, slice], Item]) -> Iterator[Item]:
        store = self._store
        count_pass()

        def run(number: int) -> Sums:
            return work(store.chunk(number), store.spans[number])

        return in_parallel(run, range(len(store.spans)), *store.devices)

    def _map_chunks(self, kernel: Kernel, *args: Value) -> Iterator[tuple[slice, np.ndarray]]:
        compiled = self.program.compiled(map_chunk, kernel, is_brief=self._is_small)
        consts, args = self._movable((self.consts, args))

        def run(chunk: Chunk, span: slice) -> tuple[slice, np.ndarray]:
            return span, np.asarray(compiled(consts, chunk, *args))[..., : span.stop - span.start]

        return self._each_chunk(run)

    def _unit_sums(
        self, part: "Rows", rows: np.ndarray | slice, kernel: Kernel, *args: Value
    ) -> np.ndarray:
        sample, clusters = self.sample, part.sample.clusters
        weights = np.broadcast_to(sample.unit_weights, sample.n_rows)[rows]
        if clusters is None:
            values = part.map(kernel, *args)
            np.multiply(values.T, weights, out=values.T)
            return values
        is_even = sample.weights is None and sample.counts is None
        weights = weights if sample.counts is None else weights * sample.counts[rows]
        totals: Sums = 0.0
        for span, piece in part._map_chunks(kernel, *args):
            if not np.ndim(totals):
                totals = np.zeros((*piece.shape[:-1], part.sample.n_units))
            flat, codes = totals.reshape(-1, totals.shape[-1]), clusters[span]
            for total, own in zip(flat, piece.reshape(len(flat), -1), strict=True):
                np.add.at(total, codes, own if is_even else own * weights[span])
        totals = reduce(np.add, self._everywhere(totals))
        return np.moveaxis(totals * weights[0] if is_even else totals, -1, 0)

    def _add_up(self, run: Callable[[Chunk, slice], Sums]) -> Sums:
        def add(total: Sums, part: Sums) -> Sums:
            return part if total is None else jax.tree.map(np.add, total, part)

        parts = self._each_chunk(lambda *place: jax.tree.map(np.asarray, run(*place)))
        totals = self._everywhere(reduce(add, parts, None))
        return reduce(add, (total for total in totals if total is not None))
