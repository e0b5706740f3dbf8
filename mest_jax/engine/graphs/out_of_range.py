"""Reads past the end of an array, which JAX silently clamps to the last entry."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from mest_jax.engine.graphs.graph import Graph, Op, Value, Var, among, bind

PRIMITIVES = {"gather", "dynamic_slice"}
ADVICE = (
    "JAX would silently use the last entry. Indexes count from 0: check the length of init, "
    "subtract 1 from labels that count from 1, and drop those coded -1 for missing. "
    'If it is meant, write jnp.take(array, index, mode="clip").'
)


def reads_out_of_range(graph: Graph, inputs: Sequence[Value], n_data: int = 0) -> jax.Array:
    """Whether the output depends on such a read. The last `n_data` inputs are data.

    A read that `where` discards does no harm, so spoil the reads and see what changes.
    """
    wraps = _wrap_arounds(graph, graph.inputs[len(inputs) - n_data :])

    def spoiled(op: Op, operands: list[Value]) -> list[Value]:
        if op in wraps:
            return [operands[1]]
        outputs = op.bind_within(operands, spoiled)
        if op.name not in PRIMITIVES or not jnp.issubdtype(outputs[0].dtype, jnp.number):
            return outputs
        if op.name == "gather":
            if _is_provided_for(op):
                return outputs
            ones = jnp.ones(operands[0].shape, bool)
            mode = jax.lax.GatherScatterMode.FILL_OR_DROP
            (inside,) = op.bind([ones, operands[1]], mode=mode, fill_value=False)
        else:
            spans = zip(operands[1:], operands[0].shape, op.params["slice_sizes"], strict=True)
            inside = jnp.all(jnp.array([(k >= 0) & (k + size <= n) for k, n, size in spans]))
        wrong = jnp.nan if op.outputs[0].is_float else outputs[0] - 1
        return [jnp.where(inside, outputs[0], wrong)]

    plain, strict = (graph.run(inputs, rule)[0] for rule in (bind, spoiled))
    return ~jnp.all(jnp.isclose(plain, strict, equal_nan=True))


def _is_provided_for(gather: Op) -> bool:
    """Whether the caller said what to read out of range, by `mode="clip"` or a fill value."""
    mode, modes = gather.params["mode"], jax.lax.GatherScatterMode
    if mode == modes.CLIP:
        # Plain indexing under the caller's `vmap` clips too, but keeps the axis that it slices.
        return bool(gather.params["dimension_numbers"].collapsed_slice_dims)
    fill, dtype = gather.params["fill_value"], gather.outputs[0].dtype
    is_default = fill is None or (dtype.kind == "i" and fill == jnp.iinfo(dtype).min)
    return bool(mode == modes.FILL_OR_DROP and not is_default and fill == fill)


def _wrap_arounds(graph: Graph, data: Sequence[Var]) -> set[Op]:
    """The operations that count a negative label from the end. In data, -1 means missing."""
    labels, shifted, wraps = set(data), set(), set()
    for op in graph.ops:
        if op.name in ("convert_element_type", "slice", "squeeze") and among(op.inputs, labels):
            labels.update(op.outputs)
        elif op.name == "add" and among(op.inputs, labels):
            shifted.update(op.outputs)
        elif op.name == "select_n" and len(op.inputs) == 3 and op.inputs[2] in shifted:
            test, label, _ = op.inputs
            if label in labels and jnp.issubdtype(label.dtype, jnp.integer) and not test.is_literal:
                wraps.add(op)
    return wraps
