"""Simulating new values of some columns, row by row, with the caller's sampler."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mest_jax.engine.graphs import out_of_range, threefry
from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.rows import checks
from mest_jax.engine.rows.passes import Simulated
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing import compile_cache
from mest_jax.engine.tracing.row_function import explain
from mest_jax.errors import InputError
from mest_jax.problem.data import StoredColumns
from mest_jax.problem.parameters import Layout
from mest_jax.problem.pytrees import Flat, flatten
from mest_jax.types import PyTree


class RowSampler:
    """`sampler(key, params, row)` as it is now, for every row and each of a batch of keys."""

    def __init__(
        self,
        sampler: Callable[..., PyTree],
        layout: Layout,
        theta: np.ndarray,
        rows: Rows,
        data: StoredColumns,
    ) -> None:
        self._theta, params = theta, layout.unflatten(theta)
        rows.require_resident("The parametric bootstrap")
        shapes = rows.program.row_shapes[: len(data.keys)]

        def simulate(key: jax.Array, *columns: Value) -> dict[int, jax.Array]:
            given = data.with_columns([column[None] for column in columns])
            row = given.row(lambda key: given.column(key)[0])
            try:
                new = sampler(key, jax.tree.map(jnp.asarray, params), row)
            except (TypeError, IndexError) as error:
                advice = explain(error) or f"It is called as sampler(key, params, row): {error}"
                raise InputError(f"The sampler failed. {advice}") from error
            return _placed(_changes(new, row, data), data.keys, columns)

        key = jax.random.key(0, impl=threefry.IMPLEMENTATION)
        self._draw, outputs = compile_cache.freshly(simulate, _each, key, *shapes)
        if not outputs:
            raise InputError("The sampler changes nothing that the model reads.")
        self._changed = sorted(outputs)
        padding = np.zeros(rows.padded_rows - rows.sample.n_rows, int)
        self.order = np.r_[np.arange(rows.sample.n_rows), padding]
        self.columns = [column[self.order] for column in rows.columns[: len(shapes)]]

    def draw(self, rows: Rows, keys: jax.Array, order: Value, *columns: Value) -> Simulated:
        drawn = dict(zip(self._changed, self._draw(keys, order, *columns), strict=True))
        for k, values in drawn.items():
            if values.dtype != columns[k].dtype:
                drawn[k] = values.astype(columns[k].dtype)
                if not jnp.array_equal(drawn[k], values):
                    kind = "true or false" if columns[k].dtype == bool else "a whole number"
                    raise InputError(f"The model needs {kind} where the sampler gave other values.")
        has_indexes = any(jnp.issubdtype(values.dtype, jnp.integer) for values in drawn.values())
        if (
            has_indexes
            and rows.resampled(Simulated(drawn)).sum_batch(_misreads, shared=(self._theta,)).any()
        ):
            raise InputError(
                f"A simulated row indexes past the end of an array. {out_of_range.ADVICE}"
            )
        return Simulated(drawn)


def _misreads(tile: Tile, theta: jax.Array) -> jax.Array:
    return tile.count @ checks.row_reads_out_of_range(tile, theta)


def _each(
    simulate: Callable[..., list[jax.Array]], keys: jax.Array, *columns: Value
) -> list[jax.Array]:
    def one_row(key: jax.Array, number: jax.Array, *row: jax.Array) -> list[jax.Array]:
        return simulate(jax.random.fold_in(key, number), *row)

    return threefry.each(lambda key: jax.vmap(partial(one_row, key))(*columns), keys)


def _changes(new: PyTree, row: PyTree, data: StoredColumns) -> dict[Hashable, ArrayLike]:
    """The values that the sampler returned, by the key of their column."""
    if not isinstance(data.form, Flat):
        if not isinstance(new, dict) or not new.keys() <= set(data.form):
            raise InputError('For a table, the sampler returns columns by name: {"y": value}.')
        return new
    old, tree = (flatten(x, "data", lambda _: False) for x in (row, new))
    if not set(tree.names) <= set(old.names) or (isinstance(row, tuple) and len(new) != len(row)):
        raise InputError(
            "The sampler must return a whole row, in the form in which it gets one; for a dict, "
            "the entries that change are enough."
        )
    places = map(old.names.index, tree.names)
    return {
        k: leaf for k, leaf in zip(places, tree.leaves, strict=True) if leaf is not old.leaves[k]
    }


def _placed(
    changes: dict[Hashable, ArrayLike], keys: list[Hashable], columns: Sequence[jax.Array]
) -> dict[int, jax.Array]:
    """The changed columns by position. A vector of a table's columns may change in part."""
    placed = {}
    for position, (key, column) in enumerate(zip(keys, columns, strict=True)):
        parts = enumerate(key) if isinstance(key, tuple) else [(..., key)]
        for index, name in parts:
            if name in changes:
                value = jnp.asarray(changes[name])
                if value.shape != column[index].shape:
                    raise InputError(
                        f"The sampler returned shape {value.shape} where one row has "
                        f"{column[index].shape}. It simulates one observation."
                    )
                wider = jnp.promote_types(column.dtype, value.dtype)
                placed[position] = column = column.astype(wider).at[index].set(value)
    return placed
