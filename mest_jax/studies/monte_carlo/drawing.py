"""Calling the user's `draw(key, n)` for many replicates, a block at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax
import numpy as np

from mest_jax.batch.datasets import Members, is_table, names_columns, per_row, read_members
from mest_jax.engine.graphs import threefry
from mest_jax.engine.tracing import compile_cache
from mest_jax.errors import InputError
from mest_jax.problem.columns import as_array
from mest_jax.problem.data import is_column, read_data
from mest_jax.problem.pytrees import flatten
from mest_jax.runtime.scope import default_device, in_parallel, workers
from mest_jax.types import Dataset

Draw: TypeAlias = Callable[[jax.Array, int], Dataset]
_BLOCK_BYTES = 2**25
_MAX_BLOCK = 1024
# Enough that a sample which is nearly always the same, such as a rare event's, is seen to vary.
_SPOT_CHECKS = range(2, 1000)


def key_for(seed: int, n: int) -> jax.Array:
    """A raw key, which NumPy's generators accept as a seed too. Each n has its own stream."""
    return jax.random.fold_in(jax.random.PRNGKey(seed), n)


class Sampler:
    """Replicate r is `draw(fold_in(key_for(seed, n), r), n)`, whatever the number of replicates.

    Attributes:
        n_rows, n_bytes: Of the first replicate.
    """

    def __init__(self, draw: Draw, n: int, seed: int, options: Mapping[str, object]) -> None:
        if not callable(draw):
            raise InputError(f"draw must be a function (key, n) that returns data, not {draw!r}.")
        for name, value in per_row(options).items():
            if not names_columns(value):
                raise InputError(
                    f"In a study, {name} must name a column. Return the data as a dict of arrays."
                )
        self._draw, self._n, self._key, self._options = draw, n, key_for(seed, n), options
        first, again, second = (self.one(r) for r in (0, 0, 1))
        self.n_rows = read_data(first).n_rows
        self.n_bytes = sum(8 * array.size for array in _arrays(first))
        if _are_equal(first, second) and all(_are_equal(first, self.one(r)) for r in _SPOT_CHECKS):
            raise InputError("draw returns the same data for every key. Draw from the key.")
        # Once traced, numbers from any other generator would be shared by all the replicates.
        self._many = self._compiled() if not is_table(first) and _are_equal(first, again) else None

    def one(self, r: int) -> Dataset:
        return self._draw(jax.random.fold_in(self._key, r), self._n)

    def blocks(self, reps: int) -> Iterator[Members]:
        count = -(-reps // min(max(_BLOCK_BYTES // self.n_bytes, 1), _MAX_BLOCK))
        size = -(-reps // count)
        for begin in range(0, reps, size):
            wanted = min(size, reps - begin)
            if self._many is None:
                yield self._joined([self.one(r) for r in range(begin, begin + wanted)])
            else:
                yield read_members(self._many(begin, size, wanted), None, self._options)

    def _compiled(self) -> Callable[[int, int, int], Dataset] | None:
        try:
            draw, shapes = compile_cache.freshly(
                lambda key: self._draw(key, self._n), _each, self._key
            )
        except (TypeError, ValueError, IndexError, AttributeError, NotImplementedError):
            return None  # It works on one key, so it is written with NumPy or its shapes vary.
        form, device = jax.tree.structure(shapes), default_device()

        def drawn(numbers: np.ndarray) -> Dataset:
            return jax.tree.unflatten(form, map(np.asarray, draw(self._key, numbers)))

        def many(begin: int, size: int, wanted: int) -> Dataset:
            # The threads draw equal parts, which share one compiled program.
            starts = range(begin, begin + wanted, part := -(-size // workers(device)))
            parts = in_parallel(lambda k: drawn(np.arange(k, k + part)), starts, device)
            return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:wanted], *parts)

        return many

    def _joined(self, samples: list[Dataset]) -> Members:
        by = np.repeat(np.arange(len(samples)), [read_data(sample).n_rows for sample in samples])
        if is_table(samples[0]):
            import narwhals as nw

            frames = [nw.from_native(sample, eager_only=True) for sample in samples]
            return read_members(nw.concat(frames).to_native(), by, self._options)
        columns = map(np.concatenate, zip(*map(_arrays, samples), strict=True))
        data = flatten(samples[0], "data", is_column).rebuild(columns)
        return read_members(data, by, self._options)


def _each(draw: Callable[[jax.Array], Dataset], key: jax.Array, numbers: jax.Array) -> Dataset:
    return threefry.each(draw, jax.vmap(jax.random.fold_in, (None, 0))(key, numbers))


def _arrays(data: Dataset) -> list[np.ndarray]:
    if is_table(data):
        import narwhals as nw

        return [column.to_numpy() for column in nw.from_native(data).iter_columns()]
    return [as_array(leaf, "data") for leaf in flatten(data, "data", is_column).leaves]


def _are_equal(one: Dataset, other: Dataset) -> bool:
    return all(
        np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        for a, b in zip(_arrays(one), _arrays(other), strict=True)
    )
