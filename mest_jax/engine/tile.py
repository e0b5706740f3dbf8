"""A tile: a few hundred rows and the function on them, small enough to stay in cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs.graph import Op, Rule, Value, bind
from mest_jax.engine.tracing.program import Program
from mest_jax.types import Array, PyTree

# The most numbers in one temporary when differentiating in many directions at once.
_TEMPORARY_SIZE = 2**23

# A function of a `Tile` and of arrays; and the arrays that it returns, or their sums over tiles.
Sums: TypeAlias = Any
Kernel: TypeAlias = Callable[..., Sums]
Scores = TypeVar("Scores", np.ndarray, jax.Array)


def outer_sum(scores: Scores, weights: Array | jax.Array | None = None) -> Scores:
    """`sum_i w_i s_i s_i'` over the last axis: the one meat, on a tile and over units alike."""
    return (scores if weights is None else scores * weights[..., None, :]) @ scores.mT


@dataclass(frozen=True)
class Tile:
    """The view that kernels have of the data. Exists only under a trace.

    Attributes:
        unit_weight: The weight of one observation in each row; all observations sum to 1.
        count: The observations in each row: 0 for padding, or a replicate's draws.
    """

    program: Program
    consts: Sequence[jax.Array]
    columns: Sequence[jax.Array]
    unit_weight: jax.Array
    count: jax.Array

    @property
    def weight(self) -> jax.Array:
        return self.unit_weight * self.count

    def function(self, theta: jax.Array, *row: jax.Array, rule: Rule | None = None) -> jax.Array:
        """The program's output for one row."""
        rule = rule or (_level_at_limits if self.program.forward_mode else bind)
        return self.program.graph.run([*self.consts, theta, *row], rule)[0]

    def outputs(self, theta: jax.Array) -> jax.Array:
        """The function's value in each row, with rows along the last axis."""
        return self.each_row(lambda *row: self.function(theta, *row))

    def row_score(self, theta: jax.Array, *row: jax.Array) -> jax.Array:
        """psi for one row."""
        if not self.program.is_objective:
            return self.function(theta, *row)
        return (jax.jacfwd if self.program.forward_mode else jax.grad)(self.function)(theta, *row)

    def scores(self, theta: jax.Array) -> jax.Array:
        """psi in each row, p by rows."""
        return self.each_row(lambda *row: self.row_score(theta, *row))

    def own_derivatives(self, theta: jax.Array, directions: jax.Array) -> jax.Array:
        """The derivative of each row's psi along that row's own column of `directions`."""

        def along(direction: jax.Array, row: Sequence[jax.Array]) -> jax.Array:
            return jax.jvp(lambda t: self.row_score(t, *row), (theta,), (direction,))[1]

        return jax.vmap(along, (1, 0), 1)(directions, self.columns)

    def projected_scores(self, theta: jax.Array, left: jax.Array) -> jax.Array:
        """`left @ scores`. Forward mode shares its matrix product with the Hessian's."""
        if self.program.is_objective:
            return self.derivatives(self.outputs, theta, left)
        return left @ self.outputs(theta)

    def total(self, values: jax.Array) -> jax.Array:
        """The weighted sum over the last axis."""
        return self.masked(values) @ self.weight

    def meat(self, scores: jax.Array) -> jax.Array:
        """This tile's share of the variance of the mean of `scores`, for independent rows."""
        return outer_sum(self.masked(scores) * (self.unit_weight * jnp.sqrt(self.count)))

    def masked(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.count > 0, values, 0.0) if self.program.forward_mode else values

    def score(self, theta: jax.Array) -> jax.Array:
        """This tile's share of the mean of psi."""
        if self.program.forward_mode:
            return self.total(self.scores(theta))
        if self.program.is_objective:
            return jax.grad(lambda t: jnp.sum(self.weight * self.outputs(t)))(theta)
        plan = self.program.total

        def needed(*row: jax.Array) -> list[jax.Array]:
            inputs = [*self.consts, theta, *row]
            return self.program.graph.run(inputs, wanted=plan.needs)

        return plan(self.each_row(needed, axis=0), self.weight)

    def derivatives(
        self, function: Callable[[jax.Array], jax.Array], theta: jax.Array, directions: jax.Array
    ) -> jax.Array:
        """The derivative of `function` along each row of `directions`."""
        return self.each_direction(lambda d: jax.jvp(function, (theta,), (d,))[1], directions)

    def each_direction(
        self, function: Callable[[PyTree], jax.Array], directions: PyTree, width: int = 1
    ) -> jax.Array:
        """Map over directions, as many at a time as memory allows."""
        width *= self.program.width * (self.program.size if self.program.forward_mode else 1)
        at_once = max(1, _TEMPORARY_SIZE // (len(self.count) * width))
        if at_once >= len(jax.tree.leaves(directions)[0]):
            return jax.vmap(function)(directions)
        return jax.lax.map(function, directions, batch_size=at_once)

    def each_row(self, function: Callable[..., PyTree], axis: int = -1) -> PyTree:
        mapped = jax.vmap(lambda row: function(*row), out_axes=axis, axis_size=len(self.count))
        return mapped(self.columns)


def _level_at_limits(op: Op, operands: list[Value]) -> list[Value]:
    """Give no derivative to exp(-inf) or a power of 0, which the data hold there.

    A dose of zero in `(dose / c) ** h` or `exp(h * log(dose))` would otherwise make it 0 * inf.
    """
    name, outputs = op.name, op.bind(operands)
    is_whole = name == "pow" and op.inputs[1].is_literal and np.all(op.inputs[1].value % 1 == 0)
    if name in ("exp", "logistic", "tanh"):
        at_limit = jnp.isinf(operands[0])
    elif name in ("sqrt", "log") or (name == "pow" and not is_whole):
        at_limit = operands[0] == 0
    else:
        return outputs
    return [jnp.where(at_limit, jax.lax.stop_gradient(outputs[0]), outputs[0])]
