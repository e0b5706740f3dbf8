"""Broyden's method near a known solution: the fast path, needing only gradients.

It works in a frame where a nearby problem's Jacobian is the identity, and has no safeguards.
Instead it gives up unless its steps at least halve on average, which they do not on the way to
infinity or to a singular point.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.solvers.arrays import namespace
from mest_jax.solvers.loop import Stop, all_finite, choose, first_reason
from mest_jax.solvers.solution import standard_errors

MAX_PASSES = 30


class Chart(NamedTuple):
    """Coordinates z around a solution: the parameters are `origin + right @ z`.

    Attributes:
        gauge: `max |gauge @ z|` is the size of z in standard errors.
    """

    origin: Any
    left: Any
    right: Any
    gauge: Any
    lower: Any
    upper: Any


class State(NamedTuple):
    """`theta` is the point to evaluate next, or the solution once converged.

    Attributes:
        inverse: The estimate of the inverse Jacobian.
        score: The score before `step`, or NaN if `inverse` already allows for that step.
        allowance: The longest step that is still acceptable.
    """

    theta: Any
    z: Any
    inverse: Any
    score: Any
    step: Any
    allowance: Any
    stop: Any


def gauge(right: np.ndarray, meat: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Rows that express a step in standard errors: each parameter's, then each coordinate's.

    A parameter's standard error counts as at least `floor`.
    """
    se = np.maximum(standard_errors(right, meat), np.maximum(floor, 1e-150))
    by_parameter = right / se[:, None]
    pooled = max(np.sqrt(np.trace(meat)), 1 / np.abs(by_parameter).max())
    return np.vstack([by_parameter, np.eye(len(meat)) / pooled])


def at_origin(chart: Chart) -> State:
    """The state before any step."""
    zero = np.zeros(chart.right.shape[1])
    return State(
        chart.origin, zero, np.eye(len(zero)), zero * np.nan, zero, np.float64(np.inf), np.int64(0)
    )


def init(chart: Chart, z: Any, inverse: Any, score: Any, usable: Any = True) -> State:
    """The state after a first step to `z`. Traceable."""
    length = jnp.linalg.norm(z)
    theta = chart.origin + chart.right @ z
    stop = first_reason({Stop.STALLED: ~(usable & _admissible(chart, theta))})
    return State(theta, z, inverse, score, z, jnp.where(length > 0, length, jnp.inf), stop)


def step(state: State, raw_score: Any, chart: Chart, tolerance: Any, least_rate: Any) -> State:
    """Take the step that the score at `state.theta` asks for.

    If steps shrink by a factor r, the error left after a step s is at most `s r / (1 - r)`.
    We take r as four times the last ratio, and at least `least_rate`.
    """
    xp = namespace(raw_score)
    score = chart.left @ raw_score
    change = state.inverse @ (score - state.score)
    update = xp.outer(state.step - change, state.step @ state.inverse) / (state.step @ change)
    inverse = state.inverse + xp.where(all_finite(update), update, 0.0)
    move = -inverse @ score
    length = xp.linalg.norm(move)
    ratio = xp.where(all_finite(state.score), length / xp.linalg.norm(state.step), 0.125)
    rate = xp.clip(4 * xp.nan_to_num(ratio), least_rate, 0.9)
    error = xp.abs(chart.gauge @ move).max() * rate / (1 - rate)
    z = state.z + move
    theta = chart.origin + chart.right @ z
    stop = first_reason(
        {
            Stop.STALLED: ~_admissible(chart, theta),
            Stop.CONVERGED: error <= tolerance,
            Stop.DRIFTING: length > state.allowance,
        }
    )
    allowance = xp.where(xp.isinf(state.allowance), length, state.allowance / 2)
    stepped = State(theta, z, inverse, score, move, allowance, stop)
    return choose(state.stop == Stop.RUNNING, stepped, state)


step_batch = jax.jit(jax.vmap(step, in_axes=(0, 0, None, None, None)))


def _admissible(chart: Chart, theta: Any) -> jax.Array:
    return all_finite(theta) & ((chart.lower <= theta) & (theta <= chart.upper)).all()
