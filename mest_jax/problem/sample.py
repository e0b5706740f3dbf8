"""The rows that enter a fit, with their weights and clusters."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mest_jax.errors import InputError, rows_named
from mest_jax.problem.columns import as_codes, as_numbers
from mest_jax.problem.data import Data, row_labels


@dataclass(frozen=True)
class Sample:
    """How the rows were sampled.

    Attributes:
        positions: Where each row stands in the caller's data.
        weights: Sampling weights with mean 1 over observations, or None.
        counts: How many observations each row stands for, or None.
        clusters: Codes from 0 to `n_clusters - 1`, or None.
    """

    positions: np.ndarray
    weights: np.ndarray | None = None
    counts: np.ndarray | None = None
    clusters: np.ndarray | None = None
    n_left_out: int = 0

    @property
    def n_rows(self) -> int:
        return len(self.positions)

    @property
    def n_obs(self) -> int:
        return self.n_rows if self.counts is None else int(self.counts.sum())

    @property
    def n_clusters(self) -> int | None:
        return None if self.clusters is None else int(self.clusters.max()) + 1

    @property
    def n_units(self) -> int:
        """The clusters if there are any, and otherwise the rows."""
        return self.n_clusters or self.n_rows

    def take(self, rows: np.ndarray) -> "Sample":
        """The sample of some of the rows."""
        weights, counts, clusters = (
            None if a is None else a[rows] for a in (self.weights, self.counts, self.clusters)
        )
        if weights is not None:
            weights = weights / weights.max()
            weights /= np.average(weights, weights=counts)
        if clusters is not None:
            clusters = np.unique(clusters, return_inverse=True)[1]
        positions = self.positions[rows]
        left_out = self.n_left_out + self.n_rows - len(positions)
        return Sample(positions, weights, counts, clusters, left_out)


def read_sample(
    data: Data,
    dtypes: Mapping[Hashable, np.dtype],
    *,
    weights: Any,
    freq_weights: Any,
    cluster: Any,
    missing: str,
) -> tuple[Sample, list[np.ndarray]]:
    """Choose the rows to use. Returns them with the columns in `dtypes`, not yet copied."""
    if missing not in ("raise", "drop", "pass"):
        raise InputError(f'missing must be "raise", "drop" or "pass", not {missing!r}.')
    given = {"weights": weights, "freq_weights": freq_weights, "cluster": cluster}
    given = {k: data.lookup(v) if isinstance(v, str) else v for k, v in given.items()}
    _check_alignment({**data.indexes, **{k: row_labels(v) for k, v in given.items()}})
    design = {
        name: _read_design(value, name, data.n_rows)
        for name, value in given.items()
        if value is not None
    }

    keep = np.ones(data.n_rows, dtype=bool)
    for name in design.keys() - {"cluster"}:
        keep &= design[name] != 0
    if not keep.any():
        raise InputError("Every row has weight zero.")

    def exclude(gaps: np.ndarray, name: str) -> None:
        if missing != "drop" and (gaps & keep).any():
            raise InputError(
                f"{name} is missing in {rows_named(np.flatnonzero(gaps & keep))}. "
                'Fill in the values, or pass missing="drop" to leave those rows out.'
            )
        keep[gaps] = False

    for name, values in design.items():
        exclude(values < 0 if name == "cluster" else np.isnan(values), name)
    columns = [data.column(key) for key in dtypes]
    for (key, dtype), column in zip(dtypes.items(), columns, strict=True):
        # An index cannot hold NaN, so the function could not handle it there.
        if (missing != "pass" or dtype.kind != "f") and _may_have_gaps(column):
            gaps = np.isnan(column)
            exclude(gaps.any(tuple(range(1, gaps.ndim))), data.describe(key, gaps.any(0)))
    if not keep.any():
        raise InputError("No rows are left after dropping those with missing values.")

    weights, freq_weights, cluster = map(design.get, given)
    sample = Sample(np.arange(data.n_rows), weights, freq_weights, cluster)
    if not keep.all():
        columns = [column[keep] for column in columns]
    return (sample.take(keep) if design or not keep.all() else sample), columns


def _may_have_gaps(column: np.ndarray) -> bool:
    # The maximum is NaN if any entry is, and takes one pass with no temporary.
    return column.dtype.kind == "f" and bool(np.isnan(column.max(initial=0.0)))


def _read_design(value: Any, name: str, n_rows: int) -> np.ndarray:
    values = as_codes(value, name) if name == "cluster" else as_numbers(value, name).astype(float)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise InputError(
            f"{name} needs one value for each of the {n_rows} rows; its shape is {values.shape}."
        )
    values = values.ravel()
    faults = {}
    if name != "cluster":
        faults = {"negative": values < 0, "infinite": np.isinf(values)}
    if name == "freq_weights":
        faults["not a whole number (sampling weights go in weights=)"] = values > np.floor(values)
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"{name} is {fault} in {rows_named(np.flatnonzero(rows))}.")
    return values


def _check_alignment(indexes: dict[str, Any]) -> None:
    """pandas users expect rows to be matched by label, but we match them by position."""
    labelled = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in labelled[1:]:
        first, reference = labelled[0]
        if len(index) == len(reference) and not index.equals(reference):
            raise InputError(
                f"{name} and {first} have different pandas indexes, so it is unclear which rows "
                "belong together. Align them, or pass .to_numpy() to match rows by position."
            )
