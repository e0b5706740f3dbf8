"""Checks of single numbers that many calls take."""

import numpy as np

from mest_jax.errors import InputError


def whole_number(value: object, name: str, least: int = 1, bits: int = 63) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        kind = "positive whole number" if least == 1 else f"whole number of at least {least}"
        raise InputError(f"{name} must be a {kind}, not {value!r}.")
    if value >= 2**bits:
        raise InputError(f"{name} must be a whole number below 2**{bits}, not {value!r}.")
    return int(value)


def read_count(value: object, name: str, least: int = 1, bits: int = 63) -> int:
    """A whole number that may be written as a float, as 1e4 is."""
    if isinstance(value, bool):
        raise InputError(f"{name} is a count, not {value!r}.")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return whole_number(value, name, least, bits)


def read_seed(seed: object) -> int:
    return whole_number(seed, "seed", 0)


def positive(value: object, name: str) -> float:
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "iuf" or not 0 < number < np.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(number)
