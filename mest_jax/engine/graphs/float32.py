"""Running a computation that was traced in float64 in float32 instead."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import jaxprs
from mest_jax.engine.graphs.graph import DTYPE_PARAMS, Graph, Op, Value, shapes_of
from mest_jax.types import PyTree


def in_float32(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)`, not to be differentiated further. Its results are widened again."""
    narrow, shapes = jaxprs.by_rule(function, _rule, *args)
    return jax.tree.map(lambda value, shape: jnp.asarray(value, shape.dtype), narrow, shapes)


def _rule(op: Op, operands: list[Value]) -> list[Value]:
    if (call := op.as_call(operands)) is not None:
        return Graph.run(*call, _rule)
    if op.is_black_box or op.name == "bitcast_convert_type":
        pairs = zip(operands, op.inputs, strict=True)
        return op.bind([jnp.asarray(value, v.dtype) for value, v in pairs])
    wide = [key for key in DTYPE_PARAMS if op.params.get(key) == np.float64]
    changes: dict[str, object] = dict.fromkeys(wide, np.dtype(np.float32))
    if op.name == "dot_general":
        # A GPU would otherwise round the factors to TF32, which has three digits.
        changes["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    return op.bind([*map(_narrowed, operands)], **changes, **op.retraced(_narrowing))


def _narrowing(body: Graph) -> tuple[Callable[..., list[Value]], list[Value]]:
    shapes = jax.eval_shape(lambda args: [*map(_narrowed, args)], shapes_of(body.inputs))
    return lambda *args: [*map(_narrowed, body.run(args, _rule))], shapes


def _narrowed(value: Value) -> Value:
    return jnp.asarray(value, np.float32) if jnp.result_type(value) == np.float64 else value
