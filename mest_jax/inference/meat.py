"""The variance of a weighted mean over rows, under the sample's design."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mest_jax.inference.hac import long_run
from mest_jax.problem.columns import compact
from mest_jax.problem.sample import Sample


class Estimator(NamedTuple):
    """A way of estimating that variance.

    Attributes:
        corrected: Whether sums over G clusters, or G units in a stratum, get `G / (G - 1)`.
        kernel, bandwidth: For rows in time order; otherwise None and 0.
    """

    corrected: bool = False
    kernel: str | None = None
    bandwidth: float = 0.0


def variance(values: np.ndarray, sample: Sample, estimator: Estimator) -> tuple[np.ndarray, bool]:
    """Of the mean of `values`, which has rows on its last axis; and whether it needed repair."""
    shares = values * sample.unit_weights
    if estimator.kernel is not None:
        return long_run(in_time_order(shares, sample), estimator.kernel, estimator.bandwidth), False
    if sample.clusters is None:
        return _over_units(shares, sample.counts, sample.strata, estimator.corrected), False
    shares = shares if sample.counts is None else shares * sample.counts

    def over(clusters: np.ndarray) -> np.ndarray:
        totals = np.array([np.bincount(clusters, row) for row in shares])
        return of_clusters(totals.reshape(len(shares), clusters.max() + 1), sample, estimator)

    return multiway(sample, over)


def of_clusters(totals: np.ndarray, sample: Sample, estimator: Estimator) -> np.ndarray:
    """The variance of the sum of `totals`, which has the clusters of one way on its last axis."""
    if sample.strata is not None:
        return _over_units(totals, None, sample.unit_strata, estimator.corrected)
    count = totals.shape[1]
    return totals @ totals.T * (count / (count - 1) if estimator.corrected else 1.0)


def multiway(sample: Sample, over: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, bool]:
    """Combine one-way variances by inclusion and exclusion, and say if that needed repair.

    In a direction where the result is negative, the sum of the one-way variances replaces it.
    """
    ways = sample.ways
    one_way = sum(map(over, ways[1:]), over(ways[0]))
    total = one_way
    for order in range(2, len(ways) + 1):
        for cells, *rest in combinations(ways, order):
            for way in rest:
                cells = compact(cells * (way.max() + 1) + way)
            total = total - (-1) ** order * over(cells)
    if len(ways) == 1 or not np.isfinite(total).all():
        return total, False
    values, vectors = np.linalg.eigh(total)
    is_negative = values < -1e-12 * np.abs(values).max(initial=0.0)
    if not is_negative.any():
        return total, False
    values = np.where(is_negative, np.vecdot(vectors.T @ one_way, vectors.T), values)
    return (vectors * values) @ vectors.T, True


def in_time_order(values: np.ndarray, sample: Sample) -> np.ndarray:
    """`values` with zeros for the rows left out, so that lags still count rows of the data."""
    times = sample.positions - sample.positions[0]
    if times[-1] + 1 == len(times):
        return values
    series = np.zeros((len(values), times[-1] + 1))
    series[:, times] = values
    return series


def _over_units(
    totals: np.ndarray, repeats: np.ndarray | None, strata: np.ndarray | None, corrected: bool
) -> np.ndarray:
    if strata is not None:
        each = np.ones(len(strata)) if repeats is None else repeats
        sizes = np.bincount(strata, each)
        means = np.array([np.bincount(strata, row * each) for row in totals]) / sizes
        totals = totals - means[:, strata]
        repeats = each * (sizes / (sizes - 1))[strata] if corrected else each
    return (totals if repeats is None else totals * repeats) @ totals.T
