"""Newton's method inside one traced program, and the solution's derivatives.

By the implicit function theorem, a change in the inputs moves the solution by `-J^-1 d psi`,
where J is the Jacobian of the mean of psi. The iterations are never differentiated.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from mest_jax.engine.graphs import out_of_range
from mest_jax.engine.graphs.lapack import one_matrix_at_a_time
from mest_jax.engine.nonsmooth import census
from mest_jax.engine.rows import checks
from mest_jax.engine.rows.traced import Inputs, TracedRows
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing.program import Program
from mest_jax.runtime.scope import float64
from mest_jax.solvers import loop
from mest_jax.solvers.gap import TOLERANCE
from mest_jax.solvers.loop import Stop, choose
from mest_jax.solvers.methods import broyden, newton
from mest_jax.solvers.strategy import subsample
from mest_jax.solvers.system import System
from mest_jax.solvers.verify import verify
from mest_jax.types import Array, PyTree

_MAX_STEPS = 500
_FEWEST_PILOT_TILES = 2

# The solution, and a frame in which its Jacobian is the identity.
_Solved: TypeAlias = tuple[Array, Array, Array]


def solver(program: Program) -> Callable[[Inputs, jax.Array], jax.Array]:
    """A function from the inputs and a start to the solution, which is NaN unless verified."""
    # Members take turns under `vmap`: batched LAPACK calls can hang, and none waits for another.
    run = sequential_vmap(one_matrix_at_a_time(partial(_solve, program)))

    @jax.custom_jvp
    def solve(inputs: Inputs, start: jax.Array) -> _Solved:
        return run(inputs, start)

    @solve.defjvp
    @float64()
    @jax.default_matmul_precision("highest")
    def _(primals: tuple[Inputs, jax.Array], tangents: PyTree) -> PyTree:
        inputs, start = primals
        theta, left, right = solve(inputs, start)
        push = jax.jvp(lambda x: left @ x.tile(program).score(theta), (inputs,), tangents[:1])[1]

        def bend(z: jax.Array) -> jax.Array:
            return left @ jax.jvp(inputs.tile(program).score, (theta,), (right @ z,))[1]

        # In this frame the Jacobian is the identity but for rounding, which one correction removes.
        def corrected(apply: Callable[[jax.Array], jax.Array], b: jax.Array) -> jax.Array:
            return 2 * b - apply(b)

        move = -right @ jax.lax.custom_linear_solve(bend, push, corrected, corrected)
        return (theta, left, right), (move, jnp.zeros_like(left), jnp.zeros_like(right))

    return jax.jit(lambda inputs, start: solve(inputs, start)[0])


def _solve(program: Program, inputs: Inputs, start: Array) -> _Solved:
    rows, places = TracedRows(program, inputs), np.arange(len(start))
    open_end = np.full(len(start), np.inf)
    system, first = System(rows, start, places, places, -open_end, open_end), newton.init(start)

    # As in `subsample.solve`: a pilot, gradients, and then all rows. One loop compiles once.
    def phase(state: newton.State, stride: Array) -> tuple[newton.State, None]:
        state = _by_newton(system.on(TracedRows(program, inputs, stride)), state)
        state = jax.lax.cond(stride > 1, lambda: _approach(system, state, first), lambda: state)
        return state, None

    if rows.n_tiles < subsample.SHARE * _FEWEST_PILOT_TILES:
        state = _by_newton(system, first)
    else:
        state = jax.lax.scan(phase, first, np.array([subsample.SHARE, 1]))[0]
    found = verify(newton.concluded(system, state, None))
    is_sound = found.is_verified & _is_sound(inputs.tile(program), found.estimate)
    factors = found.factors
    results = found.estimate, factors.left / factors.curvature[:, None], factors.right
    return jax.tree.map(lambda x: jnp.where(is_sound, x, jnp.nan), results)


def _by_newton(system: System, first: newton.State) -> newton.State:
    def advance(state: newton.State) -> newton.State:
        state = newton.advance(system, newton.StepSettings(), state)
        # A long straight way is no reason to stop here, where no other route would take over.
        stop = state.stop * (state.stop != Stop.DRIFTING)
        return state._replace(progress=state.progress._replace(stop=stop))

    return loop.run(advance, first, _MAX_STEPS, on_device=True)


def _approach(system: System, pilot: newton.State, first: newton.State) -> newton.State:
    """The state at which Broyden's steps from the pilot's solution end; `first` if they fail."""
    factors, se = pilot.factors, pilot.gap.se
    gauge = np.sqrt(subsample.SHARE) / jnp.maximum(se, se.mean()) * np.eye(len(se))
    frame = factors.left / factors.curvature[:, None], factors.right
    chart = broyden.Chart(pilot.point.theta, *frame, gauge, system.lower, system.upper)
    stop = loop.first_reason({Stop.STALLED: pilot.stop != Stop.CONVERGED})
    state = broyden.at_origin(chart)._replace(stop=stop)
    last = broyden.run(
        system.score, state, chart, TOLERANCE / 4, subsample.LEAST_RATE, on_device=True
    )
    return choose(last.stop == Stop.CONVERGED, newton.init(last.theta, factors), first)


def _is_sound(tile: Tile, theta: Array) -> jax.Array:
    """Whether the rows pass the checks that `fit` makes of values, which a trace cannot raise."""
    holds = [(tile.unit_weight >= 0).all(), *(~jnp.isnan(c).any() for c in tile.columns)]
    if tile.program.primitives & out_of_range.PRIMITIVES:
        holds.append(~checks.row_reads_out_of_range(tile, jnp.asarray(theta)).any())
    if tile.program.switches.count:
        holds.append(census.is_smooth(census.census(tile, jnp.asarray(theta))))
    return jnp.stack(holds).all()
