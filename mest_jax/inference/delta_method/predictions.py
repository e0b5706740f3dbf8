"""The delta method for a function of each of many rows, without their joint covariance."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mest_jax.engine import kernels
from mest_jax.engine.rows import checks
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing.program import trace
from mest_jax.engine.tracing.row_function import RowFunction
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.delta_method import linearity
from mest_jax.inference.delta_method.estimates import all_parameters, linearised, untrusted
from mest_jax.inference.linearised import Linearised
from mest_jax.problem.data import Data
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import Layout
from mest_jax.problem.pytrees import flatten
from mest_jax.problem.read_design import may_have_gaps
from mest_jax.problem.sample import Sample
from mest_jax.types import Function

_BLOCK = 4096
_EIGENVALUE_MARGIN = 1e-8  # The least variance is understated by this share of the largest.
_UNNAMED = Layout(flatten(0.0, "row"), [()])


class Pointwise(NamedTuple):
    """Arrays of rows by outputs, of which `df` may be one number for all.

    Values and standard errors are NaN in rows with a missing input.
    """

    values: np.ndarray
    se: np.ndarray
    df: float | np.ndarray
    unidentified: np.ndarray


def pointwise(
    fit: Linearised,
    covariance: Covariance,
    g: Function,
    data: Data,
    device: jax.Device,
    is_users: bool = False,
) -> Pointwise:
    """`g(params, row)` for each row of `data`, with its standard error.

    That is 0 where g does not depend on the parameters. An infinite value counts as such: it is a
    link's for a quantity at the end of its range, such as the mean count of no exposure.
    If g `is_users`, it is NaN where a kink, a jump or a derivative rule makes the slope mislead.
    """
    traced = trace(RowFunction(Model(g, "values"), fit.visible_layout, data))
    columns = [data.column(key) for key in traced.dtypes]
    complete = np.ones(data.n_rows, bool)
    for column in filter(may_have_gaps, columns):
        complete &= ~np.isnan(column).reshape(data.n_rows, -1).any(1)
    sample = Sample(np.flatnonzero(complete))
    found = _blank((0, traced.program.outputs))
    if sample.n_rows:
        select = None if complete.all() else sample.positions
        rows = Rows(traced.program, traced.consts, columns, sample, (device,), None, select)
        theta = fit.estimate[: fit.visible_layout.size]
        checks.check_indexing(rows, theta)
        if (root := _trusted_root(fit, covariance)) is None:
            found = _judged_by_row(fit, covariance, rows, theta)
        else:
            values, se = rows.by_column(_row_values_and_errors, theta, root[: len(theta)].T)
            found = Pointwise(values.T, se.T, covariance.df, np.zeros(se.T.shape, bool))
        if is_users:
            is_off = linearity.misjudged_rows(fit, covariance.meat, rows, found.se)
            found = found._replace(se=np.where(is_off, np.nan, found.se))
    if complete.all():
        return found
    result = _blank((data.n_rows, traced.program.outputs))
    _fill(result, complete, *found)
    return result if np.ndim(found.df) else result._replace(df=found.df)


def _trusted_root(fit: Linearised, covariance: Covariance) -> np.ndarray | None:
    """R with `R R'` the covariance, if normal theory holds alike for every smooth function."""
    every, meat = all_parameters(fit), covariance.meat
    has_leverage_one = covariance.leverage_one is not None and len(covariance.leverage_one) > 0
    is_uneven = has_leverage_one or np.ndim(covariance.df_of(every.right[:0]))
    if is_uneven or fit.flat_set is not None or every.irregular.any():
        return None
    if not (meat.size and np.isfinite(meat).all()):
        return None
    variances, axes = np.linalg.eigh(meat)
    # No direction of length 1 has less variance than the least, or more rounding error than this.
    first = every.part(slice(1), _UNNAMED)
    worst = replace(first, right=np.ones((1, len(meat))), constant=np.zeros(1, bool))
    if untrusted(fit, worst, covariance, variances[:1] - _EIGENVALUE_MARGIN * variances[-1])[
        0
    ].any():
        return None
    return every.right @ (axes * np.sqrt(variances))


def _row_values_and_errors(tile: Tile, theta: jax.Array, directions: jax.Array) -> jax.Array:
    slopes = tile.derivatives(tile.outputs, theta, directions)
    values = tile.outputs(theta)
    return jnp.stack([values, jnp.where(jnp.isinf(values), 0, jnp.sqrt(jnp.sum(slopes**2, 0)))])


def _judged_by_row(
    fit: Linearised, covariance: Covariance, rows: Rows, theta: np.ndarray
) -> Pointwise:
    """From each row's gradient, which shows whether it touches what is irregular."""
    size, flat_set = len(theta), fit.flat_set
    result = _blank((rows.sample.n_rows, rows.program.outputs))
    elsewhere = None if flat_set is None else rows.map(kernels.row_outputs, flat_set.witness[:size])
    for k, unit in enumerate(np.eye(rows.program.outputs)):
        found = rows.by_column(kernels.row_combination, theta, unit)
        for start in range(0, rows.sample.n_rows, _BLOCK):
            span = slice(start, start + _BLOCK)
            slopes = np.pad(found[1:, span], ((0, len(fit.estimate) - size), (0, 0))).T
            values, other = found[0, span], None if elsewhere is None else elsewhere[span, k]
            slopes[np.isinf(values)] = 0.0
            with np.errstate(invalid="ignore"):
                target = linearised(fit, _UNNAMED, values, slopes, other)
            variances = np.vecdot(target.right @ covariance.meat, target.right)
            unknown = np.logical_or(*untrusted(fit, target, covariance, variances))
            errors = np.sqrt(np.where(unknown | target.irregular, np.nan, variances))
            errors[target.constant & ~target.irregular & ~np.isnan(values)] = 0.0
            df = covariance.df_of(target.right)
            _fill(result, (span, k), target.estimate, errors, df, target.unidentified)
    return result


def _fill(result: Pointwise, at: np.ndarray | tuple[slice, int], *parts: ArrayLike) -> None:
    for table, part in zip(result, parts, strict=True):
        np.asarray(table)[at] = part


def _blank(shape: tuple[int, int]) -> Pointwise:
    values, se = np.full((2, *shape), np.nan)
    return Pointwise(values, se, np.full(shape, np.inf), np.zeros(shape, bool))
