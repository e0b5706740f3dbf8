"""The loop that every solver runs in, and the record that it keeps.

A method is a pure `step(state) -> state` that evaluates its trial point, judges it, and names the
next one. One fit takes its steps on the host in NumPy, which needs no compiling. The same step runs
on the device, for a batch or under the caller's transformations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import and_
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.problem.parameters import read_only
from mest_jax.solvers.linalg import Truth, namespace
from mest_jax.types import Array

Tree = TypeVar("Tree")


class Stop(IntEnum):
    """Why a method stopped. `RUNNING` after the loop means that it ran out of steps."""

    RUNNING = 0
    CONVERGED = 1
    FLAT = 2  # Converged, except in directions without curvature.
    STALLED = 3
    DRIFTING = 4
    NOT_FINITE = 5
    DECLINED = 6  # By a method without safeguards, on a problem that may need them.


class _Stops(Protocol):
    @property
    def stop(self) -> Array | int:
        """A `Stop`, or one for each member of a batch."""


class _Reports(_Stops, Protocol):
    @property
    def progress(self) -> "Progress": ...


State = TypeVar("State", bound=_Stops)
Reporting = TypeVar("Reporting", bound=_Reports)


class Progress(NamedTuple):
    """The current iterate."""

    theta: Array
    value: Array
    gradient_norm: Array
    stop: Array


@dataclass(frozen=True)
class Trace:
    """A solver's path, from the start point on.

    Attributes:
        estimates: One flat parameter vector for each iterate.
        objectives: The mean of the function as written; NaN for equations.
        gradient_norms: The Euclidean norm of the mean gradient, or of the mean equations.
    """

    estimates: np.ndarray
    objectives: np.ndarray
    gradient_norms: np.ndarray

    def __len__(self) -> int:
        return len(self.estimates)

    def as_written(self, sign: float) -> "Trace":
        """A read-only copy, with the objectives in the sign that the user wrote."""
        arrays = self.estimates, sign * self.objectives, self.gradient_norms
        return Trace(*map(read_only, arrays))

    @staticmethod
    def join(traces: Sequence["Trace"]) -> "Trace":
        """One path from several, in which no point follows itself."""
        parts = [(t.estimates, t.objectives, t.gradient_norms) for t in traces]
        estimates, objectives, norms = map(np.concatenate, zip(*parts, strict=True))
        is_new = np.r_[True, (estimates[1:] != estimates[:-1]).any(1)]
        return Trace(estimates[is_new], objectives[is_new], norms[is_new])


def run(
    step: Callable[[State], State], state: State, max_steps: int, on_device: bool = False
) -> State:
    """Step until every member has stopped. On the device, this is traced into one loop."""
    if on_device:
        return jax.lax.while_loop(
            lambda carry: (carry[0] < max_steps) & jnp.any(carry[1].stop == Stop.RUNNING),
            lambda carry: (carry[0] + 1, step(carry[1])),
            (0, state),
        )[1]
    for _ in range(max_steps):
        if np.asarray(state.stop).all():
            break
        state = step(state)
    return state


def record(
    step: Callable[[Reporting], Reporting],
    state: Reporting,
    max_steps: int,
    on_device: bool = False,
) -> tuple[Reporting, Progress]:
    """`run`, with the progress after each step. The device repeats the last up to `max_steps`."""
    if on_device:

        def once(state: Reporting, _: None) -> tuple[Reporting, Progress]:
            state = jax.lax.cond(state.stop == Stop.RUNNING, step, lambda same: same, state)
            return state, state.progress

        return jax.lax.scan(once, state, length=max_steps)
    history = []

    def noted(state: Reporting) -> Reporting:
        history.append((state := step(state)).progress)
        return state

    return run(noted, state, max_steps), Progress(*map(np.array, zip(*history, strict=True)))


def choose(condition: Truth | bool, if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where` over pytrees."""
    if namespace(condition) is not jnp:
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def first_reason(reasons: dict[Stop, Truth]) -> Array:
    """The first reason to stop that holds, or `RUNNING`."""
    stop = np.asarray(Stop.RUNNING, np.int64)
    for reason, holds in reversed(reasons.items()):
        stop = choose(holds, np.asarray(reason, np.int64), stop)
    return stop


def all_finite(*arrays: Array) -> Array:
    return reduce(and_, (namespace(array).isfinite(array).all() for array in arrays))
