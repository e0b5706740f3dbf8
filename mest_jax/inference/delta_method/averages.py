"""The mean over rows of a function of the parameters, as one more estimating equation.

Stacking `g(params, row) - mean` on the model's equations carries both the parameters' and the
rows' sampling variance into every covariance, the bootstrap and the jackknife.
"""

from dataclasses import replace

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows import checks
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tracing import closures, compose
from mest_jax.engine.tracing.program import trace
from mest_jax.engine.tracing.row_function import RowFunction
from mest_jax.errors import InputError
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.data import Ready, read_data
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import Layout
from mest_jax.problem.read_design import columns_for
from mest_jax.types import Dataset, Function, Names


def stack_average(
    fitted: Fitted, g: Function, data: Dataset | None, names: Names | None
) -> tuple[Fitted, Layout]:
    """The stacked fit, whose last parameters are the means, and their layout."""
    rows, sample, solution = fitted.rows_as_written, fitted.sample, fitted.solution
    if solution.on_bound.any() or solution.not_normal.any():
        raise InputError("An average needs every parameter to be asymptotically normal.")
    own = fitted.data.with_columns(rows.columns)
    source = own if data is None else read_data(data)
    if data is not None and not isinstance(data, Ready):  # A ready-made model checks its own.
        fitted.origin.check(data, own, sample)
    function = RowFunction(Model(g, "values"), fitted.visible_layout, source)
    traced = trace(function)
    closures.check_has_one_sample(traced)
    layout = function.output_layout(names)
    columns = columns_for(source, traced.dtypes, None if data is None else sample)
    program = rows.program.derived(compose.with_means, traced.program)
    consts, both = [*rows.consts, *traced.consts], [*rows.columns, *columns]
    stacked, count = Rows(program, consts, both, sample, (rows.device,)), len(fitted.theta)
    at_zero = np.r_[fitted.theta, np.zeros(layout.size)]
    means = stacked.sum(kernels.score, at_zero)[count:]
    if not np.isfinite(means).all():
        checks.check_indexing(stacked, at_zero)
        checks.check_finite(stacked, at_zero)
    parameters = fitted.parameters.extended(fitted.theta, means, "mean")
    equations = replace(fitted, kind="equations", averaged=traced.program)
    return equations.refit(parameters, stacked), layout
