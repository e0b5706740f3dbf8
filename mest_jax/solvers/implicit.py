"""Newton's method inside one traced program, and the solution's derivatives.

By the implicit function theorem, a change in the inputs moves the solution by `-J^-1 d psi`,
where J is the Jacobian of the mean of psi. The iterations are never differentiated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from mest_jax.engine import kernels, whole
from mest_jax.engine.lapack import one_matrix_at_a_time
from mest_jax.engine.program import Program
from mest_jax.engine.runtime import float64
from mest_jax.engine.whole import Inputs
from mest_jax.solvers import newton, secant
from mest_jax.solvers.attempt import PROBE_LENGTHS, mispredicted
from mest_jax.solvers.gap import TOLERANCE
from mest_jax.solvers.loop import Stop, choose

_MAX_STEPS = 500
_PILOT_STRIDE = 16
_FEWEST_PILOT_TILES = 2


def solver(program: Program) -> Callable[[Inputs, Any], jax.Array]:
    """A function from the inputs and a start to the solution, which is NaN unless verified."""
    # Members take turns under `vmap`: batched LAPACK calls can hang, and none waits for another.
    run = sequential_vmap(one_matrix_at_a_time(partial(_solve, program)))

    @jax.custom_jvp
    def solve(inputs: Inputs, start: Any) -> Any:
        return run(inputs, start)

    @solve.defjvp
    @float64()
    @jax.default_matmul_precision("highest")
    def _(primals: Any, tangents: Any) -> Any:
        inputs, start = primals
        theta, left, right = solve(inputs, start)
        push = jax.jvp(lambda x: left @ x.tile(program).score(theta), (inputs,), tangents[:1])[1]

        def bend(z: jax.Array) -> jax.Array:
            return left @ jax.jvp(inputs.tile(program).score, (theta,), (right @ z,))[1]

        # In this frame the Jacobian is the identity but for rounding, which one correction removes.
        def corrected(apply: Any, b: jax.Array) -> jax.Array:
            return 2 * b - apply(b)

        move = -right @ jax.lax.custom_linear_solve(bend, push, corrected, corrected)
        return (theta, left, right), (move, jnp.zeros_like(left), jnp.zeros_like(right))

    return jax.jit(lambda inputs, start: solve(inputs, start)[0])


def _solve(program: Program, inputs: Inputs, start: jax.Array) -> tuple[Any, Any, Any]:
    """The solution, and a frame in which its Jacobian is the identity."""
    add_up, frame = inputs.summer(program), jnp.diag(jnp.where(start == 0, 1.0, jnp.abs(start)))
    first = _first_state(start, frame, frame)
    if len(inputs.weights) < _PILOT_STRIDE * inputs.tile_rows(program) * _FEWEST_PILOT_TILES:
        state = _by_newton(program, add_up, first)
    else:
        # As in `warm_start`: a subsample, gradients, and then all rows. One loop compiles once.
        def phase(state: newton.State, stride: Any) -> tuple[newton.State, None]:
            state = _by_newton(program, inputs.summer(program, stride), state)
            return jax.lax.cond(
                stride > 1, lambda: _approach(add_up, state, first), lambda: state
            ), None

        state = jax.lax.scan(phase, first, np.array([_PILOT_STRIDE, 1]))[0]
    diagonal = state.diagonal
    theta = state.point.theta + diagonal.right @ state.gap.step
    verified = (state.progress.stop == Stop.CONVERGED) & _is_confirmed(add_up, state)
    verified &= whole.is_sound(inputs.tile(program), theta)
    results = theta, diagonal.left / diagonal.curvature[:, None], diagonal.right
    return jax.tree.map(lambda x: jnp.where(verified, x, jnp.nan), results)


def _first_state(start: Any, left: Any, right: Any, accepted: int = 0) -> newton.State:
    blank = jax.tree.map(jnp.asarray, newton.init(np.zeros(len(start))))
    return blank._replace(
        progress=blank.progress._replace(theta=start),
        point=blank.point._replace(theta=start, left=left, right=right),
        diagonal=blank.diagonal._replace(left=left, right=right),
        search=blank.search._replace(trial=start),
        watch=blank.watch._replace(accepted=blank.watch.accepted + accepted),
    )


def _by_newton(program: Program, add_up: Callable[..., Any], first: newton.State) -> newton.State:
    def is_running(carry: tuple[Any, newton.State]) -> jax.Array:
        # A long straight way is no reason to stop here, where no other route would take over.
        steps, stop = carry[0], carry[1].progress.stop
        return (steps < _MAX_STEPS) & ((stop == Stop.RUNNING) | (stop == Stop.DRIFTING))

    def advance(carry: tuple[Any, newton.State]) -> tuple[Any, newton.State]:
        steps, state = carry
        local = add_up(kernels.local, state.search.trial, state.diagonal.left, state.diagonal.right)
        return steps + 1, newton.step(program.is_objective, state, local, None, newton.Settings())

    return jax.lax.while_loop(is_running, advance, (0, first))[1]


def _approach(add_up: Callable[..., Any], pilot: newton.State, first: newton.State) -> Any:
    """The state at which Broyden's steps from the pilot's solution end; `first` if they fail."""
    diagonal, origin = pilot.diagonal, pilot.point.theta
    gauge = jnp.diag(np.sqrt(_PILOT_STRIDE) / jnp.maximum(pilot.gap.se, pilot.gap.se.mean()))
    left = diagonal.left / diagonal.curvature[:, None]
    chart = secant.Chart(origin, left, diagonal.right, gauge, -np.inf, np.inf)

    def advance(carry: tuple[Any, secant.State]) -> tuple[Any, secant.State]:
        score = add_up(kernels.score, carry[1].theta)
        return carry[0] + 1, secant.step(carry[1], score, chart, TOLERANCE / 4, 0.05)

    stop = jnp.where(pilot.progress.stop == Stop.CONVERGED, np.int64(Stop.RUNNING), Stop.STALLED)
    _, last = jax.lax.while_loop(
        lambda carry: (carry[0] < secant.MAX_PASSES) & (carry[1].stop == Stop.RUNNING),
        advance,
        (0, secant.at_origin(chart)._replace(stop=stop)),
    )
    near = _first_state(last.theta, diagonal.left, diagonal.right, accepted=1)
    return choose(last.stop == Stop.CONVERGED, near, first)


def _is_confirmed(add_up: Callable[..., Any], state: newton.State) -> Any:
    """Whether a confirming step of any of the lengths succeeds."""
    judged = state.point.theta, state.diagonal, state.gap

    def probe(is_confirmed: Any, length: Any) -> tuple[Any, None]:
        def responds() -> jax.Array:
            score = partial(add_up, kernels.score)
            return ~mispredicted(score, lambda theta: theta, *judged, length).any()

        return jax.lax.cond(is_confirmed, lambda: True, responds), None

    return jax.lax.scan(probe, False, np.array(PROBE_LENGTHS))[0]
