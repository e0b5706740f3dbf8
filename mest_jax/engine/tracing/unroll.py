"""Operations on short vectors, such as a row's class probabilities, spelled entry by entry.

Mapped over rows, a lookup's derivative is a scatter and a sum runs along a tiny axis. XLA does
both slowly, and fuses neither with the arithmetic around it.
"""

from functools import reduce

import jax
import jax.numpy as jnp

from mest_jax.engine.graphs.graph import Op, Rule, Value, among
from mest_jax.engine.tracing.program import Program

_LONGEST = 8


def unrolling(program: Program) -> Rule:
    """A rule for the program's graph. Sums are unrolled only over exponentials, as in a softmax:
    XLA would repeat a cheaper one inside each of the kernels that use it.
    """
    exponentials = {op.outputs[0] for op in program.graph.ops if op.name == "exp"}

    def rule(op: Op, operands: list[Value]) -> list[Value]:
        name, shape = op.name, op.inputs[0].shape if op.inputs else ()
        if len(shape) != 1 or not 1 < shape[0] <= _LONGEST:
            return op.bind(operands)
        is_normaliser = name == "reduce_sum" and among(op.inputs, exponentials)
        if (is_normaliser or name == "reduce_max") and op.params["axes"]:
            combine = jax.lax.add if is_normaliser else jax.lax.max
            return [reduce(combine, jnp.unstack(jnp.asarray(operands[0])))]
        if name == "dynamic_slice" and op.params["slice_sizes"] == (1,):
            chosen, *others = jnp.unstack(jnp.asarray(operands[0]))
            for k, entry in enumerate(others, 1):
                chosen = jnp.where(operands[1] >= k, entry, chosen)
            return [chosen[None]]
        return op.bind(operands)

    return rule
