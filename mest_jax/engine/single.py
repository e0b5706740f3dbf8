"""Running a computation that was traced in float64 in float32 instead."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs

_BODIES = ("jaxpr", "body_jaxpr", "cond_jaxpr")


def in_float32(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, not to be differentiated further. Its results are widened again."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    outputs = jaxprs.evaluate(closed, jax.tree.leaves(args), _rule)
    narrow = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    return jax.tree.map(lambda value, shape: jnp.asarray(value, shape.dtype), narrow, shapes)


def _rule(eqn: Any, operands: list[Any]) -> list[Any]:
    if (call := jaxprs.as_call(eqn, operands)) is not None:
        return jaxprs.evaluate(*call, _rule)
    if "callback" in eqn.primitive.name or eqn.primitive.name == "bitcast_convert_type":
        pairs = zip(operands, eqn.invars, strict=True)
        return jaxprs.bind(eqn, [jnp.asarray(value, atom.aval.dtype) for value, atom in pairs])
    changes: dict[str, Any] = {
        key: np.dtype(np.float32)
        for key in jaxprs.DTYPE_PARAMS
        if eqn.params.get(key) is not None and eqn.params[key] == np.float64
    }
    if eqn.primitive.name == "dot_general":
        # A GPU would otherwise round the factors to TF32, which has three digits.
        changes["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    elif eqn.primitive.name == "cond":
        changes["branches"] = tuple(map(_retraced, eqn.params["branches"]))
    elif eqn.primitive.name in ("scan", "while"):
        changes |= {key: _retraced(eqn.params[key]) for key in _BODIES if key in eqn.params}
    elif eqn.primitive.name.startswith("scatter") and eqn.params["update_jaxpr"] is not None:
        changes["update_jaxpr"] = _retraced(jaxprs.as_closed(eqn.params["update_jaxpr"])).jaxpr
    return jaxprs.bind(eqn, [*map(_narrowed, operands)], **changes)


def _retraced(body: Any) -> Any:
    shapes = jax.eval_shape(
        lambda args: [*map(_narrowed, args)], jaxprs.shapes_of(body.jaxpr.invars)
    )
    return jax.make_jaxpr(lambda *args: [*map(_narrowed, jaxprs.evaluate(body, args, _rule))])(
        *shapes
    )


def _narrowed(value: Any) -> Any:
    return jnp.asarray(value, np.float32) if jnp.result_type(value) == np.float64 else value
