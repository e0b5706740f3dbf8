"""Programs made from other programs."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import jaxprs
from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.tracing.program import Program

# Some constants, or a row's columns; or their shapes.
Group = Sequence[Value]


def with_means(program: Program, values: Program) -> Program:
    """Equations in `(theta, means)`: the program's own, then `values(theta) - means`."""

    def function(consts: Group, more: Group, joint: Value, row: Group, more_row: Group) -> Value:
        theta, means = joint[: program.size], joint[program.size :]
        own = of_theta(program, consts, row)
        psi = (derivative(program)(own) if program.is_objective else own)(theta)
        extra = of_theta(values, more, more_row)(theta[: values.size])
        return jnp.concatenate([psi, extra - means])

    consts = [program.const_shapes, values.const_shapes]
    rows = [program.row_shapes, values.row_shapes]
    return build(function, consts, program.size + values.outputs, rows)


def with_multipliers(moments: Program) -> Program:
    """The first-order conditions of GMM as equations in `(theta, multipliers)`.

    For the minimum of `|root @ (mean g - centre)|^2`, with r that vector, they are
    `(root @ dg/dtheta)' r = 0` and `root @ (g - centre) - r = 0`.
    """

    def function(consts: Group, weighting: Group, joint: jax.Array, row: Group) -> jax.Array:
        (root, centre), g = weighting, of_theta(moments, consts, row)
        theta, multipliers = joint[: moments.size], joint[moments.size :]
        gradient = derivative(moments)(lambda t: (multipliers @ root) @ g(t))(theta)
        return jnp.concatenate([gradient, root @ (g(theta) - centre) - multipliers])

    count = moments.outputs
    consts: list[Group] = [moments.const_shapes, [np.zeros((count, count)), np.zeros(count)]]
    return build(function, consts, moments.size + count, [moments.row_shapes])


def build(
    function: Callable[..., jax.Array], consts: Sequence[Group], size: int, rows: Sequence[Group]
) -> Program:
    """The program of `function(*consts, theta, *rows)`."""
    traced = jaxprs.trace(function, *consts, np.zeros(size), *rows)
    return Program(traced.pruned(len(traced.inputs))[0], sum(map(len, consts)))


def of_theta(program: Program, consts: Group, row: Group) -> Callable[[Value], jax.Array]:
    """The program on one row, as a function of the parameters."""
    return lambda theta: program.graph.run([*consts, theta, *row])[0]


def derivative(program: Program) -> Callable[..., Callable[..., jax.Array]]:
    return jax.jacfwd if program.forward_mode else jax.grad
