"""The caller's data as a model reads them: columns of numbers or of labels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np

from mest_jax.errors import InputError, optional
from mest_jax.problem.columns import LARGEST_EXACT, as_array, as_codes, as_numbers
from mest_jax.problem.data import Data, read_data, row_labels
from mest_jax.problem.pytrees import Flat
from mest_jax.problem.read_design import check_alignment
from mest_jax.types import Dataset, PerRow

# The caller's own name for a category or a column: text, a number, a date.
Label: TypeAlias = Any
LAST_DIGIT = 1e-14  # The relative error of a number that was written to 15 digits.


@dataclass(frozen=True)
class Labels:
    """A column of categories. `codes` index `levels`, and are -1 where missing.

    Attributes:
        are_dates: Whether the column holds dates or durations, and does not declare categories.
    """

    codes: np.ndarray
    levels: list[Label]
    is_ordered: bool
    are_dates: bool = False

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | np.ndarray) -> "Labels":
        return replace(self, codes=self.codes[rows])

    def without_unused(self) -> "Labels":
        is_used = np.bincount(self.codes, minlength=len(self.levels)) > 0
        if is_used.all():
            return self
        levels = [self.levels[k] for k in np.flatnonzero(is_used)]
        return replace(self, codes=(np.cumsum(is_used) - 1)[self.codes], levels=levels)

    def codes_among(self, levels: list[Label]) -> tuple[np.ndarray, list[str]]:
        """The codes of these rows among other `levels`, and the labels that are not there."""
        if self.levels == levels:
            return self.codes, []
        place = {level: k for k, level in enumerate(levels)}
        own = as_levels(self.levels, levels)
        codes = np.array([place.get(level, -1) for level in own], np.int64)[self.codes]
        return codes, [repr(self.levels[k]) for k in np.unique(self.codes[codes < 0])]

    def as_dates(self, like: list[Label], name: str) -> "Labels":
        """These labels as dates of the same kind as others."""
        levels = as_levels(self.levels, like)
        if any(type(level) is not type(like[0]) for level in levels):
            raise InputError(f"{name} must hold values such as {like[0]}, as it did in the fit.")
        return Labels(self.codes, levels, True, True)


Column = np.ndarray | Labels


class Source:
    """The `data` of a fit or a prediction, which is None if the model holds its own arrays."""

    def __init__(self, given: Dataset) -> None:
        self.given = given
        if isinstance(given, dict):
            given = {k: np.array(x, object) if _lists_dates(x) else x for k, x in given.items()}
        self.data: Data | None = None if given is None else read_data(given)
        self.n_rows = None if self.data is None else self.data.n_rows
        self.indexes = {} if self.data is None else dict(self.data.indexes)
        form = [] if self.data is None else self.data.outline()
        is_named = isinstance(given, dict) or getattr(getattr(given, "dtype", None), "names", None)
        labels = (form.names if is_named else []) if isinstance(form, Flat) else form
        # A table's labels may be numbers, which a formula can only spell as text.
        self.labels: dict[str, Label] = {str(label): label for label in labels}
        self.names = list(self.labels)
        if len(self.names) < len(labels):
            raise InputError("Two columns have labels that read alike, such as 1 and '1'.")
        self._columns: dict[str, Column] = {}

    def column(self, name: str) -> Column:
        if self.data is None or not self.names:
            raise InputError(
                f"The model names the column {name!r}, so it needs a table or a dict of arrays: "
                "mx.fit(model, data=table)."
            )
        if name not in self._columns:
            column = read_column(self.data.lookup(self.labels.get(name, name)), f"Column {name!r}")
            self._columns[name] = one_per_row(column, f"Column {name!r}")
        return self._columns[name]

    def unrounded(self, name: str) -> np.ndarray | None:
        """The column as Python's numbers, if float64 may have rounded them."""
        column = self.column(name)
        if isinstance(column, Labels) or not np.fmax.reduce(np.abs(column)) >= LARGEST_EXACT:
            return None
        assert self.data is not None
        given = as_array(self.data.lookup(self.labels.get(name, name)), name)
        return None if given.dtype.kind == "f" else given.ravel().astype(object)

    def array(self, value: PerRow, name: str) -> Column:
        """An array that was passed beside the data, or as part of them."""
        column = read_column(value, name)
        if isinstance(column, np.ndarray) and not column.ndim:
            raise InputError(f"{name} must be a column's name or one value for each row.")
        self.n_rows = self.n_rows or len(column)
        if len(column) != self.n_rows:
            raise InputError(f"{name} has {len(column):,} rows, and the data {self.n_rows:,}.")
        self.indexes[name] = row_labels(value)
        return column

    def beside(self, value: PerRow, name: str) -> Column:
        """A keyword of `predict`: a column's name, one number for all rows, or an array."""
        if isinstance(value, str):
            return self.column(value)
        column = self.array(value if np.ndim(value) else np.full(self.n_rows or 1, value), name)
        check_alignment(self.indexes)
        return column


def broadcast(data: Dataset, others: Iterable[PerRow]) -> Dataset:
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


def read_column(value: PerRow, name: str) -> Column:
    """Labels if `value` holds text or dates or is categorical, and otherwise float64."""
    native = value.to_native() if isinstance(value, nw.Series) else value
    series = nw.from_native(native, series_only=True, pass_through=True)
    is_series = isinstance(series, nw.Series)
    if is_series and series.dtype == nw.Categorical and hasattr(native, "iloc"):
        # An Arrow dictionary inside pandas has none of a pandas categorical's methods.
        native = getattr(native.array, "__arrow_array__", lambda: native)()
    if is_series and series.dtype in (nw.String, nw.Categorical, nw.Enum):
        return as_labels(native, name)
    try:
        return as_numbers(native, name, may_round=True).astype(float, copy=False)
    except InputError:
        array = as_array(native, name)
        if array.ndim == 1 and (array.dtype.kind in "mM" or any(map(_is_date, array))):
            return _dates(native, name)
        if array.ndim != 1 or not any(isinstance(item, str) for item in array):
            raise
        return as_labels(native, name)


def as_labels(value: PerRow, name: str) -> Labels:
    """Levels follow the order that a categorical type declares, and are otherwise sorted."""
    codes = as_codes(value, name)
    examples = np.zeros(codes.max() + 2, np.int64)
    examples[codes] = np.arange(len(codes))
    series = nw.from_native(value, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        found = as_array(value, name)[examples[:-1]]
        return Labels(codes, list(found) if found.dtype.kind in "mM" else found.tolist(), False)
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


def _dates(value: PerRow, name: str) -> Labels:
    """In pandas's types and in order of time, whichever library held them."""
    labels = as_labels(value, name)
    try:
        return replace(_merged(labels, [*map(_in_pandas, labels.levels)]), are_dates=True)
    except TypeError:
        raise InputError(f"{name} mixes dates with other values, or with time zones.") from None


def _is_date(value: object) -> bool:
    kinds = date, time, timedelta, np.datetime64, np.timedelta64
    return isinstance(value, kinds) or type(value).__name__ == "Period"


def _lists_dates(value: object) -> bool:
    return isinstance(value, list) and any(map(_is_date, value[:1]))


def _in_pandas(value: Label) -> Label:
    pandas = optional("pandas", "formula")
    if isinstance(value, timedelta | np.timedelta64):
        return pandas.Timedelta(value)
    return pandas.Timestamp(value) if isinstance(value, date | np.datetime64) else value


def as_levels(values: list[Label], levels: list[Label]) -> list[Label]:
    """`values`, each spelled as `levels` would: text may stand for a date or a number."""
    if not levels or isinstance(levels[0], str):
        return values
    known, by_text = set(levels), {str(level): level for level in levels}

    def spelled(value: Label) -> Label:
        if value in known:
            return levels[levels.index(value)] if isinstance(value, np.generic) else value
        if not (isinstance(levels[0], date) and isinstance(value, str | date | np.datetime64)):
            return by_text.get(str(value), _in_pandas(value) if _is_date(value) else value)
        zone = getattr(levels[0], "tzinfo", None)
        try:
            found = optional("pandas", "formula").Timestamp(value)
        except ValueError:
            return value
        if zone is not None:
            return found.tz_localize(zone) if found.tz is None else found.tz_convert(zone)
        if found.tz is not None:
            return str(value)
        return found if isinstance(levels[0], datetime) else found.date()

    return [*map(spelled, values)]


def tidied(labels: Labels) -> Labels:
    """Levels that are numbers, with whole ones as integers and the others to 15 digits, as in R."""
    rounded = (x if x.is_integer() else float(f"{x:.15g}") for x in labels.levels)
    return _merged(labels, [int(x) if x.is_integer() else x for x in rounded])


def _merged(labels: Labels, renamed: list[Label]) -> Labels:
    """With other names for the levels, sorted. Some may coincide."""
    if (levels := sorted(set(renamed))) == renamed:
        return replace(labels, levels=levels)
    place = {level: k for k, level in enumerate(levels)}
    codes = np.array([*(place[level] for level in renamed), -1])[labels.codes]
    return replace(labels, codes=codes, levels=levels)


def labels_of(column: Column) -> Labels:
    """Numbers as ordered labels."""
    if isinstance(column, Labels):
        return column
    levels = np.unique(column[~np.isnan(column)])
    codes = np.where(np.isnan(column), -1, np.searchsorted(levels, column))
    return tidied(Labels(codes, levels.tolist(), True))


def numbers_of(column: Column, name: str) -> np.ndarray:
    if not isinstance(column, Labels):
        return column
    if any(map(_is_date, column.levels)):
        raise InputError(
            f"{name} holds dates or durations. Convert it to numbers in the unit that you want."
        )
    if any(not isinstance(level, int | float | np.number | np.bool_) for level in column.levels):
        raise InputError(
            f"{name} must hold numbers, not labels such as {column.levels[-1]!r}. For an "
            f"indicator, compare the column with a label: column == {column.levels[-1]!r}."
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
