"""Operations on short vectors, such as a row's class probabilities, spelled entry by entry.

Mapped over rows, a lookup's derivative is a scatter and a sum runs along a tiny axis. XLA does
both slowly, and fuses neither with the arithmetic around it.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from mest_jax.engine import jaxprs
from mest_jax.engine.program import Program

_LONGEST = 8


def unrolling(program: Program) -> jaxprs.Rule:
    """A rule for the program's jaxpr. Sums are unrolled only over exponentials, as in a softmax:
    XLA would repeat a cheaper one inside each of the kernels that use it.
    """
    eqns = program.closed.jaxpr.eqns
    exponentials = {eqn.outvars[0] for eqn in eqns if eqn.primitive.name == "exp"}

    def rule(eqn: Any, operands: list[Any]) -> list[Any]:
        name, shape = eqn.primitive.name, eqn.invars[0].aval.shape if eqn.invars else ()
        if len(shape) != 1 or not 1 < sum(shape) <= _LONGEST:
            return jaxprs.bind(eqn, operands)
        is_normaliser = name == "reduce_sum" and jaxprs.among(eqn.invars, exponentials)
        if (is_normaliser or name == "reduce_max") and eqn.params["axes"]:
            return [reduce(jax.lax.add if is_normaliser else jax.lax.max, _entries(operands[0]))]
        if name == "dynamic_slice" and eqn.params["slice_sizes"] == (1,):
            chosen, *others = _entries(operands[0])
            for k, entry in enumerate(others, 1):
                chosen = jnp.where(operands[1] >= k, entry, chosen)
            return [chosen[None]]
        return jaxprs.bind(eqn, operands)

    return rule


def _entries(vector: Any) -> list[Any]:
    return list(jnp.unstack(jnp.asarray(vector)))
