"""Estimates with their uncertainty."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self, TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mest_jax.errors import NEEDS_ROWS, InputError, listing
from mest_jax.inference.covariances import covariance, kinds
from mest_jax.inference.covariances.kinds import Covariance, CovarianceChoice
from mest_jax.inference.covariances.satterthwaite import ClusterShares
from mest_jax.inference.delta_method import estimates
from mest_jax.inference.fitted import Fitted
from mest_jax.inference.linearised import Linearised
from mest_jax.inference.testing import hypotheses, wald
from mest_jax.problem.parameters import read_only
from mest_jax.report import plots, tables
from mest_jax.report.summary import Summary, summary
from mest_jax.resample import job
from mest_jax.resample.jackknife import leave_out
from mest_jax.resample.schemes import choice
from mest_jax.results import schema
from mest_jax.results.bootstrap import Bootstrap
from mest_jax.results.jackknife import Jackknife
from mest_jax.results.portable import Portable
from mest_jax.runtime.devices import DeviceChoice
from mest_jax.runtime.scope import float64
from mest_jax.storage.container import Entries
from mest_jax.types import Names, Path, PyTree, Restriction, Transform

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

Chosen = TypeVar("Chosen")
WildScheme: TypeAlias = Literal["wild", "rademacher", "webb"]
BootstrapScheme: TypeAlias = (
    Literal["multinomial", "poisson", "bayesian", "stratified", "stationary", "moving-block"]
    | Literal["m-out-of-n", "subsampling", "parametric", WildScheme]
)

_COLUMNS = ("estimate", "se", "statistic", "pvalue", "lower", "upper")


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Portable):
    """Estimates with their covariance: a fit's parameters, or a function of them.

    Everything is NumPy float64 and read-only. What cannot be known is NaN, and `notes` says why.
    """

    _fit: Linearised
    _covariance: Covariance
    _estimates: estimates.Estimates
    _live: Fitted | None = None

    @classmethod
    def of(
        cls, fitted: Fitted, chosen: Covariance, target: estimates.Estimand | None = None
    ) -> Self:
        """By default, of the parameters."""
        fit = fitted.linearised
        found = estimates.estimates(fit, target or estimates.parameters_of(fit), chosen)
        return cls(fit, chosen, found, fitted)

    @property
    def estimate(self) -> np.ndarray:
        """The flat vector of estimates."""
        return read_only(self._target.estimate)

    @property
    def names(self) -> list[str]:
        """The name of each entry of `estimate`."""
        return list(self._target.layout.names)

    @property
    def params(self) -> PyTree:
        """The estimates as a pytree."""
        return self._target.layout.unflatten(self.estimate)

    @property
    def se(self) -> PyTree:
        """Standard errors, shaped like `params`."""
        return self._target.layout.unflatten(read_only(self._estimates.se))

    @property
    def cov(self) -> np.ndarray:
        """The covariance of `estimate`."""
        return read_only(self._estimates.cov)

    @property
    def cov_type(self) -> str:
        return self._covariance.name

    @property
    def df(self) -> float | np.ndarray:
        """Of the t quantiles; infinite for normal ones. For CR2 and CR3, one for each estimate."""
        df = self._estimates.df
        return read_only(df) if isinstance(df, np.ndarray) else df

    @property
    def status(self) -> str:
        """One of "regular", "nonsmooth", "boundary" and "singular"."""
        return self._target.status

    @property
    def n_obs(self) -> int:
        """The rows used, each counted as often as its frequency weight says."""
        return self._fit.design.n_reported

    @property
    def notes(self) -> list[str]:
        """What a reader of the estimates needs to know. The summary prints these."""
        return [*self._estimates.notes, *tables.range_notes(self._estimates)]

    @float64()
    def conf_int(
        self, level: float = 0.95, method: Literal["wald", "sup-t"] | None = None
    ) -> np.ndarray:
        """Intervals `estimate -+ quantile * se`, one row for each estimate.

        Args:
            method: "wald", or "sup-t" for a band that covers all of them at once.
        """
        if method not in (None, "wald", "sup-t"):
            raise InputError(
                'method must be "wald", "sup-t" or, for parameters, "profile" or "robust-profile", '
                f"not {method!r}."
            )
        return wald.interval(self._estimates, level, simultaneous=method == "sup-t")

    @float64()
    def wald_test(
        self, hypothesis: Transform | Restriction | ArrayLike, value: ArrayLike = 0.0
    ) -> hypotheses.Test:
        """Test that `g(params) = value` by `(g - value)' cov(g)^-1 (g - value)`.

        Args:
            hypothesis: The function g; a name or a list of names; `{name: value}`; or a matrix
                R for `R @ estimate`.
        """
        g = hypotheses.restriction(self._target.layout, self._expanded(hypothesis), value)
        gaps = self.transform(g)._estimates
        test = hypotheses.wald(gaps)
        if len(impossible := np.flatnonzero(~gaps.target.can_be(0.0))):
            raise InputError(
                f"Restriction {listing(impossible)} (counting from 0) cannot hold for any "
                "parameters within their bounds, so there is nothing to test. For a ratio, no "
                "effect is value=1."
            )
        return test

    @float64()
    def wild_test(
        self, fixed: Restriction, reps: int = 9999, *, seed: int = 0, scheme: WildScheme = "wild"
    ) -> hypotheses.Test:
        """Test `{name: value}`, or that the named parameters are zero, with few clusters.

        It is the score (wild) bootstrap under the null, with a sandwich for each replicate.

        Args:
            scheme: "rademacher" or "webb". By default, Webb's weights below 12 clusters.
        """
        if self._target.is_derived and self._fit.weighting is None:
            raise InputError("wild_test is for a fit's own parameters; call it on the fit.")
        request = choice.Request(scheme, seed)
        return job.wild_test(self._fitted, self._covariance, self._expanded(fixed), reps, request)

    @float64()
    def transform(self, g: Transform, *, names: Names | None = None) -> "Estimate":
        """The delta method: `g(params)`, with covariance `G cov G'` for its Jacobian G.

        `g` is written with jax.numpy and returns a number, an array or a pytree. In a singular
        fit, whatever is the same for all solutions keeps its standard error. A function
        with a kink, a jump or a wrong derivative within about one standard error has none.

        Args:
            names: By default the keys that g returns; or for a map of each estimate, their names.
        """
        return self._derived(estimates.transformed(self._fit, self._target, g, names))

    @float64()
    def with_cov(self, kind: CovarianceChoice) -> Self:
        """The same estimates with another covariance, without refitting."""
        fit = self._fit
        read = kinds.read_kind(kind, "moments" if fit.is_gmm_alone else fit.kind, fit.design)
        # Whether a kink is near enough to mislead depends on the covariance.
        is_enough = self._live is None and not (fit.has_profile_intervals or self._target.unproved)
        other = kinds.without_rows(fit, self._covariance, read) if is_enough else None
        other = other or covariance.covariance(self._fitted, read)
        found = estimates.estimates(fit, self._target, other)
        return replace(self, _covariance=other, _estimates=found)

    @float64()
    def influence(self) -> np.ndarray:
        """Each row's `A^-1 psi`, times its sampling weight.

        Leaving a row out subtracts about 1/n of this from the estimate. The mean outer product
        of the rows, over n, is the HC0 covariance.
        """
        values = self._fitted.influence(self._target.right)
        values[:, self._target.irregular | self._estimates.misjudged] = np.nan
        return values

    @float64()
    def bootstrap(
        self,
        reps: int | None = None,
        *,
        seed: int = 0,
        scheme: BootstrapScheme | None = None,
        weights: ArrayLike | None = None,
        sampler: Callable[[jax.Array, PyTree, PyTree], PyTree] | None = None,
        block_length: int | None = None,
        m: int | None = None,
        rate: float | Literal["estimate"] | None = None,
        studentize: bool = False,
        tol: float | None = None,
        dtype: DTypeLike | None = None,
        checkpoint: Path | None = None,
        devices: DeviceChoice | None = None,
        batch_size: int | None = None,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Refit on resamples that follow the fit's clusters, strata, weights and time order.

        Args:
            reps: By default 2,000, or one for each row of `weights`.
            seed: Replicate b depends only on this and on b.
            scheme: "multinomial", "poisson", "bayesian", "stratified", "stationary",
                "moving-block", "wild" ("rademacher" or "webb"), "m-out-of-n", "subsampling" or
                "parametric". The default is the one that the design and the estimate call for.
            weights: A scheme of the caller's: replicates by rows, in place of the fit's weights.
            sampler: For the parametric bootstrap: `sampler(key, params, row)` gives a new row.
            block_length: In rows; by default Politis and White's.
            m: The units in a smaller resample; by default, n^(2/3).
            rate: The a in `error ~ n^-a`, or "estimate". By default 1/2; on a wall or a jump,
                whichever of the rates that theory allows is nearest to the estimated one.
            studentize: Whether to find each replicate's sandwich during the job, and so keep it
                in the checkpoint. Otherwise that is done when a studentized interval is asked for.
            tol: Each refit is verified to this many standard errors: 1e-5, or 1e-3 in float32.
            dtype: float64 or float32; by default, the fit's.
            checkpoint: A file in which to save replicates, and from which the same call resumes.
            devices: Those that share the replicates; by default, the fit's.
            batch_size: Replicates solved at once; by default, what suits the device.
            progress: Whether to show a progress bar; by default, only on long runs.
        """
        request = choice.Request(scheme, seed, weights, sampler, block_length, m, rate)
        options = job.Options(
            reps, studentize, tol, dtype, checkpoint, devices, batch_size, progress
        )
        return Bootstrap(job.run(self._fitted, self._target, self._covariance, request, options))

    @float64()
    def jackknife(self, *, exact: bool = True, progress: bool | None = None) -> Jackknife:
        """Refit without each observation, or each cluster if there are any.

        Args:
            exact: If false, take one Newton step for each, in time linear in n.
        """
        left_out = leave_out(self._fitted, self._target, self._covariance, exact, progress)
        return Jackknife(left_out, self._estimates.misjudged)

    def plot(
        self,
        names: str | Sequence[str] | None = None,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """The estimates and their intervals, for all or some names. Takes and returns axes."""
        ends = self.conf_int(level)
        return plots.coefficients(self._target, ends, self._expanded(names), level, ax)

    def plot_influence(self, name: str | int = 0, ax: "Axes | None" = None) -> "Axes":
        """By how many standard errors each row moves one estimate."""
        j = self._target.layout.position(name)
        moves = self.influence()[:, j] / self._fit.design.n_obs / self._estimates.se[j]
        return plots.influence(self.names[j], self._fitted.sample.positions, moves, ax)

    def to_frame(self, level: float = 0.95) -> "DataFrame":
        """A pandas frame by name: estimate, se, statistic, pvalue, lower and upper."""
        return tables.frame(self._target, self._columns(level))

    def summary(self, level: float = 0.95) -> Summary:
        """The table of estimates, as text that notebooks show as HTML."""
        table = tables.coefficients(self._target, self._columns(level), level, self.df)
        facts = tables.fit_facts(self._fit, self._target, self._covariance)
        return summary(tables.title(self._fit, self._target), facts, table, self.notes)

    @property
    def _target(self) -> estimates.Estimand:
        return self._estimates.target

    @property
    def _fitted(self) -> Fitted:
        if self._live is None:
            raise InputError(NEEDS_ROWS)
        return self._live

    def _derived(self, target: estimates.Estimand) -> "Estimate":
        found = estimates.estimates(self._fit, target, self._covariance)
        return Estimate(self._fit, self._covariance, found, self._live)

    def _expanded(self, given: Chosen) -> Chosen:
        """With the name of each of a model's terms replaced by those of its columns."""
        return given

    def _without_rows(self) -> Self:
        chosen, found = self._covariance, self._estimates
        if isinstance(chosen.satterthwaite, ClusterShares):
            known = np.vstack([self._fit.right, self._target.right])
            chosen = replace(chosen, satterthwaite=chosen.satterthwaite.summed(known))
        found = replace(found, target=replace(found.target, misjudged=found.misjudged))
        return replace(self, _covariance=chosen, _estimates=found, _live=None)

    def _entries(self) -> Entries:
        entries = schema.of_estimates(self._fit, self._covariance, self._estimates)
        return {"kind": "estimate", **entries}

    def _statistics(self) -> np.ndarray:
        return wald.statistics(self._estimates)

    @float64()
    def _columns(self, level: float) -> dict[str, np.ndarray]:
        statistic = self._statistics()
        pvalue = wald.pvalues(statistic, self.df)
        lower, upper = self.conf_int(level).T
        values = self.estimate, self._estimates.se, statistic, pvalue, lower, upper
        return dict(zip(_COLUMNS, values, strict=True))
