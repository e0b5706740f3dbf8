"""A survey's replicate weights, which stand for a design that is not published."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError, listing, rows_named
from mest_jax.problem.columns import as_numbers
from mest_jax.problem.data import Data
from mest_jax.types import Dataset

_SCALES = (
    "For R replicates it is (R - 1) / R for a jackknife, 1 / R for BRR, 1 / (R (1 - rho)^2) for "
    "Fay's method, 4 / R for successive differences and 1 / (R - 1) for a bootstrap; the survey's "
    "documentation says which."
)
# The replicates' mean may miss the weights by this share, through rounding and calibration; and
# by chance, up to what has probability exp(-_SURPRISE).
_SLACK, _SURPRISE = 0.05, 12
_CHECKED_ROWS = 4096
_RANK_TOL = 1e-10  # The square of that of R's survey package.
_LOW_SHARE = 0.25  # Of the range of a row's weights.
_BALANCE_TOL, _DISTINCT_DECIMALS, _MOST_BY_LUCK = 1e-4, 9, 3


@dataclass(frozen=True, eq=False)
class ReplicateWeights:
    """The covariance is `sum_r scales[r] (theta_r - theta) (theta_r - theta)'`.

    Attributes:
        table: Replicates by rows. The samples of some of the rows share it.
        columns: Where the sample's rows are in `table`.
    """

    table: np.ndarray
    scales: np.ndarray
    columns: np.ndarray

    def __len__(self) -> int:
        return len(self.table)

    @property
    def matrix(self) -> np.ndarray:
        """Replicates by the sample's rows."""
        is_all = len(self.columns) == self.table.shape[1]
        return self.table if is_all else self.table[:, self.columns]

    @cached_property
    def rank(self) -> int:
        matrix = self.matrix
        products = matrix @ matrix.T
        lengths = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1.0))
        return int((np.linalg.eigvalsh(products / np.outer(lengths, lengths)) > _RANK_TOL).sum())

    @cached_property
    def units(self) -> np.ndarray:
        """The clusters that they stand for: rows whose weight is low in the same replicates."""
        matrix = self.matrix
        is_low = matrix < (1 - _LOW_SHARE) * matrix.min(0) + _LOW_SHARE * matrix.max(0)
        return np.unique(np.packbits(is_low, axis=0), axis=1, return_inverse=True)[1].ravel()

    def take(self, rows: np.ndarray | slice) -> "ReplicateWeights":
        return replace(self, columns=self.columns[rows])


def read_table(value: Dataset, data: Data) -> np.ndarray:
    """Rows by replicates, from a table, a matrix or its name, or the names of its columns."""
    if isinstance(value, str):
        value = data.lookup(value)
    elif (names := column_names(value)) is not None:
        if len(set(names)) < len(names):
            raise InputError("replicate_weights names a column more than once.")
        value = np.column_stack([as_numbers(data.lookup(n), f"Column {n!r}") for n in names])
    table = as_numbers(value, "replicate_weights")
    if table.ndim != 2 or len(table) != data.n_rows or table.shape[1] < 2:
        hint = " Is it transposed?" * (table.shape[1:] == (data.n_rows,))
        raise InputError(
            f"replicate_weights needs the {data.n_rows:,} rows of the data, and a column for each "
            f"of two or more replicates; its shape is {table.shape}.{hint}"
        )
    return table


def column_names(value: Dataset) -> list[str] | None:
    """The strings in a list, a tuple, an array or a pandas index; None for anything else."""
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return [*value] if is_list and len(value) and all(isinstance(v, str) for v in value) else None


def of_rows(
    table: np.ndarray, scale: ArrayLike | None, positions: np.ndarray, weights: np.ndarray | None
) -> ReplicateWeights:
    """A checked copy of the rows at `positions`, whose own `weights` the replicates replace."""
    matrix = np.array(table[positions].T, float, order="C")
    for fault, rows in ("negative", matrix.min(0) < 0), ("infinite", np.isinf(matrix.max(0))):
        if rows.any():
            raise InputError(f"replicate_weights is {fault} in {rows_named(positions[rows])}.")
    scales = _read_scales(scale, len(matrix))
    _check_centre(matrix, weights)
    matrix /= matrix.max() or 1.0
    return ReplicateWeights(matrix, scales, np.arange(len(positions)))


def check_none_is_empty(table: np.ndarray) -> None:
    if len(empty := np.flatnonzero(~(table > 0).any(0))):
        raise InputError(
            f"replicate_weights has no positive weight in replicate {listing(empty)} "
            "(counting from 0)."
        )


def _read_scales(scale: ArrayLike | None, count: int) -> np.ndarray:
    if scale is None:
        raise InputError(
            f"replicate_weights needs replicate_scale=, the factor on each squared deviation. "
            f"{_SCALES}"
        )
    scales = np.array(as_numbers(scale, "replicate_scale"), float)
    if scales.shape not in ((), (count,)):
        raise InputError(
            f"replicate_scale must be a number, or one for each of the {count} replicates; its "
            f"shape is {scales.shape}."
        )
    if not (np.isfinite(scales).all() and scales.min() >= 0 and scales.any()):
        raise InputError(f"replicate_scale must be positive and finite. {_SCALES}")
    return np.broadcast_to(scales, count)


def _check_centre(matrix: np.ndarray, weights: np.ndarray | None) -> None:
    """Replicates around other weights would add the gap between two estimates to the variance."""
    some = slice(None, None, -(-matrix.shape[1] // _CHECKED_ROWS))
    factors = matrix[:, some] / (1.0 if weights is None else weights[some])
    means = factors.mean(0)
    if means.var() <= _by_chance(factors) + (_SLACK * means.mean()) ** 2:
        return
    if weights is None:
        raise InputError(
            "The replicate weights vary around sampling weights that the fit lacks. Pass the "
            "full sample's as weights=."
        )
    raise InputError(
        "The replicate weights do not follow the fit's own weights, which they replace. "
        "If they are multipliers, pass them times the fit's weights."
    )


def _by_chance(factors: np.ndarray) -> float:
    """Laurent and Massart's bound on the variance, between rows, of the replicates' mean."""
    (count, n_rows), means = factors.shape, factors.mean(0)
    deviations = factors - means
    deviations -= deviations.mean(1, keepdims=True)
    products = deviations @ deviations.T / (n_rows * count * (count - 1))
    # Half-samples and jackknives are balanced, which leaves nothing to chance: in every row the
    # mean is the same multiple of the midrange, or of the median. A few can agree by luck.
    is_telling = min(count, len(np.unique(means.round(_DISTINCT_DECIMALS)))) > _MOST_BY_LUCK
    for centre in (factors.min(0) + factors.max(0)) / 2, np.median(factors, axis=0):
        ratios = centre[means > 0] / means[means > 0]
        if is_telling and ratios.std() < _BALANCE_TOL * ratios.mean():
            return 0.0
    size, largest = np.linalg.norm(products), np.linalg.eigvalsh(products)[-1]
    return float(np.trace(products) + 2 * np.sqrt(_SURPRISE) * size + 2 * _SURPRISE * largest)
