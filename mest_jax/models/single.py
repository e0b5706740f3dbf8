"""Fitting a model of one stage."""

from dataclasses import dataclass
from typing import Any

from mest_jax import api
from mest_jax.engine.runtime import float64
from mest_jax.models.arguments import advised, check_order, start_of, with_defaults
from mest_jax.models.context import Context
from mest_jax.models.plan import Stage
from mest_jax.models.prepare import Prepared, prepare_fully
from mest_jax.models.result import ModelResult
from mest_jax.models.row import Reading, row_for
from mest_jax.problem.model import Model, Recipe


@dataclass(frozen=True, eq=False, repr=False)
class Single(Recipe):
    """A ready-made model. Pass it to `mx.fit`, or to `mx.stack` as a stage."""

    stage: Stage

    @float64()
    def fit(self, init: Any, data: Any, **options: Any) -> ModelResult:
        check_order(init, data)

        def problem(prepared: Prepared) -> tuple[Model, Any]:
            plan = prepared.stages[""].plan

            def function(params: Any, reading: Reading) -> Any:
                return plan.model(params, row_for("", prepared.stages, {}, reading))

            return Model(function, plan.model.kind, plan.model.weighting), start_of(plan, init)

        prepared = prepare_fully({"": self.stage}, data, options, problem)
        plan, (model, start) = prepared.stages[""].plan, problem(prepared)
        with advised(plan):
            result = api.fit(model, start, prepared.data, **with_defaults(options, plan, start))
        return ModelResult.of_model(result, Context.of(prepared, ""), plan.title)
