"""One array or series of the caller's, read as numbers or as labels."""

import numbers
from collections.abc import Sequence
from decimal import Decimal

import jax
import numpy as np

from mest_jax.errors import InputError
from mest_jax.problem.mapped import require_readable
from mest_jax.types import PerRow

# Beyond this, float64 rounds whole numbers, and so would merge identifiers.
LARGEST_EXACT = 2**53
# Codes that span up to this many times their number are renumbered by a table, without a sort.
_DENSE_SPAN = 8


def as_array(value: PerRow, name: str) -> np.ndarray:
    """A NumPy view or copy of `value`, in which anything missing is NaN or None."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{name} is being traced; fit cannot run under jit, vmap or grad.")
    require_readable(value, name)
    if isinstance(value, np.ma.MaskedArray):
        return _with_gaps(value.data, np.ma.getmaskarray(value))
    if isinstance(value, np.ndarray | jax.Array):
        return np.asarray(value)
    if hasattr(value, "toarray"):
        raise InputError(f"{name} is a sparse matrix. Pass a dense one: matrix.toarray().")
    if isinstance(value, list | tuple | range):
        return _from_sequence(value, name)

    import narwhals as nw

    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.Series):
        missing = wrapped.is_null().to_numpy()
        whole = wrapped.fill_null(0) if wrapped.dtype.is_integer() and missing.any() else wrapped
        return _with_gaps(whole.to_numpy(), missing)
    if isinstance(wrapped, nw.DataFrame):
        columns = [as_numbers(c, f"Column {c.name!r} of {name}") for c in wrapped.iter_columns()]
        return np.column_stack(columns)
    return np.asarray(value)


def as_numbers(value: PerRow, name: str, may_round: bool = False) -> np.ndarray:
    """`value` as a boolean, integer or floating array; NaN marks what is missing."""
    array = as_array(value, name)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind in "mM":
        raise InputError(
            f"{name} holds dates or durations. Convert it to numbers in the unit that you want."
        )
    if array.dtype != object:
        example = array.flat[0].item() if array.size else array.dtype
    else:
        allowed = (numbers.Real, Decimal, np.bool_, type(None))
        strange = {kind for kind in set(map(type, array.flat)) if not issubclass(kind, allowed)}
        if not strange:
            return array.astype(float) if may_round else _from_objects(array, name)
        example = next(item for item in array.flat if type(item) in strange)
    raise InputError(
        f"{name} holds values that are not real numbers, such as {example!r}. "
        "Convert it first: categories to indicator columns or to codes counted from 0."
    )


def as_codes(value: PerRow, name: str) -> np.ndarray:
    """Labels of any type as integers that follow their sorted order; -1 where missing."""
    if hasattr(value, "factorize") and value.dtype.kind == "O" and not value.isna().all():
        # pandas finds the distinct labels far faster than a loop over them does.
        places, distinct = value.factorize()
        return np.append(as_codes(np.array(distinct, dtype=object), name), -1)[places]
    if (codes := _codes_of_text(value)) is not None:
        return codes
    labels = as_array(value, name)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(f"{name} must hold one label for each row; its shape is {labels.shape}.")
    if labels.dtype.kind in "iub":
        return compact(labels.astype(np.int64) if labels.dtype != np.uint64 else labels)
    if labels.dtype != object:
        codes = np.unique(labels, return_inverse=True)[1]
        return np.where(labels != labels, -1, codes)
    present = [label for label in dict.fromkeys(labels) if label is not None and label == label]
    present.sort(key=lambda x: (0, x, "") if isinstance(x, int | float) else (1, 0, str(x)))
    code_of = {label: code for code, label in enumerate(present)}
    return np.array([code_of.get(label, -1) for label in labels], dtype=np.int64)


def compact(codes: np.ndarray) -> np.ndarray:
    """Integers renumbered from 0 in order, without gaps."""
    low = codes.min()
    if int(codes.max()) - int(low) > _DENSE_SPAN * len(codes):
        return np.unique(codes, return_inverse=True)[1]
    codes = (codes - low).astype(np.int64, copy=False)
    is_used = np.zeros(codes.max() + 1, bool)
    is_used[codes] = True
    return codes if is_used.all() else (np.cumsum(is_used) - 1)[codes]


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    """float64, unless that would round whole numbers such as identifiers."""
    floats = array.astype(np.float64)
    large = array[np.abs(floats) >= LARGEST_EXACT]
    if all(int(float(x)) == int(x) for x in large if isinstance(x, numbers.Integral)):
        return floats
    whole = np.array(array.tolist())
    if whole.dtype.kind not in "iu":
        raise InputError(
            f"{name} holds whole numbers that float64 would round, and missing values or "
            "fractions, which int64 cannot hold. Remove those rows, or convert it to floats."
        )
    return whole


def _codes_of_text(value: PerRow) -> np.ndarray | None:
    """For a Polars or Arrow column, which is slow to turn into Python strings."""
    if isinstance(value, np.ndarray | jax.Array | list | tuple):
        return None

    import narwhals as nw

    series = nw.from_native(value, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series) or series.implementation.is_pandas_like():
        return None
    if series.dtype not in (nw.String, nw.Categorical, nw.Enum):
        return None
    # An Arrow dictionary may hold numbers, whose order is not that of their text.
    if not all(isinstance(label, str) for label in series.drop_nulls().head(1).to_list() or [None]):
        return None
    series = series.cast(nw.String)
    distinct = sorted(series.drop_nulls().unique().to_list())
    codes = series.replace_strict(distinct, range(len(distinct)), return_dtype=nw.Int64)
    return np.array(codes.fill_null(-1).to_numpy())


def _from_sequence(values: Sequence[object], name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} has entries of unequal length.") from error
    # NumPy would turn a NaN among strings into the text "nan".
    return np.array(values, dtype=object) if array.dtype.kind in "US" else array


def _with_gaps(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    if not missing.any():
        return values
    if values.dtype.kind in "mM":
        return np.where(missing, values.dtype.type("NaT"), values)
    is_long = values.dtype.kind in "iu" and np.abs(values).max() > LARGEST_EXACT
    if values.dtype.kind in "biuf" and not is_long:
        return np.where(missing, np.nan, values)
    return np.where(missing, np.array(None), values)
