"""The objective that a first-order method descends, and its derivatives along a line."""

from typing import Any

import jax
import jax.numpy as jnp

from mest_jax.engine import kernels
from mest_jax.engine.program import Program
from mest_jax.engine.rows import Chunk, sum_chunk


def along_lines(
    program: Program, consts: Any, chunk: Chunk, base: Any, free: Any, points: Any, directions: Any
) -> Any:
    """With H, T and Q the second to fourth derivatives at each point: `H v`, `T v v`, `Q v v v`.

    For equations the objective is half the squared norm of their mean. No matrix is formed.
    """

    def gradient(theta: jax.Array) -> jax.Array:
        full = base.at[free].set(theta)
        score = sum_chunk(program, kernels.score, consts, chunk, full)[free]
        if program.is_objective:
            return score
        weights = jnp.zeros_like(full).at[free].set(score)
        return sum_chunk(program, kernels.weighted_score_gradient, consts, chunk, full, weights)[
            free
        ]

    def on_line(point: jax.Array, v: jax.Array) -> tuple[Any, Any, Any]:
        def second(t: jax.Array) -> Any:
            return jax.jvp(lambda s: jax.jvp(gradient, (s,), (v,))[1], (t,), (v,))

        (hessian, third), (_, fourth) = jax.jvp(second, (point,), (v,))
        return hessian, third, fourth

    return jax.vmap(on_line)(points, directions)
