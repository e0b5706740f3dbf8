"""Bootstrap intervals, defined as in R's boot package, and the p-values that invert them."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError, listing

METHODS = ("percentile", "basic", "normal", "bca", "studentized", "sup-t")
# In standard errors: replicates this close are equal, to the accuracy of a refit.
_TIE = 2e-5
_RANK_ROUNDING = 1e-9
# These keep BCa's normal quantiles, and its ratios, finite.
_LEAST_TAIL, _LEAST_DIVISOR = 1e-9, 1e-9
_CONSTANT_SPREAD = 1e-12  # As a share of the estimate.
_MONTE_CARLO_DRAWS = 200
_MONTE_CARLO_SIZE = 4000


class Evidence(NamedTuple):
    """The replicates that succeeded, and whatever else their method needs.

    Attributes:
        errors, own_error: The replicates' standard errors, and the sample's.
    """

    method: str
    estimate: np.ndarray
    replicates: np.ndarray
    failed: float = 0
    acceleration: np.ndarray | None = None
    errors: np.ndarray | None = None
    own_error: np.ndarray | None = None


def read_method(method: object) -> str:
    name = str(method).lower().replace("studentised", "studentized")
    if name not in METHODS:
        raise InputError(f"method must be one of {listing(METHODS)}, not {method!r}.")
    return name


def interval(evidence: Evidence, tail: float) -> np.ndarray:
    """p by 2, with `q(a)` the replicates' quantile and a = tail, 1 - tail.

    percentile: `q(a)`. basic: `2 estimate - q(1 - a)`. normal: `2 estimate - mean + z_a sd`.
    bca: `q(Phi(z0 + z / (1 - acceleration z)))`, where `z = z0 + z_a` and `Phi(z0)` is the
    share of replicates below the estimate. studentized: `estimate - se t(1 - a)`, for the
    quantiles t of `(replicate - estimate) / its se`. sup-t: `estimate -+ c sd`, where c is the
    quantile `1 - 2 tail` of the largest `|replicate - estimate| / sd`.
    """
    from scipy.special import ndtri

    method, estimate, replicates = evidence[:3]
    levels = np.tile([tail, 1 - tail], (len(estimate), 1))
    if method == "normal":
        centre, spread = 2 * estimate - replicates.mean(0), replicates.std(0, ddof=1)
        return centre[:, None] + ndtri(levels) * spread[:, None]
    if tail * (len(replicates) + 1) < 1 - _RANK_ROUNDING:
        raise InputError(
            f"{len(replicates)} replicates are too few for a {100 - 200 * tail:g}% {method} "
            f"interval; it needs at least {int(np.ceil(1 / tail - 1 - _RANK_ROUNDING))}."
        )
    if method == "sup-t":
        largest, spread = _largest_deviations(evidence)
        return estimate[:, None] + np.outer(spread, [-1, 1]) * quantiles(largest, [1 - 2 * tail])
    levels = _bca_levels(evidence, tail) if method == "bca" else levels
    return quantiles(_plausible(evidence), levels)


def check_reach(evidence: Evidence, tail: float, matters: np.ndarray) -> None:
    """Refuse BCa if it moves a level past the last replicate, which would shorten the interval."""
    if evidence.method != "bca":
        return
    levels, ordered = _bca_levels(evidence, tail), np.sort(evidence.replicates, axis=0)
    # Where the last replicates tie, further ones would most likely tie with them.
    gaps = np.column_stack([ordered[1] - ordered[0], ordered[-1] - ordered[-2]])
    is_open = (gaps > (_TIE * ordered.std(0))[:, None]) & matters[:, None]
    smallest = np.minimum(levels, 1 - levels)[is_open].min(initial=0.5)
    if smallest * (len(ordered) + 1) < 1:
        raise InputError(
            f"{len(ordered):,} replicates are too few for this bca interval, which needs their "
            f"quantile {smallest:.1g} from one end. Draw more, or use another method."
        )


def pvalues(evidence: Evidence, null: np.ndarray) -> np.ndarray:
    """Two-sided: the level at which the interval just reaches `null`.

    A tail's probability is `(1 + replicates in it + failed ones) / (R + 1)`. Those that tie
    with `null`, as many do with discrete data, lie in both tails.
    """
    from scipy.special import ndtr, ndtri

    method, estimate, replicates, failed = evidence[:4]
    if method == "normal":
        centre, spread = 2 * estimate - replicates.mean(0), replicates.std(0, ddof=1)
        return 2 * ndtr(-np.abs(centre - null) / spread)

    def share(is_in_tail: np.ndarray) -> np.ndarray:
        return (1 + is_in_tail.sum(0) + failed) / (len(replicates) + failed + 1)

    if method == "sup-t":
        largest, spread = _largest_deviations(evidence)
        return share(largest >= np.abs(estimate - null) / spread - _TIE)
    values, width = _plausible(evidence), _TIE * replicates.std(0)
    tails = np.array([share(values <= null + width), share(values >= null - width)])
    if method == "bca":
        assert evidence.acceleration is not None
        side, bias = np.array([[1], [-1]]), _median_bias(evidence)
        z = side * ndtri(np.minimum(tails, 1 - _LEAST_TAIL)) - bias
        tails = ndtr(side * (z / np.maximum(1 + evidence.acceleration * z, _LEAST_DIVISOR) - bias))
    return np.minimum(2 * tails.min(0), 1.0)


def monte_carlo_error(
    statistic: Callable[[Evidence], np.ndarray], evidence: Evidence, least: float = 0
) -> np.ndarray:
    """A statistic's standard deviation over seeds, by resampling some thousands of replicates."""
    count, rng = len(evidence.replicates), np.random.default_rng(0)
    size = min(max(_MONTE_CARLO_SIZE, int(least)), count)

    # NumPy sums and sorts an estimate's replicates fastest when they lie side by side.
    columns = evidence.replicates.T.copy()

    def resampled() -> Evidence:
        chosen = rng.integers(count, size=size)
        return evidence._replace(
            replicates=columns.take(chosen, 1).T,
            failed=evidence.failed * size / count,
            errors=None if evidence.errors is None else evidence.errors[chosen],
        )

    values = [statistic(resampled()) for _ in range(_MONTE_CARLO_DRAWS)]
    return np.std(values, axis=0, ddof=1) * np.sqrt(size / count)


def quantiles(replicates: np.ndarray, levels: Iterable[ArrayLike]) -> np.ndarray:
    """Order statistics of rank `(R + 1) level`, interpolated on the normal scale."""
    from scipy.special import ndtri

    scores, columns = _normal_scores(len(replicates)), np.sort(np.ascontiguousarray(replicates.T))
    return np.array([np.interp(ndtri(a), scores, c) for a, c in zip(levels, columns, strict=True)])


def acceleration(squares: np.ndarray, cubes: np.ndarray) -> np.ndarray:
    """`sum L^3 / (6 (sum L^2)^1.5)`, from those sums of the units' influence; or else 0."""
    return np.nan_to_num(cubes / squares / (6 * np.sqrt(squares)))


@lru_cache(4)
def _normal_scores(count: int) -> np.ndarray:
    from scipy.special import ndtri

    return ndtri(np.arange(1, count + 1) / (count + 1))


def _plausible(evidence: Evidence) -> np.ndarray:
    """The values whose quantiles are the ends of the interval."""
    method, estimate, replicates = evidence[:3]
    if method == "studentized":
        assert evidence.own_error is not None and evidence.errors is not None
        ratios = np.where(evidence.own_error > 0, evidence.own_error / evidence.errors, 1.0)
        return estimate - ratios * (replicates - estimate)
    return 2 * estimate - replicates if method == "basic" else replicates


def _bca_levels(evidence: Evidence, tail: float) -> np.ndarray:
    from scipy.special import ndtr, ndtri

    assert evidence.acceleration is not None
    bias = _median_bias(evidence)[:, None]
    z = bias + ndtri([tail, 1 - tail])
    return ndtr(bias + z / np.maximum(1 - evidence.acceleration[:, None] * z, _LEAST_DIVISOR))


def _median_bias(evidence: Evidence) -> np.ndarray:
    from scipy.special import ndtri

    # Ties count half; discrete data would otherwise skew z0.
    _, estimate, replicates = evidence[:3]
    width = _TIE * replicates.std(0)
    below = (replicates < estimate - width).mean(0) + (replicates <= estimate + width).mean(0)
    return ndtri(np.clip(below / 2, _LEAST_TAIL, 1 - _LEAST_TAIL))


def _largest_deviations(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    spread = evidence.replicates.std(0, ddof=1)
    varies = spread > _CONSTANT_SPREAD * np.abs(evidence.estimate)
    sizes = np.abs(evidence.replicates - evidence.estimate)[:, varies] / spread[varies]
    return sizes.max(1, keepdims=True, initial=0.0), spread
