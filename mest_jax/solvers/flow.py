"""Pseudo-transient continuation: a way to a root that Newton's method runs away from.

Equations such as a scale's score fade to zero at infinity, and Newton's method follows them
there. But equation j nearly always pushes parameter j towards its solution, so we follow
`d theta / dt = psi` by implicit Euler steps, which turn into Newton steps as they lengthen.
"""

from collections.abc import Iterator

import numpy as np

from mest_jax.solvers.system import System

_MAX_STEPS = 500


def follow_flow(system: System, start: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Paths that end near a root, with psi read as a score and then as a loss's gradient."""
    identity = np.eye(len(start))
    local = system.local(start, identity, identity)
    slopes = np.sign(np.diag(local.jacobian))
    usual = 1.0 if slopes.sum() > 0 else -1.0
    orientations = [usual + 0 * slopes, np.where(slopes == 0, usual, slopes), -usual + 0 * slopes]
    for orientation in dict.fromkeys(map(tuple, orientations)):
        yield _follow(system, start, np.array(orientation))


def _follow(system: System, theta: np.ndarray, orientation: np.ndarray) -> list[np.ndarray]:
    identity = np.eye(len(theta))
    local, damping = system.local(theta, identity, identity), 4.0
    path = [theta]
    for _ in range(_MAX_STEPS):
        size = np.sqrt(local.spread) + 1e-300
        slopes = np.abs(np.diag(local.jacobian))
        stiffness = np.where(slopes > 0, slopes, size / np.maximum(np.abs(theta), 1.0))
        jacobian = orientation[:, None] * local.jacobian / stiffness[:, None]
        if not np.isfinite(jacobian).all() or np.abs(local.score / size).max() < 1e-7:
            break
        # Too little damping would step against the flow where it is unstable.
        damping = max(damping, -2 * np.linalg.eigvals(jacobian).real.min(), 1e-10)
        push = -orientation * local.score / stiffness
        trial = system.clip(theta + np.linalg.solve(jacobian + damping * identity, push))
        there = system.local(trial, identity, identity)
        surprise = np.abs(there.score - local.score - local.jacobian @ (trial - theta)) / size
        if np.isfinite(there.jacobian).all() and surprise.max() <= 0.25:
            theta, local, damping = trial, there, damping / 3
            path.append(theta)
        else:
            damping = 4 * damping + 0.1
    return path
