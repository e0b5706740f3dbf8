"""The fast path for kinks: an interior-point method on the problem's linearisation.

Near a point, with one entry i for each row and surface, the equations are

    g + J z + sum_i c_i D_i s_i = 0,   s_i = 1 if u_i + a_i'z > 0, and 0 if it is negative,

which is exact for a piecewise-linear or piecewise-quadratic loss. Mehrotra's predictor-corrector
method solves this in about twenty steps. It stops on the central path at the finest level of
smoothing, where the smoothed true function can verify the result in one evaluation.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs.lapack import one_matrix_at_a_time
from mest_jax.engine.nonsmooth import kinks
from mest_jax.engine.rows.passes import Simulated
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.store import rounded_up
from mest_jax.runtime.perturb import irregular_pattern
from mest_jax.runtime.settings import Route
from mest_jax.solvers import loop
from mest_jax.solvers.factorisation import Factorisation
from mest_jax.solvers.linalg import namespace
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.smoothing_path import LAST_LEVEL, SmoothingPath
from mest_jax.solvers.system import System
from mest_jax.types import Array

_MAX_TABLE_ENTRIES = 2**26
# Compiling takes a second for each size of table. With fewer entries, it saves milliseconds.
_FEWEST_COMPILED_ENTRIES = 2**13
_MAX_STEPS = 60
_TO_BOUNDARY = 0.999
# In standard errors: the move off the kinks. Exactly on one, rounding would decide a row's side,
# and not the same way each time.
_OFF_KINKS = 1e-3
# Where the solution is not unique, the matrix tends to a singular one.
_JITTER = 1e-15
# The method ends on a step that shrinks no variable by this share.
_SETTLED = 1e-2


class _Table(NamedTuple):
    """u in units of its surface's scale, its gradient a, and the score's jump D, in the frame.

    Attributes:
        row: Each entry's row, or -1 if it stands for the same entry in all rows.
        is_real: False for padding.
        row_weights: The weight of one observation in each row.
        target: Half the finest bandwidth, in the units of u.
        outer: Each entry's `D a'`, flattened, if a batch is to share it.
    """

    u: Array
    normals: Array
    jumps: Array
    state: Array
    row: Array
    is_real: Array
    row_weights: Array
    target: Array
    outer: Array | None


class _Iterate(NamedTuple):
    """`on + off = 1`, and `above - below` is u at z. `on * below` and `off * above` go to 0."""

    z: Array
    on: Array
    off: Array
    above: Array
    below: Array


class _State(NamedTuple):
    iterate: _Iterate
    stop: Array


@dataclass(frozen=True)
class Linearisation:
    smoothing: SmoothingPath
    theta: np.ndarray
    factors: Factorisation
    table: _Table

    def propose(self, system: System, level: float) -> np.ndarray:
        """The solution, or that of each resample of the rows, starting from smoothing `level`."""
        exact, counts = self.smoothing.unsmoothed(system), system.rows.counts
        theta, left, right = self.theta, self.factors.left, self.factors.right
        if counts is None:
            own = exact.rows.sample.counts
            solve = _solve if isinstance(self.table.u, np.ndarray) else _solve_one
            counts = _padded(exact.rows, 1.0 if own is None else own)
        else:
            assert not isinstance(counts, Simulated)
            solve = _solve_batch
            theta, left, right = (np.stack([x] * len(counts)) for x in (theta, left, right))
        score, jacobian = exact.sum(kernels.score_and_jacobian, theta, *exact.frame(left, right))
        z = np.asarray(solve(self.table, counts, score, jacobian, level))
        return self.theta + np.nan_to_num(z, posinf=0.0, neginf=0.0) @ self.factors.right.T


def linearise(
    smoothing: SmoothingPath,
    system: System,
    theta: np.ndarray,
    factors: Factorisation,
    share: float = 1.0,
    for_batches: bool = False,
) -> Linearisation | None:
    """With the `share` of the rows that lie nearest to a kink; the others keep their sides.

    None if the function has a wall or a jump, or the table would be too large.
    """
    rows, size = smoothing.exact, len(theta)
    sample, n_surfaces = rows.sample, len(smoothing.surfaces)
    too_large = share * sample.n_rows * n_surfaces * 2 * rows.program.size > _MAX_TABLE_ENTRIES
    are_kinks = all(surface.kind == kinks.Break.KINK for surface in smoothing.surfaces)
    if too_large or not are_kinks or not Route.INTERIOR_POINT.is_enabled:
        return None
    se = np.sqrt(np.trace(factors.meat) / size)
    theta = theta + factors.move(_OFF_KINKS * se * irregular_pattern(size))
    frame = system.frame(factors.left, factors.right)
    chosen, part = np.arange(sample.n_rows), rows
    if share < 1:
        u = kinks.arguments(rows, smoothing.surfaces, system.full(theta))
        distance = np.where(np.ptp(u, axis=0) > 0, np.abs(u) / smoothing.scales, np.inf).min(1)
        count = int(share * sample.n_rows)
        chosen = np.sort(np.argpartition(distance, count)[: count + 1])
        part = rows.take(chosen, rows.shape)
    values = kinks.linear_terms(part, smoothing.surfaces, system.full(theta), *frame)

    is_shared = (np.ptp(values, axis=-1) == 0).all(0)
    matters = np.abs(values[size + 1 : -1]).max(0) != 0
    matters[is_shared, 1:] = False
    entries = np.flatnonzero(matters)
    # Padding repeats entries with no weight, so that similar sizes share compiled code.
    is_real = np.arange(rounded_up(len(entries))) < len(entries)
    entries = np.resize(entries, len(is_real))
    surface, row = np.divmod(entries, len(chosen))
    values = values.reshape(len(values), -1).take(entries, axis=1)
    if not is_real.any() or not np.isfinite(values).all():
        return None
    values[: size + 1] /= smoothing.scales[surface]
    u, normals, jumps, state = values[0], values[1 : size + 1], values[size + 1 : -1], values[-1]
    outer = None
    if for_batches and len(entries) * size**2 <= _MAX_TABLE_ENTRIES // 4:
        outer = (jumps.T[:, :, None] * normals.T[:, None, :]).reshape(len(entries), -1)
    weights = _padded(rows, sample.unit_weights)
    target = (smoothing.bandwidths(LAST_LEVEL) / smoothing.scales / 2)[surface]
    row = np.where(is_shared[surface], -1, chosen[row])
    table = _Table(u, normals, jumps, state, row, is_real, weights, target, outer)
    is_compiled = for_batches or len(entries) > _FEWEST_COMPILED_ENTRIES
    return Linearisation(smoothing, theta, factors, rows.put(table) if is_compiled else table)


def _padded(rows: Rows, values: Array | float) -> np.ndarray:
    result = np.zeros(rows.padded_rows)
    result[: rows.sample.n_rows] = values
    return result


def _solve(table: _Table, counts: Array, score: Array, jacobian: Array, level: float) -> Array:
    xp = namespace(counts)
    weight = counts * table.row_weights
    weight = table.is_real * xp.where(table.row < 0, weight.sum(), weight[table.row])
    live, size = weight > 0, len(score)
    constant = score - table.jumps @ (weight * table.state)

    def step(state: _State) -> _State:
        now = state.iterate
        per_on, per_off = 1 / now.on, 1 / now.off
        give = 1 / (now.above * per_off + now.below * per_on)
        if table.outer is None:
            matrix = (table.jumps * (weight * give)) @ table.normals.T
        else:
            matrix = ((weight * give) @ table.outer).reshape(size, size)
        matrix += jacobian
        inverse = xp.linalg.inv(matrix + _JITTER * xp.diag(xp.diag(matrix)))
        u = table.u + now.z @ table.normals

        def towards(on_target: Array | float, off_target: Array | float) -> tuple[_Iterate, Array]:
            pull = u - off_target * per_off + on_target * per_on
            moved = (weight * (now.on + give * pull)) @ table.jumps.T
            dz = -inverse @ (constant + jacobian @ now.z + moved)
            on = live * give * (dz @ table.normals + pull)
            above = live * ((off_target + now.above * on) * per_off - now.above)
            below = live * ((on_target - now.below * on) * per_on - now.below)
            in_shares = xp.maximum(-on * per_on, on * per_off)
            shrinkage = xp.maximum(in_shares, -xp.minimum(above / now.above, below / now.below))
            return _Iterate(dz, on, -on, above, below), shrinkage.max()

        def advanced(change: _Iterate, share: Array) -> _Iterate:
            return _Iterate(*(x + share * dx for x, dx in zip(now, change, strict=True)))

        def gap(point: _Iterate) -> Array:
            return weight @ (point.on * point.below + point.off * point.above) / (2 * weight.sum())

        trial, shrinkage = towards(0.0, 0.0)
        aim = gap(now) * (gap(advanced(trial, 1 / xp.maximum(shrinkage, 1))) / gap(now)) ** 3
        has_arrived = aim <= table.target.min()
        second_order = xp.where(has_arrived, 0.0, trial.on)
        aim = xp.maximum(aim, table.target)
        targets = aim - second_order * trial.below, aim + second_order * trial.above
        change, shrinkage = towards(*targets)
        is_done = has_arrived & (shrinkage < _SETTLED)
        stop = loop.first_reason({Stop.CONVERGED: is_done, Stop.NOT_FINITE: xp.isnan(shrinkage)})
        return _State(advanced(change, xp.minimum(1, _TO_BOUNDARY / shrinkage)), stop)

    root = xp.sqrt(table.u**2 + level**2)
    above, below = (root + table.u + level) / 2, (root - table.u + level) / 2
    first = _Iterate(xp.zeros(size), level / 2 / below, level / 2 / above, above, below)
    state = _State(first, xp.zeros((), np.int64))
    return loop.run(step, state, _MAX_STEPS, on_device=not isinstance(counts, np.ndarray)).iterate.z


_solve_one = jax.jit(_solve)
_solve_batch = jax.jit(one_matrix_at_a_time(jax.vmap(_solve, in_axes=(None, 0, 0, 0, None))))
