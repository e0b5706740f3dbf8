"""Reading the weights and labels, and choosing the rows that enter a fit."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from mest_jax.errors import InputError, rows_named
from mest_jax.problem.columns import as_array, as_codes, as_numbers
from mest_jax.problem.data import Data, row_labels
from mest_jax.problem.sample import Sample

# The options of a fit that have a value for each row.
DESIGN = ("weights", "freq_weights", "cluster", "strata")
_WEIGHTS = {"weights", "freq_weights"}
MAX_WAYS = 8


def read_sample(
    data: Data, dtypes: Mapping[Hashable, np.dtype], **design: Any
) -> tuple[Sample, list[np.ndarray]]:
    """The rows to use, with their values of the columns in `dtypes`."""
    sample = choose_rows(data, dtypes, **design)
    rows = sample.positions if sample.n_left_out else slice(None)
    return sample, [data.column(key)[rows] for key in dtypes]


def choose_rows(
    data: Data,
    dtypes: Mapping[Hashable, np.dtype],
    *,
    missing: str,
    weights: Any = None,
    freq_weights: Any = None,
    cluster: Any = None,
    strata: Any = None,
    join: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Sample:
    """The rows to use. If other processes hold more of them, `join` adds their entries."""
    if missing not in ("raise", "drop", "pass"):
        raise InputError(f'missing must be "raise", "drop" or "pass", not {missing!r}.')
    ways = _read_ways(cluster, data.n_rows)
    given = {"weights": weights, "freq_weights": freq_weights, "strata": strata, **ways}
    given = {
        k: data.lookup(v) if isinstance(v, str) else v for k, v in given.items() if v is not None
    }
    check_alignment({**data.indexes, **{k: row_labels(v) for k, v in given.items()}})
    design = {name: _read_design(value, name, data.n_rows, join) for name, value in given.items()}

    keep = join(np.ones(data.n_rows, dtype=bool))
    for name in design.keys() & _WEIGHTS:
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
        exclude(np.isnan(values) if name in _WEIGHTS else values < 0, name)
    for key, dtype in dtypes.items():
        column = data.column(key)
        # An index cannot hold NaN, so the function could not handle it there.
        if (missing != "pass" or dtype.kind != "f") and join(np.r_[may_have_gaps(column)]).any():
            by_row = np.isnan(column.max(tuple(range(1, column.ndim))))
            exclude(join(by_row), data.describe(key, np.isnan(column.max(0))))
    if not keep.any():
        raise InputError("No rows are left after dropping those with missing values.")

    more_ways = [design[name] for name in ways]
    clusters = more_ways.pop(0) if more_ways else None
    if "strata" in design and more_ways:
        raise InputError("Strata cannot be combined with multiway clusters.")
    if "strata" in design and clusters is not None:
        # Surveys number their clusters afresh in each stratum.
        clusters = design["strata"] * (clusters.max() + 1) + clusters
    weights, freq_weights, strata = map(design.get, ("weights", "freq_weights", "strata"))
    sample = Sample(np.arange(len(keep)), weights, freq_weights, clusters, strata, tuple(more_ways))
    if design or not keep.all():
        sample = sample.take(slice(None) if keep.all() else keep)
    _check_strata(sample)
    return sample


def columns_for(
    data: Data, dtypes: Mapping[Hashable, np.dtype], sample: Sample | None
) -> list[np.ndarray]:
    """Further columns for a fit's `sample`, from all of the rows that were passed to it."""
    if sample is None:
        return [data.column(key) for key in dtypes]
    if data.n_rows != sample.n_rows + sample.n_left_out:
        raise InputError(
            f"data must have the {sample.n_rows + sample.n_left_out:,} rows passed to fit."
        )
    rows = sample.positions if sample.n_left_out else slice(None)
    columns = [data.column(key)[rows] for key in dtypes]
    for key, column in zip(dtypes, columns, strict=True):
        if may_have_gaps(column):
            gaps = np.isnan(column).reshape(len(column), -1).any(1)
            raise InputError(
                f"{data.describe(key)} is missing in {rows_named(sample.positions[gaps])}."
            )
    return columns


def _read_ways(cluster: Any, n_rows: int) -> dict[str, Any]:
    """Several label arrays, column names or columns of a table make several ways."""
    if hasattr(cluster, "columns"):
        cluster = tuple(cluster[name] for name in getattr(cluster, "column_names", cluster.columns))
    elif getattr(cluster, "ndim", 1) == 2 and len(cluster) == n_rows:
        cluster = tuple(cluster.T)
    is_several = (
        isinstance(cluster, tuple | list)
        and 0 < len(cluster) <= MAX_WAYS
        and (
            all(np.ndim(way) > 0 for way in cluster)
            or (len(cluster) != n_rows and all(isinstance(way, str) for way in cluster))
        )
    )
    if is_several:
        return {f"cluster[{k}]": way for k, way in enumerate(cluster)}
    return {} if cluster is None else {"cluster": cluster}


def _check_strata(sample: Sample) -> None:
    if sample.strata is None or (strata := sample.unit_strata) is None:
        return
    is_lonely = np.bincount(strata, sample.counts if sample.clusters is None else None) < 2
    if is_lonely.any():
        raise InputError(
            f"A stratum has a single {'row' if sample.clusters is None else 'cluster'}, so its "
            f"variance is unknown: {rows_named(sample.positions[is_lonely[sample.strata]])}. "
            "Merge it with a similar stratum."
        )


def may_have_gaps(column: np.ndarray) -> bool:
    # The maximum is NaN if any entry is, and takes one pass with no temporary.
    return column.dtype.kind == "f" and bool(np.isnan(column.max(initial=0.0)))


def _read_design(value: Any, name: str, n_rows: int, join: Callable[..., Any]) -> np.ndarray:
    values = as_numbers(value, name).astype(float) if name in _WEIGHTS else as_array(value, name)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise InputError(
            f"{name} needs one value for each of the {n_rows} rows; its shape is {values.shape}."
        )
    values = join(values.ravel())
    values = values if name in _WEIGHTS else as_codes(values, name)
    faults = {}
    if name in _WEIGHTS:
        faults = {"negative": values < 0, "infinite": np.isinf(values)}
    if name == "freq_weights":
        faults["not a whole number (sampling weights go in weights=)"] = values > np.floor(values)
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"{name} is {fault} in {rows_named(np.flatnonzero(rows))}.")
    return values


def check_alignment(indexes: dict[str, Any]) -> None:
    """pandas users expect rows to be matched by label, but we match them by position."""
    labelled = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in labelled[1:]:
        first, reference = labelled[0]
        if len(index) == len(reference) and not index.equals(reference):
            raise InputError(
                f"{name} and {first} have different pandas indexes, so it is unclear which rows "
                "belong together. Align them, or pass .to_numpy() to match rows by position."
            )
