"""Solving a stack of data sets at once: plain Newton steps first, then the trust region.

The trust region's algebra costs more than a small data set's derivatives. So plain steps propose
a point wherever the problem is convex and well conditioned, and `measure_gap` and the confirming
step judge it, as they judge a single fit.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from mest_jax.engine.kernels import Local
from mest_jax.engine.stack import Stack
from mest_jax.engine.tile import Tile
from mest_jax.solvers.attempt import attempt, unconfirmed
from mest_jax.solvers.frames import Diagonal
from mest_jax.solvers.gap import TOLERANCE, Gap, measure_gap
from mest_jax.solvers.system import System

TRUST_REGION_MEMBERS = 64

_MAX_PLAIN_STEPS = 24
_MAX_CHECKS = 3
_MAX_TRUST_REGION_STEPS = 100
_MAX_CONDITION = 1e9


@dataclass(frozen=True)
class StackedSystem(System):
    """A system whose batches have a member's own rows behind each point."""

    rows: Any

    @property
    def n_obs(self) -> float:
        """Of the largest member."""
        return float(self.rows.n_obs.max())

    @property
    def has_cheap_hessian(self) -> bool:
        return False

    @property
    def checks_with_hessian(self) -> bool:
        """Only some batches need them, and those should not have to compile."""
        return True

    def note(self, theta: Any, score: Any) -> None:
        self.visited.append((np.asarray(theta), score))


class Found(NamedTuple):
    """Each member's last evaluation, and whether it is verified as an isolated solution."""

    theta: np.ndarray
    local: Local
    diagonal: Diagonal
    gap: Gap
    verified: np.ndarray


def by_trust_region(system: StackedSystem, is_loss: bool) -> Found:
    """The first attempt of a single fit, for up to `TRUST_REGION_MEMBERS`."""
    start = np.tile(system.base[system.free], (TRUST_REGION_MEMBERS, 1))
    found = attempt(system, start, _MAX_TRUST_REGION_STEPS)
    # A single fit gets a second opinion on a sum of squares that is not convex.
    is_squares = is_loss & (found.local.value >= found.local.size * (1 - 1e-12))
    verified = found.regular & ~(is_squares & found.watch.met_concavity)
    whole = Found(found.theta, found.local, found.diagonal, found.gap, verified)
    return jax.tree.map(lambda array: array[: len(system.rows.n_obs)], whole)


def by_plain_steps(system: StackedSystem) -> Found:
    stack: Stack = system.rows
    start = np.tile(system.base[system.free], (len(stack.n_obs), 1))
    theta, left, right, live, is_tame = _approach(system, start)
    for _ in range(_MAX_CHECKS):
        local = system.local(theta, left, right)
        diagonal, is_sound = _diagonal(local, left, right, system.is_objective)
        gap, live = _gaps(theta, diagonal, stack.room.members), live & is_sound
        is_close = gap.distance <= TOLERANCE
        judged = theta, local, diagonal, gap
        if (is_close | ~live).all():
            break
        left, right = diagonal.left, diagonal.right
        theta = system.clip(theta + np.matvec(right, gap.step) * ~is_close[:, None])
    candidates = live & is_close & np.isfinite(local.value)
    if (candidates & ~is_tame).any():
        candidates &= is_tame | (local.value <= system.local(start, left, right).value)
    suspect = unconfirmed(system, judged[0], diagonal, gap, candidates)
    return Found(*judged, candidates & ~suspect.any(-1))


def _approach(system: StackedSystem, theta: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Newton's steps, halved until the next would be shorter, up to the last one that matters.

    A step that keeps the old Jacobian costs far less. One follows each full step, and more
    do for as long as they gain two digits each. A path is tame if every step halves the last.

    Returns the points, their frames, which members got there, and which paths were tame.
    """
    identity = np.tile(np.eye(theta.shape[1]), (len(theta), 1, 1))
    first, axes = system.local(theta, identity, identity), system.frame(identity, identity)[1]
    left, right, live = _whitening(first.jacobian, system.is_objective)
    step = -np.matvec(left, first.score)
    scale = _standard_errors(first.meat, left, system.is_objective)
    length = np.linalg.norm(step / scale, axis=1)
    share, moving, is_fresh = np.ones(len(theta)), live & (length > TOLERANCE), False
    is_tame = live.copy()
    for _ in range(_MAX_PLAIN_STEPS):
        if not moving.any():
            break
        trial = theta + np.matvec(right, step) * share[:, None]
        if is_fresh:
            score, jacobian = system.sum(_score_and_slopes, trial, axes)
            score, jacobian = score[:, system.equations], jacobian[:, :, system.equations].mT
            system.note(trial, score)
        else:
            score = system.score(trial)
        shorter = np.linalg.norm(np.matvec(left, score) / scale, axis=1)
        taken = moving & (shorter < length) & (system.clip(trial) == trial).all(1)
        is_tame &= ~moving | (taken & (2 * shorter < length))
        # Where there may be several solutions, only a tame path surely ends where a fit's does.
        live &= is_tame | (system.is_objective and live.all())
        if is_fresh:
            *frame, is_sound = _whitening(jacobian, system.is_objective)
            left, right = (
                np.where(taken[:, None, None], *pair)
                for pair in zip(frame, (left, right), strict=True)
            )
            live &= is_sound | ~taken
        theta = np.where(taken[:, None], trial, theta)
        step = np.where(taken[:, None], -np.matvec(left, score), step)
        last, length = length, np.linalg.norm(step / scale, axis=1)
        share = np.where(taken, 1.0, share / 2)
        is_last = taken & (length * (length / last) <= TOLERANCE / 4)
        moving &= live & ~is_last & (length > TOLERANCE)
        is_fresh = not is_fresh and bool((moving & (100 * length > last)).any())
    return system.clip(theta + np.matvec(right, step)), left, right, live & ~moving, is_tame


def _score_and_slopes(tile: Tile, theta: jax.Array, axes: jax.Array) -> tuple[Any, Any]:
    # Folded into the products over rows, the transpose would choose a slower kernel for them.
    directions = jax.lax.optimization_barrier(axes.T)
    return tile.score(theta), tile.derivatives(tile.score, theta, directions)


def _standard_errors(meat: np.ndarray, left: np.ndarray, is_objective: bool) -> np.ndarray:
    """Of a step's coordinates. An objective's share one scale; for equations each has units."""
    variances = np.vecdot(left @ meat, left)
    return np.sqrt(variances.mean(1, keepdims=True) if is_objective else variances)


def _whitening(jacobian: np.ndarray, is_objective: bool) -> tuple[Any, Any, Any]:
    """Left and right that make each Jacobian the identity, and where that is safe to do."""
    if is_objective:
        left, pivots = inverse_root(jacobian)
        is_sound = pivots * _MAX_CONDITION > np.abs(np.diagonal(jacobian, 0, 1, 2))
        return left, left.mT.copy(), is_sound.all(1)
    identity = np.eye(jacobian.shape[1])
    is_invertible = np.isfinite(np.linalg.slogdet(jacobian).logabsdet)
    left = np.linalg.inv(np.where(is_invertible[:, None, None], jacobian, identity))
    # This condition number changes with the units of neither equations nor parameters.
    condition = np.abs(left * jacobian.mT).sum((1, 2))
    return left, identity + 0 * left, is_invertible & (condition < _MAX_CONDITION)


def inverse_root(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Inverse Cholesky factors and their pivots. Unlike NumPy's, one failure stops no other."""
    size = matrices.shape[1]
    work = np.empty((size, 2 * size, len(matrices)))
    work[:, :size], work[:, size:] = matrices.T, np.eye(size)[..., None]
    for k in range(size - 1):
        work[k + 1 :] -= (work[k + 1 :, k] / work[k, k])[:, None] * work[k]
    pivots = np.diagonal(work)
    return np.moveaxis(work[:, size:] / np.sqrt(pivots.T)[:, None], -1, 0).copy(), pivots


def _diagonal(local: Local, left: Any, right: Any, is_objective: bool) -> tuple[Diagonal, Any]:
    """The frame of an evaluation, with every curvature 1."""
    left_change, change, is_sound = _whitening(local.jacobian, is_objective)
    if not is_objective:
        se = _standard_errors(local.meat, left_change, is_objective)
        left_change, change = left_change / se[:, :, None], change * se[:, None, :]
    left, right = left_change @ left, right @ change
    is_sound &= np.isfinite(left.sum((1, 2)) + right.sum((1, 2)))
    # Both kinds of frame are triangular, so their diagonal says whether they can be inverted.
    is_sound &= np.diagonal(right, 0, 1, 2).all(1)
    inverse = np.linalg.inv(np.where(is_sound[:, None, None], right, np.eye(right.shape[1])))
    ones, meat = np.ones_like(local.score), left_change @ local.meat @ left_change.mT
    score = np.matvec(left, local.score)
    return Diagonal(left, right, inverse, ones, score, meat, ones < 0, ones < 0, ones), is_sound


_measure_gaps = jax.jit(jax.vmap(measure_gap))


def _gaps(theta: np.ndarray, diagonal: Diagonal, room: int) -> Gap:
    padded = np.minimum(np.arange(room), len(theta) - 1)
    gaps = _measure_gaps(theta[padded], Diagonal(*(array[padded] for array in diagonal)))
    return Gap(*(np.asarray(field)[: len(theta)] for field in gaps))
