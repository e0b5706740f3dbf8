"""BFGS steps in a frame where the Hessian is roughly the identity. They only propose a point."""

from typing import NamedTuple

from mest_jax.engine.kernels import FirstOrder, SecondOrder
from mest_jax.solvers import loop
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods.method import ARMIJO
from mest_jax.solvers.system import System
from mest_jax.types import Array

# The share of its size by which the objective may rise, as rounding error.
_ALLOWED_RISE = 1e-13
_SHORTEST_SHARE = 1e-3

Path = list[tuple[Array, FirstOrder | SecondOrder]]


class _Pair(NamedTuple):
    """A step s, its change of gradient y over s'y, and s'y."""

    step: Array
    change: Array
    curvature: Array


class _State(NamedTuple):
    path: Path
    gradient: Array
    pairs: list[_Pair]
    share: float = 1.0
    stop: Stop = Stop.RUNNING


def descend(system: System, path: Path, right: Array, shortest: float, max_steps: int) -> Path:
    """Extend the path with lower points, until a step's squared length is `shortest`."""

    def advance(state: _State) -> _State:
        theta, here = state.path[-1]
        step = -state.share * _times_inverse(state.gradient, state.pairs)
        if not step @ step > shortest or state.share < _SHORTEST_SHARE:
            return state._replace(stop=Stop.STALLED)
        trial = theta + right @ step
        there = system.first_order(trial) if (system.clip(trial) == trial).all() else None
        highest = here.value + ARMIJO * step @ state.gradient + _ALLOWED_RISE * here.size
        if there is None or not there.value <= highest:
            return state._replace(share=state.share / 4)
        change = there.score @ right - state.gradient
        if not change @ step > 0:
            return state._replace(stop=Stop.DECLINED)
        pair = _Pair(step, change / (change @ step), change @ step)
        return _State([*state.path, (trial, there)], state.gradient + change, [*state.pairs, pair])

    return loop.run(advance, _State(path, path[-1][1].score @ right, []), max_steps).path


def _times_inverse(vector: Array, pairs: list[_Pair]) -> Array:
    """The two-loop recursion."""
    shares = []
    for step, change, _ in pairs[::-1]:
        shares.append(step @ vector)
        vector = vector - shares[-1] * change
    if pairs:
        vector = vector / (pairs[-1].curvature * pairs[-1].change @ pairs[-1].change)
    for (step, change, curvature), share in zip(pairs, shares[::-1], strict=True):
        vector = vector + (share / curvature - change @ vector) * step
    return vector
