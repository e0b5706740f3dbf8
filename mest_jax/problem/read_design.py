"""Reading the weights and labels, and choosing the rows that enter a fit."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError, rows_named
from mest_jax.problem import replicate_weights as replication
from mest_jax.problem import survey
from mest_jax.problem.columns import as_array, as_codes, as_numbers
from mest_jax.problem.counts import nearly_whole
from mest_jax.problem.data import Data, RowLabels, row_labels
from mest_jax.problem.sample import Sample
from mest_jax.types import PerRow

# The options of a fit that have a value for each row; and all that say how rows were sampled.
PER_ROW = ("weights", "freq_weights", "subset", "cluster", "strata", "fpc", "replicate_weights")
DESIGN = (*PER_ROW, "replicate_scale")
# A row in which one of these is zero leaves the fit.
SELECTING = PER_ROW[:3]
_NUMBERS = {*SELECTING, "fpc"}
MAX_WAYS = 8


def read_sample(
    data: Data, dtypes: Mapping[Hashable, np.dtype], **design: PerRow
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
    join: Callable[[np.ndarray], np.ndarray] = np.asarray,
    **options: PerRow,
) -> Sample:
    """The rows to use, under the `options` in `DESIGN`.

    If other processes hold more of the rows, `join` adds their entries.
    """
    if missing not in ("raise", "drop", "pass"):
        raise InputError(f'missing must be "raise", "drop" or "pass", not {missing!r}.')
    domain = options.get("subset")
    if isinstance(domain, survey.Domain):
        options["subset"] = domain.subset
    design = _read_columns(data, options, join)
    ways = [name for name in design if name.startswith("cluster")]
    _check_compatible(design, ways, options.get("replicate_scale"))

    keep = join(np.ones(data.n_rows, dtype=bool))
    for name in design.keys() & {"weights", "freq_weights"}:
        keep &= design[name] != 0
    if not keep.any():
        raise InputError("Every row has weight zero.")
    # A ready-made model marks the rows that are no observations, as those of no trials are.
    if (void := getattr(data, "void", None)) is not None:
        keep &= ~void
        if not keep.any():
            raise InputError("No row has any trials or exposure.")

    def exclude(gaps: np.ndarray, name: str) -> None:
        if missing != "drop" and (gaps & keep).any():
            raise InputError(
                f"{name} is missing in {rows_named(np.flatnonzero(gaps & keep))}. "
                'Fill in the values, or pass missing="drop" to leave those rows out.'
            )
        keep[gaps] = False

    # Rows outside the subset still count in the design, so they too need their labels.
    for name in (name for name in ("strata", *ways, "freq_weights", "subset") if name in design):
        exclude(np.isnan(design[name]) if name in _NUMBERS else design[name] < 0, name)
    if "subset" in design:
        keep &= design["subset"] == 1
        if not keep.any():
            raise InputError("subset is true in none of the rows that could be used.")
    for name in (name for name in ("weights", "fpc", "replicate_weights") if name in design):
        exclude(np.isnan(design[name].reshape(len(keep), -1).max(1)), name)
    for key, dtype in dtypes.items():
        column = data.column(key)
        # An index cannot hold NaN, so the function could not handle it there.
        if (missing != "pass" or dtype.kind != "f") and join(np.r_[may_have_gaps(column)]).any():
            by_row = np.isnan(column.max(tuple(range(1, column.ndim))))
            exclude(join(by_row), data.describe(key, np.isnan(column.max(0))))
    if not keep.any():
        raise InputError("No rows are left after dropping those with missing values.")

    positions = np.arange(len(keep))
    if not design and keep.all():
        return Sample(positions)
    strata, clusters = _nested(design, len(keep), is_one_stratum="fpc" in design)
    weights, counts = design.get("weights"), design.get("freq_weights")
    more_ways, is_subset = tuple(design[name] for name in ways[1:]), "subset" in design
    sample = Sample(positions, weights, counts, clusters, strata, more_ways, is_subset=is_subset)
    sample = sample.take(slice(None) if keep.all() else keep)

    if isinstance(domain, survey.Domain) and domain.sizes is not None:
        sample = replace(sample, sizes=survey.by_stratum(sample, domain.sizes[sample.positions]))
    elif _is_survey(design, len(ways)) and sample.n_left_out:
        drawn = survey.units_drawn(strata, clusters, counts)
        sample = replace(sample, sizes=survey.by_stratum(sample, drawn[sample.positions]))
    elif _is_survey(design, len(ways)):
        sample = replace(sample, sizes=sample.stratum_sizes)
    if "fpc" in design:
        sample = survey.with_fractions(sample, design["fpc"][sample.positions])
    survey.check_strata(sample)
    if (table := design.get("replicate_weights")) is not None:
        if not isinstance(domain, survey.Domain):
            replication.check_none_is_empty(table)
        own = table, options.get("replicate_scale"), sample.positions, sample.weights
        sample = replace(sample, replicates=replication.of_rows(*own))
    return sample


def stratum_sizes(data: Data, options: Mapping[str, PerRow]) -> np.ndarray | None:
    """For each row of a survey, the units drawn in its stratum; None if no variance counts them."""
    given = [name for name in PER_ROW if options.get(name) is not None]
    if not _is_survey(given, len(_read_ways(options.get("cluster"), data.n_rows))):
        return None
    labels = {name: options.get(name) for name in ("strata", "cluster", "freq_weights")}
    design = _read_columns(data, labels, np.asarray)
    strata, clusters = _nested(design, data.n_rows, is_one_stratum="fpc" in given)
    return survey.units_drawn(strata, clusters, design.get("freq_weights"))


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


def _read_ways(cluster: PerRow, n_rows: int) -> dict[str, PerRow]:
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


def _read_columns(
    data: Data, options: Mapping[str, PerRow], join: Callable[[np.ndarray], np.ndarray]
) -> dict[str, np.ndarray]:
    """The options in `PER_ROW` as numbers or codes, with an entry for each way of clusters."""
    given: dict[str, PerRow] = {name: options.get(name) for name in PER_ROW if name != "cluster"}
    given |= _read_ways(options.get("cluster"), data.n_rows)
    given = {
        k: data.lookup(v) if isinstance(v, str) else v for k, v in given.items() if v is not None
    }
    check_alignment({**data.indexes, **{k: row_labels(v) for k, v in given.items()}})
    if "fpc" in given and is_number(given["fpc"]):
        if "strata" in given and given["fpc"] > 1:
            raise InputError("With strata, fpc needs each row's stratum's own population size.")
        given["fpc"] = np.full(data.n_rows, given["fpc"])
    table = given.pop("replicate_weights", None)
    design = {name: _read_design(value, name, data.n_rows, join) for name, value in given.items()}
    if table is not None:
        design["replicate_weights"] = join(replication.read_table(table, data))
    return design


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _check_compatible(
    design: Mapping[str, np.ndarray], ways: list[str], scale: ArrayLike | None
) -> None:
    stratifying = [name for name in ("strata", "fpc") if name in design]
    if stratifying and len(ways) > 1:
        raise InputError(f"{stratifying[0]} cannot be combined with multiway clusters.")
    if stratifying and "replicate_weights" in design:
        raise InputError(
            f"replicate_weights cannot be combined with {stratifying[0]}: they and their scale "
            "stand for the whole design. Pass one or the other."
        )
    if scale is not None and "replicate_weights" not in design:
        raise InputError("replicate_scale needs replicate_weights=.")


def _is_survey(given: Collection[str], n_ways: int) -> bool:
    """Whether units that lose their rows still count. Clusters alone only say what is dependent."""
    is_sampled = n_ways == 1 and ("weights" in given or "subset" in given)
    return is_sampled or "strata" in given or "fpc" in given


def _nested(
    design: Mapping[str, np.ndarray], n_rows: int, is_one_stratum: bool
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The codes of the strata, and of the first way's clusters within them."""
    strata, clusters = design.get("strata"), design.get("cluster", design.get("cluster[0]"))
    if strata is not None and clusters is not None:
        # Surveys number their clusters afresh in each stratum.
        clusters = np.where(clusters < 0, -1, strata * (clusters.max() + 1) + clusters)
    return np.zeros(n_rows, np.int64) if strata is None and is_one_stratum else strata, clusters


def may_have_gaps(column: np.ndarray) -> bool:
    # The maximum is NaN if any entry is, and takes one pass with no temporary.
    return column.dtype.kind == "f" and bool(np.isnan(column.max(initial=0.0)))


def _read_design(
    value: PerRow, name: str, n_rows: int, join: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    values = as_numbers(value, name).astype(float) if name in _NUMBERS else as_array(value, name)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        what = "true or false" if name == "subset" else "one value"
        raise InputError(
            f"{name} needs {what} for each of the {n_rows} rows; its shape is {values.shape}."
        )
    values = join(values.ravel())
    values = values if name in _NUMBERS else as_codes(values, name)
    faults = {}
    if name == "subset":
        faults["neither true nor false"] = (values != 0) & (values != 1) & ~np.isnan(values)
    elif name in _NUMBERS:
        faults = {"negative": values < 0, "infinite": np.isinf(values) & (name != "fpc")}
    if name == "freq_weights":
        values, is_whole = nearly_whole(values)
        faults["negative"] = values < 0
        faults["not a whole number (sampling weights go in weights=)"] = ~is_whole
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"{name} is {fault} in {rows_named(np.flatnonzero(rows))}.")
    return values


def check_alignment(indexes: Mapping[str, RowLabels]) -> None:
    """pandas users expect rows to be matched by label, but we match them by position."""
    labelled = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in labelled[1:]:
        first, reference = labelled[0]
        if len(index) == len(reference) and not index.equals(reference):
            raise InputError(
                f"{name} and {first} have different pandas indexes, so it is unclear which rows "
                "belong together. Align them, or pass .to_numpy() to match rows by position."
            )
