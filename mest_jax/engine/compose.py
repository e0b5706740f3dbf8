"""Programs made from other programs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs
from mest_jax.engine.program import Program


def with_means(program: Program, values: Program) -> Program:
    """Equations in `(theta, means)`: the program's own, then `values(theta) - means`."""

    def function(consts: Any, more_consts: Any, joint: Any, row: Any, more_row: Any) -> jax.Array:
        theta, means = joint[: program.size], joint[program.size :]
        own = of_theta(program, consts, row)
        psi = (derivative(program)(own) if program.is_objective else own)(theta)
        extra = of_theta(values, more_consts, more_row)(theta[: values.size])
        return jnp.concatenate([psi, extra - means])

    consts = [program.const_shapes, values.const_shapes]
    return build(
        function, consts, program.size + values.outputs, [program.row_shapes, values.row_shapes]
    )


def with_multipliers(moments: Program) -> Program:
    """The first-order conditions of GMM as equations in `(theta, multipliers)`.

    For the minimum of `|root @ (mean g - centre)|^2`, with r that vector, they are
    `(root @ dg/dtheta)' r = 0` and `root @ (g - centre) - r = 0`.
    """

    def function(consts: Any, weighting: Any, joint: Any, row: Any) -> jax.Array:
        (root, centre), g = weighting, of_theta(moments, consts, row)
        theta, multipliers = joint[: moments.size], joint[moments.size :]
        gradient = derivative(moments)(lambda t: (multipliers @ root) @ g(t))(theta)
        return jnp.concatenate([gradient, root @ (g(theta) - centre) - multipliers])

    count = moments.outputs
    consts = [moments.const_shapes, [np.zeros((count, count)), np.zeros(count)]]
    return build(function, consts, moments.size + count, [moments.row_shapes])


def build(function: Callable[..., Any], consts: list[Any], size: int, rows: list[Any]) -> Program:
    """The program of `function(*consts, theta, *rows)`; all but theta are sequences of arrays."""
    traced = jaxprs.trace(function, *consts, np.zeros(size), *rows)
    graph, _ = traced.pruned(len(traced.inputs))
    return Program(graph, sum(map(len, consts)))


def of_theta(program: Program, consts: Any, row: Any) -> Callable[[Any], Any]:
    """The program on one row, as a function of the parameters."""
    return lambda theta: program.graph.run([*consts, theta, *row])[0]


def derivative(program: Program) -> Callable[..., Any]:
    return jax.jacfwd if program.careful else jax.grad
