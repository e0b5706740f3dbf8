"""Broyden's method near a known solution: the fast path, needing only gradients.

It works in a frame where a nearby problem's Jacobian is the identity, and has no safeguards.
Instead it gives up unless its steps at least halve on average, which they do not on the way to
infinity or to a singular point.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from mest_jax.engine.graphs.graph import Value
from mest_jax.solvers import loop
from mest_jax.solvers.linalg import Truth, namespace
from mest_jax.solvers.loop import Stop, all_finite, choose, first_reason
from mest_jax.solvers.verify import distance_left
from mest_jax.types import Array

_MAX_PASSES = 30
# Stands for the ratio of two steps, when there has been only one.
_UNSEEN_RATIO = 0.125


class Chart(NamedTuple):
    """Coordinates z around a solution: the parameters are `origin + right @ z`.

    Attributes:
        gauge: `max |gauge @ z|` is the size of z in standard errors.
        patience: The factor by which the longest acceptable step changes in each pass.
    """

    origin: Array
    left: Array
    right: Array
    gauge: Array
    lower: Array
    upper: Array
    patience: float = 0.5


class State(NamedTuple):
    """`theta` is the point to evaluate next, or the solution once converged.

    Attributes:
        inverse: The estimate of the inverse Jacobian.
        score: The score before `step`, or NaN if `inverse` already allows for that step.
        allowance: The longest step that is still acceptable.
    """

    theta: Array
    z: Array
    inverse: Array
    score: Array
    step: Array
    allowance: Array
    stop: Array


def at_origin(chart: Chart) -> State:
    """The state before any step."""
    zero = np.zeros(chart.right.shape[1])
    unlimited, running = np.asarray(np.inf), np.zeros((), np.int64)
    return State(chart.origin, zero, np.eye(len(zero)), zero * np.nan, zero, unlimited, running)


def init(chart: Chart, z: Value, inverse: Value, score: Value, usable: Value = True) -> State:
    """The state after a first step to `z`, under a trace."""
    xp = namespace(z)
    length = xp.linalg.norm(z)
    theta = chart.origin + chart.right @ z
    stop = first_reason({Stop.STALLED: ~(usable & _admissible(chart, theta))})
    return State(theta, z, inverse, score, z, xp.where(length > 0, length, np.inf), stop)


def run(
    score: Callable[[Array], Array],
    state: State,
    chart: Chart,
    tolerance: float,
    least_rate: float,
    max_steps: int = _MAX_PASSES,
    on_device: bool = False,
) -> State:
    """From one state or a batch, until `verify.distance_left` is within the tolerance."""
    take = step if state.theta.ndim == 1 else _step_each

    def advance(state: State) -> State:
        return take(state, score(state.theta), chart, tolerance, least_rate)

    return loop.run(advance, state, max_steps, on_device)


def step(
    state: State, raw_score: Array, chart: Chart, tolerance: float, least_rate: float
) -> State:
    """Take the step that the score at `state.theta` asks for."""
    xp = namespace(raw_score)
    score = chart.left @ raw_score
    change = state.inverse @ (score - state.score)
    update = xp.outer(state.step - change, state.step @ state.inverse) / (state.step @ change)
    inverse = state.inverse + xp.where(all_finite(update), update, 0.0)
    move = -inverse @ score
    length = xp.linalg.norm(move)
    ratio = xp.where(all_finite(state.score), length / xp.linalg.norm(state.step), _UNSEEN_RATIO)
    error = distance_left(xp.abs(chart.gauge @ move).max(), ratio, least_rate)
    z = state.z + move
    theta = chart.origin + chart.right @ z
    reasons: dict[Stop, Truth] = {
        Stop.STALLED: ~_admissible(chart, theta),
        Stop.CONVERGED: error <= tolerance,
        Stop.DRIFTING: length > state.allowance,
    }
    allowance = xp.where(xp.isinf(state.allowance), length, state.allowance * chart.patience)
    stepped = State(theta, z, inverse, score, move, allowance, first_reason(reasons))
    return choose(state.stop == Stop.RUNNING, stepped, state)


_step_each = jax.jit(jax.vmap(step, in_axes=(0, 0, None, None, None)))


def _admissible(chart: Chart, theta: Array) -> Array:
    return all_finite(theta) & ((chart.lower <= theta) & (theta <= chart.upper)).all()
