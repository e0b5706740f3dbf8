"""The variance of a weighted mean over rows, under the sample's design."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mest_jax.engine.tile import outer_sum
from mest_jax.inference.covariances.hac import long_run
from mest_jax.problem.columns import compact
from mest_jax.problem.sample import Sample

# What rounding leaves of a zero eigenvalue, relative to the largest or to a unit diagonal.
RANK_TOL = 1e-12


class Estimator(NamedTuple):
    """A way of estimating that variance.

    Attributes:
        corrected: Whether sums over G clusters get `G / (G - 1)`. Strata always get their factor,
            which undoes the centring and does not vanish as the sample grows.
        kernel, bandwidth: For rows in time order; otherwise None and 0.
    """

    corrected: bool = False
    kernel: str | None = None
    bandwidth: float = 0.0


def variance(values: np.ndarray, sample: Sample, estimator: Estimator) -> tuple[np.ndarray, bool]:
    """Of the mean of `values`, which has rows on its last axis; and whether it needed repair."""
    if sample.replicates is not None:
        return _over_replicates(values, sample), False
    shares = values * sample.unit_weights
    if estimator.kernel is not None:
        return long_run(in_time_order(shares, sample), estimator.kernel, estimator.bandwidth), False
    if sample.clusters is None:
        return of_units(shares, sample, sample.counts), False
    shares = shares if sample.counts is None else shares * sample.counts

    def over(clusters: np.ndarray) -> np.ndarray:
        totals = np.array([np.bincount(clusters, row) for row in shares])
        return of_clusters(totals.reshape(len(shares), clusters.max() + 1), sample, estimator)

    return multiway(sample, over)


def of_clusters(totals: np.ndarray, sample: Sample, estimator: Estimator) -> np.ndarray:
    """The variance of the sum of `totals`, which has the clusters of one way on its last axis."""
    if sample.strata is not None or not estimator.corrected:
        return of_units(totals, sample)
    count = totals.shape[1] if sample.sizes is None else sample.sizes.sum()
    return of_units(totals, sample) * (count / (count - 1))


def of_units(
    totals: np.ndarray, sample: Sample, repeats: np.ndarray | None = None, lost: int = 0
) -> np.ndarray:
    """The variance of the sum of `totals`, whose last two axes are entries and independent units.

    Without strata it is `sum t t'`. A stratum of m units, a fraction f of its population, adds
    `(1 - f) m / (m - 1) sum (t - mean) (t - mean)'`, in which an absent unit has t = 0.

    Args:
        repeats: How often each unit counts; with leading axes, in each of some resamples.
        lost: By how many units the draws of a resample fall short of each stratum's m.
    """
    if (strata := sample.unit_strata) is None:
        return outer_sum(totals, repeats)
    centred, means, absent = centred_in_strata(totals, sample, repeats)
    sizes = sample.stratum_sizes
    factors = sample.unsampled * sizes / np.maximum(sizes - 1 - lost, 1)
    present = outer_sum(centred, factors[strata] * (1 if repeats is None else repeats))
    return present + outer_sum(means, factors * absent) if sample.absent.any() else present


def centred_in_strata(
    totals: np.ndarray, sample: Sample, repeats: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`totals` less their strata's means; those means; and how often absent units count in each."""
    strata, sizes = np.asarray(sample.unit_strata), sample.stratum_sizes

    def sums(values: np.ndarray) -> np.ndarray:
        each = [np.bincount(strata, row) for row in values.reshape(-1, len(strata))]
        return np.reshape(each, (*values.shape[:-1], len(sizes)))

    means = sums(totals if repeats is None else totals * repeats[..., None, :]) / sizes
    absent = sample.absent if repeats is None else np.maximum(sizes - sums(repeats), 0)
    return totals - means[..., strata], means, absent


def denominator_df(sample: Sample) -> float:
    """For a test's F reference: a variance that the design centres is as noisy as a Wald test's."""
    return sample.design_df if sample.is_complex and not sample.more_ways else np.inf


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
    is_negative = values < -RANK_TOL * np.abs(values).max(initial=0.0)
    if not is_negative.any():
        return total, False
    values = np.where(is_negative, np.vecdot(vectors.T @ one_way, vectors.T), values)
    return (vectors * values) @ vectors.T, True


def scales(cov: np.ndarray) -> np.ndarray:
    """Standard deviations to divide by: 1 where there is no variance."""
    return np.sqrt(np.where(np.abs(cov.diagonal()) > 0, np.abs(cov.diagonal()), 1.0))


def correlation_eigh(cov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of `cov` over its `scales`, which are free of units."""
    return np.linalg.eigh(cov / np.outer(scales(cov), scales(cov)))


def correlation_root(cov: np.ndarray) -> np.ndarray:
    """R of full column rank, with `R R'` the correlations."""
    variances, axes = correlation_eigh(cov)
    return (axes * np.sqrt(np.abs(variances)))[:, variances > RANK_TOL]


def in_time_order(values: np.ndarray, sample: Sample) -> np.ndarray:
    """`values` with zeros for the rows left out, so that lags still count rows of the data."""
    times = sample.positions - sample.positions[0]
    if times[-1] + 1 == len(times):
        return values
    series = np.zeros((len(values), times[-1] + 1))
    series[:, times] = values
    return series


def _over_replicates(values: np.ndarray, sample: Sample) -> np.ndarray:
    """The scaled squares of each replicate's mean about the sample's."""
    assert sample.replicates is not None
    weights = sample.replicates.matrix
    weights = weights if sample.counts is None else weights * sample.counts
    centred = values - (values @ sample.row_weights)[:, None]
    return outer_sum(centred @ weights.T / weights.sum(1), sample.replicates.scales)
