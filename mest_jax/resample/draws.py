"""A finished bootstrap, and what may be concluded from it."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mest_jax.engine.lapack import serial_if_small
from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.inference import wald
from mest_jax.inference.covariance import unit_totals
from mest_jax.inference.estimates import Target
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import intervals
from mest_jax.resample.replicates import Outcome, solve_replicates
from mest_jax.resample.schemes import Multinomial, read_seed

_SECONDS_BEFORE_PROGRESS_BAR = 3.0


@dataclass(frozen=True)
class Draws:
    """The refitted parameters of every replicate, seen through a target."""

    fitted: Fitted
    target: Target
    scheme: Multinomial
    seed: int
    thetas: np.ndarray
    outcomes: np.ndarray
    replicates: np.ndarray

    def of(self, target: Target) -> "Draws":
        """The same refits, seen through another target."""
        function = target.function
        values = self.thetas if function is None else jax.jit(jax.vmap(function))(self.thetas)
        known = (self.outcomes == Outcome.SOLVED)[:, None] & ~target.unidentified
        replicates = values if known.all() else np.where(known, values, np.nan)
        return replace(self, target=target, replicates=np.asarray(replicates))

    @cached_property
    def ok(self) -> np.ndarray:
        is_finite = np.isfinite(self.replicates[:, ~self.target.unidentified]).all(1)
        return (self.outcomes == Outcome.SOLVED) & is_finite

    @property
    def failures(self) -> dict[str, int]:
        counts = {
            "singular": self.outcomes == Outcome.SINGULAR,
            "without a verified solution": self.outcomes == Outcome.NO_SOLUTION,
            "outside the transform's domain": (self.outcomes == Outcome.SOLVED) & ~self.ok,
        }
        return {reason: int(mask.sum()) for reason, mask in counts.items() if mask.any()}

    @property
    def failure_note(self) -> str:
        reasons = listing([f"{count:,} {reason}" for reason, count in self.failures.items()])
        return f"{(~self.ok).sum():,} of {len(self.ok):,} replicates failed ({reasons})."

    @property
    def notes(self) -> list[str]:
        left_out = f"{self.failure_note} They are NaN in replicates, and left out of se and cov."
        return [*([] if self.ok.all() else [left_out]), *self.target.notes]

    @cached_property
    def cov(self) -> np.ndarray:
        solved = self.replicates[self.ok]
        if len(solved) < 2:
            return np.full((solved.shape[1],) * 2, np.nan)
        cov = np.atleast_2d(np.cov(solved, rowvar=False))
        cov[self.target.on_bound] = cov[:, self.target.on_bound] = np.nan
        return cov

    def interval(self, level: float, method: str) -> np.ndarray:
        tail = wald.tail(level)
        intervals.check_method(method)
        if (~self.ok).mean() > tail or self.ok.sum() < 2:
            raise EstimationError(
                f"{self.failure_note} They could fill a whole tail of a {100 * level:g}% interval. "
                "Rare categories or events usually cause this: merge them, or add a penalty."
            )
        solved = self.replicates[self.ok]
        ends = intervals.interval(method, self.target.estimate, solved, tail, self._acceleration)
        return np.where((self.target.on_bound | self.target.unidentified)[:, None], np.nan, ends)

    def weights(self, b: Any) -> np.ndarray:
        if not isinstance(b, int | np.integer) or not -len(self.ok) <= b < len(self.ok):
            raise InputError(f"There is no replicate {b!r}; they run from 0 to {len(self.ok) - 1}.")
        sample = self.fitted.sample
        counts = self.scheme.row_counts(self.scheme.unit_counts(np.array([b % len(self.ok)])))
        counts = np.array(counts, float)[0, : sample.n_rows]
        return counts if sample.weights is None else counts * sample.weights

    def _acceleration(self) -> np.ndarray:
        influence = -unit_totals(self.fitted, self.fitted.solution.left) @ self.target.right.T
        return intervals.acceleration(influence, self.scheme.expected)


def bootstrap(
    fitted: Fitted, target: Target, reps: Any, seed: Any, tol: Any, batch_size: Any, progress: Any
) -> Draws:
    from tqdm.auto import tqdm

    for name, value in (("reps", reps), ("batch_size", 1 if batch_size is None else batch_size)):
        if not isinstance(value, int | np.integer) or not 1 <= value < 2**32:
            raise InputError(f"{name} must be a positive whole number, not {value!r}.")
    if not isinstance(tol, float | np.floating) or not 1e-10 <= tol <= 0.1:
        raise InputError(f"tol is in standard errors, from 1e-10 to 0.1, not {tol!r}.")
    sample = fitted.sample
    if (sample.n_clusters or sample.n_obs) < 2:
        unit = "observation" if sample.clusters is None else "cluster"
        raise InputError(f"With 1 {unit}, every replicate would be the same sample.")
    scheme = Multinomial(fitted.rows, read_seed(seed))
    delay = 0.0 if progress else _SECONDS_BEFORE_PROGRESS_BAR
    bar = tqdm(total=reps, desc="Bootstrap", unit="rep", delay=delay, disable=progress is False)
    with bar, serial_if_small(len(fitted.theta)):
        thetas, outcomes = solve_replicates(fitted, scheme, reps, tol, batch_size, bar.update)
    draws = Draws(fitted, target, scheme, int(seed), thetas, outcomes, thetas).of(target)
    if not draws.ok.all():
        warnings.warn(draws.notes[0], RuntimeWarning, stacklevel=4)
    return draws
