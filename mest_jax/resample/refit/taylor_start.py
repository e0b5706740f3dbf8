"""Where each replicate's solution lies, predicted from derivatives at the estimate.

In the solution's frame, a replicate's score g and Jacobian H are linear in its counts, so one
matrix product gives them for a whole batch. With the sample's second derivatives T, the root
of `g + H z + T[z, z] / 2` is within O(1/n) standard errors of the replicate's own.

H also shows which replicates are singular. With many parameters it is too costly for all
units, and is kept only for those of high leverage: a direction that rests on others has at
least twenty of them, and a replicate misses them all with probability below 1e-8. That does not
hold if units are dropped in runs, so those schemes have the whole table or no fast path.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs.lapack import one_matrix_at_a_time
from mest_jax.engine.structure import linear_predictors
from mest_jax.inference.fitted import Fitted
from mest_jax.resample.scheme import Scheme
from mest_jax.runtime.scope import OVER_ROWS
from mest_jax.solvers.loop import all_finite
from mest_jax.solvers.methods import broyden
from mest_jax.types import Array

_HIGH_LEVERAGE = 1 / 20
_MAX_TABLE_ENTRIES = 2**24
# About what two more gradient passes cost, in table entries for each row.
_WORTHWHILE_ENTRIES_PER_ROW = 320
_MAX_THIRD_ORDER_SIZE = 32
# A replicate with a tenth of the sample's curvature is left to the safeguarded solver.
_MAX_INVERSE = 10.0
_BLOCK = 512


class TaylorTable(NamedTuple):
    """`counts[:, units] @ table - offset` holds g, then the entries of H minus the identity.

    Attributes:
        units: The units in the table, or None for all of them. Then it also holds scores.
        entry: Which of the table's Jacobian columns gives each entry of H.
    """

    units: Array | None
    table: Array
    offset: Array
    entry: Array
    second_derivatives: Array | None


def build(fitted: Fitted, scheme: Scheme, dtype: np.dtype) -> TaylorTable | None:
    """None if even the units of high leverage are too many to tabulate."""
    rows, solution, sample = scheme.rows, fitted.solution, scheme.rows.sample
    arguments = fitted.theta, solution.left, solution.right
    size = len(solution.left)
    entry = np.arange(size**2).reshape(size, size)
    if rows.program.is_objective:
        entry = linear_predictors.triangle(size)
    kept = np.unique(entry, return_index=True)[1]
    limit = _MAX_TABLE_ENTRIES * (1 if rows.device.platform == "cpu" else 4)
    budget = limit if scheme.drops_runs else min(limit, _WORTHWHILE_ENTRIES_PER_ROW * sample.n_rows)

    units = None
    if sample.n_units * len(kept) > budget:
        if scheme.drops_runs:
            return None
        units = np.flatnonzero(rows.unit_sums(kernels.row_leverages, *arguments) > _HIGH_LEVERAGE)
        if len(units) * len(kept) > 2 * _MAX_TABLE_ENTRIES:
            return None
    table = rows.unit_table(kernels.row_expansions, units, size**2, *arguments, kept)
    expected = scheme.expected if units is None else scheme.expected[units]
    offset = expected @ table
    second = None
    if units is None:
        offset[:size] = 0
        table, second = scheme.padded(table), second_derivatives(fitted)
    return rows.put(TaylorTable(units, table.astype(dtype, copy=False), offset, entry, second))


def second_derivatives(fitted: Fitted) -> np.ndarray | None:
    """T; None if the parameters are too many for it to pay."""
    theta, left, right = fitted.theta, fitted.solution.left, fitted.solution.right
    if len(left) > _MAX_THIRD_ORDER_SIZE:
        return None
    return fitted.rows.sum(linear_predictors.jacobian_derivatives, theta, left, right, right.T)


@partial(jax.jit, static_argnums=0, compiler_options=OVER_ROWS)
def predict(
    is_objective: bool, taylor: TaylorTable, chart: broyden.Chart, unit_counts: jax.Array
) -> broyden.State:
    """Start states for a batch of replicates."""
    size = len(taylor.entry)
    if taylor.units is not None and not len(taylor.units):
        first = broyden.init(chart, jnp.zeros(size), jnp.eye(size), jnp.full(size, jnp.nan))
        return jax.vmap(lambda _: first)(unit_counts)
    counts = unit_counts if taylor.units is None else unit_counts[:, taylor.units]

    sums = product(counts, taylor.table) - taylor.offset
    scores = sums[:, :size] if taylor.units is None else None
    jacobians = jnp.eye(size) + sums[:, size:][:, taylor.entry]
    return _starts(is_objective, taylor.second_derivatives, chart, scores, jacobians)


def _starts(
    is_objective: bool,
    second: Array | None,
    chart: broyden.Chart,
    scores: jax.Array | None,
    jacobians: jax.Array,
) -> broyden.State:
    """Start states from each replicate's H, and from g and T unless they are None."""

    def one(score: jax.Array | None, jacobian: jax.Array) -> broyden.State:
        inverse = jnp.linalg.inv(jacobian)
        usable = jnp.abs(inverse).max() < _MAX_INVERSE
        if is_objective:
            usable &= all_finite(jnp.linalg.cholesky(jacobian))
        if score is None:
            zero = jnp.zeros(len(inverse))
            return broyden.init(chart, zero, inverse, zero * jnp.nan, usable)
        z = -inverse @ score
        if second is None:
            return broyden.init(chart, z, inverse, score, usable)
        change = jnp.tensordot(z, second, 1)
        bent = jnp.linalg.inv(jacobian + change)
        correction = -bent @ (change @ z) / 2
        # Far from the estimate the cubic misleads, and the plain Newton step is safer.
        is_small = (jnp.abs(bent).max() < _MAX_INVERSE) & (correction @ correction < z @ z / 4)
        z, inverse = jnp.where(is_small, z + correction, z), jnp.where(is_small, bent, inverse)
        return broyden.init(chart, z, inverse, jnp.where(is_small, jnp.nan, score), usable)

    return one_matrix_at_a_time(jax.vmap(one))(scores, jacobians)


starts = jax.jit(_starts, static_argnums=0, compiler_options=OVER_ROWS)


def product(counts: jax.Array, table: Array) -> jax.Array:
    """`counts @ table`. A CPU converts the counts to floats in blocks that stay in its cache."""
    block = math.gcd(len(table), _BLOCK)

    def at_once() -> jax.Array:
        return jnp.matmul(counts.astype(table.dtype), table, precision="highest")

    def add_block(k: jax.Array, total: jax.Array) -> jax.Array:
        part = jax.lax.dynamic_slice_in_dim(counts, k * block, block, axis=1).astype(table.dtype)
        return total + part @ jax.lax.dynamic_slice_in_dim(table, k * block, block)

    def in_blocks() -> jax.Array:
        zeros = jnp.zeros((len(counts), table.shape[1]), table.dtype)
        return jax.lax.fori_loop(0, len(table) // block, add_block, zeros)

    if len(table) <= block or block < _BLOCK:
        return at_once()
    return jax.lax.platform_dependent(cpu=in_blocks, default=at_once)
