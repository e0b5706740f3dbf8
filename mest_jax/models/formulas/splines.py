"""Spline bases. Each is tabulated once as polynomials between its knots."""

from collections.abc import Callable
from math import factorial
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.models.formulas.traced import Operand
from mest_jax.models.formulas.transforms import (
    Basis,
    Counts,
    Learner,
    one_column,
    quantiles,
    whole_number,
)
from mest_jax.models.settings import choice
from mest_jax.types import Array

_EXTRAPOLATIONS = ("raise", "extend", "clip", "zero", "na")


@Learner
def bs(
    x: Operand,
    df: int | None = None,
    knots: Operand = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
    *,
    intercept: bool = False,
    boundary_knots: Operand = None,
    counts: Counts,
) -> Basis:
    """B-splines, as in R's `splines::bs`. `df` puts the knots at quantiles."""
    degree, first = whole_number(degree, "degree", 0), int(not (include_intercept or intercept))
    count = None if df is None else whole_number(df, "df", degree + 1 - first) - degree - 1 + first
    bounds = (lower_bound, upper_bound) if boundary_knots is None else boundary_knots
    knots = _knots(one_column(x), counts, bounds, knots, count)
    pieces = _b_splines(knots, degree)[..., first:]
    function = _evaluator(knots, pieces, extrapolation)
    return Basis(function, range(first, first + pieces.shape[-1]), spans_intercept=not first)


@Learner
def ns(
    x: Operand,
    df: int | None = None,
    knots: Operand = None,
    intercept: bool = False,
    boundary_knots: Operand = (None, None),
    *,
    counts: Counts,
) -> Basis:
    """Natural cubic splines, as in R's `splines::ns`: B-splines with no curvature at the ends."""
    count = None if df is None else whole_number(df, "df", 1 + intercept) - 1 - intercept
    knots = _knots(one_column(x), counts, boundary_knots, knots, count)
    pieces = _b_splines(knots, 3)[..., int(not intercept) :]
    pieces = _straight_beyond(_constrained(pieces, pieces[2, [0, -1]]))
    return Basis(_evaluator(knots, pieces, "extend"), range(1, pieces.shape[-1] + 1))


def _cardinal(is_cyclic: bool) -> Learner:
    """Cubic splines whose coefficients are their values at the knots, as in mgcv."""

    def learn(
        x: Operand,
        df: int | None = None,
        knots: Operand = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        constraints: Operand = None,
        cyclic: bool = is_cyclic,
        extrapolation: str = "extend",
        *,
        counts: Counts,
    ) -> Basis:
        from scipy.interpolate import CubicSpline

        if df is None and knots is None:
            raise ValueError("Give df or knots.")
        x, is_centred = one_column(x), isinstance(constraints, str)
        if is_centred:
            choice(constraints, "constraints", ["center"])
        spare = cyclic + (0 if constraints is None else len(np.atleast_2d(constraints))) - 2
        count = None if df is None else whole_number(df, "df", max(-spare, 1)) + spare
        knots = None if knots is None else np.unique(knots)
        knots = _knots(np.unique(x), None, (lower_bound, upper_bound), knots, count)
        size = len(knots) - cyclic
        values = np.eye(size)[np.arange(len(knots)) % size]
        spline = CubicSpline(knots, values, bc_type="periodic" if cyclic else "natural")
        pieces = _straight_beyond(_tabulated(spline, knots, 3))
        if is_centred:
            rule = "clip" if extrapolation == "clip" else "extend"
            constraints = np.average(_evaluator(knots, pieces, rule, cyclic)(np, x), 0, counts)
        if constraints is not None:
            pieces = _constrained(pieces, np.atleast_2d(constraints))
        function = _evaluator(knots, pieces, extrapolation, cyclic)
        return Basis(function, range(1, pieces.shape[-1] + 1))

    return Learner(learn)


cr, cc = _cardinal(is_cyclic=False), _cardinal(is_cyclic=True)


def _knots(
    x: np.ndarray, counts: Counts, bounds: Operand, given: ArrayLike | None, count: int | None
) -> np.ndarray:
    """All knots in order, the two ends among them. `count` inner ones go at quantiles of `x`."""
    ends = zip(bounds, (np.min, np.max), strict=True)
    low, high = sorted(own(x) if bound is None else bound for bound, own in ends)
    if low == high:
        raise ValueError("Its argument has one value only.")
    if count is None:
        inner = np.sort(np.ravel([] if given is None else given).astype(float))
        if not ((inner > low) & (inner < high)).all():
            raise ValueError(
                f"The knots must lie strictly between the ends of its range, {low:g} and {high:g}. "
                "Give only the inner knots."
            )
        return np.r_[low, inner, high]
    if given is not None:
        raise ValueError("Give df or knots, and not both.")
    if not (inside := (x >= low) & (x <= high)).any():
        raise ValueError(f"No value lies between {low:g} and {high:g}.")
    shares = np.linspace(0, 1, count + 2)[1:-1]
    inner = quantiles(x[inside], shares, None if counts is None else counts[inside])
    # As in R, a quantile that ties with an end moves an eighth of the way to the next knot.
    for end, other, nearest in ((low, high, np.min), (high, low, np.max)):
        inner[inner == end] += (nearest(inner[inner != end], initial=other) - end) / 8
    return np.r_[low, inner, high]


def _b_splines(knots: np.ndarray, degree: int) -> np.ndarray:
    from scipy.interpolate import BSpline

    spline = BSpline(np.pad(knots, degree, "edge"), np.eye(len(knots) + degree - 1), degree)
    return _tabulated(spline, knots, degree)


def _tabulated(spline: Callable[..., np.ndarray], knots: np.ndarray, degree: int) -> np.ndarray:
    """Taylor coefficients, by power, piece and column. A piece lies beyond each end too."""
    origins = np.r_[knots[0], knots]
    return np.array([spline(origins, k) / factorial(k) for k in range(degree + 1)])


def _straight_beyond(pieces: np.ndarray) -> np.ndarray:
    pieces[2:, [0, -1]] = 0.0
    return pieces


def _constrained(pieces: np.ndarray, constraints: np.ndarray) -> np.ndarray:
    """A basis of the splines whose coefficients satisfy `constraints @ coefficients = 0`."""
    if constraints.shape[1] != pieces.shape[-1]:
        raise ValueError(f"constraints must have {pieces.shape[-1]} columns.")
    return pieces @ np.linalg.qr(constraints.T, "complete")[0][:, len(constraints) :]


def _evaluator(
    knots: np.ndarray, pieces: np.ndarray, extrapolation: str, is_cyclic: bool = False
) -> Callable[[ModuleType, Array], Array]:
    choice(extrapolation, "extrapolation", _EXTRAPOLATIONS)
    origins, low, high = np.r_[knots[0], knots], knots[0], knots[-1]

    def evaluate(xp: ModuleType, x: Array) -> Array:
        is_outside = (x < low) | (x > high)
        if extrapolation == "raise" and xp is np and is_outside.any():
            raise ValueError(
                f"Some values lie beyond upper and/or lower bounds: {x[is_outside][0]:g} is not "
                f'between {low:g} and {high:g}. Allow that with extrapolation="extend".'
            )
        if extrapolation == "clip":
            x = xp.where(x < low, low, xp.where(x > high, high, x))
        elif is_cyclic:
            x = xp.where(is_outside, low + (x - low) % (high - low), x)
        piece = np.searchsorted(knots, x, "right") if xp is np else (x[:, None] >= knots).sum(1)
        distance, total = (x - xp.asarray(origins)[piece])[:, None], xp.asarray(pieces[-1])[piece]
        for coefficients in pieces[-2::-1]:
            total *= distance
            total += xp.asarray(coefficients)[piece]
        if extrapolation in ("extend", "clip") or (extrapolation == "raise" and xp is np):
            return total
        # A product, so that the derivative is NaN where the value is.
        beyond = 0.0 if extrapolation == "zero" else np.nan
        return total * xp.where(is_outside, beyond, 1.0)[:, None]

    return evaluate
