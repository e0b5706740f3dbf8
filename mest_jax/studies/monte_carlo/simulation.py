"""What `simulate` returns: each figure with its Monte Carlo error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mest_jax.errors import InputError, listing, optional
from mest_jax.problem.parameters import read_only
from mest_jax.report import study_plots
from mest_jax.report.numbers import columns_table, with_error
from mest_jax.report.summary import Summary, summary
from mest_jax.studies.common import Frozen, FrozenMap
from mest_jax.studies.monte_carlo.fitting import Repetitions
from mest_jax.types import PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure
    from pandas import DataFrame

_KOLMOGOROV_MEAN, _KOLMOGOROV_SD = 0.87, 0.26
_FIGURES = ("bias", "rmse", "spread", "mean_se", "se_ratio", "coverage", "normal_distance")
_SHOWN = {
    "bias": "bias",
    "rmse": "rmse",
    "se_ratio": "se / spread",
    "coverage": "coverage",
    "normal_distance": "from normal",
}


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Frozen):
    """Figures are flat, with an entry for each parameter, over the replicates that have one.

    Attributes:
        estimates, se, intervals, status: Of each replicate; NaN where unknown.
        spread: The estimates' standard deviation.
        se_ratio: `mean_se / spread`.
        coverage: The share of the estimates that have an interval that holds the truth.
        normal_distance: The Kolmogorov distance from the estimates' distribution to the limiting
            normal, which is centred on the truth with standard deviation `normal_sd`. For exactly
            normal estimates it is about `0.87 / sqrt(reps)`.
        normal_sd: The median standard error, or `spread` if there is none.
        mc_error: The Monte Carlo standard error of each figure, by name, and of "failure_rate".
        failures: The replicates without a verified, identified solution, by status.
    """

    names: tuple[str, ...]
    n: int
    level: float
    interval: str
    truth: np.ndarray
    estimates: np.ndarray
    se: np.ndarray
    intervals: np.ndarray
    status: np.ndarray
    bias: np.ndarray
    rmse: np.ndarray
    spread: np.ndarray
    mean_se: np.ndarray
    se_ratio: np.ndarray
    coverage: np.ndarray
    normal_distance: np.ndarray
    normal_sd: np.ndarray
    mc_error: FrozenMap[PyTree]
    failures: Mapping[str, int]
    notes: tuple[str, ...]

    @property
    def reps(self) -> int:
        return len(self.status)

    @property
    def ok(self) -> np.ndarray:
        return read_only(~np.isin(self.status, list(self.failures)))

    @property
    def failure_rate(self) -> float:
        return sum(self.failures.values()) / self.reps

    def to_frame(self) -> "DataFrame":
        """A pandas frame by name, with each figure and its Monte Carlo error."""
        columns = {"truth": self.truth}
        for name in _FIGURES:
            columns.update({name: getattr(self, name), f"{name}_error": self.mc_error[name]})
        return optional("pandas", "formula").DataFrame(columns, index=list(self.names))

    def summary(self) -> Summary:
        facts = {
            "Replicates": f"{self.reps:,} of n = {self.n:,}",
            "Failure rate": with_error(self.failure_rate, self.mc_error["failure_rate"]),
            "Intervals": f"{100 * self.level:g}%, {self.interval}",
        }
        columns: dict[str, np.ndarray | list[str]] = {"truth": self.truth}
        for name, label in _SHOWN.items():
            columns[label] = list(map(with_error, getattr(self, name), self.mc_error[name]))
        key = (
            "Monte Carlo errors are in brackets. Exactly normal estimates would lie about "
            f"{_KOLMOGOROV_MEAN / np.sqrt(self.reps):.2g} from normal."
        )
        return summary("Simulation", facts, columns_table(self.names, columns), [key, *self.notes])

    def plot(
        self, name: str | int = 0, ax: "Sequence[Axes] | np.ndarray | None" = None
    ) -> "Figure | SubFigure":
        """A histogram and Q-Q plot against the limiting normal. Returns the figure."""
        places = {key: j for j, own in enumerate(self.names) for key in (j, own)}
        if name not in places:
            raise InputError(f"There is no parameter {name!r}. They are {listing(self.names)}.")
        j = places[name]
        if not self.normal_sd[j] > 0:
            raise InputError(f"{self.names[j]} has no estimates that vary, so nothing to plot.")
        values = self.estimates[np.isfinite(self.estimates[:, j]), j]
        return study_plots.normality(self.names[j], values, self.truth[j], self.normal_sd[j], ax)


def describe(
    fits: Repetitions,
    truth: np.ndarray,
    truth_se: np.ndarray,
    large: int | None,
    n: int,
    level: float,
    label: str,
) -> Simulation:
    """`large` is the size of the sample that gave `truth`, if one did."""
    columns = zip(fits.estimates.T, fits.se.T, fits.intervals.swapaxes(0, 1), truth, strict=True)
    each = [_figures(*column) for column in columns]
    values, errors = ({k: np.array([one[k][i] for one in each]) for k in each[0]} for i in (0, 1))
    errors["bias"] = np.hypot(errors["bias"], np.nan_to_num(truth_se))
    mc_error = {name: read_only(errors[name]) for name in _FIGURES}
    _, failure_error = _share(np.isin(fits.status, list(fits.failures)))
    return Simulation(
        names=fits.names,
        n=n,
        level=level,
        interval=label,
        truth=truth,
        **{name: getattr(fits, name) for name in ("estimates", "se", "intervals", "status")},
        **values,
        mc_error=FrozenMap({**mc_error, "failure_rate": failure_error}),
        failures=FrozenMap(fits.failures),
        notes=tuple(_notes(fits, truth_se, large)),
    )


def _figures(
    estimates: np.ndarray, se: np.ndarray, ends: np.ndarray, truth: float
) -> dict[str, tuple[float, float]]:
    """One parameter's figures and their errors, the latter by the delta method."""
    from scipy.special import ndtr

    known, has_ends = np.isfinite(estimates), ~np.isnan(ends).any(1)
    values, se = estimates[known], se[known]
    figures = dict.fromkeys((*_FIGURES, "normal_sd"), (np.nan, np.nan))
    if len(values) < 2:
        return figures
    spread, has_se = values.std(ddof=1), np.isfinite(se)
    squares = (values - values.mean()) ** 2
    sd = np.median(se[has_se]) if has_se.any() else spread
    figures.update(
        bias=_mean(values - truth),
        rmse=root_mean((values - truth) ** 2),
        spread=(spread, root_mean(squares)[1]),
        mean_se=_mean(se[has_se]),
        normal_sd=(sd, np.nan),
    )
    if np.isfinite(truth) and has_ends.any():
        # The samples without an interval tend to be the extreme ones, so they count as misses.
        figures["coverage"] = _share((ends[known, 0] <= truth) & (truth <= ends[known, 1]))
    if spread > 0:
        ratio = figures["mean_se"][0] / spread
        relative = np.where(has_se, se / figures["mean_se"][0] - 1, 0) / has_se.mean()
        figures["se_ratio"] = ratio, ratio * _mean(relative - squares / (2 * squares.mean()))[1]
    if sd > 0 and np.isfinite(truth):
        normal, count = ndtr((np.sort(values) - truth) / sd), len(values)
        shares = np.r_[np.arange(count), np.arange(1, count + 1)] / count
        gaps = np.abs(shares - np.tile(normal, 2))
        at = shares[gaps.argmax()]
        # The error of a share where the gap is widest, or that of Kolmogorov's statistic.
        error = np.sqrt(max(at * (1 - at), _KOLMOGOROV_SD**2) / count)
        figures["normal_distance"] = gaps.max(), error
    return figures


def root_mean(squares: np.ndarray) -> tuple[float, float]:
    mean, error = _mean(squares)
    return np.sqrt(mean), error / (2 * np.sqrt(mean)) if mean else 0.0


def _mean(values: np.ndarray) -> tuple[float, float]:
    if len(values) < 2:
        return np.nan, np.nan
    return values.mean(), values.std(ddof=1) / np.sqrt(len(values))


def _share(events: np.ndarray) -> tuple[float, float]:
    """At 0 and 1 the error is that of a single contrary event, not zero."""
    if not (count := len(events)):
        return np.nan, np.nan
    share = events.mean()
    return share, float(np.sqrt(max(share * (1 - share), (count - 1) / count**2) / count))


def _notes(fits: Repetitions, truth_se: np.ndarray, large: int | None) -> list[str]:
    notes = []
    if large is not None:
        effect = "is unknown" if np.isnan(truth_se).any() else "is included in that of the bias"
        notes.append(f"The truth is the estimate from a sample of {large:,}. Its error {effect}.")
    for status, count in fits.failures.items():
        notes.append(
            f"{count:,} replicates are {status}, and the figures leave out what they do not "
            f"estimate. In one of them: {fits.reasons[status]}"
        )
    if count := int((fits.status == "boundary").sum()):
        notes.append(f"{count:,} replicates are on a boundary, where there is no standard error.")
    lacking = (np.isfinite(fits.estimates) & np.isnan(fits.intervals).any(-1)).sum(0)
    if lacking.any():
        which = listing([f"{fits.names[j]} ({lacking[j]:,})" for j in np.flatnonzero(lacking)])
        notes.append(f"Estimates that have no interval count as misses in coverage: {which}.")
    return notes
