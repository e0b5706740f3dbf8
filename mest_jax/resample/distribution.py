"""A finished bootstrap, and what may be concluded from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs import jaxprs, proof
from mest_jax.engine.graphs.intervals import Interval
from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.delta_method import estimates, naming
from mest_jax.inference.linearised import Lazy
from mest_jax.inference.testing import wald
from mest_jax.resample import intervals, rates
from mest_jax.resample.batches import ReplicateSolver
from mest_jax.resample.intervals import Evidence
from mest_jax.resample.records import JobPlan, Outcome, Replicates, Subject
from mest_jax.resample.refit import studentize
from mest_jax.runtime.scope import float64
from mest_jax.types import Names, Transform

_LEFT_BEHIND = (
    "a loaded or pickled bootstrap lacks. The call that made it returns the same replicates with "
    "the model; from a checkpoint, at once."
)
# A standard error this small beside the sample's is what the solver leaves of zero.
_VANISHING = 1e-6
_ROUNDING = 1e-13  # As a share of the estimate.
_SEARCHED = (
    "The objective jumps, as a count of errors does, so each replicate is the best point that a "
    "search found, not a verified optimum."
)


class LiveJob(NamedTuple):
    """The model behind a bootstrap, which a loaded one lacks.

    Attributes:
        sandwich: A covariance that, like the resamples, relies on the units' variation alone.
    """

    solver: ReplicateSolver
    target: estimates.Estimand
    covariance: Covariance
    sandwich: Covariance

    def subject(self) -> Subject:
        target, sandwich = self.target, self.sandwich
        leverage_one = sandwich.rests_on_one_unit(target.right) | (sandwich.problem is not None)
        leverage_one &= ~(target.irregular | target.constant | (not self.solver.scheme.keeps_rows))
        return Subject.of(self._estimates(), leverage_one)

    def misjudged(self) -> np.ndarray:
        return self._estimates().misjudged

    def completed(self, plan: JobPlan, subject: Subject) -> tuple[JobPlan, Subject]:
        """With what a live job asks its model when the need arises, since a stored one has none."""
        if self.target.unproved and (misjudged := self.misjudged()).any():
            names = self.target.named(misjudged)
            reason = f"they need the derivative of {names}, which misleads here"
            refused = dict.fromkeys(("bca", "studentized"), reason)
            plan = plan._replace(refused=refused | plan.refused)
        if "bca" not in plan.refused:
            subject = subject._replace(acceleration=self.acceleration())
        return plan, subject

    def _estimates(self) -> estimates.Estimates:
        return estimates.estimates(self.solver.fitted.linearised, self.target, self.covariance)

    def acceleration(self) -> np.ndarray:
        fitted, scheme = self.solver.fitted, self.solver.scheme
        left, rows = -self.target.right @ fitted.solution.left, scheme.rows
        left /= np.linalg.norm(self.target.right, axis=1, keepdims=True)
        if rows.sample.clusters is None and rows.sample.strata is None:
            sums = rows.sum(kernels.score_powers, fitted.theta, left)
        else:
            sums = scheme.powers(rows.unit_sums(kernels.row_projected_scores, fitted.theta, left))
        return intervals.acceleration(*sums)

    def own_error(self) -> np.ndarray:
        fitted = self.solver.fitted
        errors = studentize.standard_errors(fitted, self.target, self.solver.scheme)
        return errors(None, fitted.theta[None])[0]

    def weights(self, number: int) -> np.ndarray:
        counts, sample = self.solver.scheme.observations(number), self.solver.fitted.sample
        return counts if sample.weights is None else counts * sample.weights


@dataclass(frozen=True)
class Distribution:
    """`other_sizes` holds replicates by resample size, from which to estimate a rate.

    Attributes:
        range: As for an `Estimand`.
        routes: How many replicates each solved, in this run of the job.
    """

    plan: JobPlan
    subject: Subject
    drawn: Replicates
    other_sizes: Mapping[int, Replicates]
    source: LiveJob | None
    range: Lazy[Interval] | None = None
    routes: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(
        plan: JobPlan, subject: Subject, by_size: dict[int, Replicates], source: LiveJob | None
    ) -> "Distribution":
        others = {size: part for size, part in by_size.items() if size != plan.size}
        span, routes = (source.target.range, +source.solver.routes) if source else (None, {})
        return Distribution(plan, subject, by_size[plan.size], others, source, span, dict(routes))

    def without_model(self) -> "Distribution":
        """It keeps the replicates' standard errors if they are known, or its default needs them."""
        if self.source is None:
            return self
        (plan, subject), drawn = self.source.completed(self.plan, self.subject), self.drawn
        is_default = plan.method == "studentized" and plan.method not in plan.refused
        if is_default or "_errors" in vars(self):
            drawn = drawn._replace(errors=np.full(drawn.values.shape, np.nan))
            drawn.errors[self.ok], own = self._errors
            subject = subject._replace(error=own)
        return replace(self, plan=plan, subject=subject, drawn=drawn, source=None)

    def transformed(self, g: Transform, names: Names | None) -> "Distribution":
        old, source = self.subject, self.source
        function, layout = estimates.on_vectors(g, old.layout, old.estimate, names)
        if source is not None:
            target = estimates.transformed(source.solver.fitted.linearised, source.target, g, names)
            source = source._replace(target=target)
            subject, span = source.subject(), target.range
        else:
            graph = jaxprs.trace(function, old.estimate)
            is_smooth = not proof.unproved(graph, graph.inputs)
            reads = np.asarray(jax.jacfwd(function)(old.estimate)) != 0
            if names is None:
                layout = naming.inherited(layout, old.layout, reads, is_smooth)
            constant = reads.any(1) & ~(reads @ ~old.constant)
            span = estimates.range_through(graph, self.range)
            masks = reads @ old.unidentified, reads @ old.irregular, constant
            estimate = np.asarray(function(old.estimate))
            subject = Subject(layout, estimate, *masks, old.notes, se=estimate * np.nan)
            subject = subject._replace(leverage_one=(reads & old.leverage_one).any(1))

        def mapped(part: Replicates) -> Replicates:
            values = estimates.on_rows(function, part.values)
            return part._replace(values=values, errors=values[:, :0])

        drawn, others = mapped(self.drawn), {m: mapped(p) for m, p in self.other_sizes.items()}
        return Distribution(self.plan, subject, drawn, others, source, span, self.routes)

    @cached_property
    def replicates(self) -> np.ndarray:
        known = (self.drawn.outcomes == Outcome.SOLVED)[:, None] & ~self.subject.unidentified
        return np.where(known, self.drawn.values, np.nan)

    @property
    def is_smaller(self) -> bool:
        return self.plan.size < self.plan.population

    @property
    def is_searched(self) -> bool:
        """Whether replicates come from a search, which no test can confirm."""
        return self.plan.cause == "jump"

    @cached_property
    @float64()
    def rate(self) -> np.ndarray:
        """For each entry, the a in `error ~ n^-a`."""
        plan, subject = self.plan, self.subject
        if not self.other_sizes:
            return np.full(len(subject.estimate), plan.rate)
        parts = {**self.other_sizes, plan.size: self.drawn}

        def estimated(deviations: Callable[[Replicates], np.ndarray]) -> np.ndarray:
            by_size = {size: deviations(part) for size, part in parts.items()}
            return rates.estimate(by_size, plan.population, plan.replace)

        found = estimated(lambda part: part.values - subject.estimate)
        if plan.rate is None:
            of_parameters = estimated(lambda part: part.thetas - np.nanmedian(part.thetas, axis=0))
            return rates.nearest_possible(found, plan.cause, of_parameters)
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
        return self._irregular | self.subject.leverage_one | np.isnan(self.rate)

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
        notes += self.subject.notes if self._irregular.any() else []
        unknown = {
            "it rests in part on a single row or cluster, whose variance no resampling can show.": (
                self.subject.leverage_one
            ),
            "its replicates vary too little to estimate a rate. Pass rate=.": (
                np.isnan(self.rate) & ~self._irregular
            ),
        }
        for reason, mask in unknown.items():
            if names := [self.subject.layout.names[j] for j in np.flatnonzero(mask)]:
                notes.append(f"No standard error or interval for {listing(names)}: {reason}")
        if len(tied := np.flatnonzero(self._has_no_width)):
            notes.append(
                f"Zero width for {listing([self.subject.layout.names[j] for j in tied])}: nearly "
                "all replicates are equal, as when the data are constant, heavily tied or fitted "
                "exactly. That does not make the estimate certain: resampling cannot show its "
                "uncertainty, so it has no p-value."
            )
        return notes + [_SEARCHED] * self.is_searched + [self.plan.note] * bool(self.plan.note)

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
        irregular = self._irregular & ~subject.unidentified
        if irregular.any() and (irregular | subject.constant).all():
            raise EstimationError(
                "The ordinary bootstrap is not valid, because the estimate is not asymptotically "
                'normal. Use scheme="m-out-of-n" or scheme="subsampling".'
            )
        if method in ("bca", "studentized") and self._misjudged:
            raise InputError(
                f"There are no {method} intervals, because they need the derivative of "
                f'{self._misjudged}, which misleads here. Use method="percentile".'
            )
        failures, values, errors, own = self.failures, self.rescaled, None, None
        if method == "studentized":
            errors, own = self._errors
            matters, least = (own > 0) & ~self.invalid, _VANISHING * own
            failures["without a standard error"] = int((~(errors > least) & matters).any(1).sum())
            # Those whose error vanishes stay, because they are the very end of a tail.
            is_known = ~(np.isnan(errors) & matters).any(1)
            values, errors = values[is_known], np.maximum(errors[is_known], least)
        if sum(failures.values()) > tail * len(self.ok):
            what = f" of a {100 - 200 * tail:g}% interval" * (tail < 0.5)
            raise EstimationError(
                f"{self._failed(failures)} They could fill a whole tail{what}. Rare categories or "
                "events, or a parameter for each cluster, usually cause this. Merge them, add a "
                'penalty, or, without strata, use scheme="bayesian" or "wild", which leave no '
                "row out."
            )
        if len(values) < 2:
            raise InputError("One replicate is too few for an interval or a p-value.")
        failed = len(self.ok) - len(values)
        acceleration = self._acceleration if method == "bca" else None
        return Evidence(method, subject.estimate, values, failed, acceleration, errors, own)

    def interval(self, level: float, method: str | None) -> np.ndarray:
        tail = wald.tail(level)
        evidence = self.evidence(method, tail)
        ends = intervals.interval(evidence, tail)
        intervals.check_reach(evidence, tail, ~self.invalid)
        return self.masked(ends)

    def pvalues(self, evidence: Evidence, null: np.ndarray) -> np.ndarray:
        """NaN for what was fixed, shows no variation, or cannot take its null value."""
        is_untested = self.subject.constant | self._has_no_width
        if self.range is not None:
            is_untested = is_untested | ~self.range().holds(null)
        return np.where(is_untested, np.nan, intervals.pvalues(evidence, null))

    def weights(self, b: object) -> np.ndarray:
        if not isinstance(b, int | np.integer) or not -len(self.ok) <= b < len(self.ok):
            raise InputError(f"There is no replicate {b!r}; they run from 0 to {len(self.ok) - 1}.")
        return self._model("A replicate's weights").weights(self.drawn.numbers[b])

    @property
    def _irregular(self) -> np.ndarray:
        return self.subject.unidentified if self.is_smaller else self.subject.irregular

    @cached_property
    def _has_no_width(self) -> np.ndarray:
        """The entries whose central 95% of replicates are equal, to the accuracy of a refit."""
        subject, solved = self.subject, self.replicates[self.ok]
        if len(solved) < 2:
            return np.zeros(len(subject.estimate), bool)
        low, high = np.quantile(solved, [0.025, 0.975], axis=0)
        # In an exact fit there is no standard error, and an estimate of zero has no size.
        sizes = np.abs(subject.estimate)
        is_exact = np.isnan(subject.se).all() and not subject.irregular.any()
        noise = np.fmax(_VANISHING * subject.se, _ROUNDING * (sizes.max() if is_exact else sizes))
        return (high - low <= noise) & ~self.invalid & ~subject.constant

    @cached_property
    def _misjudged(self) -> str:
        """The names of the entries whose derivative does not describe how they change."""
        source = self.source
        return source.target.named(source.misjudged()) if source and source.target.unproved else ""

    def _failed(self, failures: dict[str, int]) -> str:
        reasons = listing([f"{count:,} {reason}" for reason, count in failures.items() if count])
        return f"{sum(failures.values()):,} of {len(self.ok):,} replicates failed ({reasons})."

    def _model(self, what: str) -> LiveJob:
        if self.source is None:
            raise InputError(f"{what} need the model and its rows, which {_LEFT_BEHIND}")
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
        studentizer = source.solver.studentizer(source.target, len(self.ok))
        errors = studentizer(self.drawn.numbers[self.ok], self.drawn.thetas[self.ok])
        return errors, source.own_error()
