"""The loop that every solver runs in, and the record that it keeps.

A method is a pure `step(state, evaluation) -> state` that judges the trial point just
evaluated and names the next one. It never sees rows, so one step serves a single fit and,
under `vmap`, a batch of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import and_
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.problem.parameters import read_only
from mest_jax.solvers.arrays import namespace

State = TypeVar("State")
Tree = TypeVar("Tree")


class Stop(IntEnum):
    """Why a method stopped. `RUNNING` after the loop means that it ran out of steps."""

    RUNNING = 0
    CONVERGED = 1
    FLAT = 2  # Converged, except in directions without curvature.
    STALLED = 3
    DRIFTING = 4
    NOT_FINITE = 5


class Progress(NamedTuple):
    """The current iterate."""

    theta: Any
    value: Any
    gradient_norm: Any
    stop: Any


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
    advance: Callable[[State], tuple[State, Progress]], state: State, max_calls: int
) -> tuple[State, Progress]:
    """Call `advance` until every member has stopped. Returns the state and all progress.

    `advance` takes one step or several, and reports them along a leading axis.
    """
    history = []
    for _ in range(max_calls):
        state, progress = advance(state)
        history.append(Progress(*map(np.asarray, progress)))
        if (history[-1].stop[-1] != Stop.RUNNING).all():
            break
    return state, Progress(*map(np.concatenate, zip(*history, strict=True)))


def choose(condition: Any, if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where` over pytrees."""
    if namespace(condition) is not jnp:
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def first_reason(reasons: dict[Stop, Any]) -> Any:
    """The first reason to stop that holds, or `RUNNING`."""
    stop = np.int64(Stop.RUNNING)
    for reason, holds in reversed(reasons.items()):
        stop = choose(holds, np.int64(reason), stop)
    return stop


def all_finite(*arrays: Any) -> Any:
    return reduce(and_, (namespace(array).isfinite(array).all() for array in arrays))
