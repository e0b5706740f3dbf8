"""The fewest rows whose removal changes a conclusion (after Broderick, Giordano and Meager)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.inference.covariances.covariance import covariance
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.delta_method.estimates import Estimates, estimates, parameters_of
from mest_jax.inference.fitted import Fitted
from mest_jax.inference.testing import wald

_GOALS = ("sign", "significance")
_SECANTS = 6


@dataclass(frozen=True)
class Flip:
    """Rows whose removal was confirmed, by a refit, to change a conclusion.

    Attributes:
        rows: Their positions in the data, the most influential first; None if none were found.
        estimate, se: The parameter's, without those rows.
    """

    name: str
    goal: str
    rows: np.ndarray | None
    n_rows: int
    estimate: float = np.nan
    se: float = np.nan

    def __repr__(self) -> str:
        what = f"the {self.goal} of {self.name}"
        if self.rows is None:
            return f"No removal of up to half of the rows was found to change {what}."
        return (
            f"Removing {len(self.rows):,} of {self.n_rows:,} rows ({listing(self.rows)}) changes "
            f"{what}: it becomes {self.estimate:.5g}, with standard error {self.se:.5g}."
        )


def fewest_to_flip(
    fitted: Fitted, chosen: Covariance, own: Estimates, name: str | int, goal: str, level: float
) -> Flip:
    """Rank the rows by influence, and find by refitting how many of the first must go.

    The ranking is first-order, so a smaller set may exist.
    """
    if goal not in _GOALS:
        raise InputError(f"goal must be one of {listing(_GOALS)}, not {goal!r}.")
    if fitted.moments is not None:
        raise InputError("This is not available for GMM.")
    j = fitted.parameters.layout.position(name)
    estimate, se, n_rows = own.target.estimate[j], own.se[j], fitted.sample.n_rows
    if not se > 0:
        raise InputError(f"{name} has no standard error, so its rows have no influence to rank.")

    def margin(values: Estimates) -> float:
        """Positive if the estimate has its original sign or, for that goal, is significant."""
        quantile = np.broadcast_to(wald.critical_value(level, values.df), len(values.se))[j]
        doubt = quantile * values.se[j] if goal == "significance" else 0.0
        return float(np.sign(estimate) * values.target.estimate[j] - doubt)

    each = fitted.influence(fitted.solution.right[[j]])[:, 0] / fitted.sample.n_obs
    counts = 1.0 if fitted.sample.counts is None else fitted.sample.counts
    before = margin(own)
    # Removing a row moves the estimate, and also takes its square out of the variance.
    loss = counts * (np.sign(estimate) * each - (abs(estimate) - before) * each**2 / (2 * se**2))
    loss *= np.sign(before)
    helpful = np.flatnonzero(loss > 0)
    order = helpful[np.argsort(-loss[helpful], kind="stable")][: n_rows // 2]

    @cache
    def without(count: int) -> Estimates | None:
        rows = fitted.rows_as_written
        kept = rows.take(np.delete(np.arange(n_rows), order[:count]), fitted.rows.shape)
        try:
            refitted = fitted.refit(replace(fitted.parameters, start=fitted.theta), kept)
        except EstimationError:
            return None
        fit = refitted.linearised
        return estimates(fit, parameters_of(fit), covariance(refitted, chosen.kind))

    def remaining(count: int) -> float:
        values = without(count)
        return np.nan if values is None or np.isnan(values.se[j]) else margin(values) / before

    count = _first_negative(remaining, np.cumsum(np.r_[0, loss[order]]) / abs(before))
    if count is None or (after := without(count)) is None:
        return Flip(str(name), goal, None, n_rows)
    rows = fitted.sample.positions[order[:count]]
    return Flip(str(name), goal, rows, n_rows, float(after.target.estimate[j]), float(after.se[j]))


def _first_negative(function: Callable[[int], float], predicted: np.ndarray) -> int | None:
    """A count at which `function` is negative, and not at the one before; None if none is found.

    The function is about `1 - predicted[count]`, so secants in `predicted` need few evaluations.
    """
    low, high, steps = 0, len(predicted), 0
    last, goal = (0.0, 1.0), 1.0
    while high - low > 1:
        is_open = high == len(predicted)
        if np.isfinite(goal) and steps < _SECANTS:
            count = int(np.searchsorted(predicted, goal, "right"))
        else:
            count = 2 * low if is_open else (low + high) // 2
        count = int(np.clip(min(count, 2 * low) if is_open and low else count, low + 1, high - 1))
        here = predicted[count], np.float64(function(count))
        low, high = (low, count) if here[1] < 0 else (count, high)
        slope = (here[1] - last[1]) / (here[0] - last[0])
        last, goal, steps = here, here[0] - here[1] / slope if slope < 0 else np.nan, steps + 1
    return high if high < len(predicted) else None
