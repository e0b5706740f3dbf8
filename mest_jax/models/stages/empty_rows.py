"""Rows of no trials or no exposure. Their response can only be 0, so they say nothing."""

from collections.abc import Mapping

import numpy as np

from mest_jax.models.formulas.reader import Reader
from mest_jax.models.stages.plan import Stage
from mest_jax.problem.counts import nearly_whole


def void_rows(
    stages: Mapping[str, Stage], readers: Mapping[str, Mapping[str, Reader]], n_rows: int
) -> np.ndarray | None:
    """Those that leave the fit, so that they count in no n. None if there are none.

    Their response may be missing, as a rate of 0 / 0 is.
    """
    result = np.zeros(n_rows, bool)
    for name, stage in stages.items():
        own, is_empty = readers[name], np.zeros(n_rows, bool)
        if not (stage.is_decisive or len(stages) == 1):
            continue
        for field in stage.sizes.keys() & own.keys():
            is_empty |= own[field].preview(n_rows) == stage.sizes[field]
        if is_empty.any():
            rounded, is_whole = nearly_whole(own["y"].preview(n_rows))
            result |= is_empty & is_whole & ~(np.abs(rounded) > 0)
    return result if result.any() else None
