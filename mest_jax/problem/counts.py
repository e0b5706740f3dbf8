"""Telling whole numbers from others, when they may have been computed."""

import numpy as np

_SINGLE_ROUNDING, _DOUBLE_ROUNDING = 2.5e-7, 1e-15
_MOST_SINGLE_ROOM = 0.01


def nearly_whole(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest whole numbers, and which values are those but for rounding error, or missing.

    The room is that of a product in single precision, such as a rate times its denominator.
    """
    rounded = np.rint(values)
    if (is_exact := rounded == values).all():
        return values, is_exact
    sizes = np.abs(np.nan_to_num(values))
    # Amounts that are all tiny are not all zero.
    room = _SINGLE_ROUNDING * np.maximum(sizes, min(sizes.max(), 1.0))
    room = np.maximum(room.clip(0, _MOST_SINGLE_ROOM), _DOUBLE_ROUNDING * sizes)
    with np.errstate(invalid="ignore"):
        return rounded + 0.0, ~(np.abs(values - rounded) > room)
