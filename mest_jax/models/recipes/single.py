"""A model of one stage."""

from dataclasses import dataclass, replace
from functools import partial

from mest_jax.models.result import ModelResult
from mest_jax.models.stages.arguments import check_order, start_of, with_defaults
from mest_jax.models.stages.context import Context
from mest_jax.models.stages.plan import Stage
from mest_jax.models.stages.prepare import Prepared, prepare_fully
from mest_jax.models.stages.row import Reading, row_for
from mest_jax.problem.definition import FitOptions, Problem, Recipe
from mest_jax.problem.model import Model
from mest_jax.types import Dataset, PyTree


@dataclass(frozen=True, eq=False, repr=False)
class Single(Recipe):
    """A ready-made model. Pass it to `mx.fit`, or to `mx.stack` as a stage."""

    stage: Stage

    def build(self, init: PyTree, data: Dataset, options: FitOptions) -> Problem:
        check_order(init, data)

        def problem(prepared: Prepared) -> tuple[Model, PyTree]:
            plan = prepared.stages[""].plan

            def function(params: PyTree, reading: Reading) -> PyTree:
                return plan.model(params, row_for("", prepared.stages, {}, reading))

            return Model(function, plan.model.kind, plan.model.weighting), start_of(plan, init)

        prepared = prepare_fully({"": self.stage}, data, options, problem)
        plan, (model, start) = prepared.stages[""].plan, problem(prepared)
        built = Problem.of(model, start, prepared.data, with_defaults(options, plan, start))
        present = partial(ModelResult.of_model, Context.of(prepared, ""), plan.title)
        return replace(built, advice=plan.advice, present=present)
