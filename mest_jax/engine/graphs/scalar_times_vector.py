"""Weighted sums of vector-valued functions over rows, as matrix products.

Estimating equations are mostly a scalar times a vector, such as `(y - mu) * x`. Summed as
written they need a rows-by-p array for every direction or replicate. Moving the sum inside
the function's linear operations, and each scalar factor into the weights, avoids that.
"""

from collections.abc import Callable, Sequence
from functools import cache

import jax
import jax.numpy as jnp

from mest_jax.engine.graphs.graph import LINEAR, Graph, Op, Var, among

_Term = Callable[[Sequence[jax.Array], jax.Array], jax.Array]
# Scalars that multiply the weights: each one's place in `needs`, and its power.
_Factors = tuple[tuple[int, int], ...]


class Total:
    """A plan for summing a graph's output over rows.

    Attributes:
        needs: The variables whose per-row values the plan reads.
    """

    def __init__(self, graph: Graph, row: Sequence[Var]) -> None:
        self._by_row = graph.dependents(row)
        self.needs: list[Var] = []
        self._producer = {v: op for op in graph.ops for v in op.outputs}
        self._variable_term = cache(self._expand)
        self._sum = self._term(graph.outputs[0], ())

    def __call__(self, values: Sequence[jax.Array], weights: jax.Array) -> jax.Array:
        """The sum, given the values of `needs` with rows along their first axis."""
        return self._sum(values, weights)

    def _term(self, v: Var, factors: _Factors) -> _Term:
        if v not in self._producer or v.size == 1:
            return self._contraction([v], factors)
        return self._variable_term(v, factors)

    def _expand(self, variable: Var, factors: _Factors) -> _Term:
        op = self._producer[variable]
        name = op.name
        if name in LINEAR and variable.is_float:
            parts = [self._term(v, factors) for v in op.inputs]
            return lambda values, w: op.bind([part(values, w) for part in parts])[0]
        if name == "dot_general" and op.params["dimension_numbers"] == (((), ()), ((), ())):
            name = "mul" if any(not v.shape for v in op.inputs) else name
        if name == "dot_general" and len(moving := among(op.inputs, self._by_row)) == 1:
            return self._through_constant(op, moving[0], factors)
        if name in ("mul", "div"):
            for vector, scalar in (op.inputs, op.inputs[::-1])[: 1 + (name == "mul")]:
                if scalar.size == 1 and vector.shape == variable.shape:
                    power = 1 if name == "mul" else -1
                    return self._term(vector, (*factors, (self._slot(scalar), power)))
            if name == "mul" and all(v.size < variable.size for v in op.inputs):
                return self._contraction(op.inputs, factors)
        return self._contraction([variable], factors)

    def _through_constant(self, op: Op, moving: Var, factors: _Factors) -> _Term:
        """A product with a matrix that all rows share."""
        order = 1 if moving is op.inputs[0] else -1
        part, slot = self._term(moving, factors), self._slot(op.inputs[::order][1])
        return lambda values, w: op.bind([part(values, w), values[slot][0]][::order])[0]

    def _contraction(self, variables: Sequence[Var], factors: _Factors) -> _Term:
        slots = [self._slot(v) for v in variables]

        def term(values: Sequence[jax.Array], weights: jax.Array) -> jax.Array:
            for slot, power in factors:
                scalar = values[slot].reshape(-1)
                weights = weights * scalar if power > 0 else weights / scalar
            if len(slots) == 1:
                return jnp.tensordot(weights, values[slots[0]], 1)
            left, right = (values[slot] for slot in slots)
            return jnp.einsum("n...,n...->...", jax.vmap(jnp.multiply)(weights, left), right)

        return term

    def _slot(self, v: Var) -> int:
        self.needs.append(v)
        return len(self.needs) - 1
