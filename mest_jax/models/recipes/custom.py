"""The caller's own function, as a stage or fed by a formula."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mest_jax.errors import InputError
from mest_jax.models.formulas import syntax
from mest_jax.models.formulas.inputs import Design, Formula, design, sides
from mest_jax.models.recipes.single import Single
from mest_jax.models.stages.plan import Plan, Quantity, Stage, StageData
from mest_jax.models.stages.row import ModelRow, takes_earlier
from mest_jax.problem.model import Model, as_model
from mest_jax.problem.parameters import read_parameters
from mest_jax.types import PyTree


def formula(
    function: Callable[..., PyTree],
    formula: Formula,
    *,
    extra: dict[str, PyTree] | None = None,
    predict: Callable[[PyTree, ModelRow], PyTree] | None = None,
    **designs: Design,
) -> Single:
    """Feed your own function from a formula, and name its coefficients after the columns.

    In `function(params, row)`, `row.x` is the design row and `row.y` the response; so is
    `x, y = row`. `row["name"]` reads any other column. `params` is the vector of coefficients,
    which starts at zero.

    Args:
        function: A loss, or a function wrapped in `mx.loglik`, `mx.equations` or `mx.moments`.
        formula: Such as "y ~ x * g", or "~ x * g" if there is no response.
        extra: Further parameters with their starts. `params` is then a dict of these and "beta".
            An entry that starts at the name of one of `designs` gets a coefficient for each of
            that design's columns.
        predict: The function `(params, row)` that `res.predict` evaluates by default.
        designs: Further terms by name: `z="z1 + z2"` arrives as `row.z`.

    Example:
        >>> import mest_jax as mx
        >>> model = mx.formula(lambda beta, row: (row.y - row.x @ beta) ** 2, "y ~ x")
        >>> mx.fit(model, data={"x": [0, 1, 2, 3], "y": [1, 2, 4, 9]}).names
        ['Intercept', 'x']
    """
    if isinstance(function, str):
        raise InputError('The order is mx.formula(function, "y ~ x").')
    model, extra = _of_rows(function, lambda row: row), dict(extra or {})
    parts = syntax.split(formula, "~") if isinstance(formula, str) else []
    if len(parts) == 1 or not all(parts[:2]):
        inputs = {"x": design(formula, "The design")}
    else:
        inputs = sides(formula)
    reserved = designs.keys() & {"x", "y", "at", "earlier", "replacing"}
    if reserved := reserved | (extra.keys() & {"beta"}):
        raise InputError(f"The name {reserved.pop()!r} is taken. Choose another.")
    inputs |= {name: design(spec, f"The design {name}") for name, spec in designs.items()}

    def plan(seen: StageData) -> Plan:
        start: PyTree = np.zeros(len(seen.names("x")))
        names = {"beta": seen.names("x")}
        if extra:
            start = {"beta": start, **extra}
        for key, value in extra.items():
            if isinstance(value, str) and value in designs:
                start[key] = np.zeros(len(seen.names(value)))
                names[key] = [f"{key}:{name}" for name in seen.names(value)]
        layout = read_parameters(start, names if extra else names["beta"], None, None).layout
        quantities = {} if predict is None else {"prediction": Quantity(predict, is_users=True)}
        return Plan(model, start, "", list(layout.names), quantities=quantities)

    return Single(Stage(inputs, plan, is_users=True))


def users_stage(function: Callable[..., PyTree], init: PyTree) -> Stage:
    """A stage whose `row` is the one that `mx.fit` would give it."""
    model = _of_rows(function, lambda row: row._reading.own)
    return Stage({}, lambda seen: Plan(model, init, ""), is_users=True)


def _of_rows(function: Callable[..., PyTree], view: Callable[[ModelRow], PyTree]) -> Model:
    """The same function, of a `ModelRow`."""
    model = as_model(function)
    if takes_earlier(model.function):
        return replace(model, function=lambda p, row: model(p, view(row), row.earlier))
    return replace(model, function=lambda params, row: model(params, view(row)))
