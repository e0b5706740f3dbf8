"""What `Result.bootstrap` returns."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from mest_jax.errors import EstimationError, InputError
from mest_jax.inference.testing import wald
from mest_jax.problem.parameters import read_only
from mest_jax.report import plots, tables
from mest_jax.report.summary import Summary, summary
from mest_jax.resample import intervals
from mest_jax.resample.distribution import Distribution
from mest_jax.results import schema
from mest_jax.results.portable import Portable
from mest_jax.runtime.scope import float64
from mest_jax.storage.container import Entries
from mest_jax.types import Names, PyTree, Transform

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

IntervalMethod: TypeAlias = Literal["percentile", "basic", "normal", "bca", "studentized", "sup-t"]


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Portable):
    """Bootstrap replicates of a fit's parameters, or of a function of them."""

    _draws: Distribution

    @property
    def estimate(self) -> np.ndarray:
        """The estimate on the original sample."""
        return read_only(self._draws.subject.estimate)

    @property
    def names(self) -> list[str]:
        return list(self._draws.subject.layout.names)

    @property
    def replicates(self) -> np.ndarray:
        """One row for each replicate; NaN where it failed."""
        return read_only(self._draws.replicates)

    @property
    def ok(self) -> np.ndarray:
        """Which replicates have a solution: verified, or the best found if the objective jumps."""
        return read_only(self._draws.ok)

    @property
    def numbers(self) -> np.ndarray:
        """Each replicate's number. They have gaps only in an unfinished job that was loaded."""
        return read_only(self._draws.drawn.numbers)

    @property
    def is_complete(self) -> bool:
        """Whether the job has all of the replicates that were asked for."""
        return len(self.ok) >= self._draws.plan.reps

    @property
    def failures(self) -> dict[str, int]:
        """How many replicates failed, by cause."""
        return self._draws.failures

    @property
    def routes(self) -> dict[str, int]:
        """How many replicates each route solved, not counting those read from a checkpoint."""
        return dict(self._draws.routes)

    @property
    def notes(self) -> list[str]:
        """What a reader of the replicates needs to know. The summary prints these."""
        return [*filter(None, [self._draws.plan.warning]), *self._draws.notes]

    @property
    def rate(self) -> np.ndarray:
        """For each estimate, the a in `error ~ n^-a` by which smaller resamples are rescaled."""
        return read_only(self._draws.rate)

    @property
    def cov(self) -> np.ndarray:
        """The covariance of the replicates that succeeded, rescaled to the sample's size."""
        return read_only(self._draws.cov)

    @property
    def se(self) -> PyTree:
        """The replicates' standard deviations, shaped like the parameters."""
        return self._draws.subject.layout.unflatten(read_only(np.sqrt(np.diag(self.cov))))

    @property
    @float64()
    def bias(self) -> np.ndarray:
        """The mean of the replicates that succeeded, less the estimate."""
        solved = self._draws.rescaled
        return self._draws.masked(solved.sum(0) / len(solved) - self.estimate)

    @float64()
    def conf_int(self, level: float = 0.95, method: IntervalMethod | None = None) -> np.ndarray:
        """Intervals, one row for each estimate.

        Args:
            method: "percentile", "basic", "normal", "bca", "studentized", or "sup-t" for a band
                that covers all of them at once. The default is the first; "studentized" for the
                wild bootstrap of clusters; and "basic" for resamples smaller than the sample.

        Raises:
            EstimationError: If the scheme is not valid for this estimate, or the failed
                replicates could fill a tail of the interval.
        """
        return self._draws.interval(level, method)

    @float64()
    def pvalues(self, null: PyTree = 0.0, method: IntervalMethod | None = None) -> np.ndarray:
        """For each estimate, the two-sided p-value of `null`, by inverting the interval `method`.

        "sup-t" adjusts them for testing all at once. Failed replicates count against rejecting.
        """
        evidence = self._draws.evidence(method, 0.5)
        return self._draws.masked(self._draws.pvalues(evidence, self._null(null)))

    @float64()
    def monte_carlo_error(
        self, level: float = 0.95, method: IntervalMethod | None = None, null: PyTree = 0.0
    ) -> "MonteCarloError":
        """By how much, as a standard deviation, each figure would differ under another seed."""
        tail, null = wald.tail(level), self._null(null)

        def figures(evidence: intervals.Evidence) -> np.ndarray:
            spread, mean = evidence.replicates.std(0, ddof=1), evidence.replicates.mean(0)
            ends = intervals.interval(evidence, tail)
            return np.column_stack([spread, mean, self._draws.pvalues(evidence, null), ends])

        errors = intervals.monte_carlo_error(figures, self._draws.evidence(method, tail), 50 / tail)
        errors = read_only(self._draws.masked(errors))
        return MonteCarloError(errors[:, 0], errors[:, 1], errors[:, 2], errors[:, 3:])

    @float64()
    def weights(self, b: int) -> np.ndarray:
        """Replicate b's weight for each row used: its count times its sampling weight."""
        return self._draws.weights(b)

    @float64()
    def transform(self, g: Transform, *, names: Names | None = None) -> "Bootstrap":
        """The replicates of `g(params)`, without refitting."""
        return Bootstrap(self._draws.transformed(g, names))

    def plot(self, name: str | int = 0, ax: "Axes | None" = None) -> "Axes":
        """A histogram of one estimate's replicates, under the normal density of the sandwich."""
        return plots.bootstrap(self._draws, self._draws.subject.layout.position(name), ax)

    def to_frame(self, level: float = 0.95, method: IntervalMethod | None = None) -> "DataFrame":
        """A pandas frame by name: estimate, se, lower and upper."""
        return tables.frame(self._draws.subject, self._columns(self.conf_int(level, method)))

    def summary(self, level: float = 0.95, method: IntervalMethod | None = None) -> Summary:
        """The table of estimates and intervals, as text that notebooks show as HTML."""
        draws = self._draws
        chosen = draws.method(method) if method else draws.plan.method
        wald.tail(level)
        notes = self.notes
        try:
            with float64():
                ends = draws.interval(level, chosen)
        except (EstimationError, InputError) as refusal:
            ends, notes = np.full((len(self.names), 2), np.nan), [*notes, f"No interval: {refusal}"]
        table = tables.coefficients(draws.subject, self._columns(ends), level, np.inf)
        return summary("Bootstrap", tables.bootstrap_facts(draws, chosen), table, notes)

    def _without_rows(self) -> Self:
        return replace(self, _draws=self._draws.without_model())

    def _entries(self) -> Entries:
        return {"kind": "bootstrap", **schema.of_draws(self._draws)}

    def _null(self, null: PyTree) -> np.ndarray:
        is_one = np.isscalar(null) or getattr(null, "shape", None) == ()
        null = np.full(len(self.estimate), null) if is_one else null
        return self._draws.subject.layout.flatten(null, "null")

    def _columns(self, ends: np.ndarray) -> dict[str, np.ndarray]:
        se = np.sqrt(np.diag(self.cov))
        return {"estimate": self.estimate, "se": se, "lower": ends[:, 0], "upper": ends[:, 1]}


class MonteCarloError(NamedTuple):
    """Flat, with a row for each estimate, like the figures whose errors they are."""

    se: np.ndarray
    bias: np.ndarray
    pvalues: np.ndarray
    conf_int: np.ndarray
