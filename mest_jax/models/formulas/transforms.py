"""Functions in a formula that learn from the fit's rows, and then treat all rows alike.

Each takes its column, its arguments and the rows' frequency weights, and returns what it learnt: a
function of the column alone, which works on an array and on a traced value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias

import numpy as np

from mest_jax.models.formulas.traced import Operand, Traced, numbers
from mest_jax.types import Array

Counts: TypeAlias = np.ndarray | None


@dataclass(frozen=True)
class Learner:
    """Marks `learn(values, ..., counts=)` as such a function."""

    learn: Callable[..., Operand]

    def __call__(self, values: Operand, *args: Operand, **options: Operand) -> Operand:
        return self.learn(values, *args, counts=None, **options)(values)


@dataclass(frozen=True, eq=False)
class Basis:
    """A learnt function `(module, x)` of numbers.

    Attributes:
        fields: What to call its columns, if it makes several.
        spans_intercept: Whether they sum to 1, so that the first goes beside an intercept.
    """

    function: Callable[[ModuleType, Array], Array]
    fields: range | None = None
    spans_intercept: bool = False

    def __call__(self, values: Operand) -> Operand:
        result = self.function(*numbers(values))
        return Traced(result) if isinstance(values, Traced) else result


@Learner
def scale(
    data: Operand, center: Operand = True, scale: Operand = True, ddof: float = 1, *, counts: Counts
) -> Basis:
    """`(x - center) / scale`. True is the mean, and the root of `sum(centred^2) / (n - ddof)`."""
    x = numbers(data)[1]
    shift = np.average(x, 0, counts) if center is True else np.asarray(center, float)
    size = np.asarray(1.0 if scale is False else scale, float)
    if scale is True:
        n = len(x) if counts is None else counts.sum()
        size = np.sqrt(np.average((x - shift) ** 2, 0, counts) * n / (n - ddof))
    if any(np.ndim(constant) >= x.ndim and constant.size > 1 for constant in (shift, size)):
        raise ValueError("center and scale are True, False or one number.")
    return Basis(lambda _, x: (x - shift) / size)


@Learner
def center(data: Operand, *, counts: Counts) -> Basis:
    return scale.learn(data, scale=False, counts=counts)


@Learner
def standardize(
    x: Operand, center: Operand = True, rescale: Operand = True, ddof: float = 0, *, counts: Counts
) -> Basis:
    return scale.learn(x, center, rescale, ddof, counts=counts)


@Learner
def poly(x: Operand, degree: int = 1, raw: bool = False, *, counts: Counts) -> Basis:
    """Polynomials that are orthonormal over the fit's rows, or with `raw` the powers themselves.

    They follow the recurrence `c[k + 1] p[k + 1] = (x - a[k]) p[k] - c[k] p[k - 1]`.
    """
    x, degree = one_column(x), whole_number(degree, "degree", 1)
    if raw:
        return Basis(lambda xp, x: xp.stack([x**k for k in range(1, degree + 1)], 1), range(degree))
    if all(len(np.unique(some)) <= degree for some in (x[:1000], x)):
        raise ValueError("The degree must be less than the number of distinct values.")
    weights = np.ones(len(x)) if counts is None else counts
    # Far from zero, a[k] would be rounded to fewer digits than the spread of x needs.
    middle, centres, norms = x.mean(), list[float](), [np.sqrt(weights.sum())]

    def polynomials(xp: ModuleType, x: Array) -> Array:
        x, found = x - middle, [0.0, 1 / norms[0]]
        for k in range(degree):
            if is_first := k == len(centres):
                centres.append(weights @ (x * found[-1] ** 2))
            following = (x - centres[k]) * found[-1] - norms[k] * found[-2]
            if is_first:
                norms.append(np.sqrt(weights @ following**2))
            found.append(following / norms[k + 1])
        return xp.stack(found[2:], 1)

    polynomials(np, x)
    weights = np.empty(0)  # The learnt function does not keep the rows.
    return Basis(polynomials, range(1, degree + 1))


def quantiles(x: np.ndarray, shares: float | np.ndarray, counts: Counts) -> np.ndarray:
    """`np.quantile` of `x` with each value repeated `counts` times."""
    if counts is None or not len(x):
        return np.quantile(x, shares)
    order = np.argsort(x)
    ends = np.cumsum(counts[order])
    ranks = np.asarray(shares) * (ends[-1] - 1)
    low, high = (x[order[np.searchsorted(ends, f(ranks), "right")]] for f in (np.floor, np.ceil))
    return low + (high - low) * (ranks % 1)


def summary(statistic: Callable[..., Operand]) -> Learner:
    """A `statistic(x, counts, ...)` that keeps its value in the fit for new data."""

    def learn(
        x: Operand, *args: Operand, counts: Counts, na_rm: bool = False, **options: Operand
    ) -> Operand:
        return statistic(one_column(x), counts, *args, **options)

    return Summary(learn)


class Summary(Learner):
    """A learner whose result is a constant, and not a function."""

    def __call__(self, values: Operand, *args: Operand, **options: Operand) -> Operand:
        return self.learn(values, *args, counts=None, **options)


def one_column(values: Operand) -> np.ndarray:
    x = numbers(values)[1]
    if x.ndim != 1:
        raise ValueError("It takes one column.")
    if not np.isfinite(x).all():
        raise ValueError("Its argument is NaN or infinite where no value is missing.")
    return x


def whole_number(value: Operand, name: str, least: int) -> int:
    if np.ndim(value) or value != int(value) or value < least:
        raise ValueError(f"{name} must be one whole number, {least} or more.")
    return int(value)
