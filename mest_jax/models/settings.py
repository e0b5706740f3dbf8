"""A model's settings, such as a quantile's level: their checks, and how they are traced."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError


def number(value: object, name: str, low: float = 0.0, high: float = np.inf) -> float:
    """A setting that must lie strictly between `low` and `high`."""
    if not isinstance(value, int | float | np.number) or not low < value < high:
        span = f"above {low:g}" if np.isinf(high) else f"between {low:g} and {high:g}"
        raise InputError(f"{name} must be a number {span}, not {value!r}.")
    return float(value)


def choice(value: object, name: str, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def constants(*values: float) -> np.ndarray:
    """Settings as an array, so that other values reuse the compiled code. See `unpack`."""
    return np.array(values, float)


def unpack(settings: np.ndarray) -> list[jax.Array]:
    return list(jnp.asarray(settings))
