"""Weighted sums of vector-valued functions over rows, as matrix products.

Estimating equations are mostly a scalar times a vector, such as `(y - mu) * x`. Summed as
written they need a rows-by-p array for every direction or replicate. Moving the sum inside
the function's linear operations, and each scalar factor into the weights, avoids that.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from mest_jax.engine import jaxprs

_Term = Callable[[Sequence[jax.Array], jax.Array], jax.Array]


class Total:
    """A plan for summing a jaxpr's output over rows.

    Attributes:
        needs: The variables whose per-row values the plan reads.
    """

    def __init__(self, jaxpr: Any, row: Sequence[Any]) -> None:
        self._by_row = jaxprs.dependents(jaxpr, row)
        self.needs: list[Any] = []
        self._producer = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}
        self._variable_term = cache(self._expand)
        self._sum = self._term(jaxpr.outvars[0], ())

    def __call__(self, values: Sequence[jax.Array], weights: jax.Array) -> jax.Array:
        """The sum, given the values of `needs` with rows along their first axis."""
        return self._sum(values, weights)

    def _term(self, atom: Any, factors: tuple[tuple[int, int], ...]) -> _Term:
        if jaxprs.is_literal(atom) or atom not in self._producer or _size(atom) == 1:
            return self._contraction([atom], factors)
        return self._variable_term(atom, factors)

    def _expand(self, variable: Any, factors: tuple[tuple[int, int], ...]) -> _Term:
        eqn = self._producer[variable]
        name = eqn.primitive.name
        if name in jaxprs.LINEAR and jnp.issubdtype(variable.aval.dtype, jnp.floating):
            parts = [self._term(atom, factors) for atom in eqn.invars]
            return lambda values, w: jaxprs.bind(eqn, [part(values, w) for part in parts])[0]
        if name == "dot_general" and eqn.params["dimension_numbers"] == (((), ()), ((), ())):
            name = "mul" if any(not atom.aval.shape for atom in eqn.invars) else name
        if name == "dot_general" and len(moving := jaxprs.among(eqn.invars, self._by_row)) == 1:
            return self._through_constant(eqn, moving[0], factors)
        if name in ("mul", "div"):
            for vector, scalar in (eqn.invars, eqn.invars[::-1])[: 1 + (name == "mul")]:
                if _size(scalar) == 1 and vector.aval.shape == variable.aval.shape:
                    power = 1 if name == "mul" else -1
                    return self._term(vector, (*factors, (self._slot(scalar), power)))
            if name == "mul" and all(_size(atom) < _size(variable) for atom in eqn.invars):
                return self._contraction(eqn.invars, factors)
        return self._contraction([variable], factors)

    def _through_constant(
        self, eqn: Any, moving: Any, factors: tuple[tuple[int, int], ...]
    ) -> _Term:
        """A product with a matrix that all rows share."""
        order = 1 if moving is eqn.invars[0] else -1
        part, slot = self._term(moving, factors), self._slot(eqn.invars[::order][1])
        return lambda values, w: jaxprs.bind(eqn, [part(values, w), values[slot][0]][::order])[0]

    def _contraction(self, atoms: Sequence[Any], factors: tuple[tuple[int, int], ...]) -> _Term:
        slots = [self._slot(atom) for atom in atoms]

        def term(values: Sequence[jax.Array], weights: jax.Array) -> jax.Array:
            for slot, power in factors:
                scalar = values[slot].reshape(-1)
                weights = weights * scalar if power > 0 else weights / scalar
            if len(slots) == 1:
                return jnp.tensordot(weights, values[slots[0]], 1)
            left, right = (values[slot] for slot in slots)
            return jnp.einsum("n...,n...->...", jax.vmap(jnp.multiply)(weights, left), right)

        return term

    def _slot(self, atom: Any) -> int:
        self.needs.append(atom)
        return len(self.needs) - 1


def _size(atom: Any) -> int:
    return math.prod(atom.aval.shape)
