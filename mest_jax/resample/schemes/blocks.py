"""Resampling a time series in blocks, and choosing their length."""

import math

import numpy as np

from mest_jax.engine.rows.store import rounded_up
from mest_jax.errors import InputError
from mest_jax.inference.covariances.meat import in_time_order
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import random_counts
from mest_jax.resample.scheme import by_row
from mest_jax.resample.schemes.counts import Multinomial
from mest_jax.types import Array


class Blocks(Multinomial):
    """Runs of consecutive rows, of one length or of geometric lengths, that wrap around.

    Rows that were left out keep their places in time. Without any, runs of one row are the
    multinomial scheme.
    """

    drops_runs = True

    def __init__(self, fitted: Fitted, seed: int, length: int | None, is_geometric: bool) -> None:
        super().__init__(fitted.rows, seed)
        self.refused = dict.fromkeys(("bca", "studentized"), "the rows are resampled in blocks")
        times = fitted.sample.positions - fitted.sample.positions[0]
        self._span, self._is_geometric = int(times[-1]) + 1, is_geometric
        self.length = length or automatic_length(_influence(fitted), is_geometric)
        self.key = "stationary" if is_geometric else "moving-block"
        self.settings = {"block_length": int(self.length)}
        if self.length > self._span / 2:
            raise InputError(
                f"Blocks of {self.length:,} rows are too long for a series of {self._span:,}; "
                "block_length can be at most half of it."
            )
        self._width = self.width if self._span == len(times) else rounded_up(self._span)
        self._keep(times=None if self._span == len(times) else self._over_rows(times, self._width))

    @property
    def description(self) -> str:
        kind = "stationary, mean" if self._is_geometric else "moving-block,"
        return f"{kind} block length {self.length:,}"

    def unit_counts(self, replicates: np.ndarray) -> Array:
        times = self._arrays["times"]
        if self.length == 1 and times is None:
            return super().unit_counts(replicates)
        needed = self._span / self.length
        blocks = rounded_up(math.ceil(needed + self._is_geometric * (8 * needed**0.5 + 16)))
        shape = blocks, self._is_geometric, self._width
        counts = random_counts.in_blocks(self.seed, replicates, self._span, self.length, *shape)
        return counts if times is None else by_row(counts, times, None)


def automatic_length(series: np.ndarray, is_geometric: bool) -> int:
    """The longest, over the rows of `series`, of Politis and White's `(c n (G / g)^2)^(1/3)`.

    g and G are flat-top sums of the autocovariances R_k and of `|k| R_k`, out to twice the lag
    from which five autocorrelations in a row are negligible. c is 1 for geometric lengths and
    3/2 for fixed ones (Patton, Politis and White).
    """
    from scipy import fft

    n = series.shape[1]
    run = max(5, math.ceil(math.sqrt(math.log10(n))))
    reach = min(math.ceil(math.sqrt(n)) + run, n - 1)
    size, lags, lengths = fft.next_fast_len(n + 2 * reach, True), np.arange(reach + 1), [1.0]
    for own in series[np.ptp(series, axis=1) > 0]:
        covariances = fft.irfft(np.abs(fft.rfft(own - own.mean(), size)) ** 2, size)
        correlations = covariances[: reach + run + 1] / covariances[0]
        is_small = np.abs(correlations[1:]) < 2 * math.sqrt(math.log10(n) / n)
        quiet = np.flatnonzero(np.convolve(is_small, np.ones(run), "valid") == run)
        width = min(2 * (quiet[0] + 1), reach) if len(quiet) else reach
        terms = np.clip(2 - 2 * lags / width, 0, 1) * correlations[: reach + 1]
        ratio = 2 * (lags @ terms) / (2 * terms.sum() - 1)
        lengths.append(((1 if is_geometric else 1.5) * n * ratio**2) ** (1 / 3))
    return max(round(min(max(lengths), 3 * math.sqrt(n), n / 3)), 1)


def _influence(fitted: Fitted) -> np.ndarray:
    solution, sample = fitted.solution, fitted.sample
    if not len(solution.left):
        raise InputError("This estimate has no influence values to choose by. Pass block_length=.")
    scores = fitted.projected_scores(solution.left)
    return in_time_order(solution.right @ scores * sample.unit_weights, sample)
