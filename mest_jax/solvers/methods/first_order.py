"""Running a method that needs only gradients, to the same standard as Newton's.

Steps run in compiled bursts. A method cannot tell a standard error from its gradient, so now
and then a Hessian supplies a gauge for that, and the last one verifies the point.
For equations, the methods minimise half the squared norm of their mean.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.kernels import FirstOrder
from mest_jax.engine.rows import checks, directional
from mest_jax.engine.rows.store import Chunk
from mest_jax.engine.tracing.program import Program
from mest_jax.errors import EstimationError, InputError
from mest_jax.runtime.settings import Route
from mest_jax.solvers import loop
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.factorisation import Factorisation
from mest_jax.solvers.gap import PROMISED_TOLERANCE, gauge
from mest_jax.solvers.linalg import ROUNDING, namespace
from mest_jax.solvers.loop import Progress, Stop, Trace, all_finite, choose, first_reason
from mest_jax.solvers.methods import newton
from mest_jax.solvers.methods.gradient_descent import GradientDescent
from mest_jax.solvers.methods.lbfgs import LBFGS
from mest_jax.solvers.methods.method import ARMIJO, Iterate, Method
from mest_jax.solvers.methods.newton import Newton
from mest_jax.solvers.methods.optax_optimiser import Optax, Optimiser
from mest_jax.solvers.system import System
from mest_jax.solvers.verify import verify
from mest_jax.types import Array, PyTree

_BURST, _MAX_BURSTS = 256, 64
# In standard errors: where a method stops, and beyond what a crude frame shows that it must go on.
_AIM, _FAR = PROMISED_TOLERANCE / 10, 1e-2
# A move has vanished below this share of a parameter plus this amount.
_LEAST_RELATIVE_MOVE, _LEAST_MOVE = 1e-15, 1e-100

FirstOrderSolver: TypeAlias = GradientDescent | LBFGS | Optax
Solver: TypeAlias = Newton | FirstOrderSolver


class Setting(NamedTuple):
    """`max |gauge @ score|` estimates the distance to the solution, over that at which to stop."""

    base: Array
    free: Array
    equations: Array
    lower: Array
    upper: Array
    gauge: Array


class State(NamedTuple):
    progress: Progress
    gradient: Array
    trial: Array
    memory: PyTree
    steps_left: Array

    @property
    def stop(self) -> Array:
        return self.progress.stop

    @staticmethod
    def at(start: np.ndarray, memory: PyTree, max_steps: int) -> "State":
        """Before the first evaluation. A leading axis on `start` and `memory` makes a batch."""
        count, unknown = np.zeros(start.shape[:-1], np.int64), np.full(start.shape[:-1], np.nan)
        progress = Progress(start, unknown, unknown, count + int(Stop.RUNNING))
        return State(progress, 0 * start, start, memory, count + max_steps)


def read_solver(solver: Solver | Optimiser | None) -> Solver:
    if solver is None:
        return Newton()
    if isinstance(solver, Solver):
        return solver
    if not isinstance(solver, type) and hasattr(solver, "init") and hasattr(solver, "update"):
        return Optax(solver)
    raise InputError(
        "solver must be mx.Newton(), mx.GradientDescent(), mx.LBFGS() or an optax optimiser "
        f"such as optax.adam(0.1), not {solver!r}."
    )


def solve(system: System, start: np.ndarray, solver: FirstOrderSolver) -> Candidate:
    """Run `solver` until Newton's check passes, or finds the point stationary but singular."""
    found = assess(system, start)
    if found.stop == Stop.NOT_FINITE:
        checks.check_finite(system.rows, system.full(start))
        found = assess(system := system.in_forward_mode(), start)
    method, memory = solver.init(start, scales_at(found))
    state, joined = State.at(start, memory, solver.max_steps), system.on(system.rows.in_one_chunk())
    path, count = [found.trace], 1
    while not found.is_stationary:
        running = state.progress._replace(stop=np.asarray(Stop.RUNNING, np.int64))
        steps = bursts(joined, method, state._replace(progress=running), _gauge(found))
        states, histories = zip(*islice(steps, count), strict=True)
        state, path = states[-1], [*path, *map(system.trace, histories)]
        found = assess(system, state.progress.theta, found.factors)
        count = min(2 * count, _MAX_BURSTS)
        if state.stop in (Stop.STALLED, Stop.NOT_FINITE) and not found.is_stationary:
            raise _failure(found, Trace.join(path), int(state.stop), int(state.steps_left))
    return replace(found, route=(Route.FIRST_ORDER,)).after(lambda: Trace.join(path))


def bursts(
    system: System, method: Method, state: State, gauge: Array
) -> Iterator[tuple[State, Progress]]:
    """Yield each burst's last state and its iterates, until `max |gauge @ score| <= 1`.

    The rows must be in one chunk. In a batch, the progress is evaluations by members.
    """
    rows, bounds = system.rows, (system.lower[system.free], system.upper[system.free])
    setting = Setting(system.base, system.free, system.equations, *bounds, gauge)
    burst = rows.program.compiled(_burst if state.trial.ndim == 1 else _burst_each, method)
    # As NumPy, the state has the same types in every call, and so compiles once.
    state = jax.tree.map(np.asarray, state)
    while not state.stop.all():
        state, history = jax.tree.map(
            np.asarray, burst(rows.consts, rows.chunks[0], setting, state)
        )
        is_running = (history.stop == Stop.RUNNING).reshape(_BURST, -1).any(1)
        yield state, Progress(*(field[: is_running.sum() + 1] for field in history))


def assess(system: System, theta: np.ndarray, like: Factorisation | None = None) -> Candidate:
    """The verdict at `theta`: from one evaluation, if that shows a solution or a point far off."""
    found = verify(newton.evaluate(system, theta, 1, like))
    is_clear = found.is_verified or found.gap.distance > _FAR
    return found if is_clear else verify(newton.evaluate(system, theta))


def scales_at(found: Candidate) -> np.ndarray:
    """The parameters' scales, from the curvature at a point."""
    scale = 1 / np.linalg.norm(found.factors.right_inverse, axis=0)
    return np.where(np.isfinite(scale), scale, 1.0)


def _gauge(found: Candidate) -> np.ndarray:
    factors = found.factors
    sizes = gauge(factors.right, factors.covariance, 0.0 * found.theta)
    return sizes * factors.compliance @ factors.left / _AIM


def _failure(found: Candidate, trace: Trace, stop: int, steps_left: int) -> EstimationError:
    objectives = trace.objectives if found.system.is_objective else trace.gradient_norms
    where = f"{found.gap.distance:.2g} standard errors from a solution"
    if stop == Stop.NOT_FINITE or objectives[-1] > objectives[0]:
        cause = "The solver diverged: its step is too large. Use a smaller step"
    elif steps_left <= 0:
        cause = f"The solver ran out of steps {where}. Raise max_steps, scale the covariates"
    else:
        cause = f"The solver stalled {where}. Scale the covariates"
    message = f"No solution was verified. {cause}, or use the default solver, mx.Newton()."
    return EstimationError(message, trace.estimates[-1], trace)


def _burst_each(
    program: Program,
    method: Method,
    consts: list[Value],
    chunk: Chunk,
    setting: Setting,
    state: State,
) -> tuple[State, Progress]:
    member = partial(_burst, program, method, consts, chunk, setting)
    return jax.vmap(member, out_axes=(0, 1))(state)


def _burst(
    program: Program,
    method: Method,
    consts: list[Value],
    chunk: Chunk,
    setting: Setting,
    state: State,
) -> tuple[State, Progress]:
    def evaluate(theta: Array) -> tuple[FirstOrder, Value]:
        full = jnp.asarray(setting.base).at[setting.free].set(theta)
        return directional.objective(program, consts, chunk, full, setting.free, setting.equations)

    @jax.custom_jvp
    def objective(theta: Array) -> Array:
        return evaluate(theta)[0].value

    @objective.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        here, gradient = evaluate(*primals)
        return here.value, gradient @ tangents[0]

    def advance(state: State) -> State:
        return _step(method, state, *evaluate(state.trial), objective, setting)

    return loop.record(advance, state, _BURST, on_device=True)


def _step(
    method: Method,
    state: State,
    here: FirstOrder,
    gradient: Value,
    objective: Callable[[Array], Array],
    setting: Setting,
) -> State:
    old, theta, xp = state.progress, state.trial, namespace(state.trial)
    moved = theta - old.theta
    finite = all_finite(here.value, gradient)
    # Close to the solution, differences of the objective are rounding error; slopes are not.
    change, by_slopes = here.value - old.value, moved @ (state.gradient + gradient) / 2
    change = xp.where(xp.abs(change - by_slopes) <= ROUNDING * here.size, by_slopes, change)
    falls = xp.isnan(old.value) | (change <= ARMIJO * xp.minimum(moved @ state.gradient, 0.0))
    accepted = finite & (falls | (not method.backtracks))

    held = ((theta <= setting.lower) & (gradient > 0)) | ((theta >= setting.upper) & (gradient < 0))
    gradient = xp.where(held, 0.0, gradient)
    move, memory = method.propose(state.memory, Iterate(theta, here.value, gradient, objective))
    progress = Progress(theta, here.value, xp.linalg.norm(here.score), old.stop)
    trial = xp.clip(theta + xp.where(held, 0.0, move), setting.lower, setting.upper)
    state = choose(
        accepted,
        State(progress, gradient, trial, memory, state.steps_left),
        state._replace(trial=old.theta + moved * xp.where(finite, 0.4, 0.1)),
    )
    distance = xp.abs(setting.gauge @ xp.where(held, 0.0, here.score)).max()
    least = _LEAST_RELATIVE_MOVE * xp.abs(old.theta) + _LEAST_MOVE
    vanished = ~accepted & (xp.abs(moved) <= least).all()
    reasons = {
        Stop.NOT_FINITE: (~finite & (not method.backtracks)) | ~all_finite(state.trial),
        Stop.STALLED: (state.steps_left <= 1) | vanished | (accepted & ~gradient.any()),
        Stop.CONVERGED: accepted & (distance <= 1),
    }
    progress = state.progress._replace(stop=first_reason(reasons))
    return state._replace(progress=progress, steps_left=state.steps_left - 1)
