"""One run of Newton's method, and the check that decides whether it found a solution."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from mest_jax.engine.kernels import Local
from mest_jax.engine.nudges import irregular_pattern
from mest_jax.solvers import loop, newton
from mest_jax.solvers.arrays import namespace
from mest_jax.solvers.frames import Diagonal
from mest_jax.solvers.gap import PROMISED_TOLERANCE, TOLERANCE, Gap
from mest_jax.solvers.loop import Progress, Stop, Trace
from mest_jax.solvers.newton import Settings, Watch
from mest_jax.solvers.system import System

# Lengths of the confirming step, in standard errors, and the error allowed in its prediction.
PROBE_LENGTHS = (1e-3, 1e-5, 1e-7)
_PROBE_ERROR = 0.05
# On this many rows the score is straight enough for a step that also shows its real slope.
_ROWS_FOR_A_LONG_PROBE = 10_000
# After more steps than a well-posed problem takes, these multiples of the step must all succeed.
_MANY_STEPS = 12
_STRETCHES = (1.0, -1.7, 2.9)
# So too if rounding can rule a direction: its worth to a row is under this share of the objective.
_FAINT = 1e-5
_INSPECTED = PROMISED_TOLERANCE / 2


@dataclass(frozen=True)
class Attempt:
    """Where Newton's method ended. In a batch, each array has a leading axis of members.

    Attributes:
        theta: The last point evaluated, over the system's free parameters.
        local: The evaluation there.
        regular: Whether the point is verified as an isolated solution.
        suspect: The frame's directions in which the verification failed.
        earlier: The paths that led to this attempt's start, made when they are asked for.
    """

    system: System
    theta: np.ndarray
    local: Local
    stop: Any
    regular: Any
    suspect: np.ndarray
    diagonal: Diagonal
    gap: Gap
    watch: Watch
    history: Progress
    earlier: tuple[Callable[[], Trace], ...] = ()

    @property
    def estimate(self) -> np.ndarray:
        """`theta` after the last, negligible, Newton step."""
        stepped = self.system.clip(self.theta + np.matvec(self.diagonal.right, self.gap.step))
        return np.where(self.regular[..., None], stepped, self.theta)

    @property
    def is_stationary(self) -> Any:
        return np.asarray((self.stop == Stop.CONVERGED) | (self.stop == Stop.FLAT))

    @property
    def badness(self) -> Any:
        return np.where(self.stop == Stop.NOT_FINITE, np.inf, self.system.badness(self.local))

    @property
    def resolution(self) -> Any:
        """Differences in `badness` below this mean nothing."""
        if not self.system.is_objective:
            return 1e-16 / self.system.rows.sample.n_obs
        grain = np.max(self.gap.rounding**2 * np.abs(self.diagonal.curvature), axis=-1)
        return 1e-11 * self.local.size + np.nan_to_num(8 * np.sqrt(self.local.size * grain) + grain)

    @property
    def trace(self) -> Trace:
        return Trace.join([*(path() for path in self.earlier), self.system.trace(self.history)])

    def after(self, before: "Attempt | Callable[[], Trace]") -> "Attempt":
        """This attempt as the continuation of another, or of a path."""
        if isinstance(before, Attempt):
            own = partial(before.system.trace, before.history)
            return replace(self, earlier=(*before.earlier, own, *self.earlier))
        return replace(self, earlier=(before, *self.earlier))


def attempt(
    system: System,
    start: np.ndarray,
    max_steps: int,
    *,
    tolerance: float = TOLERANCE,
    boldness: float = 1.0,
    like: Diagonal | None = None,
    confirm: bool = True,
    evaluated: Local | None = None,
) -> Attempt:
    """Run Newton's method from `start`, or from each row of it.

    `evaluated` is the evaluation at the start in the frame `like`, if that has been made.
    """
    known = [] if evaluated is None else [evaluated]
    step = newton.step_one if start.ndim == 1 else newton.step_batch
    settings = Settings(tolerance, boldness)

    def advance(state: newton.State) -> tuple[newton.State, Progress]:
        point = state.search.trial, state.diagonal.left, state.diagonal.right
        local = known.pop() if known else system.local(*point)
        return step(system.is_objective, state, local, system.bounds, settings)

    state, history = loop.run(advance, newton.init(system.clip(start), like), max_steps)
    local, diagonal, gap, watch = jax.tree.map(
        np.asarray, (state.point.local, state.diagonal, state.gap, state.watch)
    )
    theta, stop = history.theta[-1], history.stop[-1]
    candidates = np.asarray(stop == Stop.CONVERGED)
    worth = np.where(diagonal.pinned, np.inf, gap.se**2 * np.abs(diagonal.curvature)).min(-1)
    is_faint = system.is_objective & (worth * system.n_obs < _FAINT * local.size)
    is_doubted = bool((candidates & (is_faint | (watch.accepted > _MANY_STEPS))).any())
    suspect = unconfirmed(system, theta, diagonal, gap, candidates & confirm, is_doubted)
    regular = np.asarray(candidates & ~suspect.any(-1))
    return Attempt(system, theta, local, stop, regular, suspect, diagonal, gap, watch, history)


def reconfirmed(found: Attempt) -> Attempt:
    """`found`, no longer regular if its one confirming step succeeded by luck."""
    judged = found.system, found.theta, found.diagonal, found.gap
    suspect = unconfirmed(*judged, found.regular, is_doubted=True)
    return replace(found, regular=np.asarray(False), suspect=suspect) if suspect.any() else found


def inspect(system: System, theta: np.ndarray, confirm: bool = True) -> Attempt:
    """Judge `theta` as Newton's method would, without moving."""
    return attempt(system, theta, 4, tolerance=_INSPECTED, boldness=0.0, confirm=confirm)


def glance(system: System, theta: np.ndarray, like: Diagonal | None = None) -> Attempt:
    """`inspect` in one evaluation, if that shows a solution or a point far from one."""
    found = attempt(system, theta, 1, tolerance=_INSPECTED, boldness=0.0, like=like)
    return found if found.regular or found.gap.distance > 1e-2 else inspect(system, theta)


def prediction_error(diagonal: Diagonal, move: np.ndarray, score: np.ndarray) -> np.ndarray:
    """How far the `score` after a `move` is from its linear prediction, as a step in the frame."""
    xp = namespace(move)
    response = (xp.matvec(diagonal.left, score) - diagonal.score) / diagonal.curvature
    return response - xp.matvec(diagonal.right_inverse, move)


def unconfirmed(
    system: System,
    theta: np.ndarray,
    diagonal: Diagonal,
    gap: Gap,
    candidates: Any,
    is_doubted: bool = False,
) -> np.ndarray:
    """The directions in which the score does not respond to a step as the Jacobian says.

    A small Newton step is not proof of a solution. It is small also on a curved ridge, and where
    the scores have underflowed on the way to infinity; in both, this prediction fails. Where the
    score is rounding error, one step in twenty succeeds by luck, so a doubted point needs three.
    """
    suspect = ~diagonal.pinned & candidates[..., None]
    is_long = theta.ndim == 1 and system.rows.sample.n_rows >= _ROWS_FOR_A_LONG_PROBE
    for length in (1.0,) * (is_long and not is_doubted) + PROBE_LENGTHS:
        if not suspect.any():
            break
        judged = system.score, system.clip, theta, diagonal, gap, length
        wrong = np.any([mispredicted(*judged, k) for k in _STRETCHES[: 1 + 2 * is_doubted]], axis=0)
        suspect = wrong & suspect.any(-1, keepdims=True)
    return suspect


def mispredicted(
    score: Callable[[Any], Any],
    clip: Callable[[Any], Any],
    theta: Any,
    diagonal: Diagonal,
    gap: Gap,
    length: Any,
    stretch: float = 1.0,
) -> Any:
    """The directions in which one confirming step, of `length` standard errors, fails."""
    xp, moves = namespace(theta), ~diagonal.pinned
    pooled = xp.sqrt((gap.se**2).sum(-1, keepdims=True) / xp.maximum(moves.sum(-1)[..., None], 1))
    floor = xp.maximum(100 * xp.abs(gap.step), 1000 * gap.rounding)
    sizes = xp.maximum(length * xp.maximum(gap.se, pooled), floor)
    sizes = xp.where(sizes > 0, sizes, length) * abs(stretch)
    pattern = np.sign(stretch) * irregular_pattern(theta.shape[-1])
    move = xp.matvec(diagonal.right, moves * pattern * sizes)
    move *= xp.where((clip(theta + move) == theta + move).all(-1), 1, -1)[..., None]
    probe = clip(theta + move)
    error = prediction_error(diagonal, probe - theta, score(probe))
    return moves & ~(xp.abs(error) <= _PROBE_ERROR * sizes)
