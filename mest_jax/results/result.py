"""What `fit` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import NEEDS_ROWS, InputError
from mest_jax.inference.covariances import covariance, kinds
from mest_jax.inference.delta_method import averages, estimates
from mest_jax.inference.diagnostics import bias, convergence, influential_rows, regularity
from mest_jax.inference.testing import hypotheses
from mest_jax.inference.testing import profile as profiles
from mest_jax.problem.model import sign_of
from mest_jax.problem.parameters import read_only
from mest_jax.report import plots, tables
from mest_jax.report.summary import Printable, Summary
from mest_jax.results.convergence import Convergence
from mest_jax.results.estimate import Estimate
from mest_jax.runtime.scope import float64
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.solution import Optimum
from mest_jax.storage.container import Entries
from mest_jax.types import Dataset, Function, Names, PyTree, Restriction, Transform

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Method: TypeAlias = Literal["wald", "sup-t", "profile", "robust-profile"]
# On a boundary the default intervals take refits, so a result keeps these when it leaves its rows.
_KEPT_LEVELS = (0.9, 0.95, 0.99)


@dataclass(frozen=True, eq=False, repr=False)
class Result(Estimate):
    """A verified fit."""

    _answers: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def objective(self) -> float:
        """The function's weighted mean; NaN for equations, and `gbar' W gbar` for GMM."""
        return self._fit.objective

    @property
    def loglik(self) -> float:
        """The total log-likelihood; NaN unless the function is marked as one."""
        return self.objective * self.n_obs if self._fit.kind == "loglik" else np.nan

    @property
    def aic(self) -> float:
        """`2 p - 2 loglik`, with p the parameters estimated."""
        return 2 * self._fit.rank - 2 * self.loglik

    @property
    def bic(self) -> float:
        """`p log n - 2 loglik`."""
        return float(self._fit.rank * np.log(self.n_obs) - 2 * self.loglik)

    @property
    @float64()
    def tic(self) -> float:
        """Takeuchi's `2 tr(A^-1 B) - 2 loglik`, which allows for misspecification and clusters."""
        if self._fit.kind != "loglik":
            return np.nan
        if self._live is None:
            return float(self._answers["tic"])
        return 2 * covariance.effective_parameters(self._live, self._covariance) - 2 * self.loglik

    @property
    def trace(self) -> Trace:
        """The solver's path."""
        return self._fit.trace().as_written(1.0)

    @property
    def route(self) -> tuple[str, ...]:
        """The methods that led to the estimate, in order."""
        return self._fit.route

    @property
    def rows(self) -> np.ndarray:
        """The positions in the data of the rows used; per-row outputs follow this order."""
        if (kept := self._fit.kept()) is None:
            raise InputError(NEEDS_ROWS)
        count = self.n_obs if self.n_obs != self._fit.design.n_obs else self._fit.design.n_rows
        return read_only(np.flatnonzero(np.unpackbits(kept)) if len(kept) else np.arange(count))

    @property
    def optima(self) -> list[Optimum]:
        """With `starts=`, the distinct solutions found: estimate, objective and starts."""
        sign = np.nan if self._fit.kind == "equations" else sign_of(self._fit.kind)
        return [
            Optimum(read_only(estimate), sign * objective, starts)
            for estimate, objective, starts in self._fit.optima
        ]

    @property
    def flat_directions(self) -> list[dict[str, float]]:
        """In a singular fit, the changes of parameters, by name, that leave it as it is."""
        return self._fit.flat_directions

    @property
    def notes(self) -> list[str]:
        return [*super().notes, *tables.solution_notes(self._fit)]

    @float64()
    def conf_int(self, level: float = 0.95, method: _Method | None = None) -> np.ndarray:
        """Confidence intervals, one row for each parameter.

        Args:
            method: "wald", "sup-t", "robust-profile" (the objective's profile, calibrated by the
                fit's covariance) or "profile" (the same, but classical for a likelihood of
                independent rows). The default is Wald's; on a "boundary", the robust profile.
        """
        if method is None and self._fit.has_profile_intervals:
            method = "robust-profile"
        if method == "robust-profile" and (key := f"interval {level}") in self._answers:
            return self._answers[key].copy()
        if method == "profile" or method == "robust-profile":
            parts = self._fitted, self._estimates, self._covariance
            return profiles.interval(*parts, level, robust=method != "profile")
        return super().conf_int(level, method)

    @float64()
    def scores(self, at: PyTree = None) -> np.ndarray:
        """Each row's gradient of the function as written, or its psi: rows by p, unweighted."""
        return self._fitted.scores(at)

    @float64()
    def hessian(self, at: PyTree = None) -> np.ndarray:
        """The weighted mean Hessian; for equations, entry [r, j] is `d psi_r / d theta_j`."""
        return self._fitted.hessian(at)

    @float64()
    def third_derivatives(self, at: PyTree = None) -> np.ndarray:
        """Entry [r, j, k] is the derivative of `hessian()[r, j]` in parameter k."""
        return self._fitted.third_derivatives(at)

    def fisher_information(self) -> np.ndarray:
        """One observation's information: minus the mean Hessian of the log-likelihood."""
        if self._fit.kind != "loglik":
            raise InputError("Fisher information needs a function wrapped in mx.loglik.")
        return -self.hessian()

    def cramer_rao(self, g: Transform | None = None) -> np.ndarray:
        """The bound `G I^-1 G' / n` on the covariance of unbiased estimators of `g(params)`."""
        model = self.with_cov("model")
        return (model if g is None else model.transform(g)).cov

    @float64()
    def profile(
        self, name: str | int, values: ArrayLike | None = None, *, robust: bool = False
    ) -> profiles.Profile:
        """The best fit at each of `values` of one parameter; by default, within three SEs.

        Its statistics are those of `conf_int(method="profile")`, or of "robust-profile".
        """
        return profiles.curve(self._fitted, self._estimates, self._covariance, name, values, robust)

    def plot_profile(
        self,
        name: str | int = 0,
        level: float = 0.95,
        ax: "Axes | None" = None,
        *,
        robust: bool = False,
    ) -> "Axes":
        """One parameter's profile, with the height that bounds its interval."""
        return plots.profile(self.profile(name, robust=robust), level, ax)

    def plot_trace(self, ax: "Axes | None" = None) -> "Axes":
        """The size of the gradient at each of the solver's steps."""
        return plots.trace(self.trace, ax)

    @float64()
    def score_test(self, fixed: Restriction) -> hypotheses.Test:
        """The robust score test of `{name: value}`, or that the named parameters are zero.

        After `with_cov("model")` it is Rao's classical test.
        """
        return hypotheses.score(self._fitted, self._covariance, self._expanded(fixed))

    @float64()
    def lr_test(self, fixed: Restriction, *, classical: bool = False) -> hypotheses.Test:
        """The likelihood-ratio test of `{name: value}`, or that the named parameters are zero.

        Its p-value holds under misspecification and clustering, and for any loss. With
        `classical`, it is the plain chi-square's, which trusts the likelihood.
        """
        return hypotheses.likelihood_ratio(
            self._fitted, self._covariance, self._expanded(fixed), classical
        )

    @float64()
    def information_test(self) -> hypotheses.Test:
        """White's test of the likelihood's specification."""
        return hypotheses.information(self._fitted, self._covariance)

    @float64()
    def j_test(self) -> hypotheses.Test:
        """Hansen's test of the over-identifying restrictions of a GMM fit."""
        return hypotheses.j_test(self._fitted, self._covariance.estimator)

    @float64()
    def average(self, g: Function, *, data: Dataset = None, names: Names | None = None) -> Estimate:
        """The weighted mean of `g(params, row)`, such as a marginal effect or a standardised mean.

        Its variance includes that of the rows. Pass the fit's `data` again if g reads a column
        that the model does not: the same rows in the same order, with any further columns.
        """
        stacked, layout = averages.stack_average(self._fitted, g, data, names)
        kind = kinds.read_kind(self._covariance.kind, "equations", stacked.sample.facts)
        chosen = covariance.covariance(stacked, kind, self._covariance.estimator)
        means = estimates.all_parameters(stacked.linearised).part(
            slice(-layout.size, None), layout, "means over rows"
        )
        return Estimate.of(stacked, chosen, means)

    @float64()
    def bias(self) -> np.ndarray:
        """The flat first-order bias of the estimate, from the sample's third derivatives."""
        return bias.first_order(self._fitted, self._covariance)

    @float64()
    def reduced_bias(self, method: Literal["explicit", "implicit"] = "explicit") -> Estimate:
        """An estimator whose bias is an order smaller in n, with the same covariance.

        Args:
            method: "explicit" subtracts `bias()`; "implicit" solves the adjusted equations.
        """
        if method not in ("explicit", "implicit"):
            raise InputError(f'method must be "explicit" or "implicit", not {method!r}.')
        parts = self._fitted, self._covariance
        shift = -self.bias() if method == "explicit" else bias.implicit_shift(*parts)
        return self._derived(self._target.shifted(shift, f"{method} bias reduction"))

    @float64()
    def fewest_to_flip(
        self, name: str | int, goal: Literal["sign", "significance"] = "sign", level: float = 0.95
    ) -> influential_rows.Flip:
        """The fewest rows found whose removal changes a parameter's "sign" or "significance"."""
        return influential_rows.fewest_to_flip(
            self._fitted, self._covariance, self._estimates, name, goal, level
        )

    @float64()
    def diagnose(self) -> "Diagnosis":
        """How well the conditions behind the standard errors hold, with their figures."""
        figures = regularity.diagnose(self._fitted, self._covariance)
        return Diagnosis(*(getattr(figures, own.name) for own in fields(figures)))

    @float64()
    def convergence(self) -> Convergence:
        """The constants that bound an optimiser's rate, from derivatives around the estimate."""
        return Convergence(**vars(convergence.constants(self._fitted)))

    @property
    def _baselines(self) -> tuple[str, ...]:
        """The reference levels, on which the parameters' meaning depends."""
        return ()

    def _without_rows(self) -> Self:
        if self._live is None:
            return self
        answers = {"tic": np.asarray(self.tic)}
        if self._fit.has_profile_intervals:
            answers["statistics"] = self._statistics()
            answers |= {f"interval {level}": self.conf_int(level) for level in _KEPT_LEVELS}
        return replace(super()._without_rows(), _answers=answers)

    def _entries(self) -> Entries:
        return super()._entries() | {"kind": "fit", "answers": dict(self._answers)}

    def _statistics(self) -> np.ndarray:
        if not self._fit.has_profile_intervals:
            return super()._statistics()
        if self._live is None:
            return self._answers["statistics"]
        return profiles.signed_roots(self._live, self._estimates, super()._statistics())


class Diagnosis(Printable, regularity.Diagnostics):
    """The figures of `Result.diagnose`, which print as a table."""

    def summary(self) -> Summary:
        return tables.diagnosis(self)
