"""Full Newton steps, for as long as the safeguards would have nothing to do.

A Cholesky factor is all of their algebra. That is most of the trust region's cost with few rows,
many parameters or many data sets. Where a Hessian costs many gradients, gradients take the steps
between two of them: by BFGS in one fit, and with the last Jacobian in a batch.
"""

from typing import NamedTuple

import numpy as np

from mest_jax.engine.kernels import FirstOrder, SecondOrder
from mest_jax.engine.structure import dispatch
from mest_jax.runtime.settings import Route
from mest_jax.solvers import loop
from mest_jax.solvers.candidate import Candidate, PathFlags
from mest_jax.solvers.factorisation import Factorisation
from mest_jax.solvers.gap import TOLERANCE, measure_gap
from mest_jax.solvers.linalg import ROUNDING, diagonal_of, inverse_root
from mest_jax.solvers.loop import Progress, Stop
from mest_jax.solvers.methods import bfgs, newton
from mest_jax.solvers.system import System
from mest_jax.solvers.verify import verify
from mest_jax.types import Array

_MAX_HESSIANS = 12
# Between two Hessians: by BFGS, by BFGS where a Hessian is cheap, and with the last Jacobian.
_MAX_GRADIENTS, _SPARSE_GRADIENTS, _MAX_CHORDS = 100, 8, 12
_MANY_PARAMETERS = 64
_ROWS_PER_PARAMETER = 6
# Of a direction's curvature, the share that the others must leave unexplained.
_LEAST_PIVOT = 1e-8
# Past this variance inflation factor, the safeguarded method judges the rank.
_MAX_INFLATION = 1e8
# The least share of its promised gain that a step must make.
_SUFFICIENT_GAIN = 1 / 4
# In standard errors: a step this short that no longer shrinks is rounding error.
_STAGNANT = 1e-3
# BFGS's steps understate the distance, so they go on to this share of the tolerance.
_BFGS_MARGIN = 0.03
# The last Jacobian is kept while each step with it is this many times shorter than the one before.
_CHORD_GAIN = 100


class _Frame(NamedTuple):
    left: Array
    right: Array
    inverse: Array


class _Model(NamedTuple):
    """An evaluation, and the frame in which its Jacobian is the identity.

    Attributes:
        change: From the frame in which it was evaluated to that one.
        variance: Roughly that of a coordinate of the frame; NaN if it cannot be trusted.
    """

    theta: Array
    derivatives: SecondOrder
    change: _Frame
    frame: _Frame
    variance: Array


class _State(NamedTuple):
    """`trial` must improve on the last step's squared `length`, and lie below `ceiling`."""

    trial: Array
    frame: _Frame
    length: Array
    ceiling: Array
    stop: Array
    model: _Model | None = None
    hessians: int = 0


def solve(system: System, start: Array, max_steps: int) -> Candidate | None:
    """A verified minimum; or None, as soon as the problem looks anything but convex and easy."""
    if not system.is_objective:
        return None
    is_wide = len(start) >= _MANY_PARAMETERS and Route.BFGS.is_enabled
    state, path = _at(start), bfgs.Path()

    def by_gradients(model: _Model, variance: Array) -> Array:
        budget = _SPARSE_GRADIENTS if system.is_sparse else _MAX_GRADIENTS
        shortest = float((_BFGS_MARGIN * TOLERANCE) ** 2 * variance)
        path[:] = bfgs.descend(system, path, model.frame.right, shortest, budget)
        return path[-1][0]

    def advance(state: _State) -> _State:
        state, model = _judged(system, state)
        path.append((model.theta, FirstOrder(*model.derivatives[:3])))
        if state.stop != Stop.RUNNING:
            return state
        if is_wide:
            return state._replace(trial=by_gradients(model, model.variance))
        trial = model.theta - model.frame.right @ (model.frame.left @ model.derivatives.score)
        if (system.clip(trial) != trial).any():
            return state._replace(stop=np.asarray(Stop.DECLINED))
        ceiling = state.ceiling - _SUFFICIENT_GAIN * state.length / 2
        return state._replace(trial=trial, ceiling=ceiling)

    n_rows, n_chosen = system.source.n_rows, _ROWS_PER_PARAMETER * len(start)
    if is_wide and 3 * n_chosen < n_rows and not system.is_sparse:
        pilot = _evaluate(system.on(system.rows.subsample(n_chosen, system.rows.shape)), state)
        if np.isfinite(pilot.variance):
            path.append((start, system.first_order(start)))
            trial = by_gradients(pilot, pilot.variance * n_chosen / n_rows)
            state = state._replace(trial=trial, frame=pilot.frame)
    state = loop.run(advance, state, min(max_steps, _MAX_HESSIANS))
    if state.stop != Stop.CONVERGED:
        return None
    points = [(theta, at.value, np.sqrt(at.score @ at.score), Stop.RUNNING) for theta, at in path]
    history = Progress(*map(np.array, zip(*points, strict=True)))
    found = _proposal(system, state, history, (Route.FULL_NEWTON, *[Route.BFGS] * is_wide))
    if _keeps_its_digits(state) and (system.bounds is None or (found.theta != system.bounds).all()):
        found = verify(found)
    if not found.is_verified:
        left = min(max(max_steps - state.hessians, 1), _MAX_HESSIANS)
        found = newton.solve(system, found.theta, left, found.factors).after(found)
    return found if found.is_verified else None


def solve_each(system: System, starts: Array) -> Candidate:
    """The same for a batch of data sets, each of which is verified or not."""
    is_contracting = np.ones(len(starts), bool)

    def advance(state: _State) -> _State:
        state, model = _judged(system, state)
        trial, contracts = _chord_steps(system, model, state.stop == Stop.RUNNING)
        np.logical_and(is_contracting, contracts, out=is_contracting)
        is_lost = ~is_contracting & (not system.is_objective)
        return state._replace(trial=trial, stop=np.where(is_lost, Stop.DECLINED, state.stop))

    state = loop.run(advance, _at(starts), _MAX_HESSIANS)
    assert state.model is not None
    # Where there may be several solutions, only a contracting path surely ends where a fit's does.
    is_sure = is_contracting | np.isfinite(state.model.variance).all()
    state = state._replace(stop=np.where(is_sure, state.stop, Stop.DECLINED))
    return verify(_proposal(system, state, None, (Route.VECTORISED, Route.FULL_NEWTON)))


def _at(start: Array) -> _State:
    scale, identity = np.where(start == 0, 1.0, np.abs(start))[..., None], np.eye(start.shape[-1])
    frame = _Frame(identity * scale, identity * scale, identity / scale)
    unknown = np.asarray(np.inf)
    return _State(start, frame, unknown, unknown, np.zeros(start.shape[:-1], np.int64))


def _judged(system: System, state: _State) -> tuple[_State, _Model]:
    """The state after one Hessian at its trial point."""
    model = _evaluate(system, state)
    derivatives, step = model.derivatives, np.matvec(model.frame.left, model.derivatives.score)
    length = np.vecdot(step, step)
    is_stuck = ~(length < state.length)
    is_lower = derivatives.value <= state.ceiling + ROUNDING * derivatives.size
    is_sound = np.isfinite(model.variance) & is_lower & (state.stop != Stop.DECLINED)
    has_arrived = length <= np.where(is_stuck, _STAGNANT, TOLERANCE) ** 2 * model.variance
    is_lost = ~is_sound | (is_stuck & ~has_arrived & system.is_objective)
    stop = np.where(is_lost, Stop.DECLINED, has_arrived * np.int64(Stop.CONVERGED))
    hessians = state.hessians + 1
    return _State(state.trial, model.frame, length, derivatives.value, stop, model, hessians), model


def _evaluate(system: System, state: _State) -> _Model:
    theta, old = state.trial, state.frame
    raw = system.structured(theta, old.right, old.inverse)
    derivatives = raw or system.second_order(theta, old.left, old.right)
    change, variance = (_by_cholesky if system.is_objective else _by_inverse)(derivatives)
    if raw:
        return _Model(theta, derivatives, change, change, variance)
    right = old.right @ change.right
    left = right.mT if system.is_objective else change.left @ old.left
    frame = _Frame(left, right, change.inverse @ old.inverse)
    return _Model(theta, derivatives, change, frame, variance)


def _by_cholesky(derivatives: SecondOrder) -> tuple[_Frame, Array]:
    (whiten, root), bending = inverse_root(derivatives.jacobian), diagonal_of(derivatives.jacobian)
    is_definite = (diagonal_of(root) ** 2 > _LEAST_PIVOT * bending).all(-1)
    variance = np.vecdot(diagonal_of(derivatives.meat), 1 / bending) / bending.shape[-1]
    return _Frame(whiten, whiten.mT, root.mT), np.where(is_definite, variance, np.nan)


def _by_inverse(derivatives: SecondOrder) -> tuple[_Frame, Array]:
    """For a batch of equations, each of whose coordinates has units of its own."""
    jacobian, identity = derivatives.jacobian, np.eye(derivatives.score.shape[-1])
    is_invertible = np.isfinite(np.linalg.slogdet(jacobian).logabsdet)
    inverse = np.linalg.inv(np.where(is_invertible[:, None, None], jacobian, identity))
    # This condition number changes with the units of neither equations nor parameters.
    condition = np.abs(inverse * jacobian.mT).sum((1, 2))
    se = np.sqrt(np.vecdot(inverse @ derivatives.meat, inverse))[..., None]
    variance = np.where(is_invertible & (condition * _LEAST_PIVOT < 1), 1.0, np.nan)
    return _Frame(inverse / se, identity * se, identity / se), variance


class _Chord(NamedTuple):
    """`step` leads on from `theta`. It is tried in full, and halved until the next is shorter."""

    theta: Array
    step: Array
    share: Array
    has_contracted: Array
    is_contracting: Array
    stop: Array


def _chord_steps(system: System, model: _Model, moves: Array) -> tuple[Array, Array]:
    """Where to take the next Hessians, and which members halved each step on the way."""
    (left, right, _), goal = model.frame, TOLERANCE * np.sqrt(model.variance) / 4

    def advance(state: _Chord) -> _Chord:
        trial = state.theta + np.matvec(right, state.step) * state.share[:, None]
        following, is_running = -np.matvec(left, system.score(trial)), state.stop == Stop.RUNNING
        last, length = (np.linalg.norm(step, axis=1) for step in (state.step, following))
        taken = is_running & (length < last) & (system.clip(trial) == trial).all(1)
        halves, is_open = taken & (2 * length < last), taken & (length**2 > goal * last)
        is_worth_keeping = not (is_open & (_CHORD_GAIN * length > last)).any()
        goes_on = (is_open & is_worth_keeping) | (is_running & ~taken & system.is_objective)
        return _Chord(
            np.where(taken[:, None], trial, state.theta),
            np.where(taken[:, None], following, state.step),
            np.where(taken, 1.0, state.share / 2),
            np.where(is_running, halves, state.has_contracted),
            state.is_contracting & (halves | ~is_running),
            np.where(goes_on, Stop.RUNNING, Stop.CONVERGED),
        )

    step = -np.matvec(left, model.derivatives.score)
    stop = np.where(moves, Stop.RUNNING, Stop.CONVERGED)
    first = _Chord(model.theta, step, 1.0 * moves, moves & False, moves | True, stop)
    last = loop.run(advance, first, _MAX_CHORDS)
    further = system.clip(last.theta + np.matvec(right, last.step))
    return np.where(last.has_contracted[:, None], further, last.theta), last.is_contracting


def _proposal(
    system: System, state: _State, history: Progress | None, route: tuple[Route, ...]
) -> Candidate:
    assert state.model is not None
    theta, derivatives, change, frame, _ = state.model
    ones, no = np.ones(theta.shape), np.zeros(theta.shape, bool)
    score = np.matvec(frame.left, derivatives.score)
    meat = change.left @ derivatives.meat @ change.left.mT
    factors = Factorisation(*frame, ones, score, meat, no, no, 0 * ones)
    derivatives = derivatives._replace(jacobian=np.eye(theta.shape[-1]), meat=meat)
    judged = factors, measure_gap(theta, factors), PathFlags.after(state.hessians, theta)
    return Candidate(system, theta, derivatives, state.stop, *judged, history, route)


def _keeps_its_digits(state: _State) -> bool:
    assert state.model is not None
    is_exact = dispatch.inflation(*state.model.change[1:]) <= dispatch.MAX_CANCELLATION
    return is_exact and dispatch.inflation(*state.frame[1:]) <= _MAX_INFLATION
