"""The mean over rows of a function of the parameters, as one more estimating equation.

Stacking `g(params, row) - mean` on the model's equations carries both the parameters' and the
rows' sampling variance into every covariance, the bootstrap and the jackknife.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mest_jax.engine import compose, faults, kernels
from mest_jax.engine.program import trace
from mest_jax.engine.rows import Rows
from mest_jax.errors import InputError
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.data import read_data
from mest_jax.problem.function import RowFunction
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import Layout
from mest_jax.problem.sample import columns_for


def stack_average(
    fitted: Fitted, g: Callable[[Any, Any], Any], data: Any, names: Any
) -> tuple[Fitted, Layout]:
    """The stacked fit, whose last parameters are the means, and their layout."""
    rows, sample, solution = fitted.rows_as_written, fitted.sample, fitted.solution
    if solution.on_bound.any() or solution.not_normal.any():
        raise InputError("An average needs every parameter to be asymptotically normal.")
    source = fitted.data.with_columns(rows.columns) if data is None else read_data(data)
    function = RowFunction(Model(g, "values"), fitted.visible_layout, source)
    traced = trace(function)
    layout = function.output_layout(names)
    columns = columns_for(source, traced.dtypes, None if data is None else sample)
    own = Rows(traced.program, traced.consts, columns, sample, rows.device)
    theta = fitted.theta[: fitted.visible_layout.size]
    faults.check_indexing(own, theta)
    faults.check_finite(own, theta)
    means = own.sum(kernels.score, theta)

    program = rows.program.derived(compose.with_means, traced.program)
    consts, both = [*rows.consts, *traced.consts], [*rows.columns, *columns]
    parameters = fitted.parameters.extended(fitted.theta, means, "mean")
    equations = replace(fitted, kind="equations")
    return equations.refit(parameters, Rows(program, consts, both, sample, rows.device)), layout
