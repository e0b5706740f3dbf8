"""Whether data that are passed again hold the fit's rows, in the fit's order.

Rows are matched by position, so any other order would pair them with the wrong scores, weights and
clusters. The columns that the fit read are compared in full. Rows that tie in those could still
have changed places, which the pandas index and an excerpt of the other columns show.
"""

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import jax
import numpy as np

from mest_jax.errors import InputError, listing, rows_named
from mest_jax.problem.columns import as_array, as_codes, as_numbers
from mest_jax.problem.data import (
    Data,
    Ready,
    RowLabels,
    StoredColumns,
    is_column,
    read_data,
    row_labels,
)
from mest_jax.problem.pytrees import Flat, flatten
from mest_jax.problem.read_design import MAX_WAYS
from mest_jax.problem.sample import Sample
from mest_jax.types import Dataset, PerRow

_EXCERPT_ROWS = 512
_WEIGHT_RTOL = 1e-12
_LABELS = ("cluster", "strata")
_ADVICE = "Pass the fit's rows in the fit's order, with any new values in columns of their own."


@dataclass(frozen=True)
class Origin:
    """What a fit remembers of the caller's data, besides the columns that it read.

    Attributes:
        excerpt: Some evenly spaced rows, as a table or as a dict of columns.
        named: The options that named columns, such as `weights="w"`.
    """

    excerpt: Dataset = field(default_factory=dict)
    index: RowLabels = None
    named: Mapping[str, list[str]] = field(default_factory=dict)

    @staticmethod
    def of(
        data: Dataset, options: Mapping[str, PerRow], read: Container[Hashable] = ()
    ) -> "Origin":
        """`read` holds the places of the arrays that the fit has copied."""
        if data is None or isinstance(data, Ready):
            return Origin()
        named = {}
        for option in ("weights", "freq_weights", *_LABELS):
            names = [options[option]] if isinstance(options[option], str) else options[option]
            if isinstance(names, list | tuple) and len(names) <= MAX_WAYS:
                named[option] = [name for name in names if isinstance(name, str)]
        return Origin(*_excerpt(data, read), named)

    def check(self, data: Dataset, copied: StoredColumns, sample: Sample) -> None:
        """Refuse `data` unless they agree with the fit's, of which `copied` holds `sample`."""
        source, count = read_data(data), sample.n_rows + sample.n_left_out
        if source.n_rows != count:
            raise InputError(f"data must have the {count:,} rows passed to fit.")
        form, own = source.outline(), dict(_by_name(copied))
        names = set(form.names if isinstance(form, Flat) else form)
        same = [_same_column(source, k, own[k], sample) for k in own if k in names]
        self._check_design(source, names, sample)

        excerpt, index = _excerpt(data)
        then, now = _columns(self.excerpt), _columns(excerpt)
        changed, moved, is_shared = [], [], bool(same)
        for name in (k for k in then if k in now and k not in own):
            # A column of lists or other objects tells nothing.
            with suppress(TypeError, ValueError):
                before, is_shared = _values(then[name]), True
                if before != _values(now[name]):
                    changed.append(repr(name))
                    moved += [repr(name)] * set(before).issubset(_values(source.lookup(name)))
        if not is_shared and copied.columns:
            same = _found_by_value(source, names, copied, sample)
            if not same:
                raise InputError(
                    f"data has none of the fit's columns ({listing(own) or 'its arrays'}), by name "
                    f"or by value, so its rows cannot be matched with the fit's. {_ADVICE}"
                )
        suspects = (moved if same else changed) + ["the pandas index"] * self._is_moved(index)
        if suspects and _has_ties(same):
            raise InputError(
                f"data differs from the fit's in {listing(suspects)}, as if its rows had been "
                f"reordered. {_ADVICE}"
            )

    def _is_moved(self, index: RowLabels) -> bool:
        if index is None or self.index is None or index.equals(self.index):
            return False
        # An index that was reset says nothing of the order.
        is_reset = np.array_equal(index, np.arange(len(index)))
        return not is_reset and bool(self.index.isin(index).all())

    def _check_design(self, source: Data, names: Container[Hashable], sample: Sample) -> None:
        design: dict[str, Sequence[np.ndarray | None]] = {
            "weights": [sample.weights],
            "freq_weights": [sample.counts],
            "cluster": sample.ways,
            "strata": [sample.strata],
        }
        for option, columns in self.named.items():
            # A short list of labels is no list of names.
            if len(columns) != len(design[option]):
                continue
            for name, own in zip(columns, design[option], strict=True):
                if own is None or name not in names:
                    continue
                read = as_codes if option in _LABELS else as_numbers
                given = read(source.lookup(name), name).ravel()[sample.positions]
                if not (_are_same_labels if option in _LABELS else _are_in_proportion)(given, own):
                    raise InputError(
                        f"Column {name!r} of data differs from the fit's {option}. {_ADVICE}"
                    )


def _excerpt(data: Dataset, read: Container[Hashable] = ()) -> tuple[Dataset, RowLabels]:
    """Some rows, and the pandas index if there is one."""
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    if hasattr(data, "columns") and (table := _some_rows(data)) is not None:
        return table, row_labels(data)
    tree = flatten(data, "data", is_column)
    named = enumerate(zip(tree.names, tree.leaves, strict=True))
    parts = {name: _some_rows(leaf) for k, (name, leaf) in named if k not in read}
    index = next((index for index in map(row_labels, tree.leaves) if index is not None), None)
    return {name: part for name, part in parts.items() if part is not None}, index


def _some_rows(column: Dataset) -> Dataset:
    """A copy of them; None if it is no kind of column."""
    if isinstance(column, jax.Array):
        # The fit has fetched it already. An array of random keys has no NumPy form.
        column = np.asarray(column) if isinstance(column.dtype, np.dtype) else None
    elif not isinstance(column, np.ndarray | list | tuple | range):
        import narwhals as nw

        column = nw.from_native(column, eager_only=True, allow_series=True, pass_through=True)
        column = column if isinstance(column, nw.DataFrame | nw.Series) else None
    if column is None or not getattr(column, "ndim", 1):
        return None
    count = min(len(column), _EXCERPT_ROWS)
    rows = np.arange(count) * len(column) // count
    return [column[k] for k in rows] if isinstance(column, list | tuple | range) else column[rows]


def _columns(excerpt: Dataset) -> dict[str, PerRow]:
    return excerpt if isinstance(excerpt, dict) else {c.name: c for c in excerpt.iter_columns()}


def _values(column: PerRow) -> list[object]:
    """As Python's own values, with None for whatever is missing."""
    return [x if x == x else None for x in as_array(column, "data").ravel().tolist()]


def _by_name(copied: StoredColumns) -> Iterator[tuple[Hashable, np.ndarray]]:
    """The caller's columns among those that a fit copied, leaving out any that it derived."""
    for key, column in zip(copied.keys, copied.columns, strict=True):
        if isinstance(key, tuple):
            yield from zip(key, column.T, strict=True)
        elif np.isscalar(key):
            yield copied.describe(key) if isinstance(copied.form, Flat) else key, column


def _same_column(source: Data, name: str, own: np.ndarray, sample: Sample) -> np.ndarray:
    """All rows of a column, which must agree with the fit's copy in those that it used."""
    column = as_numbers(source.lookup(name), f"Column {name!r}", may_round=True)
    column, own = column.reshape(source.n_rows, -1), own.reshape(len(own), -1)
    given = column[sample.positions] if sample.n_left_out else column
    differs = np.ones(len(own), bool)
    if given.shape == own.shape:
        differs = ((given != own) & ((given == given) | (own == own))).any(1)
    if differs.any():
        raise InputError(
            f"Column {name!r} of data differs from the fit's in "
            f"{rows_named(sample.positions[differs])}. {_ADVICE}"
        )
    return column


def _found_by_value(
    source: Data, names: Iterable[str], copied: StoredColumns, sample: Sample
) -> list[np.ndarray]:
    """The columns of `source` that equal, row for row, one of the fit's that varies."""

    def vectors(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1).T

    own = [x for column in copied.columns for x in vectors(column) if (x != x[0]).any()]
    found = []
    for name in names:
        with suppress(InputError):
            for column in vectors(as_numbers(source.lookup(name), name, may_round=True)):
                used = column[sample.positions]
                if any(x[-1] == used[-1] and np.array_equal(x, used, True) for x in own):
                    found.append(column[:, None])
    return found


def _are_in_proportion(given: np.ndarray, own: np.ndarray) -> bool:
    return np.allclose(given.astype(float) / given.max(), own / own.max(), _WEIGHT_RTOL, 0)


def _are_same_labels(given: np.ndarray, own: np.ndarray) -> bool:
    """Whether each of the fit's groups has one label. Strata may split a label into several."""
    label = np.zeros(own.max() + 1, np.int64)
    label[own] = given
    return np.array_equal(label[own], given)


def _has_ties(columns: list[np.ndarray]) -> bool:
    if not columns:
        return True
    rows = np.nan_to_num(np.hstack(columns, dtype=float))
    return len(np.unique(rows, axis=0)) < len(rows)
