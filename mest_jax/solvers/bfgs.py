"""BFGS steps in a frame where the Hessian is roughly the identity. They only propose a point."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mest_jax.engine.kernels import Local, Slope
from mest_jax.solvers.system import System


def descend(
    system: System, theta: np.ndarray, here: Slope | Local, right: np.ndarray, shortest: float
) -> Iterator[tuple[np.ndarray, Slope]]:
    """Yield each lower point, until a step's squared length is `shortest` or convexity fails."""
    gradient, share = here.score @ right, 1.0
    pairs: list[Any] = []
    while share >= 1e-3:
        step = -share * _times_inverse(gradient, pairs)
        if not step @ step > shortest:
            return
        trial = theta + right @ step
        there = system.slope(trial) if (system.clip(trial) == trial).all() else None
        highest = here.value + 1e-4 * step @ gradient + 1e-13 * here.size
        if there is None or not there.value <= highest:
            share /= 4
            continue
        change = there.score @ right - gradient
        if not change @ step > 0:
            return
        pairs.append((step, change / (change @ step), change @ step))
        theta, here, gradient, share = trial, there, gradient + change, 1.0
        yield theta, there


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
