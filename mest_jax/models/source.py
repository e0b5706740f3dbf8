"""The caller's data as a model reads them: columns of numbers or of labels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np

from mest_jax.errors import InputError
from mest_jax.problem.columns import as_array, as_codes, as_numbers
from mest_jax.problem.data import Data, read_data, row_labels
from mest_jax.problem.selection import check_alignment
from mest_jax.problem.tree import Flat


@dataclass(frozen=True)
class Labels:
    """A column of categories. `codes` index `levels`, and are -1 where missing."""

    codes: np.ndarray
    levels: list[Any]
    is_ordered: bool

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Labels":
        return replace(self, codes=self.codes[rows])

    def without_unused(self) -> "Labels":
        is_used = np.bincount(self.codes, minlength=len(self.levels)) > 0
        if is_used.all():
            return self
        levels = [self.levels[k] for k in np.flatnonzero(is_used)]
        return replace(self, codes=(np.cumsum(is_used) - 1)[self.codes], levels=levels)


Column = np.ndarray | Labels


class Source:
    """The `data` of a fit or a prediction, which is None if the model holds its own arrays."""

    def __init__(self, given: Any) -> None:
        self.given = given
        self.data: Data | None = None if given is None else read_data(given)
        self.n_rows = None if self.data is None else self.data.n_rows
        self.indexes = {} if self.data is None else dict(self.data.indexes)
        form = [] if self.data is None else self.data.outline()
        is_named = isinstance(given, dict) or getattr(getattr(given, "dtype", None), "names", None)
        self.names: list[str] = (form.names if is_named else []) if isinstance(form, Flat) else form
        self._columns: dict[str, Column] = {}

    def column(self, name: str) -> Column:
        if self.data is None or not self.names:
            raise InputError(
                f"The model names the column {name!r}, so it needs a table or a dict of arrays: "
                "mx.fit(model, data=table)."
            )
        if name not in self._columns:
            column = read_column(self.data.lookup(name), f"Column {name!r}")
            self._columns[name] = one_per_row(column, f"Column {name!r}")
        return self._columns[name]

    def array(self, value: Any, name: str) -> Column:
        """An array that was passed beside the data, or as part of them."""
        column = read_column(value, name)
        if isinstance(column, np.ndarray) and not column.ndim:
            raise InputError(f"{name} must be a column's name or one value for each row.")
        self.n_rows = self.n_rows or len(column)
        if len(column) != self.n_rows:
            raise InputError(f"{name} has {len(column):,} rows, and the data {self.n_rows:,}.")
        self.indexes[name] = row_labels(value)
        return column

    def beside(self, value: Any, name: str) -> Column:
        """A keyword of `predict`: a column's name, one number for all rows, or an array."""
        if isinstance(value, str):
            return self.column(value)
        column = self.array(value if np.ndim(value) else np.full(self.n_rows or 1, value), name)
        check_alignment(self.indexes)
        return column


def broadcast(data: Any, others: Iterable[Any]) -> Any:
    """New data with single values, or a single row, repeated to the length of the rest."""
    lengths = [len(other) for other in others if np.ndim(other)]
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame) and len(frame) == 1 < max(lengths, default=1):
        data = frame.rows(named=True)[0]
    elif (
        np.ndim(row_labels(data)) and getattr(data, "ndim", 0) == 1 and data.index.dtype.kind == "O"
    ):
        data = data.to_dict()  # One row of a pandas table.
    if not isinstance(data, dict):
        return data
    count = max([*lengths, *(len(x) for x in data.values() if np.ndim(x))], default=1)
    return {name: x if np.ndim(x) else [x] * count for name, x in data.items()}


def read_column(value: Any, name: str) -> Column:
    """Labels if `value` holds text or is categorical, and otherwise float64."""
    native = value.to_native() if isinstance(value, nw.Series) else value
    series = nw.from_native(native, series_only=True, pass_through=True)
    is_series = isinstance(series, nw.Series)
    if is_series and series.dtype == nw.Categorical and hasattr(native, "iloc"):
        # An Arrow dictionary inside pandas has none of a pandas categorical's methods.
        native = getattr(native.array, "__arrow_array__", lambda: native)()
    if is_series and series.dtype in (nw.String, nw.Categorical, nw.Enum):
        return as_labels(native, name)
    try:
        return as_numbers(native, name).astype(float, copy=False)
    except InputError:
        array = as_array(native, name)
        if array.ndim != 1 or not any(isinstance(item, str) for item in array):
            raise
        return as_labels(native, name)


def as_labels(value: Any, name: str) -> Labels:
    """Levels follow the order that a categorical type declares, and are otherwise sorted."""
    codes = as_codes(value, name)
    examples = np.zeros(codes.max() + 2, np.int64)
    examples[codes] = np.arange(len(codes))
    series = nw.from_native(value, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return Labels(codes, as_array(value, name)[examples[:-1]].tolist(), False)
    levels, is_ordered = series[examples[:-1]].to_list(), nw.is_ordered_categorical(series)
    if isinstance(series.dtype, nw.Enum):
        declared = list(series.dtype.categories)
    elif series.dtype == nw.Categorical and series.implementation.is_pandas_like():
        declared = list(value.dtype.categories)
    elif is_ordered and series.implementation.is_pyarrow():
        declared = value.combine_chunks().dictionary.to_pylist()
    else:
        return Labels(codes, levels, False)
    place = {level: k for k, level in enumerate(declared)}
    return Labels(np.array([*(place[level] for level in levels), -1])[codes], declared, is_ordered)


def labels_of(column: Column) -> Labels:
    """Numbers as ordered labels, whole ones without a decimal point."""
    if isinstance(column, Labels):
        return column
    levels = np.unique(column[~np.isnan(column)])
    codes = np.where(np.isnan(column), -1, np.searchsorted(levels, column))
    return Labels(codes, [int(x) if x.is_integer() else x for x in levels.tolist()], True)


def numbers_of(column: Column, name: str) -> np.ndarray:
    if not isinstance(column, Labels):
        return column
    if any(not isinstance(level, int | float | np.number | np.bool_) for level in column.levels):
        raise InputError(
            f"{name} must hold numbers, not labels such as {column.levels[-1]!r}. For an "
            f"indicator, compare the column with a label: `column == {column.levels[-1]!r}`."
        )
    return np.array([*column.levels, np.nan], float)[column.codes]


def one_per_row(column: Column, name: str) -> Column:
    if isinstance(column, Labels) or column.ndim == 1:
        return column
    if column.shape[1:] != (1,):
        raise InputError(f"{name} must hold one value for each row; its shape is {column.shape}.")
    return column[:, 0]


def gaps_in(column: Column) -> np.ndarray:
    """Which rows are missing."""
    if isinstance(column, Labels):
        return column.codes < 0
    if not np.isnan(column.max(initial=0.0)):
        return np.zeros(len(column), bool)
    return np.asarray(np.isnan(column).any(tuple(range(1, column.ndim))))


def same_values(first: Column, second: Column) -> bool:
    if isinstance(first, Labels) and isinstance(second, Labels):
        place = {level: k for k, level in enumerate(second.levels)}
        codes = np.array([*(place.get(level, -2) for level in first.levels), -1])[first.codes]
        return np.array_equal(codes, second.codes)
    if isinstance(first, Labels) or isinstance(second, Labels):
        return False
    return np.array_equal(first, second, equal_nan=True)


def copied(column: Column, positions: np.ndarray) -> Column:
    """The rows at `positions`, in memory of their own. Codes are never the caller's."""
    if len(positions) < len(column):
        return column[positions]
    return column if isinstance(column, Labels) else column.copy()


def scattered(values: np.ndarray, positions: np.ndarray, n_rows: int) -> np.ndarray:
    """`values` at `positions` among all rows, and NaN in the others."""
    if len(positions) == n_rows:
        return values
    result = np.full((n_rows, *values.shape[1:]), np.nan)
    result[positions] = values
    return result
