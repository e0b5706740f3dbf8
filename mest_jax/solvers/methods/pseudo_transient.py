"""Pseudo-transient continuation: a way to a root that Newton's method runs away from.

Equations such as a scale's score fade to zero at infinity, and Newton's method follows them
there. But equation j nearly always pushes parameter j towards its solution, so we follow
`d theta / dt = psi` by implicit Euler steps, which turn into Newton steps as they lengthen.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from mest_jax.engine.kernels import SecondOrder
from mest_jax.solvers import loop
from mest_jax.solvers.linalg import TINY
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.system import System

_MAX_STEPS = 500
_LEAST_DAMPING = 1e-10
# As shares of an equation's spread over rows: where Newton takes over, and a step's allowed miss.
_NEAR_A_ROOT, _MAX_SURPRISE = 1e-7, 0.25


def follow_flow(system: System, start: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Paths that end near a root, with psi read as a score and then as a loss's gradient."""
    derivatives = system.plain_second_order(start)
    slopes = np.sign(np.diag(derivatives.jacobian))
    usual = 1.0 if slopes.sum() > 0 else -1.0
    orientations = [usual + 0 * slopes, np.where(slopes == 0, usual, slopes), -usual + 0 * slopes]
    for orientation in dict.fromkeys(map(tuple, orientations)):
        step = partial(_step, system, np.array(orientation))
        yield loop.run(step, _State([start], derivatives), _MAX_STEPS).path


class _State(NamedTuple):
    path: list[np.ndarray]
    derivatives: SecondOrder
    damping: float = 4.0
    stop: Stop = Stop.RUNNING


def _step(system: System, orientation: np.ndarray, state: _State) -> _State:
    theta, derivatives = state.path[-1], state.derivatives
    size, slopes = np.sqrt(derivatives.spread) + TINY, np.abs(np.diag(derivatives.jacobian))
    stiffness = np.where(slopes > 0, slopes, size / np.maximum(np.abs(theta), 1.0))
    jacobian = orientation[:, None] * derivatives.jacobian / stiffness[:, None]
    if not np.isfinite(jacobian).all() or np.abs(derivatives.score / size).max() < _NEAR_A_ROOT:
        return state._replace(stop=Stop.STALLED)
    # Too little damping would step against the flow where it is unstable.
    damping = max(state.damping, -2 * np.linalg.eigvals(jacobian).real.min(), _LEAST_DAMPING)
    push = -orientation * derivatives.score / stiffness
    trial = system.clip(theta + np.linalg.solve(jacobian + damping * np.eye(len(theta)), push))
    there = system.plain_second_order(trial)
    miss = there.score - derivatives.score - derivatives.jacobian @ (trial - theta)
    if np.isfinite(there.jacobian).all() and (np.abs(miss) / size).max() <= _MAX_SURPRISE:
        return _State([*state.path, trial], there, damping / 3)
    return state._replace(damping=4 * damping + 0.1)
