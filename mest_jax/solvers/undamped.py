"""Full Newton steps on an objective, for as long as the safeguards would have nothing to do.

They take the same path as the trust region at a fraction of its algebra, which is most of the
cost with few rows. With many parameters a Hessian costs hundreds of gradients, so BFGS takes the
steps between the first and the last. The safeguarded method then checks where they end.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mest_jax.engine.kernels import Local
from mest_jax.solvers import newton
from mest_jax.solvers.arrays import lower_inverse
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.system import System

_MAX_STEPS = 12
_MAX_GRADIENTS = 100
_MANY_PARAMETERS = 64
_ROWS_PER_PARAMETER = 6
# Of a direction's curvature, the share that the others must leave unexplained.
_LEAST_PIVOT = 1e-8


def undamped_attempt(system: System, start: np.ndarray, max_steps: int) -> Attempt | None:
    """A verified solution; or None, as soon as the problem looks anything but convex and tame."""
    if not system.is_objective or max_steps < 2 * _MAX_STEPS:
        return None
    theta, frame, is_wide = start, newton.init(start).diagonal, len(start) >= _MANY_PARAMETERS
    right, promised, highest = frame.right, np.inf, np.inf
    path: list[Any] = []
    n_rows, n_chosen = system.rows.sample.n_rows, _ROWS_PER_PARAMETER * len(start)
    if is_wide and 3 * n_chosen < n_rows and not system.is_sparse:
        rough = replace(system, rows=system.rows.subsample(n_chosen, system.rows.shape))
        if (model := _whitened(rough.local(theta, right.T, right))) is not None:
            right = right @ model[0].T
            theta = _by_gradients(system, theta, right, model[1] * n_chosen / n_rows, path)
    for _ in range(_MAX_STEPS):
        local = system.local(theta, right.T, right)
        if (model := _whitened(local)) is None or not local.value <= highest + 1e-12 * local.size:
            return None
        whiten, variance = model
        step = whiten @ (local.score @ right)
        length, is_stuck = step @ step, not step @ step < promised
        _record(path, system, theta, local)
        if len(path) > 1 and length <= (1e-6 if is_stuck else 1e-13) * variance:
            like = frame._replace(left=right.T, right=right)
            found = attempt(system, theta, _MAX_STEPS, like=like, evaluated=local)
            return found.after(partial(_trace, path)) if found.regular else None
        right, promised = right @ whiten.T, length
        if is_wide:
            theta, highest = _by_gradients(system, theta, right, variance, path), local.value
        else:
            theta, highest = theta - right @ step, local.value - length / 8
        if is_stuck or (system.clip(theta) != theta).any():
            return None
    return None


def _whitened(local: Local) -> tuple[np.ndarray, float] | None:
    """W with `W H W'` the identity, and the mean variance of those coordinates."""
    try:
        root = np.linalg.cholesky(local.jacobian)
    except np.linalg.LinAlgError:
        return None
    if not (root.diagonal() ** 2 > _LEAST_PIVOT * local.jacobian.diagonal()).all():
        return None
    whiten = lower_inverse(root)
    return whiten, np.vdot(whiten @ local.meat, whiten) / len(root)


def _by_gradients(
    system: System, theta: np.ndarray, right: np.ndarray, variance: float, path: list[Any]
) -> np.ndarray:
    """BFGS in a frame where the Hessian is roughly the identity, until it stops being convex."""
    here, pairs, share = system.slope(theta), [], 1.0  # type: ignore[var-annotated]
    gradient = here.score @ right
    for _ in range(_MAX_GRADIENTS):
        step = -share * _times_inverse(gradient, pairs)
        if not step @ step > 1e-19 * variance:
            break
        trial = theta + right @ step
        there = system.slope(trial) if (system.clip(trial) == trial).all() else None
        if (
            there is None
            or not there.value <= here.value + 1e-4 * step @ gradient + 1e-13 * here.size
        ):
            share /= 4
            if share < 1e-3:
                break
            continue
        change = there.score @ right - gradient
        if not change @ step > 0:
            break
        _record(path, system, theta, here)
        pairs.append((step, change / (change @ step), change @ step))
        theta, here, gradient, share = trial, there, gradient + change, 1.0
    return theta


def _times_inverse(vector: np.ndarray, pairs: list[Any]) -> np.ndarray:
    """The two-loop recursion, over each step s, its change of gradient y over s'y, and s'y."""
    shares = []
    for step, change, _ in pairs[::-1]:
        shares.append(step @ vector)
        vector = vector - shares[-1] * change
    if pairs:
        vector = vector / (pairs[-1][2] * pairs[-1][1] @ pairs[-1][1])
    for (step, change, curvature), share in zip(pairs, shares[::-1], strict=True):
        vector = vector + (share / curvature - change @ vector) * step
    return vector


def _record(path: list[Any], system: System, theta: np.ndarray, here: Any) -> None:
    path.append((system.full(theta), here.value, np.sqrt(here.score @ here.score)))


def _trace(path: list[Any]) -> Trace:
    return Trace(*map(np.array, zip(*path, strict=True)))
