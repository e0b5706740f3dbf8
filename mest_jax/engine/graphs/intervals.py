"""Interval arithmetic with open and closed ends, entry by entry."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Interval(NamedTuple):
    """Arrays of one shape. Each entry lies between its ends, and is not zero if `skips_zero`."""

    low: np.ndarray
    high: np.ndarray
    is_low_open: np.ndarray
    is_high_open: np.ndarray
    skips_zero: np.ndarray

    @staticmethod
    def of(*fields: ArrayLike) -> "Interval":
        """From fields that broadcast together. An end that is not a number says nothing."""
        low, high, *flags = np.broadcast_arrays(*fields)
        low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
        return Interval(low, high, *flags)

    @staticmethod
    def between(low: ArrayLike, high: ArrayLike) -> "Interval":
        """With its finite ends included."""
        return Interval.of(low, high, np.isinf(low), np.isinf(high), False)

    @staticmethod
    def anything(shape: tuple[int, ...]) -> "Interval":
        return Interval.between(np.full(shape, -np.inf), np.inf)

    @property
    def is_anything(self) -> bool:
        return bool((np.isneginf(self.low) & np.isposinf(self.high) & ~self.skips_zero).all())

    def holds(self, values: np.ndarray | float) -> np.ndarray:
        is_above = (values > self.low) | ((values == self.low) & ~self.is_low_open)
        is_below = (values < self.high) | ((values == self.high) & ~self.is_high_open)
        return np.asarray(is_above & is_below & ~(self.skips_zero & (values == 0)))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Interval":
        """With its entries rearranged."""
        return Interval(*map(function, self))

    def at(self, index: int | slice | np.ndarray) -> "Interval":
        return self.map(lambda field: field[index])


def increasing(function: Callable[..., np.ndarray], x: Interval) -> Interval:
    skips = x.skips_zero & (function(np.float64(0)) == 0)
    return Interval.of(function(x.low), function(x.high), x.is_low_open, x.is_high_open, skips)


def negative(x: Interval) -> Interval:
    return Interval(-x.high, -x.low, x.is_high_open, x.is_low_open, x.skips_zero)


def add(x: Interval, y: Interval) -> Interval:
    skips = (x.skips_zero & _is_zero(y)) | (y.skips_zero & _is_zero(x))
    flags = x.is_low_open | y.is_low_open, x.is_high_open | y.is_high_open
    return Interval.of(x.low + y.low, x.high + y.high, *flags, skips)


def multiply(x: Interval, y: Interval) -> Interval:
    def corner(
        a: np.ndarray, is_a_open: np.ndarray, b: np.ndarray, is_b_open: np.ndarray
    ) -> Interval:
        value = np.where((a == 0) | (b == 0), 0.0, a * b)
        is_open = (is_a_open | is_b_open) & ((a != 0) | is_a_open) & ((b != 0) | is_b_open)
        return Interval.of(value, value, is_open, is_open, False)

    corners = [corner(*a, *b) for a in _ends(x) for b in _ends(y)]
    result = either(either(*corners[:2]), either(*corners[2:]))
    return Interval.of(*result[:4], ~x.holds(0.0) & ~y.holds(0.0))


def reciprocal(x: Interval) -> Interval:
    low = np.where(x.high == 0, -np.inf, 1 / x.high)
    high = np.where(x.low == 0, np.inf, 1 / x.low)
    has_pole = (x.low < 0) & (x.high > 0)
    ends = np.where(has_pole, -np.inf, low), np.where(has_pole, np.inf, high)
    is_finite = (np.isfinite(x.low) | x.is_low_open) & (np.isfinite(x.high) | x.is_high_open)
    return Interval.of(*ends, x.is_high_open | has_pole, x.is_low_open | has_pole, is_finite)


def either(x: Interval, y: Interval) -> Interval:
    """The least interval that holds both."""
    low, high = np.minimum(x.low, y.low), np.maximum(x.high, y.high)
    is_low_open = ((x.low > low) | x.is_low_open) & ((y.low > low) | y.is_low_open)
    is_high_open = ((x.high < high) | x.is_high_open) & ((y.high < high) | y.is_high_open)
    return Interval.of(low, high, is_low_open, is_high_open, ~x.holds(0.0) & ~y.holds(0.0))


def maximum(x: Interval, y: Interval) -> Interval:
    low = np.maximum(x.low, y.low)
    is_open = ((x.low == low) & x.is_low_open) | ((y.low == low) & y.is_low_open)
    return either(x, y)._replace(low=low, is_low_open=is_open)


def minimum(x: Interval, y: Interval) -> Interval:
    return negative(maximum(negative(x), negative(y)))


def above(x: Interval, floor: float) -> Interval:
    """The part of x in the domain of a function that starts at `floor`."""
    is_open = np.where(x.low < floor, ~x.holds(floor), x.is_low_open)
    return x._replace(low=np.maximum(x.low, floor), is_low_open=is_open)


def absolute(x: Interval) -> Interval:
    return above(maximum(x, negative(x)), 0.0)


def power(x: Interval, exponent: int) -> Interval:
    if exponent <= 0:
        return reciprocal(power(x, -exponent)) if exponent else Interval.between(1.0, 1.0)
    return increasing(lambda v: v**exponent, x if exponent % 2 else absolute(x))


def reduced(combine: Callable[..., Interval], x: Interval, axes: Sequence[int]) -> Interval:
    """Over some axes, by combining halves."""
    count = int(np.prod([x.low.shape[axis] for axis in axes]))
    x = x.map(lambda field: np.moveaxis(field, axes, range(len(axes))))
    x = x.map(lambda field: field.reshape(count, *field.shape[len(axes) :]))
    while (half := len(x.low) // 2) > 0:
        pairs = combine(x.at(slice(half)), x.at(slice(half, 2 * half)))
        x = joined(pairs, x.at(np.s_[2 * half :]))
    return x.at(0)


def accumulated(combine: Callable[..., Interval], x: Interval, axis: int) -> Interval:
    """Along an axis, by doubling the reach of each entry."""
    x, reach = x.map(lambda field: np.moveaxis(field, axis, 0)), 1
    while reach < len(x.low):
        later = combine(x.at(np.s_[reach:]), x.at(np.s_[:-reach]))
        x, reach = joined(x.at(slice(reach)), later), 2 * reach
    return x.map(lambda field: np.moveaxis(field, 0, axis))


def joined(*parts: Interval) -> Interval:
    return Interval(*map(np.concatenate, zip(*parts, strict=True)))


def _ends(x: Interval) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(x.low, x.is_low_open), (x.high, x.is_high_open)]


def _is_zero(x: Interval) -> np.ndarray:
    return np.asarray((x.low == 0) & (x.high == 0))
