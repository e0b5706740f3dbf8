"""What `fit` returns. The methods here only hand over to the layers below."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from mest_jax.bootstrap import Bootstrap
from mest_jax.engine.runtime import float64
from mest_jax.errors import InputError
from mest_jax.inference import covariance, diagnostics, estimates, profile, wald
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.model import sign_of
from mest_jax.problem.parameters import read_only
from mest_jax.report import tables
from mest_jax.report.summary import Printable, Summary, summary
from mest_jax.resample.job import Job
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.solution import Optimum

_COLUMNS = ("estimate", "se", "statistic", "pvalue", "lower", "upper")


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Printable):
    """Estimates with their covariance: a fit's parameters, or a function of them.

    Everything is NumPy float64 and read-only. What cannot be known is NaN, and `notes` says why.
    """

    _fitted: Fitted
    _covariance: covariance.Covariance
    _estimates: estimates.Estimates

    @property
    def estimate(self) -> np.ndarray:
        """The flat vector of estimates."""
        return read_only(self._target.estimate)

    @property
    def names(self) -> list[str]:
        """The name of each entry of `estimate`."""
        return list(self._target.layout.names)

    @property
    def params(self) -> Any:
        """The estimates as a pytree."""
        return self._target.layout.unflatten(self.estimate)

    @property
    def se(self) -> Any:
        """Standard errors, shaped like `params`."""
        return self._target.layout.unflatten(read_only(self._estimates.se))

    @property
    def cov(self) -> np.ndarray:
        """The covariance of `estimate`."""
        return read_only(self._estimates.cov)

    @property
    def cov_type(self) -> str:
        return self._covariance.kind

    @property
    def df(self) -> float:
        """The degrees of freedom of intervals and p-values; infinite for normal ones."""
        return self._estimates.df

    @property
    def status(self) -> str:
        """One of "regular", "nonsmooth", "boundary" and "singular"."""
        return self._target.status

    @property
    def n_obs(self) -> int:
        """The rows used, each counted as often as its frequency weight says."""
        return self._fitted.sample.n_obs

    @property
    def notes(self) -> list[str]:
        """What a reader of the estimates needs to know. The summary prints these."""
        return list(self._estimates.notes)

    @float64()
    def conf_int(self, level: float = 0.95, method: str | None = None) -> np.ndarray:
        """Wald intervals, `estimate -+ quantile * se`, one row for each estimate."""
        if method not in (None, "wald"):
            raise InputError(
                f'method must be "wald" or, for parameters, "profile", not {method!r}.'
            )
        return wald.interval(self._estimates, level)

    @float64()
    def transform(self, g: Callable[[Any], Any], *, names: Any = None) -> "Estimate":
        """The delta method: `g(params)`, with covariance `G cov G'` for its Jacobian G.

        `g` is written with jax.numpy and returns a number, an array or a pytree. In a singular
        fit, whatever is the same for all solutions keeps its standard error.
        """
        target = estimates.transformed(self._fitted, self._target, g, names)
        values = estimates.estimates(self._fitted, target, self._covariance)
        return Estimate(self._fitted, self._covariance, values)

    @float64()
    def with_cov(self, kind: Any) -> Any:
        """The same estimates with another covariance, without refitting."""
        fitted = self._fitted
        other = covariance.covariance(
            fitted, covariance.read_kind(kind, fitted.kind, fitted.sample)
        )
        values = estimates.estimates(fitted, self._target, other)
        return replace(self, _covariance=other, _estimates=values)

    @float64()
    def influence(self) -> np.ndarray:
        """Each row's `A^-1 psi`, times its sampling weight.

        Leaving a row out subtracts about 1/n of this from the estimate. The mean outer product
        of the rows, over n, is the HC0 covariance.
        """
        return np.where(self._target.irregular, np.nan, self._fitted.influence(self._target.right))

    @float64()
    def bootstrap(
        self,
        reps: int = 2000,
        *,
        seed: int = 0,
        scheme: str | None = None,
        m: int | None = None,
        rate: float | str | None = None,
        tol: float = 1e-5,
        batch_size: int | None = None,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Refit on `reps` resamples of the observations, or of the clusters if there are any.

        Args:
            seed: Replicate b depends only on this and on b.
            scheme: "multinomial", or with m units in each resample "m-out-of-n" (with
                replacement) or "subsampling" (without). The default is the first, unless the
                estimate lies on a wall or a jump, where only the other two are valid.
            m: By default, n^(2/3).
            rate: The a in `error ~ n^-a`, or "estimate". By default 1/2; on a wall or a jump,
                whichever of the rates that theory allows is nearest to the estimated one.
            tol: Each refit is verified to this many standard errors.
            batch_size: Replicates solved at once; by default, what suits the device.
            progress: Whether to show a progress bar; by default, only on long runs.
        """
        job = Job(reps, seed, scheme, m, rate, tol, batch_size, progress)
        return Bootstrap(job.run(self._fitted, self._target))

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame by name: estimate, se, statistic, pvalue, lower and upper."""
        return tables.frame(self._target, self._columns(level))

    def summary(self, level: float = 0.95) -> Summary:
        """The table of estimates, as text that notebooks show as HTML."""
        table = tables.coefficients(self._target, self._columns(level), level, self.df)
        facts = tables.fit_facts(self._fitted, self._target, self._covariance)
        return summary(tables.title(self._fitted, self._target), facts, table, self.notes)

    @property
    def _target(self) -> estimates.Target:
        return self._estimates.target

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        statistic, pvalue = wald.statistics(self._estimates)
        lower, upper = self.conf_int(level).T
        values = self.estimate, self._estimates.se, statistic, pvalue, lower, upper
        return dict(zip(_COLUMNS, values, strict=True))


class Result(Estimate):
    """A verified fit."""

    @property
    def objective(self) -> float:
        """The weighted mean of the function as written; NaN for equations."""
        return self._fitted.objective

    @property
    def loglik(self) -> float:
        """The total log-likelihood; NaN unless the function is marked as one."""
        return self.objective * self.n_obs if self._fitted.kind == "loglik" else np.nan

    @cached_property
    @float64()
    def trace(self) -> Trace:
        """The solver's path."""
        return self._fitted.solution.trace.as_written(sign_of(self._fitted.kind))

    @property
    def rows(self) -> np.ndarray:
        """The positions in the data of the rows used; per-row outputs follow this order."""
        return read_only(self._fitted.sample.positions)

    @property
    def optima(self) -> list[Optimum]:
        """With `starts=`, the distinct solutions found: estimate, objective and starts."""
        sign = np.nan if self._fitted.kind == "equations" else sign_of(self._fitted.kind)
        return [
            Optimum(read_only(estimate), sign * objective, starts)
            for estimate, objective, starts in self._fitted.solution.optima
        ]

    @property
    def flat_directions(self) -> list[dict[str, float]]:
        """In a singular fit, the changes of parameters, by name, that leave it as it is."""
        return estimates.flat_directions(self._fitted)

    @property
    def notes(self) -> list[str]:
        return [*super().notes, *tables.solution_notes(self._fitted)]

    @float64()
    def conf_int(self, level: float = 0.95, method: str | None = None) -> np.ndarray:
        """Confidence intervals, one row for each parameter.

        Args:
            method: "wald" or "profile". The default is Wald's, unless the status is "boundary".
        """
        if method == "profile" or (method is None and profile.is_default(self._fitted)):
            return profile.interval(self._fitted, self._estimates, level)
        return super().conf_int(level, method)

    @float64()
    def scores(self, at: Any = None) -> np.ndarray:
        """Each row's gradient of the function as written, or its psi: rows by p, unweighted."""
        return self._fitted.scores(at)

    @float64()
    def hessian(self, at: Any = None) -> np.ndarray:
        """The weighted mean Hessian; for equations, entry [r, j] is `d psi_r / d theta_j`."""
        return self._fitted.hessian(at)

    @float64()
    def third_derivatives(self, at: Any = None) -> np.ndarray:
        """Entry [r, j, k] is the derivative of `hessian()[r, j]` in parameter k."""
        return self._fitted.third_derivatives(at)

    @float64()
    def diagnose(self) -> "Diagnosis":
        """How well the conditions behind the standard errors hold, with their figures."""
        figures = diagnostics.diagnose(self._fitted, self._estimates, self._covariance.meat)
        return Diagnosis(*(getattr(figures, field.name) for field in fields(figures)))


class Diagnosis(Printable, diagnostics.Diagnostics):
    """The figures of `Result.diagnose`, which print as a table."""

    def summary(self) -> Summary:
        return tables.diagnosis(self)
