"""Argument checks and small pieces that the studies share."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError
from mest_jax.problem.parameters import read_only
from mest_jax.report.summary import Printable

Item = TypeVar("Item")

# A study holds at least this much for each fit: its figures and its status, in blocks and joined.
BYTES_PER_FIT = 136
# And for each row: three samples are compared before it starts.
BYTES_PER_ROW = 24


class Frozen(Printable):
    """A printable dataclass whose arrays are read-only."""

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            if isinstance(value := getattr(self, field.name), np.ndarray):
                object.__setattr__(self, field.name, read_only(value))


class FrozenMap(Mapping[str, Item]):
    """A read-only dict. Unlike `MappingProxyType`, it can be pickled."""

    def __init__(self, items: Mapping[str, Item]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Item:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


def numbers(values: ArrayLike, name: str, least: int = 1, positive: bool = True) -> np.ndarray:
    """A list of finite numbers, copied."""
    array = np.array(values)
    is_list = array.ndim == 1 and len(array) >= least and array.dtype.kind in "iuf"
    if not is_list or not np.isfinite(array).all() or (positive and (array <= 0).any()):
        kind = "positive" if positive else "finite"
        raise InputError(f"{name} must be a list of {least} or more {kind} numbers: {values!r}.")
    return array.astype(float)


def sample_sizes(values: ArrayLike) -> np.ndarray:
    """Two or more different sizes, in increasing order."""
    sizes = np.unique(numbers(values, "sizes", 2))
    if len(sizes) < 2 or (sizes % 1).any():
        raise InputError(f"sizes must hold two or more different whole numbers: {values!r}.")
    return sizes.astype(np.int64)


def slope_weights(x: np.ndarray) -> np.ndarray:
    """The least-squares slope of y on x is their product with y."""
    centred = x - x.mean()
    return centred / (centred @ centred)
