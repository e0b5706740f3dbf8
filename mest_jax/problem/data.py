"""The caller's data: its columns on demand, and the `row` that the function receives."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol, TypeAlias

import jax
import numpy as np

from mest_jax.errors import InputError, listing
from mest_jax.problem.columns import as_numbers
from mest_jax.problem.pytrees import Flat, flatten, is_list_of_numbers
from mest_jax.types import Dataset, PerRow, PyTree

# From a column's key to what stands for it in a row.
Reader = Callable[[Hashable], PyTree]
# A pandas index, or None.
RowLabels: TypeAlias = Any


class Data(Protocol):
    """Rows of data, split into columns that are converted only when they are read."""

    @property
    def n_rows(self) -> int: ...

    @property
    def indexes(self) -> dict[str, RowLabels]:
        """The pandas index of each part that has one."""

    def column(self, key: Hashable) -> np.ndarray:
        """The numbers under `key`, with rows along the first axis."""

    def describe(self, key: Hashable, where: np.ndarray | None = None) -> str:
        """The column's name in a message; `where` marks the entries of a row at fault."""

    def lookup(self, name: str) -> PerRow:
        """The unconverted column that the caller named."""

    def known_keys(self) -> list[Hashable]:
        """The keys that every row holds, whatever the function reads."""

    def row(self, read: Reader) -> PyTree:
        """One row, whose entries come from `read(key)`."""

    def outline(self) -> Flat | list[str]:
        """The form of a row, without the data: a tree, or a table's column names."""


class Ready(Data):
    """The base of data that a ready-made model has prepared, which `fit` takes as they are."""


def read_data(data: Dataset) -> Data:
    """Wrap an array, a pytree of arrays or a table."""
    if data is None:
        raise InputError("There are no data. The order is fit(model, init, data).")
    if isinstance(data, Ready):
        return data
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    if isinstance(data, np.ndarray | jax.Array | tuple | list | dict):
        source: Data = Arrays(data)
    else:
        import narwhals as nw

        try:
            frame = nw.from_native(data, pass_through=True)
        except nw.exceptions.DuplicateError as error:
            raise InputError(f"The table has repeated column names. {error}") from error
        if isinstance(frame, nw.LazyFrame):
            raise InputError("data is a lazy table. Pass data.collect().")
        source = Table(frame) if isinstance(frame, nw.DataFrame) else Arrays(data)
    if source.n_rows == 0:
        raise InputError("The data have no rows.")
    return source


def row_labels(value: object) -> RowLabels:
    """The index of a pandas object, or None."""
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None


class Arrays:
    """An array, or a pytree of arrays with one leading length."""

    def __init__(self, data: Dataset) -> None:
        self._tree = flatten(data, "data", is_column)
        named = dict(zip(self._tree.names, self._tree.leaves, strict=True))
        self.indexes = {name: row_labels(leaf) for name, leaf in named.items()}
        lengths = {name: _length(leaf, name) for name, leaf in named.items()}
        if len(set(lengths.values())) > 1:
            found = listing([f"{name} has {length}" for name, length in lengths.items()])
            raise InputError(f"The arrays in data must have the same number of rows: {found}.")
        self.n_rows = next(iter(lengths.values()), 0)
        self._columns: dict[Hashable, np.ndarray] = {}
        self._unreadable: dict[int, _Unreadable] = {}
        for key, leaf in enumerate(self._tree.leaves):
            try:
                self._columns[key] = as_numbers(leaf, self.describe(key))
            except InputError as error:
                self._unreadable[key] = _Unreadable(error)
        if self._unreadable and not self._columns and not isinstance(data, dict):
            self._unreadable[0].refuse()

    def column(self, key: Hashable) -> np.ndarray:
        return self._columns[key]

    def describe(self, key: Hashable, where: np.ndarray | None = None) -> str:
        assert isinstance(key, int)
        name = self._tree.names[key]
        if where is None or where.ndim != 1:
            return name
        return f"{name} (column {listing(np.flatnonzero(where))})"

    def lookup(self, name: str) -> PerRow:
        if name not in self._tree.names:
            raise _no_such_column(name, self._tree.names)
        return self._tree.leaves[self._tree.names.index(name)]

    def known_keys(self) -> list[Hashable]:
        return list(self._columns)

    def row(self, read: Reader) -> PyTree:
        keys = range(len(self._tree.leaves))
        return self._tree.rebuild(self._unreadable.get(key) or read(key) for key in keys)

    def outline(self) -> Flat:
        return self._tree._replace(leaves=[])


class Table:
    """A pandas, Polars or Arrow table. A key is a column name or a tuple of them."""

    def __init__(self, frame: Dataset) -> None:
        self._frame = frame
        self._names = list(frame.columns)
        self._columns: dict[Hashable, np.ndarray] = {}
        self.n_rows = len(frame)
        self.indexes = {"data": row_labels(frame.to_native())}

    def column(self, key: Hashable) -> np.ndarray:
        if key not in self._columns:
            self._columns[key] = (
                np.column_stack([self.column(name) for name in key])
                if isinstance(key, tuple)
                else as_numbers(self.lookup(key), self.describe(key))
            )
        return self._columns[key]

    def describe(self, key: Hashable, where: np.ndarray | None = None) -> str:
        if not isinstance(key, tuple):
            return f"Column {key!r}"
        names = key if where is None else [key[j] for j in np.flatnonzero(where)]
        return f"Column {listing([repr(name) for name in names])}"

    def lookup(self, name: Hashable) -> PerRow:
        if name not in self._names:
            raise _no_such_column(name, self._names)
        return self._frame.get_column(name)

    def known_keys(self) -> list[Hashable]:
        return []

    def row(self, read: Reader) -> PyTree:
        return Row(read, self._names)

    def outline(self) -> list[str]:
        return self._names


@dataclass(frozen=True)
class StoredColumns:
    """The columns that a fit copied, in the form in which the caller gave them."""

    form: Flat | list[str]
    keys: list[Hashable]
    columns: Sequence[np.ndarray] = ()
    n_rows: int = 0
    indexes: dict[str, RowLabels] = field(default_factory=dict)

    def with_columns(self, columns: Sequence[np.ndarray]) -> "StoredColumns":
        return replace(self, columns=columns, n_rows=len(columns[0]) if columns else 0)

    def column(self, key: Hashable) -> np.ndarray:
        for known, column in zip(self.keys, self.columns, strict=True):
            if known == key:
                return column
            if isinstance(known, tuple) and key in known:
                return column[:, known.index(key)]
        if isinstance(key, tuple):
            return np.column_stack([self.column(name) for name in key])
        raise self._not_copied(key)

    def describe(self, key: Hashable, where: np.ndarray | None = None) -> str:
        if isinstance(self.form, Flat) and isinstance(key, int):
            return self.form.names[key]
        return f"Column {key!r}"

    def lookup(self, name: str) -> PerRow:
        return self.column(name)

    def known_keys(self) -> list[Hashable]:
        return self.keys if isinstance(self.form, Flat) else []

    def row(self, read: Reader) -> PyTree:
        if not isinstance(self.form, Flat):
            return Row(read, self.form)
        keys = range(len(self.form.names))
        return self.form.rebuild(
            read(k) if k in self.keys else _Unreadable(self._not_copied(k)) for k in keys
        )

    def outline(self) -> Flat | list[str]:
        return self.form

    def _not_copied(self, key: Hashable) -> InputError:
        return InputError(f"{self.describe(key)} was not read by the model. Pass data= again.")


# Static, so that a row can be handed to the user's own jitted helpers.
@jax.tree_util.register_static
class Row:
    """One row of a table: `row["age"]` is a number and `row[["age", "income"]]` a vector."""

    def __init__(self, read: Reader, names: list[str]) -> None:
        self._read = read
        self._names = names

    def __getitem__(self, key: str | Iterable[str]) -> PyTree:
        return self._read(key if np.isscalar(key) else tuple(key))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> NoReturn:
        raise InputError('A table\'s row is read by name: row["y"], or row[["x1", "x2"]].')

    def __repr__(self) -> str:
        return f'a table\'s row, read as row["name"], with columns {listing(self._names)}'


@jax.tree_util.register_static
class _Unreadable:
    """Stands in a row for an array that is not numeric, and objects only if it is used."""

    def __init__(self, error: InputError) -> None:
        self._message = str(error)

    def refuse(self, *_: object) -> NoReturn:
        raise InputError(self._message)

    __eq__ = __ne__ = __getitem__ = __index__ = refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<{self._message}>"


def is_column(node: object) -> bool:
    if type(node) is tuple:
        return bool(node) and all(item is None or np.isscalar(item) for item in node)
    return is_list_of_numbers(node)


def _length(leaf: PerRow, name: str) -> int:
    shape = getattr(leaf, "shape", None)
    if shape is not None and len(shape):
        return int(shape[0])
    if shape is not None or isinstance(leaf, str) or not hasattr(leaf, "__len__"):
        raise InputError(
            f"{name} is a single value, but everything in data needs one entry for each row. "
            "Let the function read constants from its closure."
        )
    return len(leaf)


def _no_such_column(name: Hashable, names: list[str]) -> InputError:
    return InputError(f"The data have no column {name!r}. They have {listing(names, 20)}.")
