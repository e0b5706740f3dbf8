"""The objective that a first-order method descends, and its derivatives along a line."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from mest_jax.engine import kernels
from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.rows.passes import sum_chunk
from mest_jax.engine.rows.store import Chunk
from mest_jax.engine.tracing.program import Program
from mest_jax.types import Array


def objective(
    program: Program,
    consts: Sequence[Value],
    chunk: Chunk,
    theta: jax.Array,
    free: Array | jax.Array,
    equations: Array | jax.Array,
) -> tuple[kernels.FirstOrder, jax.Array]:
    """Its value and its gradient in `free`. For equations, half the squared norm of their mean."""
    slope = sum_chunk(program, kernels.first_order, consts, chunk, theta)
    score = slope.score[equations]
    if program.is_objective:
        return slope._replace(score=score), score
    weights = jnp.zeros_like(theta).at[equations].set(score)
    gradient = sum_chunk(program, kernels.weighted_score_gradient, consts, chunk, theta, weights)
    return kernels.FirstOrder(score @ score / 2, score @ score / 2, score), gradient[free]


def along_lines(
    program: Program,
    consts: Sequence[Value],
    chunk: Chunk,
    base: jax.Array,
    free: jax.Array,
    points: jax.Array,
    directions: jax.Array,
) -> tuple[jax.Array, ...]:
    """With H, T and Q the second to fourth derivatives at each point: `H v`, `T v v`, `Q v v v`.

    No matrix is formed.
    """

    def gradient(theta: jax.Array) -> jax.Array:
        return objective(program, consts, chunk, base.at[free].set(theta), free, free)[1]

    def on_line(point: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
        def second(t: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.jvp(lambda s: jax.jvp(gradient, (s,), (v,))[1], (t,), (v,))

        (hessian, third), (_, fourth) = jax.jvp(second, (point,), (v,))
        return hessian, third, fourth

    return jax.vmap(on_line)(points, directions)
