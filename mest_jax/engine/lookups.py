"""Reads past the end of an array, which JAX silently clamps to the last entry."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mest_jax.engine import jaxprs, rewrite

PRIMITIVES = {"gather", "dynamic_slice"}
ADVICE = (
    "JAX would silently use the last entry. Indexes count from 0: check the length of init, "
    "subtract 1 from labels that count from 1, and drop those coded -1 for missing. "
    'If it is meant, write jnp.take(array, index, mode="clip").'
)


def reads_out_of_range(closed: Any, inputs: Sequence[Any], n_data: int = 0) -> jax.Array:
    """Whether the output depends on such a read. The last `n_data` inputs are data.

    A read that `where` discards does no harm, so spoil the reads and see what changes.
    """
    wraps = _wrap_arounds(closed.jaxpr, closed.jaxpr.invars[len(inputs) - n_data :])

    def spoiled(eqn: Any, operands: list[Any]) -> list[Any]:
        if id(eqn) in wraps:
            return [operands[1]]
        outputs = rewrite.bind_within(eqn, operands, spoiled)
        if eqn.primitive.name not in PRIMITIVES or not jnp.issubdtype(outputs[0].dtype, jnp.number):
            return outputs
        if eqn.primitive.name == "gather":
            if _is_provided_for(eqn):
                return outputs
            ones = jnp.ones(operands[0].shape, bool)
            mode = jax.lax.GatherScatterMode.FILL_OR_DROP
            (inside,) = jaxprs.bind(eqn, [ones, operands[1]], mode=mode, fill_value=False)
        else:
            spans = zip(operands[1:], operands[0].shape, eqn.params["slice_sizes"], strict=True)
            inside = jnp.all(jnp.array([(k >= 0) & (k + size <= n) for k, n, size in spans]))
        is_float = jnp.issubdtype(outputs[0].dtype, jnp.floating)
        return [jnp.where(inside, outputs[0], jnp.nan if is_float else outputs[0] - 1)]

    plain, strict = (jaxprs.evaluate(closed, inputs, rule)[0] for rule in (jaxprs.bind, spoiled))
    return ~jnp.all(jnp.isclose(plain, strict, equal_nan=True))


def _is_provided_for(gather: Any) -> bool:
    """Whether the caller said what to read out of range, by `mode="clip"` or a fill value."""
    mode, modes = gather.params["mode"], jax.lax.GatherScatterMode
    if mode == modes.CLIP:
        # Plain indexing under the caller's `vmap` clips too, but keeps the axis that it slices.
        return bool(gather.params["dimension_numbers"].collapsed_slice_dims)
    fill, dtype = gather.params["fill_value"], gather.outvars[0].aval.dtype
    is_default = fill is None or (dtype.kind == "i" and fill == jnp.iinfo(dtype).min)
    return bool(mode == modes.FILL_OR_DROP and not is_default and fill == fill)


def _wrap_arounds(jaxpr: Any, data: Sequence[Any]) -> set[int]:
    """The equations that count a negative label from the end. In data, -1 means missing."""
    labels, shifted, wraps = set(data), set(), set()
    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, [v for v in eqn.invars if not jaxprs.is_literal(v)]
        if name in ("convert_element_type", "slice", "squeeze") and labels.intersection(inputs):
            labels.update(eqn.outvars)
        elif name == "add" and labels.intersection(inputs):
            shifted.update(eqn.outvars)
        elif name == "select_n" and len(inputs) == 3 and inputs[2] in shifted:
            is_label = inputs[1] in labels and jnp.issubdtype(inputs[1].aval.dtype, jnp.integer)
            wraps.update([id(eqn)] * is_label)
    return wraps
