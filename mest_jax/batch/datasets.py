"""The caller's data as one pool of rows, and which rows are whose."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace

import jax
import numpy as np

from mest_jax.engine.rows.segments import side_by_side
from mest_jax.errors import InputError, listing, rows_named
from mest_jax.problem.columns import as_array, as_codes, compact
from mest_jax.problem.data import is_column, read_data, row_labels
from mest_jax.problem.pytrees import flatten
from mest_jax.problem.read_design import (
    MAX_WAYS,
    PER_ROW,
    check_alignment,
    is_number,
    stratum_sizes,
)
from mest_jax.problem.replicate_weights import column_names
from mest_jax.problem.survey import Domain
from mest_jax.types import Dataset, PerRow


@dataclass(frozen=True)
class Members:
    """Member m has the rows `order[edges[m]:edges[m + 1]]` of `data`.

    Attributes:
        design: The options that have a value for each row, pooled likewise.
        order: None if the rows are in order already.
        labels: Each member's group, or its number.
        survey: If the members are domains of one sample, that of all the rows.
    """

    data: Dataset
    design: dict[str, PerRow]
    order: np.ndarray | None
    edges: np.ndarray
    labels: np.ndarray
    survey: Domain | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def one(self, m: int) -> tuple[Dataset, dict[str, PerRow]]:
        """A member's own data and design."""
        rows = np.arange(self.edges[m], self.edges[m + 1])
        rows = rows if self.order is None else self.order[rows]
        design = {name: _take(value, rows) for name, value in self.design.items()}
        if self.survey is not None:
            sizes = None if self.survey.sizes is None else self.survey.sizes[rows]
            design["subset"] = Domain(sizes, design.get("subset"))
        return _take(self.data, rows), design

    def as_domains(self, options: Mapping[str, PerRow]) -> "Members":
        """The same groups as parts of one sample, each of which keeps the whole design."""
        return replace(self, survey=Domain(stratum_sizes(read_data(self.data), options)))


def per_row(options: Mapping[str, PerRow]) -> dict[str, PerRow]:
    """The options that have a value for each row, of which a member takes its own."""
    given = {name: options[name] for name in PER_ROW if options.get(name) is not None}
    if is_number(given.get("fpc")):
        del given["fpc"]
    if column_names(table := given.get("replicate_weights")) is not None:
        del given["replicate_weights"]
    elif isinstance(table, list | tuple):
        given["replicate_weights"] = as_array(table, "replicate_weights")
    return given


def read_members(data: Dataset, by: PerRow, options: Mapping[str, PerRow]) -> Members:
    design = per_row(options)
    if data is None:
        raise InputError("There are no data. The order is fit_many(model, init, data).")
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    return _stacked(data, design) if by is None else _grouped(data, design, by, options)


def is_table(data: object) -> bool:
    return hasattr(data, "columns")


def _stacked(data: Dataset, design: dict[str, PerRow]) -> Members:
    if is_table(data):
        raise InputError('To fit each group of a table, name its column: by="group".')
    tree = flatten(data, "data", is_column)
    arrays = [as_array(leaf, name) for name, leaf in zip(tree.names, tree.leaves, strict=True)]
    shapes = {array.shape[:2] for array in arrays}
    if len(shapes) != 1 or len(shape := shapes.pop()) < 2 or 0 in shape:
        found = listing([f"{n} is {a.shape}" for n, a in zip(tree.names, arrays, strict=True)])
        raise InputError(
            f"Every array in data needs the same two leading axes, members by rows: {found}. "
            "Repeat a shared array with np.broadcast_to; for unequal sizes, pass by=."
        )

    def pooled(value: PerRow, name: str) -> PerRow:
        if names_columns(value):
            return value
        if isinstance(value, tuple):
            return tuple(pooled(way, name) for way in value)
        array = as_array(value, name)
        each = array.shape[-1:] if name == "replicate_weights" else ()
        if array.shape not in (whole := (*shape, *each), whole[1:]):
            raise InputError(f"{name} must have the shape {whole} or {whole[1:]}: {array.shape}.")
        return np.broadcast_to(array, whole).reshape(-1, *each)

    size, n_rows = shape
    data = tree.rebuild(array.reshape(size * n_rows, *array.shape[2:]) for array in arrays)
    design = {name: pooled(value, name) for name, value in design.items()}
    return Members(data, design, None, np.arange(size + 1) * n_rows, np.arange(size))


def _grouped(
    data: Dataset, design: dict[str, PerRow], by: PerRow, options: Mapping[str, PerRow]
) -> Members:
    source = read_data(data)
    if isinstance(by, str):
        keys = [source.lookup(by)]
    elif names_columns(by) and len(by) != source.n_rows:
        keys = [source.lookup(name) for name in by]
    else:
        keys = [by]
    indexes = {name: row_labels(value) for name, value in {"by": by, **design}.items()}
    check_alignment({**source.indexes, **indexes})
    for name, value in {"by": keys[0], **design}.items():
        ways = value if isinstance(value, tuple) else [value]
        lengths = (len(way) if isinstance(way, Sized) else None for way in ways)
        if not names_columns(value) and any(length != source.n_rows for length in lengths):
            raise InputError(f"{name} needs one value for each of the {source.n_rows} rows.")

    each = np.array([as_codes(key, "by") for key in keys])
    present = np.flatnonzero((each >= 0).all(0))
    if len(present) < source.n_rows and (options.get("missing") != "drop" or not len(present)):
        raise InputError(
            f"by is missing in {rows_named(np.flatnonzero((each < 0).any(0)))}. "
            'Fill in the values, or pass missing="drop" to leave those rows out.'
        )
    codes = np.zeros(len(present), np.int64)
    for more in each[:, present]:
        codes = compact(codes * (more.max() + 1) + more)
    order, edges = side_by_side(codes)
    order = present[order]
    parts = [as_array(key, "by").ravel()[order[edges[:-1]]] for key in keys]
    if len(parts) > 1:
        parts = [np.fromiter(zip(*(part.tolist() for part in parts), strict=True), object)]
    return Members(data, design, order, edges, parts[0])


def names_columns(value: PerRow) -> bool:
    is_several = isinstance(value, list | tuple) and 0 < len(value) <= MAX_WAYS
    return isinstance(value, str) or (is_several and all(isinstance(v, str) for v in value))


def _take(value: Dataset, rows: np.ndarray) -> Dataset:
    """Some rows of an array, a series, a table or a pytree of them, in the same form."""
    if names_columns(value):
        return value
    if isinstance(value, np.ndarray | jax.Array):
        return np.asanyarray(value)[rows]
    if is_table(value):
        import narwhals as nw

        return nw.from_native(value, eager_only=True)[rows].to_native()
    tree = flatten(value, "data", is_column)
    return tree.rebuild(
        _take(leaf if is_table(leaf) else as_array(leaf, name), rows)
        for name, leaf in zip(tree.names, tree.leaves, strict=True)
    )
