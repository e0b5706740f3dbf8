"""Average treatment effects, and means with missing responses, as stacks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError
from mest_jax.models.families.binary import logistic
from mest_jax.models.families.continuous import linear
from mest_jax.models.formulas import syntax
from mest_jax.models.formulas.inputs import Design, Formula, Input
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.stacking import Stack
from mest_jax.models.settings import choice
from mest_jax.models.stages.links import INVERSES
from mest_jax.models.stages.plan import Notes, Plan, Stage, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.definition import Recipe
from mest_jax.problem.model import equations
from mest_jax.runtime.blas import serial_if_small
from mest_jax.types import Function, PerRow, PyTree

Target: TypeAlias = Literal["all", "treated"]
_TARGETS = {"all": "ate", "treated": "att"}
_FEWEST_TO_TELL = 5
_SAME_COLUMN = 1e-6  # The relative difference within which one column is a copy of another.
_BY_CHANCE = 1e-9  # A pattern of zeros that is less likely than this is no accident.
_MANY_UNOBSERVED = 10  # If more rows are expected to be unobserved, some must be.


def ipw(
    outcome: PerRow, treatment: Formula | Single, *, normalized: bool = True, target: Target = "all"
) -> Stack:
    """Inverse probability weighting, with the stages "propensity", "mean1", "mean0" and "ate".

    `mean1` solves `a (y - mean1) / p = 0` for the propensity p, and `mean0` likewise.

    Args:
        outcome: A column's name, an expression or an array.
        treatment: A formula such as "a ~ x" for a logistic propensity, a pair `(X, a)`, or a
            model such as `probit("a ~ x")`. Its response is 0 or 1.
        normalized: Whether each arm's weights are scaled to sum to 1 (Hajek). If not, `mean1`
            solves `a y / p - mean1 = 0` (Horvitz-Thompson).
        target: "all", or "treated" for the effect on the treated, which is named "att".
    """
    if syntax.is_formula(outcome):
        raise InputError("ipw has no outcome model: pass the outcome's name, or use aipw.")

    inputs = {"y": Input(outcome, "The outcome")}

    def arm(value: int) -> Stage:
        def plan(seen: StageData) -> Plan:
            def psi(mean: jax.Array, row: ModelRow) -> jax.Array:
                weight, counted = _weight(seen, row, value, target)
                return weight * (row.y - mean) if normalized else weight * row.y - counted * mean

            notes = _overlap(seen, target)
            if not normalized:
                _check_several_units(seen, value)
            return _linear(psi, seen.mean(seen["y"]), notes=notes)

        return Stage(inputs, plan, reads_clusters=not normalized)

    title = f"inverse probability weighting ({'Hajek' if normalized else 'Horvitz-Thompson'})"
    return _effect({"propensity": _propensity(treatment)}, arm, target, title)


def g_formula(
    outcome: Formula | Single,
    treatment: PerRow,
    *,
    designs: Sequence[Design] | None = None,
    target: Target = "all",
) -> Stack:
    """Standardisation, with the stages "outcome", "mean1", "mean0" and "ate".

    `mean1` is the mean prediction with the treatment set to 1 in every term, and `mean0` with 0.

    Args:
        outcome: A formula such as "y ~ a * x" for a linear model, a pair `(X, y)`, or a model
            such as `logistic("y ~ a * x")`.
        treatment: The name of the column of zeros and ones; with `designs`, also an array.
        designs: If the outcome model has arrays, its design with everyone treated and with no
            one treated: `(X1, X0)`.
        target: "all", or "treated" for the effect on the treated, which is named "att".
    """
    if syntax.is_formula(treatment):
        raise InputError("g_formula has no propensity: pass the treatment's name, or use aipw.")
    treated = Input(treatment, "The treatment")

    def arm(value: int) -> Stage:
        def plan(seen: StageData) -> Plan:
            _check_treatment(seen, "a")
            predict, settings = _counterfactual(seen, (seen, "a"), value)

            def psi(mean: jax.Array, row: ModelRow) -> jax.Array:
                return (predict(row) - mean) * (row.a if target == "treated" else 1.0)

            return _arm_plan(seen, psi, settings, None)

        return Stage({"a": treated, **_design(designs, value)}, plan)

    return _effect({"outcome": _outcome(outcome, treated)}, arm, target, "g-formula")


def aipw(
    outcome: Formula | Single,
    treatment: Formula | Single,
    *,
    designs: Sequence[Design] | None = None,
    target: Target = "all",
) -> Stack:
    """Augmented weighting, which is consistent if either of its two models is right.

    The stages are "propensity", "outcome", "mean1", "mean0" and "ate". `mean1` is the mean of
    `m1 + a (y - m1) / p`, for the propensity p and the prediction m1 under treatment.
    `treatment` is as in `ipw`, and the other arguments as in `g_formula`.
    """

    def arm(value: int) -> Stage:
        def plan(seen: StageData) -> Plan:
            notes = _overlap(seen, target)
            predict, settings = _counterfactual(seen, (seen.earlier["propensity"], "y"), value)
            is_counted = "trials" in seen.earlier["outcome"]

            def psi(mean: jax.Array, row: ModelRow) -> jax.Array:
                weight, counted = _weight(seen, row, value, target)
                own = row.earlier.row("outcome")
                y, expected = own.y / own.trials if is_counted else own.y, predict(row)
                return weight * (y - expected) + counted * (expected - mean)

            return _arm_plan(seen, psi, settings, notes)

        return Stage(_design(designs, value), plan)

    propensity = _propensity(treatment)
    models = {"propensity": propensity, "outcome": _outcome(outcome, propensity.inputs["y"])}
    return _effect(models, arm, target, "augmented inverse probability weighting")


def horvitz_thompson(
    y: PerRow, probability: PerRow | Single, *, observed: PerRow = None
) -> Single | Stack:
    """The mean of `observed * y / probability` over all rows, observed or not.

    With only the sampled rows in hand, use `mean` with `weights=` instead.

    Args:
        y: A column's name, an expression or an array. It may be missing where not observed.
        probability: The same, for each row's known chance of being observed. Or a formula such as
            "r ~ x", or a model, which adds the stage "propensity" to estimate it.
        observed: 1 where y is observed and 0 elsewhere. A formula's response takes its place.
    """
    is_modelled = isinstance(probability, Single | tuple) or syntax.is_formula(probability)
    if is_modelled == (observed is not None):
        raise InputError("Pass observed= with known probabilities, and not with a model of them.")

    def plan(seen: StageData) -> Plan:
        owner, name = (seen.earlier["propensity"], "y") if is_modelled else (seen, "observed")
        is_observed = owner.indicator(name) == 1
        seen.require("y", ~(np.isnan(seen["y"]) & is_observed), "be present where it is observed")
        if not is_modelled:
            p = seen["probability"]
            seen.require("probability", (p > 0) & (p <= 1), "be above 0 and at most 1")
            if is_observed.all() and np.sum(1 - p) > _MANY_UNOBSERVED:
                raise InputError(
                    "Every row is observed, although many would not be at these probabilities. "
                    "For the sampled rows alone, use mx.models.mean with weights=1 / probability."
                )

        def psi(mean: jax.Array, row: ModelRow) -> jax.Array:
            if is_modelled:
                return row.y / row.earlier.predict("propensity") - mean
            return row.observed * row.y / row.probability - mean

        columns = {"y": np.where(is_observed, seen["y"], 0.0)}
        notes = None
        if is_modelled:
            notes = _overlap(seen, "observed")
            _check_several_units(seen, 1)
        own = _linear(psi, 0.0, notes)
        return replace(own, title="Horvitz-Thompson", names=["mean"], columns=columns)

    inputs = {"y": Input(y, "The response", may_be_missing=True)}
    if is_modelled:
        last = Stage(inputs, plan, reads_clusters=True)
        stages = {"propensity": _propensity(probability), "mean": last}
        return Stack(stages, "Horvitz-Thompson", "mean")
    inputs["probability"] = Input(probability, "The probability")
    return Single(Stage({**inputs, "observed": Input(observed, "The indicator")}, plan))


def _propensity(model: Formula | Recipe) -> Stage:
    if not isinstance(model, Single) and isinstance(model, Recipe):
        raise InputError("The propensity must be a formula, or a model such as probit('a ~ x').")
    stage = (model if isinstance(model, Single) else logistic(model)).stage
    if "y" not in stage.inputs:
        raise InputError('The propensity must have the treatment as its response: "a ~ x".')

    def plan(seen: StageData) -> Plan:
        if "trials" in stage.sizes and "trials" not in seen:
            seen.indicator("y")  # Before the model can advise its trials=, which cannot serve here.
        return stage.plan(seen)

    return replace(stage, plan=plan)


def _outcome(model: Formula | Recipe, treatment: Input) -> Stage:
    """The outcome model, in which "." takes in the treatment."""
    if not isinstance(model, Single) and isinstance(model, Recipe):
        raise InputError("The outcome must be a formula, or a model of one stage such as logistic.")
    stage = (model if isinstance(model, Single) else linear(model)).stage
    if not stage.inputs.keys() >= {"x", "y"}:
        raise InputError('The outcome model must be a regression, such as "y ~ a + x".')
    inputs = {
        name: replace(own, keeps=treatment.spec) if own.form == "matrix" else own
        for name, own in stage.inputs.items()
    }
    return replace(stage, inputs=inputs, is_decisive=True)


def _linear(psi: Function, start: float, notes: Notes | None = None) -> Plan:
    """The plan of one equation that is linear in its parameter."""
    return Plan(equations(psi), start, "", notes=notes, has_one_root=True)


def _effect(
    models: dict[str, Stage], arm: Callable[[int], Stage], target: str, title: str
) -> Stack:
    name = _TARGETS[choice(target, "target", _TARGETS)]

    def difference(effect: jax.Array, row: ModelRow) -> jax.Array:
        return row.earlier["mean1"] - row.earlier["mean0"] - effect

    last = Stage({}, lambda seen: _linear(difference, 0.0))
    return Stack({**models, "mean1": arm(1), "mean0": arm(0), name: last}, title)


def _design(designs: Sequence[Design] | None, value: int) -> dict[str, Input]:
    if designs is None:
        return {}
    if not isinstance(designs, tuple | list) or len(designs) != 2:
        raise InputError(
            "designs must be a pair: the design if all were treated, and if none were."
        )
    return {"x": Input(designs[1 - value], f"designs[{1 - value}]", "matrix")}


def _arm_plan(
    seen: StageData, psi: Function, settings: dict[str, int], overlap: Notes | None
) -> Plan:
    outcome, title = seen.earlier["outcome"], seen.plans["outcome"].title or "your own"
    if next(iter(seen.plans["outcome"].quantities), "") not in ("mean", "prediction"):
        advice = "" if seen.plans["outcome"].title else " Pass predict= to mx.formula."
        raise InputError(f"The outcome model must predict a mean, which {title} does not.{advice}")

    def notes(*params: PyTree) -> list[str]:
        return [f"The outcome model is {title}.", *(overlap(*params) if overlap else [])]

    start = outcome.mean(outcome["y"])
    return replace(_linear(psi, start, notes), counterfactual=("outcome", settings))


def _counterfactual(
    seen: StageData, treatment: tuple[StageData, str], value: int
) -> tuple[Callable[[ModelRow], jax.Array], dict[str, int]]:
    """The outcome's prediction for a row had its treatment been `value`, and what that sets."""
    (owner, name), outcome = treatment, seen.earlier["outcome"]
    column = owner.readers[name].column_name
    if "x" in seen:
        if seen["x"].shape != outcome["x"].shape:
            raise InputError("Each of designs must have the columns of the outcome's design.")
        is_own, matches = owner[name] == value, (seen["x"] == outcome["x"]).all(1)
        if matches[~is_own].all() and not matches[is_own].any():
            raise InputError("designs are swapped. Pass first the design with everyone treated.")

        def predict(row: ModelRow) -> jax.Array:
            return row.earlier.row("outcome").replacing(x=row.x).predict(row.earlier["outcome"])

        return predict, {}
    if column is None or not outcome.readers["x"].reads(column):
        raise InputError(
            "The treatment must be a column of zeros and ones that the outcome model names, as in "
            '"y ~ a + x". With arrays, pass designs=(X1, X0).'
        )
    if value:
        _check_no_product(outcome, column, owner[name])
    return lambda row: row.earlier.predict("outcome", **{column: value}), {column: value}


def _check_no_product(outcome: StageData, column: str, treated: np.ndarray) -> None:
    """Refuse an interaction that was computed beforehand: it would keep its observed value."""
    x, reader, is_treated = outcome["x"], outcome.readers["x"], treated == 1
    spared = reader.not_reading(column)

    def refusal(what: str) -> InputError:
        return InputError(
            f"{what}, and would keep those values when the treatment is set. Write the "
            f"interaction in the formula instead, as in {syntax.quoted(column)}:x."
        )

    for arm in (is_treated, ~is_treated):
        inside, outside = np.flatnonzero(arm), np.flatnonzero(~arm)
        for j in spared[~x[outside[:100]][:, spared].any(0)]:
            # A rare category may lie within one arm and within another category by chance.
            if np.count_nonzero(x[inside, j]) < _FEWEST_TO_TELL or x[outside, j].any():
                continue
            alike = np.isclose(x[inside][:, spared], x[inside, j, None], _SAME_COLUMN, 0).all(0)
            for k in spared[alike & x[outside][:, spared].any(0)][:1]:
                pair = f"{reader.names[j]} is {reader.names[k]}"
                raise refusal(f"{pair} in one arm of {column} and 0 in the other")
        for name, raw in reader.columns.items():
            if isinstance(raw, np.ndarray) and raw.ndim == 1 and not raw[outside].any():
                # A category may lie within one arm, but not an amount that most rows have.
                by_chance = np.mean(raw[inside] == 0) ** len(outside)
                if by_chance < _BY_CHANCE and len(np.unique(raw[inside])) > 2:
                    raise refusal(f"{name} varies in one arm of {column} and is 0 in the other")


def _weight(
    seen: StageData, row: ModelRow, value: int, target: str
) -> tuple[jax.Array, jax.Array | float]:
    """A row's weight in the arm `value`, and whether it is in the target population."""
    a = row.earlier.row("propensity").y
    if (chance := seen.plans["propensity"].quantities.get("mean")) is None:
        p = row.earlier.predict("propensity")
        received = jnp.where(a == 1, p, 1 - p)
    else:
        # By the link's symmetry, because 1 - p has no digits left just where the weight is large.
        linear = row.earlier.predict("propensity", "link")
        received = INVERSES[chance.inverse].traced((2 * a - 1) * linear)
    if target == "all":
        return (a == value) / received, 1.0
    return a if value else (1 - a) * (1 / received - 1), a


def _check_treatment(seen: StageData, name: str) -> None:
    if not np.ptp(seen.indicator(name)):
        raise InputError(f"{seen.readers[name].what} is the same in every row.")


def _check_several_units(seen: StageData, value: int) -> None:
    """With one, the fitted propensity cancels its variance, and no leverage shows that."""
    own, sample = seen.earlier["propensity"], seen.sample
    chosen = own["y"] == value
    count = chosen.sum() if sample.counts is None else sample.counts[chosen].sum()
    if count == 1 or any(not np.ptp(way[chosen]) for way in sample.ways):
        raise InputError(
            f"{own.readers['y'].what} is {value} in a single {'row' if count == 1 else 'cluster'}, "
            "so the sample cannot show the variance of a Horvitz-Thompson estimate."
        )


def _overlap(seen: StageData, target: str) -> Notes | None:
    """Check the propensity model, and give the note on its range."""
    own, plan = seen.earlier["propensity"], seen.plans["propensity"]
    if "prediction" in plan.quantities:
        _check_treatment(own, "y")
        return None
    if not plan.title:
        raise InputError("The propensity needs a prediction. Pass predict= to mx.formula.")
    chance = plan.quantities.get("mean")
    if chance is None or chance.inverse not in ("expit", "normal") or "trials" in own:
        raise InputError(f"The propensity must be a model of zeros and ones, not {plan.title}.")
    _check_treatment(own, "y")

    def notes(_: PyTree, params: PyTree) -> list[str]:
        with serial_if_small(own["x"].shape[1]):
            linear = chance.function(params["propensity"], SimpleNamespace(**own.values))
        inverse, linear = INVERSES[chance.inverse].value, np.asarray(linear)
        p = inverse(linear)
        weights = (p if target == "treated" else 1) / inverse((2 * own["y"] - 1) * linear)
        weights = weights[own["y"] == 1] if target == "observed" else weights
        return [
            f"The propensities run from {p.min():.3g} to {p.max():.4g}. "
            f"The largest weight is {weights.max():.3g}."
        ]

    return notes
