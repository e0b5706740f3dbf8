"""Full Newton steps on an objective, for as long as the safeguards would have nothing to do.

They take the same path as the trust region at a fraction of its algebra, which is most of the
cost with few rows or with many parameters. The safeguarded method then checks where they end.
"""

from functools import partial
from typing import Any

import numpy as np

from mest_jax.solvers import newton
from mest_jax.solvers.arrays import lower_inverse
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.system import System

_MAX_STEPS = 12
# Of a direction's curvature, the share that the others must leave unexplained.
_LEAST_PIVOT = 1e-8


def undamped_attempt(system: System, start: np.ndarray, max_steps: int) -> Attempt | None:
    """A verified solution; or None, as soon as the problem looks anything but convex and tame."""
    if not system.is_objective or max_steps < 2 * _MAX_STEPS:
        return None
    theta, frame = start, newton.init(start).diagonal
    right, promised, highest = frame.right, np.inf, np.inf
    path: list[Any] = []
    while len(path) < _MAX_STEPS and (system.clip(theta) == theta).all():
        local = system.local(theta, right.T, right)
        try:
            root = np.linalg.cholesky(local.jacobian)
        except np.linalg.LinAlgError:
            return None
        is_firm = (root.diagonal() ** 2 > _LEAST_PIVOT * local.jacobian.diagonal()).all()
        if not (is_firm and local.value <= highest + 1e-12 * local.size):
            return None
        whiten = lower_inverse(root)
        step = whiten @ (local.score @ right)
        length, variance = step @ step, np.vdot(whiten @ local.meat, whiten) / len(step)
        path.append((system.full(theta), local.value, np.sqrt(local.score @ local.score)))
        is_stuck = not length < promised
        if len(path) > 1 and length <= (1e-6 if is_stuck else 1e-13) * variance:
            like = frame._replace(left=right.T, right=right)
            found = attempt(system, theta, _MAX_STEPS, like=like, evaluated=local)
            return found.after(partial(_trace, path)) if found.regular else None
        if is_stuck:
            return None
        right = right @ whiten.T
        theta, promised, highest = theta - right @ step, length, local.value - length / 8
    return None


def _trace(path: list[Any]) -> Trace:
    return Trace(*map(np.array, zip(*path, strict=True)))
