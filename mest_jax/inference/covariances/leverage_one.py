"""Directions that rest on one row or cluster, which is fitted exactly and so hides its variance.

In the solution's frame the units' shares M_g of the Jacobian sum to the identity. If only unit g
enters the combination u of the equations, then `u' sum_h c_h M_h = c_g u'` for any numbers c. So
random numbers c show such units as eigenvalues, however the parameters are coded, and the unit's
noise moves the estimate along the right eigenvector.
"""

import numpy as np

from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.structure import group_effects
from mest_jax.engine.tile import outer_sum
from mest_jax.inference.fitted import Fitted, symmetric
from mest_jax.solvers.linalg import exceeds

_NO_VARIANCE = 1e-12  # As a share of the meat's trace.
_MATCH = 1e-4  # Between an eigenvalue and a unit's random number.
_FULL_RANK = 1e-6  # The least squared singular value of a Jacobian that determines every direction.
_TRIAL_ROWS = 256


def leverage_one_directions(fitted: Fitted, meat: np.ndarray) -> np.ndarray | None:
    """As rows, for every way of clustering. `meat` is that of the one way, or of the rows."""
    sample, found = fitted.sample, []
    ways = sample.ways if sample.replicates is None else (sample.replicates.units,)
    has_meat = len(ways) <= 1 and sample.replicates is None
    for units in ways or (None,):
        if (has_meat and _varies_fully(fitted, meat)) or _halves_suffice(fitted, units):
            continue
        if not has_meat:
            rows = fitted.rows.clustered_by(units)
            totals = group_effects.unit_totals(rows, fitted.theta, fitted.solution.left)
            meat = outer_sum(totals.T)
        found.append(_of_single_units(fitted, units, meat))
    return np.vstack(found) if found else None


def _varies_fully(fitted: Fitted, meat: np.ndarray) -> bool:
    least = _NO_VARIANCE * np.trace(meat)
    if not np.isfinite(least):
        return True
    if fitted.moments is None:
        return exceeds(meat, least)
    # GMM's conditions on the parameters never vary.
    return bool(np.linalg.eigvalsh(meat)[fitted.rank] > least)


def _halves_suffice(fitted: Fitted, units: np.ndarray | None) -> bool:
    """Whether a few rows determine every direction, and so do a few from other units."""
    rows, size = fitted.curved_rows, len(fitted.solution.meat)
    n_rows, count = rows.sample.n_rows, 2 * max(_TRIAL_ROWS, 4 * size)
    rng = np.random.default_rng(0)
    chosen = np.arange(n_rows) if n_rows <= count else np.unique(rng.integers(n_rows, size=count))
    is_odd = (chosen if units is None else units[chosen]) % 2 == 1
    for half in (chosen[is_odd], chosen[~is_odd]):
        if not len(half):
            return False
        jacobian = np.nan_to_num(_jacobian(fitted, rows.take(half, rows.shape)))
        if not exceeds(jacobian.T @ jacobian, _FULL_RANK):
            return False
    return True


def _of_single_units(fitted: Fitted, units: np.ndarray | None, meat: np.ndarray) -> np.ndarray:
    rows, rng = fitted.curved_rows, np.random.default_rng(0)
    codes = np.arange(rows.sample.n_rows) if units is None else units
    marks, checks = rng.uniform(1, 2, (2, codes.max() + 1))
    # Directions that many units share then have eigenvalues in the gap, far from any mark.
    marks += 3 * rng.integers(2, size=len(marks))
    marked, checked = (_jacobian(fitted, rows.reweighted(c[codes])) for c in (marks, checks))
    if fitted.kind == "equations":
        values, right = np.linalg.eig(marked)
        left = np.linalg.pinv(right)
    else:
        values, right = np.linalg.eigh(symmetric(marked))
        left = right.T
    order = np.argsort(marks)
    nearest = order[np.searchsorted((marks[order][1:] + marks[order][:-1]) / 2, values.real)]
    misses = values - marks[nearest], np.sum((left @ checked) * right.T, 1) - checks[nearest]
    is_sole = np.abs(misses).max(0) < _MATCH
    lengths = np.linalg.norm(left, axis=1)
    is_sole &= np.abs(np.vecdot(left, left @ meat)) <= _NO_VARIANCE * np.trace(meat) * lengths**2
    if units is None and rows.sample.counts is not None:
        is_sole &= rows.sample.counts[nearest] == 1
    if (fractions := rows.sample.fractions) is not None:
        # A unit that was certain to be drawn has no variance to hide.
        is_sole &= fractions[np.asarray(rows.sample.unit_strata)[nearest]] < 1
    directions = right.T[is_sole]
    return np.vstack([directions.real, directions.imag[directions.imag.any(1)]])


def _jacobian(fitted: Fitted, rows: Rows) -> np.ndarray:
    """That of other rows or weights, in the solution's frame."""
    found = fitted.curved
    factors, moves = found.factors, ~found.factors.pinned
    derivatives = found.system.on(rows).second_order(found.theta, factors.left, factors.right)
    root = np.sqrt(factors.curvature[moves])
    return derivatives.jacobian[np.ix_(moves, moves)] / np.outer(root, root)
