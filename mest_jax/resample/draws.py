"""A finished bootstrap, and what may be concluded from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mest_jax.engine.runtime import float64
from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.inference import wald
from mest_jax.inference.covariance import unit_totals
from mest_jax.inference.estimates import Target
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import intervals, rates
from mest_jax.resample.outcome import Outcome
from mest_jax.resample.schemes import Scheme


@dataclass(frozen=True)
class Draws:
    """The refitted parameters of every replicate, seen through a target.

    Attributes:
        given_rate: A number, "estimate", or None for the nearest rate that theory allows.
        other_sizes: Refitted parameters by resample size, from which to estimate the rate.
    """

    fitted: Fitted
    target: Target
    scheme: Scheme
    seed: int
    thetas: np.ndarray
    outcomes: np.ndarray
    given_rate: Any
    other_sizes: Mapping[int, np.ndarray]

    def of(self, target: Target) -> "Draws":
        """The same refits, seen through another target."""
        return replace(self, target=target)

    @cached_property
    @float64()
    def replicates(self) -> np.ndarray:
        known = (self.outcomes == Outcome.SOLVED)[:, None] & ~self.target.unidentified
        return np.where(known, self.target.at(self.thetas), np.nan)

    @property
    def is_smaller(self) -> bool:
        return self.scheme.size < self.scheme.population

    @cached_property
    @float64()
    def rate(self) -> np.ndarray:
        """For each entry, the a in `error ~ n^-a`."""
        if not self.other_sizes:
            return np.full(len(self.target.estimate), self.given_rate)
        sizes = {**self.other_sizes, self.scheme.size: self.thetas}
        deviations = {
            m: self.target.at(thetas) - self.target.estimate for m, thetas in sizes.items()
        }
        found = rates.estimate(deviations, self.scheme.population, self.scheme.replace)
        roughness = self.target.roughness
        if self.given_rate is None and roughness is not None:
            return rates.nearest_possible(found, roughness.cause)
        return np.where(self.target.constant, 0.5, found)

    @property
    def rescaled(self) -> np.ndarray:
        """The solved replicates, with the spread that they would have at the sample's size."""
        solved, scheme, estimate = self.replicates[self.ok], self.scheme, self.target.estimate
        if not self.is_smaller:
            return solved
        factor = rates.finite_population_factor(scheme.size, scheme.population, scheme.replace)
        return (
            estimate + (solved - estimate) * factor * (scheme.size / scheme.population) ** self.rate
        )

    @property
    def invalid(self) -> np.ndarray:
        """The entries for which this scheme is not consistent."""
        target = self.target
        return target.unidentified if self.is_smaller else target.irregular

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
        notes = [] if self.ok.all() else [left_out]
        return notes + (self.target.notes if self.invalid.any() else [])

    @cached_property
    def cov(self) -> np.ndarray:
        solved = self.rescaled
        if len(solved) < 2:
            return np.full((solved.shape[1],) * 2, np.nan)
        cov = np.atleast_2d(np.cov(solved, rowvar=False))
        cov[self.invalid] = cov[:, self.invalid] = np.nan
        return cov

    def method(self, method: str | None) -> str:
        """The interval method to use, given the one asked for."""
        method = method or ("basic" if self.is_smaller else "percentile")
        intervals.check_method(method)
        if self.is_smaller and method != "basic":
            raise InputError(
                f'Resamples smaller than the sample give only "basic" intervals, not {method!r}.'
            )
        return method

    def interval(self, level: float, method: str | None) -> np.ndarray:
        tail, method = wald.tail(level), self.method(method)
        if (
            self.invalid.any()
            and (self.invalid | self.target.constant).all()
            and not self.target.unidentified.any()
        ):
            raise EstimationError(
                "The ordinary bootstrap is not valid, because the estimate is not asymptotically "
                'normal. Use scheme="m-out-of-n" or scheme="subsampling".'
            )
        if (~self.ok).mean() > tail or self.ok.sum() < 2:
            raise EstimationError(
                f"{self.failure_note} They could fill a whole tail of a {100 * level:g}% interval. "
                "Rare categories or events usually cause this: merge them, or add a penalty."
            )
        ends = intervals.interval(
            method, self.target.estimate, self.rescaled, tail, self._acceleration
        )
        return np.where(self.invalid[:, None], np.nan, ends)

    def weights(self, b: Any) -> np.ndarray:
        if not isinstance(b, int | np.integer) or not -len(self.ok) <= b < len(self.ok):
            raise InputError(f"There is no replicate {b!r}; they run from 0 to {len(self.ok) - 1}.")
        sample = self.fitted.sample
        drawn = self.scheme.row_counts(self.scheme.unit_counts(np.array([b % len(self.ok)])))
        counts = np.array(drawn, float)[0, : sample.n_rows]
        return counts if sample.weights is None else counts * sample.weights

    def _acceleration(self) -> np.ndarray:
        influence = -unit_totals(self.fitted, self.fitted.solution.left) @ self.target.right.T
        return intervals.acceleration(influence, self.scheme.expected)
