"""Corrections for a variable that is measured with error, as stacks."""

from dataclasses import replace

import jax
import numpy as np

from mest_jax.errors import InputError
from mest_jax.models.families.continuous import linear
from mest_jax.models.formulas.inputs import Formula, Input, apart, sides
from mest_jax.models.recipes.regression import Predictor
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.stacking import Stack
from mest_jax.models.recipes.starting_values import least_squares
from mest_jax.models.settings import number
from mest_jax.models.stages.plan import Plan, Stage, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import Model, equations
from mest_jax.types import PerRow, PyTree

_LINEARITY = 1e-9  # How far a term may lie from a line, relative to its size.


def misclassification(
    measured: PerRow,
    truth: PerRow = None,
    *,
    sensitivity: float | None = None,
    specificity: float | None = None,
) -> Stack:
    """Rogan and Gladen's correction of a prevalence for the errors of a test.

    `prevalence = (apparent + specificity - 1) / (sensitivity + specificity - 1)`.

    Args:
        measured: A column's name, an expression or an array: the imperfect test, 0 or 1.
        truth: The same for the gold standard, which is missing outside the validation rows. Those
            rows give the stages "sensitivity" and "specificity", and the others "apparent". They
            may be chosen by their true status, but not by the test's result.
        sensitivity, specificity: Known values, in place of `truth`.
    """
    given = {"sensitivity": sensitivity, "specificity": specificity}
    if any((value is None) == (truth is None) for value in given.values()):
        raise InputError("Pass either truth, or both sensitivity= and specificity=.")
    inputs, known = {"y": Input(measured, "The measured status")}, {}
    if truth is None:
        known = {k: 1.0 if v == 1 else number(v, k, 0, 1) for k, v in given.items()}
    else:
        inputs["truth"] = Input(truth, "The true status", may_be_missing=True)

    def share(status: float, result: int, rows: str) -> Stage:
        """The share of `result` among the rows of one true status, or with NaN of none."""

        def plan(seen: StageData) -> Plan:
            y = seen.indicator("y")
            true = y * np.nan if truth is None else seen.indicator("truth")
            among = np.isnan(true) if np.isnan(status) else true == status
            if not among.any():
                raise InputError(f"The correction needs rows in which the true status is {rows}.")
            model = equations(lambda share, row: row.among * ((row.y == result) - share))
            start = seen.mean(among & (y == result)) / seen.mean(among)
            return Plan(model, start, "", columns={"among": among * 1.0})

        return Stage(inputs, plan)

    def corrected(seen: StageData) -> Plan:
        starts = known | {name: plan.start for name, plan in seen.plans.items()}
        if (skill := starts["sensitivity"] + starts["specificity"] - 1) <= 0:
            raise InputError("The test is no better than chance: sensitivity + specificity <= 1.")

        def psi(prevalence: jax.Array, row: ModelRow) -> jax.Array:
            rates = known | dict(row.earlier)
            true = prevalence * rates["sensitivity"]
            return rates["apparent"] - (true + (1 - prevalence) * (1 - rates["specificity"]))

        note = "The prevalence lies outside 0 to 1: the test's error rates do not fit its results."
        start = (starts["apparent"] + starts["specificity"] - 1) / skill
        return Plan(equations(psi), start, "", notes=lambda own, _: [note] * (not 0 <= own <= 1))

    stages = {"sensitivity": share(1, 1, "1"), "specificity": share(0, 0, "0")}
    stages = {**({} if truth is None else stages), "apparent": share(np.nan, 1, "missing")}
    return Stack({**stages, "prevalence": Stage({}, corrected)}, "misclassification correction")


def regression_calibration(outcome: Formula | Single, calibration: Formula) -> Stack:
    """Replace an exposure by its expected value given a proxy, in every row of the outcome model.

    The stages are "calibration" and "outcome". The correction is exact for a linear outcome model
    and approximate for others, and assumes that the proxy adds nothing once the exposure is known.

    Args:
        outcome: A formula such as "y ~ x + w" for a linear model, or a model such as
            `logistic("y ~ x + w")`. Its terms must be linear in the exposure.
        calibration: A formula such as "x ~ proxy + w". The exposure x is a column that is missing
            outside the validation rows. Both also take column names: `(["one", "w"], "x")`.
    """
    inputs = sides(calibration)
    inputs["y"] = replace(inputs["y"], what="The exposure", may_be_missing=True)
    exposure = getattr(inputs["y"].spec, "text", "").strip("`")
    stage = (outcome if isinstance(outcome, Single) else linear(outcome)).stage

    def calibrate(seen: StageData) -> Plan:
        eta, known = Predictor.of(seen), ~np.isnan(seen["y"])
        if known.sum() <= len(eta.names):
            raise InputError(f"{known.sum()} validation rows are too few for the calibration.")
        model = Model(lambda beta, row: row.known * (row.y - eta(beta, row)) ** 2 / 2, "loss")
        start = least_squares(seen["x"][known], seen["y"][known])
        columns = {"y": np.nan_to_num(seen["y"]), "known": known * 1.0}
        note = f"The calibration rests on {known.sum():,} validation rows."
        return eta.plan(model, "", start, columns=columns, has_one_root=True).with_note(note)

    def substitute(seen: StageData) -> Plan:
        reader = seen.readers["x"]
        if not reader.reads(exposure):
            raise InputError("The calibration's response must be a column that the outcome names.")
        observed = reader.columns[exposure]
        assert isinstance(observed, np.ndarray)
        low, high = float(np.nanmin(observed)), float(np.nanmax(observed))
        first, last, inner = (reader.at({exposure: v}) for v in (low, high, 0.7 * low + 0.3 * high))
        room = _LINEARITY * np.abs(last).max(0)
        if not np.allclose(inner, 0.7 * first + 0.3 * last, _LINEARITY, room):
            raise InputError(f"Regression calibration needs terms that are linear in {exposure}.")
        slope, plan = (last - first) / (high - low or 1.0), stage.plan(seen)

        def function(params: PyTree, row: ModelRow) -> PyTree:
            expected = row.earlier.predict("calibration")
            return plan.model(params, row.replacing(x=row.x_base + expected * row.x_slope))

        columns = {"x": reader.at({}), "x_base": first - low * slope, "x_slope": slope}
        model = replace(plan.model, function=function)
        own = replace(plan, model=model, columns={**plan.columns, **columns})
        note = "The outcome model is not linear, so the correction leaves some bias."
        return own if plan.title in ("linear regression", "Gaussian") else own.with_note(note)

    if "x" not in stage.inputs:
        raise InputError("The outcome model must be a regression.")
    terms, inputs["x"] = apart(stage.inputs["x"], inputs["x"])
    imputed = {**stage.inputs, "x": replace(terms, imputed=exposure, keeps=inputs["y"].spec)}
    stages = {
        "calibration": Stage(inputs, calibrate),
        "outcome": replace(stage, inputs=imputed, plan=substitute, is_decisive=True),
    }
    return Stack(stages, "regression calibration", "outcome")
