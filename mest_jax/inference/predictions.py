"""The delta method for a function of each of many rows, without their joint covariance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mest_jax.engine import faults, kernels
from mest_jax.engine.program import trace
from mest_jax.engine.rows import Rows
from mest_jax.inference.covariance import Covariance
from mest_jax.inference.estimates import linearised, untrusted
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.data import Data
from mest_jax.problem.function import RowFunction
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import Layout
from mest_jax.problem.sample import Sample, may_have_gaps
from mest_jax.problem.tree import flatten

_BLOCK = 4096
_UNNAMED = Layout(flatten(0.0, "row"), [()])


class Pointwise(NamedTuple):
    """Arrays of rows by outputs. All are NaN in rows with a missing input."""

    values: np.ndarray
    se: np.ndarray
    df: np.ndarray
    unidentified: np.ndarray


def pointwise(
    fitted: Fitted, covariance: Covariance, g: Callable[[Any, Any], Any], data: Data
) -> Pointwise:
    """`g(params, row)` for each row of `data`, with its standard error."""
    traced = trace(RowFunction(Model(g, "values"), fitted.visible_layout, data))
    columns = [data.column(key) for key in traced.dtypes]
    complete = np.ones(data.n_rows, bool)
    for column in columns:
        if may_have_gaps(column):
            complete &= ~np.isnan(column).reshape(data.n_rows, -1).any(1)
    shape = data.n_rows, traced.program.outputs
    values, se, df = np.full((3, *shape), np.nan)
    result = Pointwise(values, se, df, np.zeros(shape, bool))
    if not complete.any():
        return result
    sample = Sample(np.flatnonzero(complete))
    columns = columns if complete.all() else [column[complete] for column in columns]
    rows = Rows(traced.program, traced.consts, columns, sample, fitted.rows.device)
    size, ridge = fitted.visible_layout.size, fitted.solution.ridge
    theta = fitted.solution.estimate[:size]
    faults.check_indexing(rows, theta)
    elsewhere = None if ridge is None else rows.map(kernels.row_outputs, ridge.witness[:size])
    for k, unit in enumerate(np.eye(shape[1])):
        found = rows.by_column(kernels.row_combination, theta, unit)
        for start in range(0, sample.n_rows, _BLOCK):
            span = slice(start, start + _BLOCK)
            slopes = np.pad(found[1:, span], ((0, len(fitted.theta) - size), (0, 0))).T
            other = None if elsewhere is None else elsewhere[span, k]
            target = linearised(fitted, _UNNAMED, found[0, span], slopes, other)
            variances = np.vecdot(target.right @ covariance.meat, target.right)
            unknown = np.logical_or(*untrusted(fitted, target, covariance, variances))
            errors = np.sqrt(np.where(unknown | target.irregular, np.nan, variances))
            parts = target.estimate, errors, covariance.df_of(target.right), target.unidentified
            for whole, part in zip(result, parts, strict=True):
                whole[sample.positions[span], k] = part
    return result
