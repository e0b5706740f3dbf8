"""Generalised estimating equations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs.graph import Value
from mest_jax.errors import EstimationError, InputError
from mest_jax.inference.fitting import fit_problem
from mest_jax.models.families.binary import logistic
from mest_jax.models.families.continuous import linear, tweedie
from mest_jax.models.families.counts import poisson
from mest_jax.models.formulas.inputs import Formula
from mest_jax.models.recipes.grouped import PRESENT, Grouped, GroupedResult
from mest_jax.models.recipes.regression import without_likelihood
from mest_jax.models.recipes.single import Single
from mest_jax.models.settings import choice
from mest_jax.models.stages.arguments import check_order, start_of, with_defaults
from mest_jax.models.stages.context import Context
from mest_jax.models.stages.plan import Plan, StageData
from mest_jax.models.stages.prepare import prepare
from mest_jax.models.stages.row import ModelRow, Reading, row_for
from mest_jax.problem.definition import FitOptions, Problem, Recipe, only
from mest_jax.problem.model import equations
from mest_jax.problem.read_design import DESIGN, SELECTING
from mest_jax.results.result import Result
from mest_jax.types import Dataset, PerRow, PyTree

# `(numpy, y or row, eta)` gives the Pearson residual, and `d mu / d eta` over the SD.
_Terms: TypeAlias = Callable[[ModuleType, Value, Value], tuple[Value, ...]]


class _Family(NamedTuple):
    model: Callable[..., Single]
    terms: _Terms


_FAMILIES = {
    "gaussian": _Family(linear, lambda xp, y, eta: (y - eta, xp.ones_like(eta))),
    "binomial": _Family(
        logistic,
        lambda xp, y, eta: (
            y * xp.exp(-eta / 2) - (1 - y) * xp.exp(eta / 2),
            0.5 / xp.cosh(eta / 2),
        ),
    ),
    "poisson": _Family(
        poisson, lambda xp, y, eta: (y * xp.exp(-eta / 2) - xp.exp(eta / 2), xp.exp(eta / 2))
    ),
    "gamma": _Family(
        lambda *formula, **options: tweedie(*formula, power=2, **options),
        lambda xp, y, eta: (y * xp.exp(-eta) - 1, xp.ones_like(eta)),
    ),
}


def gee(
    formula: Formula = None,
    *,
    family: Literal["gaussian", "binomial", "poisson", "gamma"] = "gaussian",
    correlation: Literal["independence", "exchangeable"] = "independence",
    offset: PerRow = None,
    exposure: PerRow = None,
    trials: PerRow = None,
) -> "Gee":
    """A marginal model for clustered rows: `sum over clusters of D' V^-1 (y - mu) = 0`.

    Pass the clusters to `fit` as `cluster=`. An exchangeable fit has two more parameters: `scale`,
    the mean squared Pearson residual, and `alpha`, their mean product within clusters over `scale`.

    Args:
        family: "gaussian" (identity link), "binomial" (logit), "poisson" or "gamma" (log).
        correlation: The working correlation: "independence" or "exchangeable".
        trials: For the binomial family, as in `logistic`.

    The other arguments are those of `poisson`.
    """
    chosen = _FAMILIES[choice(family, "family", _FAMILIES)]
    choice(correlation, "correlation", ("independence", "exchangeable"))
    if exposure is not None and family not in ("poisson", "gamma"):
        raise InputError("exposure= needs a log link: the Poisson or the gamma family.")
    if trials is not None and family != "binomial":
        raise InputError('trials= needs family="binomial".')
    options = {k: v for k, v in {"exposure": exposure, "trials": trials}.items() if v is not None}
    stage = chosen.model(formula, offset=offset, **options).stage

    def plan(seen: StageData) -> Plan:
        own = stage.plan(seen)
        own = without_likelihood(own, "") if own.model.kind == "loglik" else own
        return replace(own, title=f"GEE ({family}, {correlation})")

    def terms(xp: ModuleType, row: ModelRow, eta: Value) -> tuple[Value, ...]:
        if trials is None:
            return chosen.terms(xp, row.y, eta)
        residual, slope = chosen.terms(xp, row.y / row.trials, eta)
        return residual * xp.sqrt(row.trials), slope * xp.sqrt(row.trials)

    return Gee(Single(replace(stage, plan=plan)), terms, correlation == "exchangeable")


@dataclass(frozen=True, eq=False, repr=False)
class Gee(Recipe):
    """What `gee` returns. Pass it to `mx.fit` with `cluster=`."""

    independent: Single
    terms: _Terms
    is_exchangeable: bool

    def build(self, init: PyTree, data: Dataset, options: FitOptions) -> Problem:
        check_order(init, data)
        if options.get("cluster") is None:
            raise InputError('GEE needs its clusters: mx.fit(model, data=table, cluster="id").')
        if not self.is_exchangeable:
            if options.get("replicate_weights") is not None:
                # The clusters shape no equation here, and the replicates give the variance.
                options = {**options, "cluster": None}
            return self.independent.build(init, data, options)
        stage = replace(self.independent.stage, reads_clusters=True)
        prepared = prepare({"": stage}, data, options)
        grouped, plan = Grouped(prepared.data, prepared.sample), prepared.stages[""].plan
        eta = plan.quantities["link"].function

        def terms(params: jax.Array, reading: Reading) -> tuple[Value, ...]:
            row, present = row_for("", prepared.stages, {}, reading), reading.read(PRESENT)
            residuals, slopes = self.terms(jnp, row, eta(params, row))
            return row.x, residuals * present, slopes * present, present.sum()

        def psi(params: jax.Array, reading: Reading) -> tuple[jax.Array, ...]:
            (x, e, d, size), scale, alpha = terms(params, reading), params[-2], params[-1]
            # The inverse correlation matrix is the identity less a constant, over 1 - alpha.
            # Without that factor, alpha = 1 would solve the intercept's equation.
            # The log is NaN where the matrix is no correlation, which keeps solvers out.
            shared = alpha * jnp.exp(-jnp.log1p((size - 1) * alpha)) * e.sum()
            squares, pairs = (e**2).sum(), size * (size - 1)
            products = e.sum() ** 2 - squares
            score = (d * (e - shared)) @ x / (1 - alpha)
            return score, squares - size * scale, products - pairs * scale * alpha

        whole = replace(plan, names=[*(plan.names or ()), "scale", "alpha"])
        if init is None or isinstance(init, Mapping):
            sampling = only(options, (*SELECTING, "cluster", "missing"))
            beta = fit_problem(self.independent.build(None, data, sampling))[1].solution.estimate
            every = Reading(None, lambda key: prepared.data.column(key)[prepared.sample.positions])
            row = row_for("", prepared.stages, {}, every)
            scale = np.mean(np.square(self.terms(np, row, np.asarray(eta(beta, row)))[0]))
            init = start_of(replace(whole, start=np.r_[beta, scale, 0.0]), init)
        rest = only(with_defaults(options, whole, init), options.keys() - DESIGN)
        largest = grouped.present.shape[1]
        advice = (
            f"With clusters of {largest} rows, alpha must lie between {-1 / (largest - 1):.3g} "
            'and 1. If it cannot, use correlation="independence".'
        )

        def present(result: Result) -> Result:
            if (alpha := result.estimate[-1]) >= 1:
                raise EstimationError(
                    f"alpha is {alpha:.3g}. {advice}", result.estimate, result.trace
                )
            return GroupedResult.of_model(Context.of(prepared, ""), plan.title, result)

        problem = Problem.of(equations(psi), init, grouped, rest | grouped.design)
        return replace(problem, advice=advice, members=prepared.sample, present=present)
