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
from mest_jax.engine.whole import Inputs
from mest_jax.solvers import newton
from mest_jax.solvers.attempt import PROBE_LENGTHS, mispredicted
from mest_jax.solvers.loop import Stop

_MAX_STEPS = 500


def solver(program: Program) -> Callable[[Inputs, Any], jax.Array]:
    """A function from the inputs and a start to the solution, which is NaN unless verified."""
    # Members take turns under `vmap`: batched LAPACK calls can hang, and none waits for another.
    run = sequential_vmap(one_matrix_at_a_time(partial(_solve, program)))

    @jax.custom_jvp
    def solve(inputs: Inputs, start: Any) -> Any:
        return run(inputs, start)

    @solve.defjvp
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
    add_up, first = inputs.summer(program), newton.init(np.zeros(program.size))
    frame = jnp.diag(jnp.where(start == 0, 1.0, jnp.abs(start)))
    first = first._replace(
        progress=first.progress._replace(theta=start),
        point=first.point._replace(theta=start, left=frame, right=frame),
        diagonal=first.diagonal._replace(left=frame, right=frame),
        search=first.search._replace(trial=start),
    )

    def is_running(carry: tuple[Any, newton.State]) -> jax.Array:
        # A long straight way is no reason to stop here, where no other route would take over.
        stop = carry[1].progress.stop
        return (carry[0] < _MAX_STEPS) & ((stop == Stop.RUNNING) | (stop == Stop.DRIFTING))

    def advance(carry: tuple[Any, newton.State]) -> tuple[Any, newton.State]:
        steps, state = carry
        local = add_up(kernels.local, state.search.trial, state.diagonal.left, state.diagonal.right)
        return steps + 1, newton.step(program.is_objective, state, local, None, newton.Settings())

    _, state = jax.lax.while_loop(is_running, advance, (0, first))
    diagonal = state.diagonal
    theta = state.point.theta + diagonal.right @ state.gap.step
    verified = (state.progress.stop == Stop.CONVERGED) & _is_confirmed(add_up, state)
    verified &= whole.is_sound(inputs.tile(program), theta)
    results = theta, diagonal.left / diagonal.curvature[:, None], diagonal.right
    return jax.tree.map(lambda x: jnp.where(verified, x, jnp.nan), results)


def _is_confirmed(add_up: Callable[..., Any], state: newton.State) -> Any:
    """Whether a confirming step of any of the lengths succeeds."""
    judged = state.point.theta, state.diagonal, state.gap

    def probe(is_confirmed: Any, length: Any) -> tuple[Any, None]:
        def responds() -> jax.Array:
            score = partial(add_up, kernels.score)
            return ~mispredicted(score, lambda theta: theta, *judged, length).any()

        return jax.lax.cond(is_confirmed, lambda: True, responds), None

    return jax.lax.scan(probe, False, np.array(PROBE_LENGTHS))[0]
