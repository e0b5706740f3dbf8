"""What a survey's variance needs beyond the rows used: how many units it drew, and of how many."""

from dataclasses import dataclass, replace

import numpy as np

from mest_jax.errors import InputError, rows_named
from mest_jax.problem.columns import compact
from mest_jax.problem.sample import Sample
from mest_jax.types import PerRow

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Domain:
    """A value of `subset=` for data that are themselves only some of a survey's rows.

    Attributes:
        sizes: For each row, the units that the whole survey drew in its stratum, if it counts any.
        subset: The caller's own, within these rows.
    """

    sizes: np.ndarray | None
    subset: PerRow = None


def units_drawn(
    strata: np.ndarray | None, clusters: np.ndarray | None, counts: np.ndarray | None
) -> np.ndarray:
    """For each row, the units in its stratum; 0 if it was never observed or lacks a label."""
    labels = [codes for codes in (strata, clusters) if codes is not None]
    is_known = np.all([codes >= 0 for codes in labels], axis=0)
    is_known = is_known if counts is None else is_known & (counts > 0)
    rows, drawn = np.flatnonzero(is_known), np.zeros(len(is_known), np.int64)
    if len(rows):
        whole = Sample(
            rows,
            counts=None if counts is None else counts[rows],
            clusters=None if clusters is None else compact(clusters[rows]),
            strata=None if strata is None else compact(strata[rows]),
        )
        drawn[rows] = whole.stratum_sizes[0 if strata is None else whole.strata]
    return drawn


def by_stratum(sample: Sample, values: np.ndarray) -> np.ndarray:
    """One of each stratum's values, from those of the sample's rows."""
    if sample.strata is None:
        return values[:1]
    result = np.zeros(sample.strata.max() + 1, values.dtype)
    result[sample.strata] = values
    return result


def with_fractions(sample: Sample, fpc: np.ndarray) -> Sample:
    """`fpc` has each row's population size or, as in R if none exceeds 1, sampling fraction."""
    assert sample.strata is not None
    strata, sizes, own = sample.strata, sample.stratum_sizes, by_stratum(sample, fpc)

    def refuse(at_fault: np.ndarray, what: str, advice: str) -> None:
        if at_fault.any():
            rows = rows_named(sample.positions[at_fault[strata]])
            raise InputError(f"fpc {what}: {rows}. {advice}")

    unit = "rows" if sample.clusters is None else "clusters"
    meaning = f"It is the number of {unit} in the stratum's population, or the fraction sampled."
    varies = np.bincount(strata, ~np.isclose(fpc, own[strata], _ROUNDING, 0)) > 0
    refuse(varies, "varies within a stratum", meaning)
    if own.max() <= 1:
        return replace(sample, fractions=np.where(own > 1 - _ROUNDING, 1.0, own))
    refuse(own < 1, "mixes population sizes with fractions", "Give one or the other throughout.")
    refuse(own < sizes * (1 - _ROUNDING), f"is less than the number of {unit} sampled", meaning)
    return replace(sample, fractions=np.where(own < sizes * (1 + _ROUNDING), 1.0, sizes / own))


def check_strata(sample: Sample) -> None:
    """A census of a stratum has no variance, so it alone may be a single unit."""
    if sample.strata is None:
        return
    is_lonely = (sample.stratum_sizes < 2) & (sample.unsampled > 0)
    if is_lonely.any():
        raise InputError(
            f"A stratum has a single {'row' if sample.clusters is None else 'cluster'}, so its "
            f"variance is unknown: {rows_named(sample.positions[is_lonely[sample.strata]])}. "
            "Merge it with a similar stratum, or give it fpc=1 if it was certain to be drawn. "
            "To analyse part of a survey, pass all of its rows and choose the part with subset=."
        )
