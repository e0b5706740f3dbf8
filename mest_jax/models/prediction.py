"""What `predict` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mest_jax.errors import optional
from mest_jax.inference.delta_method.predictions import Pointwise
from mest_jax.inference.testing.wald import critical_value
from mest_jax.models.stages.links import INVERSES
from mest_jax.problem.parameters import read_only
from mest_jax.report.numbers import figure, interval_labels
from mest_jax.report.summary import Printable, Summary, summary
from mest_jax.types import PerRow

if TYPE_CHECKING:
    from pandas import DataFrame

_SHOWN = 20


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Printable):
    """One prediction for each row, or one for each row and category, with its uncertainty.

    The intervals are for the predicted quantity, such as a mean, and not for a new observation.
    """

    _found: Pointwise
    _inverse: str
    _outputs: list[str] | None
    _index: PerRow
    _title: str

    @property
    @np.errstate(all="ignore")
    def estimate(self) -> np.ndarray:
        """NaN in rows with a missing input."""
        return self._shaped(INVERSES[self._inverse].value(self._found.values))

    @property
    @np.errstate(all="ignore")
    def se(self) -> np.ndarray:
        """Delta-method standard errors."""
        values, se, _, _ = self._found
        slopes = INVERSES[self._inverse].slope(values)
        if (is_end := np.isinf(values)).any():
            is_finite = np.isfinite(INVERSES[self._inverse].value(values))
            slopes = np.where(is_end, np.where(is_finite, 0.0, np.nan), slopes)
        return self._shaped(se * slopes)

    @property
    def notes(self) -> list[str]:
        values, se, _, unidentified = self._found
        is_infinite = np.isinf(self.estimate).reshape(values.shape)
        counts = {
            "have an infinite prediction, with no standard error": is_infinite,
            "have no prediction, because an input is missing or out of range": np.isnan(values),
            "are not identified: their predictions are arbitrary": unidentified,
            "have no standard error: the fit's notes say why, or else the function has no slope "
            "there, or a kink or jump nearby": np.isnan(se) & ~np.isnan(values) & ~unidentified,
        }
        return [f"{m.any(1).sum():,} rows {text}." for text, m in counts.items() if m.any()]

    @np.errstate(all="ignore")
    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Lower and upper ends, on a last axis.

        They are symmetric on the link's scale, so a probability's stay between 0 and 1.
        """
        values, se, df, _ = self._found
        reach, ends = critical_value(level, df) * se, np.empty((*values.shape, 2))
        np.subtract(values, reach, out=ends[..., 0])
        np.add(values, reach, out=ends[..., 1])
        return self._shaped(INVERSES[self._inverse].value(ends))

    def to_frame(self, level: float = 0.95) -> "DataFrame":
        """A pandas frame of estimate, se, lower and upper, with the index of the data."""
        pandas = optional("pandas", "formula")
        index = self._index if self._index is not None else range(len(self._found.values))
        if self._names:
            index = pandas.MultiIndex.from_product([index, self._names])
        return pandas.DataFrame(self._columns(level), index=index)

    def summary(self, level: float = 0.95) -> Summary:
        """The first rows, as text that notebooks show as HTML."""
        n_rows, columns = len(self._found.values), self._columns(level)
        rows = range(min(n_rows, _SHOWN)) if self._index is None else self._index[:_SHOWN]
        labels = [f"{row} {name}".strip() for row in rows for name in self._names or [""]]
        table = [["", "estimate", "se", *interval_labels(level)]]
        table += [
            [label, *(figure(values[k], 5) for values in columns.values())]
            for k, label in enumerate(labels)
        ]
        more = [f"The first {_SHOWN} of {n_rows:,} rows are shown."] * (n_rows > _SHOWN)
        return summary(self._title, {}, table, [*more, *self.notes])

    @property
    def _names(self) -> list[str]:
        count = self._found.values.shape[1]
        return self._outputs or [str(k) for k in range(count) if count > 1]

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return read_only(values if self._names else values[:, 0])

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        lower, upper = self.conf_int(level).reshape(-1, 2).T
        estimate, se = self.estimate.ravel(), self.se.ravel()
        return {"estimate": estimate, "se": se, "lower": lower, "upper": upper}
