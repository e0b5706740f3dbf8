"""A finished bootstrap, and what may be concluded from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.runtime import float64
from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.inference import estimates, wald
from mest_jax.inference.covariance import Covariance
from mest_jax.resample import intervals, rates, studentize
from mest_jax.resample.intervals import Evidence
from mest_jax.resample.outcome import Outcome
from mest_jax.resample.parametric import Parametric
from mest_jax.resample.records import Plan, Replicates, Subject
from mest_jax.resample.replicates import Lanes
from mest_jax.resample.wild import Wild

_RESUME = "The call that made the checkpoint returns the same replicates with the model, at once."


class Source(NamedTuple):
    """The model behind a bootstrap, which a loaded one lacks."""

    lanes: Lanes
    target: estimates.Target
    covariance: Covariance

    def subject(self) -> Subject:
        return Subject.of(estimates.estimates(self.lanes.fitted, self.target, self.covariance))

    def acceleration(self) -> np.ndarray:
        fitted, scheme = self.lanes.fitted, self.lanes.scheme
        left, sample = -self.target.right @ fitted.solution.left, scheme.rows.sample
        left /= np.linalg.norm(self.target.right, axis=1, keepdims=True)
        if sample.clusters is None and sample.strata is None:
            return intervals.acceleration(
                *scheme.rows.sum(kernels.score_powers, fitted.theta, left)
            )
        values = scheme.centred(
            scheme.rows.unit_sums(kernels.row_projected_scores, fitted.theta, left)
        )
        return intervals.acceleration(scheme.expected @ values**2, scheme.expected @ values**3)

    def own_error(self) -> np.ndarray:
        fitted = self.lanes.fitted
        errors = studentize.standard_errors(fitted, self.target, self.lanes.scheme)
        return errors(None, fitted.theta[None])[0]

    def weights(self, number: int) -> np.ndarray:
        scheme, sample = self.lanes.scheme, self.lanes.fitted.sample
        if isinstance(scheme, Parametric):
            raise InputError("A parametric replicate has data of its own, not weights.")
        counts = np.array(scheme.counts(np.array([number])), float)[0, : sample.n_rows]
        if isinstance(scheme, Wild):
            counts += 1 if sample.counts is None else sample.counts
        return counts if sample.weights is None else counts * sample.weights


@dataclass(frozen=True)
class Draws:
    """`other_sizes` holds the subject's values by resample size, from which to estimate a rate."""

    plan: Plan
    subject: Subject
    drawn: Replicates
    other_sizes: Mapping[int, np.ndarray]
    source: Source | None

    @staticmethod
    def of(plan: Plan, subject: Subject, by_size: dict[int, Replicates], source: Any) -> "Draws":
        others = {size: part.values for size, part in by_size.items() if size != plan.size}
        return Draws(plan, subject, by_size[plan.size], others, source)

    def transformed(self, g: Callable[[Any], Any], names: Any) -> "Draws":
        old, source = self.subject, self.source
        function, layout = estimates.on_vectors(g, old.layout, old.estimate, names)
        if source is not None:
            target = estimates.transformed(source.lanes.fitted, source.target, g, names)
            source = source._replace(target=target)
            subject = source.subject()
        else:
            reads = np.asarray(jax.jacfwd(function)(old.estimate)) != 0
            masks = reads @ old.unidentified, reads @ old.irregular, ~(reads @ ~old.constant)
            estimate = np.asarray(function(old.estimate))
            subject = Subject(layout, estimate, *masks, old.notes, estimate * np.nan)
        compiled = jax.jit(jax.vmap(function))
        values = estimates.on_rows(compiled, self.drawn.values)
        others = {size: estimates.on_rows(compiled, v) for size, v in self.other_sizes.items()}
        drawn = self.drawn._replace(values=values, errors=values[:, :0])
        return replace(self, subject=subject, drawn=drawn, other_sizes=others, source=source)

    @cached_property
    def replicates(self) -> np.ndarray:
        known = (self.drawn.outcomes == Outcome.SOLVED)[:, None] & ~self.subject.unidentified
        return np.where(known, self.drawn.values, np.nan)

    @property
    def is_smaller(self) -> bool:
        return self.plan.size < self.plan.population

    @cached_property
    @float64()
    def rate(self) -> np.ndarray:
        """For each entry, the a in `error ~ n^-a`."""
        plan, subject = self.plan, self.subject
        if not self.other_sizes:
            return np.full(len(subject.estimate), plan.rate)
        sizes = {**self.other_sizes, plan.size: self.drawn.values}
        deviations = {m: values - subject.estimate for m, values in sizes.items()}
        found = rates.estimate(deviations, plan.population, plan.replace)
        if plan.rate is None:
            return rates.nearest_possible(found, plan.cause)
        return np.where(subject.constant, 0.5, found)

    @property
    def rescaled(self) -> np.ndarray:
        """The solved replicates, with the spread that they would have at the sample's size."""
        solved, plan, estimate = self.replicates[self.ok], self.plan, self.subject.estimate
        if not self.is_smaller:
            return solved
        factor = rates.finite_population_factor(plan.size, plan.population, plan.replace)
        return estimate + (solved - estimate) * factor * (plan.size / plan.population) ** self.rate

    @property
    def invalid(self) -> np.ndarray:
        """The entries for which this scheme is not consistent."""
        return self.subject.unidentified if self.is_smaller else self.subject.irregular

    @cached_property
    def ok(self) -> np.ndarray:
        is_finite = np.isfinite(self.replicates[:, ~self.subject.unidentified]).all(1)
        return (self.drawn.outcomes == Outcome.SOLVED) & is_finite

    @property
    def failures(self) -> dict[str, int]:
        outcomes = self.drawn.outcomes
        counts = {
            "singular": outcomes == Outcome.SINGULAR,
            "without a verified solution": outcomes == Outcome.NO_SOLUTION,
            "outside the transform's domain": (outcomes == Outcome.SOLVED) & ~self.ok,
        }
        return {reason: int(mask.sum()) for reason, mask in counts.items() if mask.any()}

    @property
    def notes(self) -> list[str]:
        left_out = "They are NaN in replicates, and left out of se and cov."
        notes = [] if self.ok.all() else [f"{self._failed(self.failures)} {left_out}"]
        return notes + (self.subject.notes if self.invalid.any() else [])

    @cached_property
    def cov(self) -> np.ndarray:
        solved = self.rescaled
        if len(solved) < 2:
            return np.full((solved.shape[1],) * 2, np.nan)
        cov = np.atleast_2d(np.cov(solved, rowvar=False))
        cov[self.invalid] = cov[:, self.invalid] = np.nan
        return cov

    def masked(self, values: np.ndarray) -> np.ndarray:
        """NaN in the rows of the entries for which the scheme is not consistent."""
        return np.where(self.invalid, np.nan, values.T).T

    def method(self, method: str | None) -> str:
        """The interval method to use, given the one asked for."""
        method = intervals.read_method(method or self.plan.method)
        if reason := self.plan.refused.get(method):
            raise InputError(f"There are no {method} intervals, because {reason}.")
        return method

    def evidence(self, method: str | None, tail: float) -> Evidence:
        """What a method needs, unless the failures could fill a tail of that probability."""
        method, subject = self.method(method), self.subject
        invalid = self.invalid
        if invalid.any() and (invalid | subject.constant).all() and not subject.unidentified.any():
            raise EstimationError(
                "The ordinary bootstrap is not valid, because the estimate is not asymptotically "
                'normal. Use scheme="m-out-of-n" or scheme="subsampling".'
            )
        failures, values, errors, own = self.failures, self.rescaled, None, None
        if method == "studentized":
            errors, own = self._errors
            is_known = ((errors > 0) | invalid | ~(own > 0)).all(1)
            values, errors = values[is_known], errors[is_known]
            failures |= {"without a standard error": int((~is_known).sum())}
        failed = sum(failures.values())
        if failed > tail * len(self.ok) or len(values) < 2:
            raise EstimationError(
                f"{self._failed(failures)} They could fill a whole tail of a "
                f"{100 - 200 * tail:g}% interval. Rare categories or events usually cause this: "
                'merge them, add a penalty, or use scheme="bayesian", which leaves no row out.'
            )
        acceleration = self._acceleration if method == "bca" else None
        return Evidence(method, subject.estimate, values, failed, acceleration, errors, own)

    def interval(self, level: float, method: str | None) -> np.ndarray:
        tail = wald.tail(level)
        return self.masked(intervals.interval(self.evidence(method, tail), tail))

    def weights(self, b: Any) -> np.ndarray:
        if not isinstance(b, int | np.integer) or not -len(self.ok) <= b < len(self.ok):
            raise InputError(f"There is no replicate {b!r}; they run from 0 to {len(self.ok) - 1}.")
        return self._model("A replicate's weights").weights(self.drawn.numbers[b])

    def _failed(self, failures: dict[str, int]) -> str:
        reasons = listing([f"{count:,} {reason}" for reason, count in failures.items() if count])
        return f"{sum(failures.values()):,} of {len(self.ok):,} replicates failed ({reasons})."

    def _model(self, what: str) -> Source:
        if self.source is None:
            raise InputError(f"{what} need the model, which a loaded job lacks. {_RESUME}")
        return self.source

    @cached_property
    def _acceleration(self) -> np.ndarray:
        known = self.subject.acceleration
        return self._model("These BCa intervals").acceleration() if known is None else known

    @cached_property
    def _errors(self) -> tuple[np.ndarray, np.ndarray]:
        """The solved replicates' standard errors, and the sample's."""
        if self.subject.error is not None:
            return self.drawn.errors[self.ok], self.subject.error
        source = self._model("These studentized intervals")
        studentizer = source.lanes.studentizer(source.target, len(self.ok))
        errors = studentizer(self.drawn.numbers[self.ok], self.drawn.thetas[self.ok])
        return errors, source.own_error()
