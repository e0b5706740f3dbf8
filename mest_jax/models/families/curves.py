"""Non-linear least squares, and dose-response curves."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import jaxprs
from mest_jax.engine.graphs.graph import digest
from mest_jax.engine.tracing.fresh import fresh_trace
from mest_jax.errors import InputError, rows_named
from mest_jax.models.formulas.inputs import Formula, sides
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.starting_values import START_ROWS, varying
from mest_jax.models.stages.plan import Plan, Quantity, Stage, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import Model
from mest_jax.types import Function, PyTree


def nonlinear(curve: Function, formula: Formula = None, *, start: PyTree) -> Single:
    """Least squares for `E y = curve(params, x)`.

    Args:
        curve: Written with jax.numpy. x is the design row without the formula's intercept: a
            number if that leaves one column, and otherwise a vector.
        formula: As for `linear`.
        start: The parameters' start values, such as a dict by name.
    """
    if not callable(curve):
        raise InputError('The order is mx.models.nonlinear(curve, "y ~ x", start=...).')
    return Single(Stage(sides(formula), lambda seen: _plan(seen, _unchanging(curve), start)))


def _unchanging(curve: Function) -> Function:
    """Predictions run the curve again, when a global that it reads may no longer be the fit's."""
    fitted: list[bytes] = []

    def checked(params: PyTree, x: jax.Array) -> PyTree:
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(jnp.shape(a), float), (params, x))
        with fresh_trace(partial(jaxprs.trace_with_shapes, curve, *shapes)) as (graph, _):
            literals = (v.value for op in graph.all_ops for v in op.inputs if v.is_literal)
            numbers = digest([*literals, *graph.consts, *graph.nested_constants()])
        if not fitted:
            fitted.append(numbers)
        if numbers != fitted[0]:
            raise InputError(
                "A variable in the curve has changed since the fit. Restore it, or fit again."
            )
        return curve(params, x)

    return checked


def emax(formula: Formula = None) -> Single:
    """The dose-response curve `e0 + emax * dose / (ed50 + dose)`, from "response ~ dose"."""

    def curve(params: PyTree, dose: jax.Array) -> jax.Array:
        return params["e0"] + params["emax"] * dose / (params["ed50"] + dose)

    return _dose_response(formula, curve, "Emax curve", ["ed50"], [1.0])


def log_logistic(formula: Formula = None) -> Single:
    """The four-parameter curve `e0 + emax / (1 + (ed50 / dose)^hill)`, from "response ~ dose".

    `e0` is the response at dose zero, and `emax` is negative for a falling curve.
    """

    def curve(params: PyTree, dose: jax.Array) -> jax.Array:
        distance = jnp.log(jnp.where(dose > 0, dose, 1.0)) - jnp.log(params["ed50"])
        share = jnp.where(dose > 0, jax.nn.sigmoid(params["hill"] * distance), 0.0)
        return params["e0"] + params["emax"] * share

    hills = [0.5, 1.0, 2.0, 4.0]
    return _dose_response(formula, curve, "log-logistic curve", ["ed50", "hill"], hills)


def _dose_response(
    formula: Formula, curve: Function, title: str, positive: list[str], hills: list[float]
) -> Single:
    def guarded(params: PyTree, dose: jax.Array) -> jax.Array:
        """NaN for a new dose at which the curve means nothing."""
        return curve(params, dose) + jnp.where(dose < 0, jnp.nan, 0.0)

    def plan(seen: StageData) -> Plan:
        start = dict(zip(["e0", "emax", *positive], _sigmoid_start(seen, hills), strict=False))
        bounds = dict.fromkeys(positive, (0, None))
        return replace(_plan(seen, guarded, start), title=title, bounds=bounds)

    return Single(Stage(sides(formula), plan))


def _plan(seen: StageData, curve: Function, start: PyTree) -> Plan:
    first = _first_column(seen)

    def mean(params: PyTree, row: ModelRow) -> jax.Array:
        return curve(params, row.x[first] if len(row.x) == first + 1 else row.x[first:])

    model = Model(lambda params, row: (row.y - mean(params, row)) ** 2 / 2, "loss")
    quantities = {"mean": Quantity(mean, is_users=True)}
    return Plan(model, start, "non-linear regression", quantities=quantities)


def _first_column(seen: StageData) -> int:
    return int(seen.names("x")[0] == "Intercept")


def _sigmoid_start(seen: StageData, hills: Iterable[float]) -> tuple[float, float, float, float]:
    """The best of a grid of ed50 and hill; for each, the other two are linear."""
    doses = seen["x"][:, _first_column(seen) :]
    if doses.shape[1] != 1 or not varying(doses)[0]:
        raise InputError('A dose-response curve takes one dose that varies: "response ~ dose".')
    if (is_negative := doses[:, 0] < 0).any():
        at_fault = rows_named(seen.sample.positions[is_negative])
        raise InputError(f"The dose is negative in {at_fault}. Pass the dose, and not its log.")
    # At random, because doses often repeat with a period.
    chosen = np.random.default_rng(0).choice(len(doses), min(len(doses), START_ROWS), False)
    dose, y, positive = doses[chosen, 0], seen["y"][chosen], doses[doses > 0]
    candidates = []
    for ed50 in np.geomspace(positive.min() / 2, positive.max() * 2, 25):
        for hill in hills:
            share = 1 / (1 + (ed50 / dose) ** hill)
            centred = share - share.mean()
            rise = centred @ y / (centred @ centred or 1.0)
            explained, base = rise * (centred @ y), y.mean() - rise * share.mean()
            candidates.append((explained, base, rise, ed50, hill))
    return max(candidates)[1:]
