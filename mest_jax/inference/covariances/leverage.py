"""Leverage for any model.

In the solution's frame the Jacobian is the identity, and M is one row's or cluster's share of it.
Its score s becomes `(I - M)^(-1/2) s` in HC2 and CR2, and `(I - M)^-1 s` in HC3 and CR3. For least
squares these are the textbook corrections. `damping` keeps them stable where shares cancel.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.segments import Segments
from mest_jax.engine.structure import linear_predictors
from mest_jax.engine.tile import Tile
from mest_jax.errors import InputError
from mest_jax.inference import procedure
from mest_jax.inference.covariances import damping
from mest_jax.inference.covariances.satterthwaite import ClusterShares
from mest_jax.inference.fitted import Fitted
from mest_jax.solvers.linalg import TINY

_MANY_ROWS = 10_000
# Too few for the series to settle if an eigenvalue is beyond 1/2, and so may need damping.
_MAX_TERMS = 36
_FEW_UNITS = 32
_BLOCK_ENTRIES = 2**22
_MAX_CLUSTER_ENTRIES = 2**28
_NEGLIGIBLE_SQUARES = 1e-26  # Of a term's entries, at which the series ends.
_LEVERAGE_ONE = 1e-7  # An eigenvalue of I - M up to this is zero.
# Shares: of a direction that must reach the fit's frame, and of asymmetry that is rounding error.
_LEAST_CARRIED, _SYMMETRY_TOL = 1e-6, 1e-6


class Adjusted(NamedTuple):
    """Attributes are in the solution's frame.

    Attributes:
        totals: Each unit's adjusted score, as a row.
        leverage_one: Directions, as rows, that rest on one unit alone, which hides their variance.
        sole_units: The unit for each of those.
        shares: What Satterthwaite's degrees of freedom need; None without clusters.
    """

    totals: np.ndarray
    leverage_one: np.ndarray
    sole_units: np.ndarray
    shares: ClusterShares | None = None


def adjusted(fitted: Fitted, clusters: np.ndarray | None, power: float) -> Adjusted:
    """Scores times `(I - M)^-power`, for clusters with these codes or for single observations."""
    if procedure.applies(fitted):
        stacked, carrying = procedure.with_change_of_frame(fitted, clusters)
        return _carried(adjusted(stacked, clusters, power), carrying)
    solution, size = fitted.solution, len(fitted.solution.left)
    rows, curved = (r.clustered_by(clusters) for r in (fitted.rows, fitted.curved_rows))
    frame = fitted.theta, solution.left, solution.right
    others = partial(_absolute_shares, curved, *frame)
    if clusters is not None:
        totals, shares = _cluster_sums(curved, *frame)
        adjustments, leverage_one, sole = _powers(shares, power, np.arange(len(shares)), others)
        if totals is None or solution.nonsmooth is not None:
            totals = rows.unit_sums(kernels.row_projected_scores, *frame[:2])
        own = ClusterShares(shares, adjustments, _working_variance(fitted), np.eye(size))
        return Adjusted(np.matvec(adjustments, totals), leverage_one, sole, own)

    if solution.nonsmooth is None:
        totals = rows.unit_sums(linear_predictors.row_leveraged_scores, *frame, power)
    else:
        totals = np.full((fitted.sample.n_rows, size), np.nan)
    pending = np.flatnonzero(~np.isfinite(totals.sum(1)))
    if len(pending):
        totals[pending] = rows.unit_sums(kernels.row_projected_scores, *frame[:2])[pending]
    directions, soles = [np.zeros((0, size))], [pending[:0]]
    for block in np.array_split(pending, len(pending) * size**2 // _BLOCK_ENTRIES + 1):
        if len(block):
            shares = curved.unit_table(kernels.row_jacobians, block, size**2, *frame)
            adjustments, leverage_one, sole = _powers(shares, power, block, others)
            totals[block] = np.matvec(adjustments, totals[block])
            directions.append(leverage_one)
            soles.append(sole)
    return Adjusted(totals, np.vstack(directions), np.concatenate(soles))


def meat_of_many_rows(fitted: Fitted, power: float) -> np.ndarray | None:
    """The adjusted scores' outer products, without a table of them; None if some row needs more."""
    solution = fitted.solution
    if solution.nonsmooth is not None or fitted.sample.n_rows < _MANY_ROWS:
        return None
    if procedure.applies(fitted):
        stacked, carrying = procedure.with_change_of_frame(fitted, None)
        inner = meat_of_many_rows(stacked, power)
        return None if inner is None else carrying @ inner @ carrying.T
    meat = fitted.rows.sum(_adjusted_meat, fitted.theta, solution.left, solution.right, power)
    return meat if np.isfinite(meat).all() else None


def _carried(inner: Adjusted, carrying: np.ndarray) -> Adjusted:
    """A multiplier may rest on one unit, as that of a lone instrument does, at no cost."""
    carried, least = inner.leverage_one @ carrying.T, _LEAST_CARRIED * np.linalg.norm(carrying, 2)
    matters = np.linalg.norm(carried, axis=1) > least * np.linalg.norm(inner.leverage_one, axis=1)
    shares = inner.shares and inner.shares._replace(carrying=carrying)
    return Adjusted(inner.totals @ carrying.T, carried[matters], inner.sole_units[matters], shares)


def _adjusted_meat(tile: Tile, *arguments: jax.Array) -> jax.Array:
    return tile.meat(linear_predictors.row_leveraged_scores(tile, *arguments))


def cluster_shares(
    rows: Rows, theta: np.ndarray, left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """M for each cluster."""
    return _cluster_sums(rows, theta, left, right)[1]


def _cluster_sums(
    rows: Rows, theta: np.ndarray, left: np.ndarray, right: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray]:
    """Each cluster's score, if the same pass gives it, and its M."""
    if rows.sample.n_units * len(left) ** 2 > _MAX_CLUSTER_ENTRIES:
        raise InputError(
            f"This needs a matrix for each of {rows.sample.n_units:,} clusters; the limit is "
            f"{_MAX_CLUSTER_ENTRIES:,} for clusters times parameters squared."
        )
    if (clusters := Segments.of_clusters(rows, is_kept=False)) is not None:
        return clusters.sum_batch(kernels.score_and_jacobian, shared=(theta, left, right))
    return None, rows.unit_table(kernels.row_jacobians, None, len(left) ** 2, theta, left, right)


def _working_variance(fitted: Fitted) -> np.ndarray:
    """The Jacobian, if it is symmetric as a gradient's is; and otherwise the meat."""
    left, right = fitted.solution.left, fitted.solution.right
    if fitted.kind != "equations":
        return np.eye(len(left))
    scale = np.linalg.norm(right, axis=1, keepdims=True) + TINY * ~right.any(1, keepdims=True)
    jacobian = np.linalg.lstsq(right / scale, right.any(1, keepdims=True) * left.T / scale)[0]
    root = np.sqrt(np.abs(np.diag(jacobian)))
    is_symmetric = (np.abs(jacobian - jacobian.T) <= _SYMMETRY_TOL * np.outer(root, root)).all()
    is_definite = abs(np.sign(np.linalg.eigvalsh(jacobian)).sum()) == len(left)
    return jacobian if is_symmetric and is_definite else fitted.solution.meat


def _absolute_shares(
    rows: Rows,
    theta: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    unit: int,
    mode: damping.Mode,
) -> float:
    """The sum, over the observations outside a unit, of the size of their share in a subspace."""
    sizes = rows.unit_sums(_row_share, theta, mode.left @ left, right @ mode.right)
    repeats = rows.sample.counts if rows.sample.clusters is None else None
    return float((sizes.sum() if repeats is None else sizes @ repeats) - sizes[unit])


def _row_share(tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.abs(jnp.trace(kernels.row_jacobians(tile, theta, left, right))) / len(left)


def _powers(
    shares: np.ndarray, power: float, units: np.ndarray, others: Callable[..., float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`(I - M)^-power` for each M, zero along any direction that it fills; those, and whose."""
    size = shares.shape[-1]
    term, result = power * shares, np.eye(size) + power * shares
    active = np.arange(len(shares))
    for k in range(1, _MAX_TERMS):
        keep = ~(np.einsum("gij,gij->g", term, term) <= _NEGLIGIBLE_SQUARES)
        active, term = (active, term) if keep.all() else (active[keep], term[keep])
        if not len(active):
            break
        term = term @ shares[active] * ((power + k) / (k + 1))
        result[active] += term
    leverage_one, few = [np.zeros((0, size))], active[:_FEW_UNITS]
    for g in active:
        share = damping.damped(shares[g], shares[few[few != g]], partial(others, units[g]))
        result[g], filled = _power_by_factoring(np.eye(size) - share, power)
        leverage_one.append(filled)
    counts = np.array([len(filled) for filled in leverage_one[1:]], int)
    return result, np.vstack(leverage_one), np.repeat(units[active], counts)


def _power_by_factoring(rest: np.ndarray, power: float) -> tuple[np.ndarray, np.ndarray]:
    from scipy.linalg import fractional_matrix_power

    kept, filled = damping.split(rest, lambda value: value.real > _LEVERAGE_ONE)
    inner = fractional_matrix_power(kept.value, -power).real if len(kept.value) else kept.value
    return kept.right @ inner @ kept.left, filled.right.T
