"""Stages solved as one system of equations, so that each one's uncertainty reaches the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.fitted import Fitted
from mest_jax.inference.fitting import fit_problem
from mest_jax.inference.linearised import Linearised
from mest_jax.models.formulas.columns import scattered
from mest_jax.models.recipes.custom import users_stage
from mest_jax.models.recipes.single import Single
from mest_jax.models.result import ModelResult
from mest_jax.models.stages.arguments import check_order, start_of, with_defaults
from mest_jax.models.stages.context import Context
from mest_jax.models.stages.plan import Plan, Stage
from mest_jax.models.stages.prepare import Prepared, prepare_fully
from mest_jax.models.stages.row import ModelRow, Planned, Reading, row_for
from mest_jax.problem.definition import FitOptions, Problem, Recipe, only, parameters_of
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import Parameters, read_parameters
from mest_jax.problem.pytrees import in_order_of
from mest_jax.problem.read_design import DESIGN
from mest_jax.results.result import Result
from mest_jax.runtime.settings import Route
from mest_jax.types import Dataset, PyTree

_StageChoice: TypeAlias = Single | tuple[Callable[..., PyTree], PyTree]
_OF_THE_WHOLE = {*DESIGN, "cov", "bounds", "fixed", "names", "solver"}
_OBJECTIVES = ("loss", "loglik")
# A stage whose standard error is zero may still move by this share.
_SAME_DIGITS = 1e-6


def stack(*stacks: "Stack", **stages: _StageChoice) -> "Stack":
    """Compose named stages, of which later ones may read the parameters of earlier ones.

    The estimate is that of solving the stages in turn. The covariance is the sandwich of all their
    equations together, with a loss's gradient taken in its own parameters only.

    Args:
        stacks: Models that are stacks themselves, such as `models.aipw`. Their stages come first.
        stages: Each is a model from `mx.models` or `mx.formula`, or a pair `(function, init)`.
            The function is a loss, or is wrapped in `mx.loglik` or `mx.equations`. It takes
            `(params, row)` or `(params, row, earlier)`, where `earlier["name"]` is a stage's
            parameters and `earlier.predict("name")` its prediction for the row.

    Example:
        >>> import mest_jax as mx
        >>> def spread(variance, y, earlier):
        ...     return ((y - earlier["centre"]) ** 2 - variance) ** 2
        >>> model = mx.stack(centre=(lambda m, y: (y - m) ** 2, 0.0), variance=(spread, 1.0))
        >>> print(mx.fit(model, data=[1, 2, 4, 9]).estimate.round(6))
        [4.  9.5]
    """
    if not all(isinstance(other, Stack) for other in stacks) or not (stacks or stages):
        raise InputError("Name each stage, as in mx.stack(first=model, second=(function, init)).")
    named = [pair for other in stacks for pair in other.stages.items()]
    named += [(name, as_stage(model, name)) for name, model in stages.items()]
    if len(dict(named)) < len(named):
        raise InputError(f"Stage names must differ: {listing([name for name, _ in named], 20)}.")
    return Stack(dict(named))


def as_stage(model: _StageChoice, name: str) -> Stage:
    if isinstance(model, Single):
        return model.stage
    if isinstance(model, Stack):
        raise InputError(f"{name} is a stack itself. Pass it first and without a name.")
    if isinstance(model, Recipe):
        raise InputError(f"{name} cannot be a stage, because its rows are whole clusters.")
    if not (isinstance(model, tuple) and len(model) == 2 and callable(model[0])):
        raise InputError(f"{name} must be a ready-made model, or a pair (function, init).")
    return users_stage(*model)


@dataclass(frozen=True, eq=False, repr=False)
class Stack(Recipe):
    """A model of several stages. Its parameters are a dict by stage.

    Attributes:
        main: The stage that predicts by default, and whose names carry no prefix.
    """

    stages: Mapping[str, Stage]
    title: str = "stacked"
    main: str | None = None

    def build(self, init: PyTree, data: Dataset, options: FitOptions) -> Problem:
        check_order(init, data)
        given = {} if init is None else init
        if not isinstance(given, Mapping) or not given.keys() <= self.stages.keys():
            raise InputError(f"init must be a dict by stage: {listing(self.stages)}.")

        def problem(prepared: Prepared) -> tuple[Model, PyTree]:
            return _joint(prepared, set()), _starts(prepared.stages, given, {})

        prepared = prepare_fully(self.stages, data, options, problem)
        model, start = problem(prepared)
        options = with_defaults(options, self._whole(prepared.stages, model, start), start)
        present = partial(ModelResult.of_model, Context.of(prepared, self.main), self.title)
        in_turn = partial(_in_turn, prepared, given, options, present)
        is_steered = any(
            options.get(key) is not None for key in ("bounds", "fixed", "solver", "starts")
        )
        has_one_root = all(stage.plan.has_one_root for stage in prepared.stages.values())
        if is_steered or not has_one_root or not Route.JOINT_STAGES.is_enabled:
            return in_turn()
        joint = Problem.of(model, start, prepared.data, options)
        return replace(joint, route=(Route.JOINT_STAGES,), fallback=in_turn, present=present)

    def _whole(self, stages: Mapping[str, Planned], model: Model, start: PyTree) -> Plan:
        """The names and bounds of all parameters."""
        layout = read_parameters(start).layout
        names, bounds = list(layout.names), {}
        for name, stage in stages.items():
            plan, places = stage.plan, layout.positions(name, "init")
            own = read_parameters(start[name], plan.names, plan.bounds, None)
            is_named = plan.names is not None or isinstance(start[name], dict)
            for k, place in enumerate(places):
                if is_named:
                    names[place] = f"{name}." * (name != self.main) + own.layout.names[k]
                if plan.bounds:
                    bounds[names[place]] = own.lower[k], own.upper[k]
        return Plan(model, start, self.title, names, bounds)


def _starts(
    stages: Mapping[str, Planned], given: Mapping[str, PyTree], solved: Mapping[str, PyTree]
) -> dict[str, PyTree]:
    starts: dict[str, PyTree] = {}
    for name, stage in stages.items():
        start = solved[name] if name in solved else start_of(stage.plan, given.get(name))
        own = read_parameters(start(starts) if callable(start) else start)
        starts[name] = own.layout.unflatten(own.start)
    return starts


def _joint(prepared: Prepared, forward_mode: set[str]) -> Model:
    """All equations. The stages in `forward_mode` hide a NaN from reverse mode."""
    stages = prepared.stages

    def function(params: PyTree, reading: Reading) -> PyTree:
        equations = []
        for name, stage in stages.items():
            model, row = stage.plan.model, row_for(name, stages, params, reading)
            if model.kind == "moments":
                raise InputError(f"Stage {name!r} is GMM, which cannot be stacked.")
            if model.kind == "equations":
                output = model(params[name], row)
            else:
                derivative = jax.jacfwd if name in forward_mode else jax.grad
                output = derivative(partial(_objective, model, row))(params[name])
            equations.append(_as_equations(name, output, params[name]))
        return equations

    return Model(function, "equations")


def _objective(model: Model, row: ModelRow, params: PyTree) -> jax.Array:
    value = jnp.asarray(model(params, row), float)
    if value.size != 1:
        raise InputError(
            f"A stage returned {value.size} values, but a {model.kind} is one scalar for one row. "
            "For estimating equations, wrap it in mx.equations."
        )
    return value.reshape(()) * (1.0 if model.kind == "loglik" else -1.0)


def _as_equations(name: str, output: PyTree, params: PyTree) -> PyTree:
    output = in_order_of(output, params)
    found, size = (sum(map(jnp.size, jax.tree.leaves(tree))) for tree in (output, params))
    if found != size:
        raise InputError(f"Stage {name!r} returned {found} equations for {size} parameters.")
    return output


def _in_turn(
    prepared: Prepared,
    given: Mapping[str, PyTree],
    options: FitOptions,
    present: Callable[[Result], Result],
) -> Problem:
    """All equations, from a start at each stage's own solution."""
    limits = parameters_of(_starts(prepared.stages, given, {}), options)
    solved, alone = _solve_stages(prepared, given, limits, options)
    forward_mode = {
        name for name, (own, _) in alone.items() if own.rows_as_written.program.forward_mode
    }
    start = _starts(prepared.stages, given, solved)
    problem = Problem.of(_joint(prepared, forward_mode), start, prepared.data, options)
    return replace(
        problem,
        route=(Route.STAGES_IN_TURN,),
        present=lambda whole: present(_if_stayed(whole, alone)),
    )


def _solve_stages(
    prepared: Prepared, given: Mapping[str, PyTree], limits: Parameters, options: FitOptions
) -> tuple[dict[str, PyTree], dict[str, tuple[Fitted, Covariance]]]:
    """Solve up to the last objective, since a root of its gradient need not be its optimum.

    Returns those stages' parameters, and the fits of the ones that are not wholly fixed.
    """
    stages, sample = prepared.stages, prepared.sample
    passed = only(options, options.keys() - _OF_THE_WHOLE)
    passed["starts"] = count if isinstance(count := options.get("starts"), int) else None
    if sample.n_left_out or sample.weights is not None or sample.counts is not None:
        weights = scattered(sample.row_weights, sample.positions, prepared.data.n_rows)
        passed["weights"] = np.nan_to_num(weights)
    objectives = [k for k, s in enumerate(stages.values()) if s.plan.model.kind in _OBJECTIVES]
    solved: dict[str, PyTree] = {}
    alone, end = {}, 0
    for name in list(stages)[: max(objectives, default=-1) + 1]:
        plan, start = stages[name].plan, _starts(stages, given, solved)[name]
        layout = read_parameters(start).layout
        span, end = slice(end, end + layout.size), end + layout.size
        names, free = limits.layout.names[span], limits.free[span]
        if not free.any():
            solved[name] = layout.unflatten(limits.start[span])
            continue
        fixed = {names[k]: limits.start[span][k] for k in np.flatnonzero(~free)}
        model = replace(plan.model, function=partial(_given, name, stages, dict(solved)))
        own = FitOptions(names=names, bounds=(limits.lower[span], limits.upper[span]), fixed=fixed)
        problem = Problem.of(model, start, prepared.data, passed | own)
        problem = replace(problem, advice=plan.advice, label=f"Stage {name!r} failed. ")
        _, fitted, covariance = fit_problem(problem)
        _check_has_equations(problem, fitted.linearised)
        solved[name], alone[name] = layout.unflatten(fitted.solution.estimate), (fitted, covariance)
    return solved, alone


def _given(
    name: str,
    stages: Mapping[str, Planned],
    solved: Mapping[str, PyTree],
    params: PyTree,
    reading: Reading,
) -> PyTree:
    """A stage's function, with the earlier parameters in one array so as not to recompile."""
    if solved:
        known = read_parameters(solved)
        solved = known.layout.unflatten(jnp.asarray(known.start))
    return stages[name].plan.model(params, row_for(name, stages, solved, reading))


def _check_has_equations(stage: Problem, fit: Linearised) -> None:
    if (irregular := fit.on_bound | fit.not_normal).any():
        names = listing([fit.layout.names[k] for k in np.flatnonzero(irregular)])
        message = (
            f"{stage.label}{names} lies on a bound, a kink or a jump, where it solves no "
            "estimating equation, so no sandwich can carry its uncertainty. Hold it there with "
            f"fixed=. {stage.advice}"
        )
        raise EstimationError(message.strip(), fit.estimate, fit.trace())


def _if_stayed(whole: Result, alone: Mapping[str, tuple[Fitted, Covariance]]) -> Result:
    """Refuse a joint root at which a stage has left the optimum that it had alone."""
    for name, parts in alone.items():
        own = Result.of(*parts)
        joint = whole.estimate[[whole.names.index(label) for label in own.names]]
        room = np.sqrt(np.diag(own.cov)) + _SAME_DIGITS * np.abs(own.estimate)
        if (np.abs(joint - own.estimate) > room).any():
            raise EstimationError(
                f"Solving the later stages moved stage {name!r} away from its own solution. "
                "They may have no root there; otherwise give them better starts in init.",
                whole.estimate,
                whole.trace,
            )
    return whole
