"""What `Result.bootstrap` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mest_jax.engine.runtime import float64
from mest_jax.errors import EstimationError, InputError
from mest_jax.inference import estimates, wald
from mest_jax.problem.parameters import read_only
from mest_jax.report import tables
from mest_jax.report.summary import Printable, Summary, summary
from mest_jax.resample.draws import Draws


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Printable):
    """Bootstrap replicates of a fit's parameters, or of a function of them."""

    _draws: Draws

    @property
    def estimate(self) -> np.ndarray:
        """The estimate on the original sample."""
        return read_only(self._draws.target.estimate)

    @property
    def names(self) -> list[str]:
        return list(self._draws.target.layout.names)

    @property
    def replicates(self) -> np.ndarray:
        """One row for each replicate; NaN where it failed."""
        return read_only(self._draws.replicates)

    @property
    def ok(self) -> np.ndarray:
        """Which replicates have a verified solution."""
        return read_only(self._draws.ok)

    @property
    def failures(self) -> dict[str, int]:
        """How many replicates failed, by cause."""
        return self._draws.failures

    @property
    def rate(self) -> np.ndarray:
        """For each estimate, the a in `error ~ n^-a` by which smaller resamples are rescaled."""
        return read_only(self._draws.rate)

    @property
    def cov(self) -> np.ndarray:
        """The covariance of the replicates that succeeded, rescaled to the sample's size."""
        return read_only(self._draws.cov)

    @property
    def se(self) -> Any:
        """The replicates' standard deviations, shaped like the parameters."""
        return self._draws.target.layout.unflatten(read_only(np.sqrt(np.diag(self.cov))))

    @float64()
    def conf_int(self, level: float = 0.95, method: str | None = None) -> np.ndarray:
        """Intervals, one row for each estimate.

        Args:
            method: "percentile" (the default), "basic", "normal" or "bca". With resamples
                smaller than the sample, only "basic".

        Raises:
            EstimationError: If the scheme is not valid for this estimate, or the failed
                replicates could fill a tail of the interval.
        """
        return self._draws.interval(level, method)

    @float64()
    def weights(self, b: int) -> np.ndarray:
        """Replicate b's weight for each row used: its count times its sampling weight."""
        return self._draws.weights(b)

    @float64()
    def transform(self, g: Callable[[Any], Any], *, names: Any = None) -> "Bootstrap":
        """The replicates of `g(params)`, without refitting."""
        draws = self._draws
        return Bootstrap(draws.of(estimates.transformed(draws.fitted, draws.target, g, names)))

    def to_frame(self, level: float = 0.95, method: str | None = None) -> Any:
        """A pandas frame by name: estimate, se, lower and upper."""
        return tables.frame(self._draws.target, self._columns(self.conf_int(level, method)))

    def summary(self, level: float = 0.95, method: str | None = None) -> Summary:
        """The table of estimates and intervals, as text that notebooks show as HTML."""
        draws = self._draws
        method = draws.method(method)
        wald.tail(level)
        notes = draws.notes
        try:
            ends = self.conf_int(level, method)
        except (EstimationError, InputError) as refusal:
            ends, notes = np.full((len(self.names), 2), np.nan), [*notes, f"No interval: {refusal}"]
        table = tables.coefficients(draws.target, self._columns(ends), level, np.inf)
        return summary("Bootstrap", tables.bootstrap_facts(draws, method), table, notes)

    def _columns(self, ends: np.ndarray) -> dict[str, np.ndarray]:
        se = np.sqrt(np.diag(self.cov))
        return {"estimate": self.estimate, "se": se, "lower": ends[:, 0], "upper": ends[:, 1]}
