"""Functions in a formula that make categories: `C`, and R's `factor`, `relevel` and `cut`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import listing, optional
from mest_jax.models.formulas.columns import (
    LAST_DIGIT,
    Label,
    Labels,
    as_levels,
    read_column,
    tidied,
)
from mest_jax.models.formulas.traced import Operand, Traced, kind_of, numbers
from mest_jax.models.formulas.transforms import Counts, Learner, one_column, whole_number
from mest_jax.problem.columns import LARGEST_EXACT

_OVERHANG = 1e-3  # The share of the range by which `cut` moves its outer breaks, as R's does.


@dataclass(frozen=True, eq=False)
class Levels:
    """A learnt function from values to categories.

    Attributes:
        found: The levels as the values hold them. `levels` are their names.
        contrasts: formulaic's coding of the levels, or None to compare each with the first.
    """

    found: list[Label]
    levels: list[Label]
    is_ordered: bool = False
    contrasts: Operand = None
    spans_intercept: bool = True

    def __call__(self, values: Operand) -> Operand:
        if isinstance(values, Traced):
            return Traced(self._traced_codes(values), self.levels)
        labels = _as_labels(values)
        codes, unseen = labels.codes_among(self.found)
        if unseen:
            raise ValueError(f"It has values that are not among its levels: {listing(unseen)}.")
        return as_series(Labels(codes, self.levels, self.is_ordered))

    def _traced_codes(self, values: Traced) -> jax.Array:
        """NaN for a value that is no level. So is the derivative, which categories do not have."""
        if values.levels is not None:
            codes = [self.found.index(x) if x in self.found else np.nan for x in values.levels]
            is_own = values.array[:, None] == np.arange(len(codes))
            return jnp.where(is_own, np.array(codes, float), 0).sum(1) + 0 * values.array
        if not all(isinstance(level, int | float | np.number) for level in self.found):
            raise TypeError("Its levels are not numbers.")
        x, known = numbers(values)[1], np.array(self.found, float)
        is_own = jnp.abs(x[:, None] - known) <= np.minimum(LAST_DIGIT * np.abs(known), 0.25)
        code = jnp.where(is_own.any(1), jnp.argmax(is_own, 1), np.nan)
        return code + jnp.sqrt(0 * x)


@Learner
def C(
    data: Operand,
    contrasts: Operand = None,
    *,
    levels: Iterable[Label] | None = None,
    spans_intercept: bool = True,
    counts: Counts = None,
) -> Levels:
    """The distinct values as categories. Those in `levels` get a column even if no row has them."""
    labels = _as_labels(data)
    if levels is None:
        found = labels.without_unused().levels
        return Levels(found, found, labels.is_ordered, contrasts, spans_intercept)
    found = as_levels(list(levels), labels.levels)
    return Levels(found, found, True, contrasts, spans_intercept)


@Learner
def factor(
    x: Operand,
    levels: Iterable[Label] | None = None,
    labels: Operand = None,
    ordered: bool = False,
    *,
    counts: Counts,
) -> Levels:
    own = C.learn(x, levels=levels)
    names = own.found if labels is None else np.asarray(labels).tolist()
    if not len(names) == len(set(names)) == len(own.found):
        raise ValueError(f"labels needs {len(own.found)} different names, one for each level.")
    present = set(_as_labels(x).without_unused().levels)
    used = [k for k, level in enumerate(own.found) if level in present]
    found, names = ([items[k] for k in used] for items in (own.found, names))
    return Levels(found, names, own.is_ordered or ordered)


@Learner
def relevel(x: Operand, ref: Label, *, counts: Counts) -> Levels:
    """The same categories, with the level `ref` first."""
    found = C.learn(x).found
    (first,) = as_levels([ref], found)
    if first not in found:
        raise ValueError(f"ref must be one of the levels: {listing([*map(repr, found)])}.")
    found = sorted(found, key=lambda level: level != first)
    return Levels(found, found)


@Learner
def cut(
    x: Operand,
    breaks: Operand,
    labels: Operand = None,
    include_lowest: bool = False,
    right: bool = True,
    *,
    counts: Counts,
) -> Callable[[Operand], Operand]:
    """Intervals between `breaks`, or that many of equal length, as in R."""
    x = one_column(x)
    if np.ndim(breaks):
        edges = np.sort(np.asarray(breaks, float))
    else:
        edges = np.linspace(x.min(), x.max(), whole_number(breaks, "breaks", 2) + 1)
        edges[[0, -1]] += np.ptp(x) * np.array([-_OVERHANG, _OVERHANG])
    if len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise ValueError("It needs two or more breaks, all different.")
    given = labels is not None and labels is not False
    names = np.asarray(labels).tolist() if given else _intervals(edges, right, include_lowest)
    if not len(names) == len(set(names)) == len(edges) - 1:
        raise ValueError(f"labels needs {len(edges) - 1} different names, one for each interval.")

    def intervals(values: Operand) -> Operand:
        xp, x = numbers(values)
        codes = sum((x > edge if right else x >= edge for edge in edges), xp.full(len(x), -1.0))
        if include_lowest:
            codes += (x == edges[0]) * 1.0 if right else (x == edges[-1]) * -1.0
        is_outside = (codes < 0) | (codes >= len(names)) | xp.isnan(x)
        if xp is not np:
            codes *= xp.where(is_outside, np.nan, 1.0)
            return Traced(codes + 1) if labels is False else Traced(codes, names)
        if is_outside.any():
            raise ValueError(
                f"The value {x[is_outside][0]:g} lies in none of its intervals. Add breaks at -Inf "
                "or Inf, or write include.lowest=True."
            )
        return codes + 1 if labels is False else as_series(Labels(codes.astype(int), names, True))

    return intervals


def interaction(*columns: Operand, sep: str = ".") -> Operand:
    """A category for each combination of levels. The first column's change fastest, as in R."""
    parts = [*map(_as_labels, columns)][::-1]
    cells, codes = np.unique([part.codes for part in parts], axis=1, return_inverse=True)
    names = [
        sep.join([str(part.levels[k]) for part, k in zip(parts, cell, strict=True)][::-1])
        for cell in cells.T
    ]
    return as_series(Labels(codes.ravel(), names, False))


def as_series(labels: Labels) -> Operand:
    """What an expression gets for a column of labels: dates as such, and else categories."""
    pandas = optional("pandas", "formula")
    if labels.are_dates:
        return pandas.Series(pandas.Index(labels.levels).take(labels.codes))
    categories = pandas.Categorical.from_codes(labels.codes, labels.levels, labels.is_ordered)
    return pandas.Series(categories, copy=False)


def holds_labels(values: Operand) -> bool:
    kind = kind_of(values)
    if kind != "O" or hasattr(values.dtype, "categories"):
        return kind in ("O", "U", "S", "T")
    return isinstance(read_column(values, "It"), Labels)


def _as_labels(values: Operand) -> Labels:
    """Whole numbers are named as integers, however they were stored."""
    pandas = optional("pandas", "formula")
    series = pandas.Series(values, copy=False)
    if isinstance(series.dtype, pandas.CategoricalDtype):
        own = series.array
        labels = Labels(own.codes, own.categories.tolist(), bool(own.ordered))
    else:
        codes, distinct = pandas.factorize(series, sort=True)
        labels = Labels(codes, distinct.tolist(), False)
        if series.dtype.kind == "f":
            if np.abs(distinct.to_numpy()).max(initial=0) > LARGEST_EXACT:
                raise ValueError("Its numbers are too long to be told apart. Convert them to text.")
            labels = tidied(labels)
    # A gap, as pandas.cut leaves outside its bins, would pass as the reference level.
    if labels.codes.min() < 0:
        raise ValueError("It gives NaN where no value is missing.")
    return labels


def _intervals(edges: np.ndarray, right: bool, include_lowest: bool) -> list[str]:
    for digits in range(3, 18):
        ends = [f"{edge:.{digits}g}".replace("inf", "Inf") for edge in edges]
        if len(set(ends)) == len(ends):
            break
    names = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairwise(ends)]
    if include_lowest:
        place = 0 if right else -1
        names[place] = f"[{names[place][1:-1]}]"
    return names
