"""The delta method for a function of each of many rows, without their joint covariance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mest_jax.engine import faults, kernels
from mest_jax.engine.program import trace
from mest_jax.engine.rows import Rows
from mest_jax.inference.covariance import Covariance
from mest_jax.inference.estimates import Target, estimates
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.data import Data
from mest_jax.problem.function import RowFunction
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import Layout
from mest_jax.problem.sample import Sample
from mest_jax.problem.tree import flatten
from mest_jax.solvers.solution import is_real_change

_BLOCK = 128
_LAYOUT = Layout(flatten(np.zeros(_BLOCK), "row"), [(_BLOCK,)])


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
        found = rows.map(kernels.row_combination, theta, unit)
        for start in range(0, sample.n_rows, _BLOCK):
            span = slice(start, start + _BLOCK)
            other = None if elsewhere is None else elsewhere[span, k]
            target = _target(fitted, found[span, 0], found[span, 1:], other)
            block = estimates(fitted, target, covariance)
            parts = target.estimate, block.se, block.df, target.unidentified
            for whole, part in zip(result, parts, strict=True):
                whole[sample.positions[span], k] = part
    return result


def _target(
    fitted: Fitted, values: np.ndarray, slopes: np.ndarray, elsewhere: np.ndarray | None
) -> Target:
    """`elsewhere` holds the values at another solution, if the fit is singular."""
    solution = fitted.solution
    slopes = np.pad(slopes, ((0, 0), (0, len(solution.estimate) - slopes.shape[1])))
    right, unidentified = slopes @ solution.right, np.zeros(len(values), bool)
    if (ridge := solution.ridge) is not None and elsewhere is not None:
        tangents = ridge.directions * ridge.moves()
        unidentified = (np.abs(slopes @ tangents) > 1e-6 * np.abs(slopes) @ np.abs(tangents)).any(1)
        unidentified |= is_real_change(elsewhere - values, values, right, solution.meat)
    on_bound, not_normal = (slopes[:, m].any(1) for m in (solution.on_bound, solution.not_normal))
    constant = ~slopes[:, fitted.parameters.free].any(1)
    masks: tuple[Any, Any, Any, Any] = unidentified, on_bound, not_normal, constant
    return Target(_LAYOUT, values, right, *masks, solution.roughness)
