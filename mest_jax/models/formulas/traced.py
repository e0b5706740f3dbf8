"""One row's traced value, made to pass through an expression that was written for NumPy."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# Whatever the caller's expression names or computes: a series, an array, a constant, a `Traced`.
Operand: TypeAlias = Any


class Traced(NDArrayOperatorsMixin):
    """A column of one row. NumPy's functions and pandas's usual methods act on it as JAX's do.

    Attributes:
        levels: If it is a column of labels, those that `array` counts from 0.
    """

    def __init__(self, array: Operand, levels: Sequence[Hashable] | None = None) -> None:
        self.array, self.levels = array, levels

    def __jax_array__(self) -> jax.Array:
        if self.levels is not None:
            raise TypeError("It computes with labels.")
        return self.array

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("It converts the value to a NumPy or pandas object.")

    def __bool__(self) -> bool:
        raise TypeError("It uses `if`, `and` or `or`. Write ifelse(), & or |.")

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Operand) -> Operand:
        return _applied(lambda array, index: array[index], self, index)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: Operand, **options: Operand
    ) -> Operand:
        function = _in_jax(ufunc.__name__)
        return _applied(getattr(function, method), *args, **options)

    def __array_function__(
        self, function: Operand, _: object, args: Operand, options: Operand
    ) -> Operand:
        return _applied(_in_jax(function.__name__), *args, **options)

    def __getattr__(self, name: str) -> Operand:
        if name in _PANDAS:
            return partial(_PANDAS[name], self)
        if name.startswith("_"):
            raise AttributeError(name)
        found = self if name == "values" else getattr(self.__jax_array__(), name)
        return partial(_applied, found) if callable(found) else found


_PANDAS: dict[str, Callable[..., Operand]] = {
    "abs": np.abs,
    "apply": lambda x, function: function(x),
    "between": lambda x, left, right: (x >= left) & (x <= right),
    "clip": lambda x, lower=None, upper=None: np.clip(x, lower, upper),
    "isin": lambda x, values: np.isin(x, np.array(list(values))),
    "map": lambda x, function: function(x),
    "pow": np.power,
    "to_numpy": lambda x: x,
    "where": lambda x, condition, other=np.nan: np.where(condition, x, other),
}


def kind_of(values: object) -> str:
    """NumPy's letter for the type of the values, or "" if they have none."""
    return getattr(getattr(values, "dtype", None), "kind", "")


def numbers(values: Operand) -> tuple[ModuleType, Operand]:
    """The module that computes with `values`, and those as an array of floats."""
    if isinstance(values, Traced):
        return jnp, values.__jax_array__().astype(float)
    if kind_of(values) in ("m", "M"):
        raise TypeError("It needs numbers, and gets dates. Wrap them in as.numeric() for days.")
    return np, np.asarray(values, float)


def _in_jax(name: str) -> Operand:
    for module in (jnp, jax.scipy.special):
        if hasattr(module, name):
            return getattr(module, name)
    raise TypeError(f"JAX has no {name}().")


def _applied(function: Callable[..., Operand], *args: Operand, **options: Operand) -> Operand:
    args, options = jax.tree.map(
        lambda x: x.__jax_array__() if isinstance(x, Traced) else x, (args, options)
    )
    return jax.tree.map(Traced, function(*args, **options))
