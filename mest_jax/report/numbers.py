"""Plain numbers as the cells of a table."""

import math
from collections.abc import Iterable, Mapping

from mest_jax.types import PerRow

_MOST_DECIMALS = 6


def figure(value: float | str, digits: int = 4) -> str:
    if isinstance(value, str):
        return value
    return "NaN" if math.isnan(value) else f"{value:.{digits}g}"


def with_error(value: float, error: float) -> str:
    """A Monte Carlo figure and its standard error, with the digits that the error allows."""
    if not (math.isfinite(value) and 0 < error < math.inf):
        return figure(value)
    places = 1 - math.floor(math.log10(error))
    if 0 <= places <= _MOST_DECIMALS:
        return f"{value:.{places}f} ({error:.{places}f})"
    digits = 2 + max(int(math.log10(abs(value) / error)), 0) if value else 2
    return f"{value:.{digits}g} ({error:.2g})"


def interval_labels(level: float) -> tuple[str, str]:
    return f"[{50 * (1 - level):g}%", f"{50 * (1 + level):g}%]"


def columns_table(
    names: Iterable[object], columns: Mapping[str, PerRow], corner: str = ""
) -> list[list[str]]:
    """A header and one row for each name."""
    rows = zip(names, *columns.values(), strict=True)
    return [[corner, *columns], *([str(name), *map(figure, cells)] for name, *cells in rows)]
