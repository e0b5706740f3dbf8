"""Numerical checks of quadratic-mean differentiability and local asymptotic normality.

Both move the parameters along a direction h scaled to `h' I h = 1`, so they have no units.
I is the mean outer product of the score under the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError
from mest_jax.problem.arguments import read_count
from mest_jax.problem.model import Model
from mest_jax.report import study_plots
from mest_jax.report.numbers import columns_table
from mest_jax.report.summary import Summary, summary
from mest_jax.runtime.memory import require_room
from mest_jax.runtime.scope import float64
from mest_jax.studies.common import Frozen, numbers, sample_sizes, slope_weights
from mest_jax.studies.likelihood.distances import DRAWS, Pair
from mest_jax.studies.likelihood.family import DrawAt, Family, OutsideDomain, Points
from mest_jax.types import Dataset, PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AddUp: TypeAlias = Callable[[np.ndarray, int], np.ndarray]
_QMD_LIMIT = 0.05
_LAN_LIMIT = 0.1
_BLOCK_ROWS = 2**20
_CAVEAT = "This is a numerical check at one point, not a proof."


@dataclass(frozen=True, eq=False, repr=False)
class QMDCheck(Frozen):
    """Along the worst direction. Arrays have an entry for each of `eps`, from large to small.

    Attributes:
        squared_hellinger: Between theta and `theta + eps h`.
        predicted: `eps^2 h' I h / 8`.
        remainder: `integral (sqrt q - sqrt p - eps h' score sqrt p / 2)^2` over `eps^2 / 4`.
    """

    direction: np.ndarray
    eps: np.ndarray
    squared_hellinger: np.ndarray
    predicted: np.ndarray
    remainder: np.ndarray

    @property
    def passed(self) -> bool:
        return bool(self.remainder[-1] < _QMD_LIMIT)

    @property
    def exponent(self) -> float:
        """The a in `H^2 ~ eps^a`: 2 in a regular model."""
        with np.errstate(all="ignore"):
            return float(slope_weights(np.log(self.eps)) @ np.log(self.squared_hellinger))

    def summary(self) -> Summary:
        facts = _facts(self.passed, self.direction, _QMD_LIMIT)
        facts["H^2 is of order"] = f"eps^{self.exponent:.2f}"
        columns = {
            "H^2": self.squared_hellinger,
            "eps^2 h'Ih / 8": self.predicted,
            "remainder": self.remainder,
        }
        table = columns_table((f"{eps:g}" for eps in self.eps), columns, "eps")
        return summary("Differentiability in quadratic mean", facts, table, [_CAVEAT])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        line, labels = (self.predicted, "eps^2 h'Ih / 8"), ("eps", "squared Hellinger distance")
        return study_plots.power_law(self.eps, self.squared_hellinger, 0.0, line, labels, ax)


@dataclass(frozen=True, eq=False, repr=False)
class LANCheck(Frozen):
    """Along the worst direction. Arrays have an entry for each of `sizes`.

    Attributes:
        mean, variance: Of the log-likelihood ratio at `theta + h / sqrt n`, ideally -1/2 and 1.
        remainder: Its mean absolute difference from `h' sum score / sqrt n - h' I h / 2`.
    """

    direction: np.ndarray
    sizes: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    remainder: np.ndarray

    @property
    def passed(self) -> bool:
        return bool(self.remainder[-1] < _LAN_LIMIT)

    def summary(self) -> Summary:
        columns = {"mean": self.mean, "variance": self.variance, "remainder": self.remainder}
        table = columns_table((f"{n:,}" for n in self.sizes), columns, "n")
        note = f"The log-likelihood ratio should tend to mean -0.5 and variance 1. {_CAVEAT}"
        facts = _facts(self.passed, self.direction, _LAN_LIMIT)
        return summary("Local asymptotic normality", facts, table, [note])


@float64()
def check_qmd(
    model: Model,
    params: PyTree,
    *,
    support: Dataset = None,
    sample: DrawAt | None = None,
    direction: PyTree = None,
    eps: ArrayLike = (0.1, 0.03, 0.01, 0.003, 0.001),
    draws: int = DRAWS,
    seed: int = 0,
) -> QMDCheck:
    """Whether `sqrt p` has the derivative `score sqrt p / 2` in quadratic mean at `params`.

    It passes if the relative remainder is under 0.05 at the smallest `eps`.

    Args:
        direction: Shaped like `params`. By default each parameter's axis is tried.
        eps: Lengths of the move. Those that leave the model are skipped.
        support, sample, draws: As in `kl_divergence`.
    """
    family = Family(model, params, support, sample, draws, seed)
    theta, lengths, checks = family.theta, np.unique(numbers(eps, "eps", 2))[::-1], []
    for h, slopes, information in _directions(family, direction):
        rows = []
        for length in lengths:
            with suppress(OutsideDomain):
                pair = Pair(family, theta + length * h)
                (p, q), (under_p, under_q) = pair.points, pair.ratios
                remainder = p.weights @ (np.expm1(under_p / 2) - length * slopes / 2) ** 2
                remainder += q.weights @ np.isinf(under_q)
                predicted, relative = length**2 * information / 8, 4 * remainder / length**2
                rows.append((length, pair.squared_hellinger(), predicted, relative))
        checks.append(QMDCheck(h, *_columns(rows, "Pass smaller eps")))
    return max(checks, key=lambda check: check.remainder[-1])


@float64()
def check_lan(
    model: Model,
    params: PyTree,
    *,
    support: Dataset = None,
    sample: DrawAt | None = None,
    direction: PyTree = None,
    sizes: ArrayLike = (100, 1000, 10_000),
    reps: int = 200,
    seed: int = 0,
) -> LANCheck:
    """Whether the log-likelihood ratio at `params + h / sqrt n` approaches its normal limit.

    It passes if the mean absolute remainder is under 0.1 at the largest of `sizes`. The other
    arguments are those of `check_qmd`.
    """
    family = Family(model, params, support, sample, DRAWS, seed)
    theta, sizes, reps = family.theta, sample_sizes(sizes), read_count(reps, "reps", 10)
    outcomes = len(family.own_points.weights) if family.is_exact else 0
    require_room(reps, 32 * len(sizes) * len(theta) + 24 * outcomes, "reps")
    directions = list(_directions(family, direction))
    totals: dict[tuple[int, int], list[np.ndarray]] = {}
    for points, add_up in _samples(family, int(sizes[-1]), reps):
        scores = _scores(points, theta)
        for k, (h, _, information) in enumerate(directions):
            for n in sizes.tolist():
                with suppress(OutsideDomain):
                    ratio = add_up(points.log_ratios(theta + h / np.sqrt(n)), n)
                    limit = add_up(scores @ h, n) / np.sqrt(n) - information / 2
                    totals.setdefault((k, n), []).append(np.stack([ratio, ratio - limit]))
    checks = []
    for k, (h, _, _) in enumerate(directions):
        pooled = {n: np.hstack(parts)[:, :reps] for (own, n), parts in totals.items() if own == k}
        rows = [(n, r.mean(), r.var(ddof=1), np.abs(gap).mean()) for n, (r, gap) in pooled.items()]
        checks.append(LANCheck(h, *_columns(sorted(rows), "Pass larger sizes")))
    return max(checks, key=lambda check: check.remainder[-1])


def _samples(family: Family, largest: int, reps: int) -> Iterator[tuple[Points, _AddUp]]:
    """Blocks of points, with a function that sums their values over each replicate of size n."""
    if family.is_exact:
        points = family.own_points

        def by_counts(values: np.ndarray, n: int) -> np.ndarray:
            rng = np.random.default_rng([family.seed, n])
            counts = rng.multinomial(n, points.weights / points.weights.sum(), reps)
            return np.where(counts > 0, counts * values, 0.0).sum(1)

        yield points, by_counts
        return
    each = min(max(_BLOCK_ROWS // largest, 1), reps)
    for block in range(-(-reps // each)):
        points = family.points(family.theta, block + 1, each * largest)
        yield points, lambda values, n: values.reshape(each, largest)[:, :n].sum(1)


def _directions(
    family: Family, direction: PyTree
) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Each h, the score along it at the family's own points, and `h' I h`, which is 1 or 0."""
    points, layout = family.own_points, family.layout
    scores = _scores(points, family.theta)
    for h in np.eye(layout.size) if direction is None else [layout.flatten(direction, "direction")]:
        if not h.any():
            raise InputError("direction is zero.")
        length = np.sqrt(points.weights @ (scores @ h) ** 2)
        h = h / (length or np.linalg.norm(h))
        yield h, scores @ h, float(length > 0)


def _scores(points: Points, theta: np.ndarray) -> np.ndarray:
    scores = np.where(points.weights[:, None] > 0, points.scores(theta), 0.0)
    if not np.isfinite(scores).all():
        raise InputError("The score is not finite at these parameters. Choose interior ones.")
    return scores


def _columns(rows: Sequence[tuple[float, ...]], advice: str) -> list[np.ndarray]:
    if len(rows) < 2:
        raise InputError(
            "Moves from these parameters leave the model, or its density is not normalised there. "
            f"{advice}, or another direction."
        )
    return [np.array(column) for column in zip(*rows, strict=True)]


def _facts(passed: bool, direction: np.ndarray, limit: float) -> dict[str, str]:
    outcome, side = ("passed", "under") if passed else ("failed", "over")
    verdict = f"{outcome}: the last remainder is {side} {limit}"
    return {"Verdict": verdict, "Direction": np.array2string(direction, precision=4, threshold=12)}
