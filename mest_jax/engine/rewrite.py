"""Rewriting a traced function into one that is flat, float64, frozen and cheap to differentiate.

Every rule is an identity on JAX's own operations; none knows about any statistical model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs

_INLINED = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_DTYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type")
_FROZEN_ORDERS = 3


def simplify(closed: Any, consts: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """Run a jaxpr in its rewritten form. Call this under a trace."""
    origin: dict[int, tuple[Any, str, list[Any]]] = {}

    def made_by(value: Any, name: str) -> list[Any]:
        _, primitive, operands = origin.get(id(value), (None, "", []))
        return operands if primitive == name else []

    def softplus_argument(name: str, value: Any) -> list[Any]:
        """[x] if `name(value)` is log(1 + exp(x)), which overflows as written."""
        if name == "log1p":
            return made_by(value, "exp")
        terms = made_by(value, "add")
        for one, other in (terms, terms[::-1]) if terms else ():
            if not isinstance(one, jax.core.Tracer) and np.ndim(one) == 0 and one == 1:
                return made_by(other, "exp")
        return []

    def rule(eqn: Any, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in _INLINED:
            inner = jaxprs.as_closed(eqn.params[_INLINED[name]])
            return jaxprs.evaluate(inner, operands, rule, consts=[*map(snapshot, inner.consts)])
        if name in _CUSTOM or "callback" in name or name == "bitcast_convert_type":
            return _call_opaque(eqn, operands)
        if any(True for _ in jaxprs.jaxprs_in_params(eqn.params)):
            return _call_opaque(eqn, operands, rule)
        operands = [_promoted(value) for value in operands]
        if name in ("log", "log1p") and (argument := softplus_argument(name, operands[0])):
            return [_logaddexp(jnp.zeros_like(argument[0]), argument[0])]
        if name == "reduce_sum" and (factors := made_by(operands[0], "mul")):
            # As a dot product, this becomes a matrix product once it is mapped over rows.
            left, right = factors
            if np.ndim(left) == np.ndim(right) == len(eqn.params["axes"]) == 1 and (
                left.shape == right.shape
            ):
                return [jnp.dot(left, right)]
        changes = {k: np.dtype(float) for k in _DTYPE_PARAMS if _is_narrow(eqn.params.get(k))}
        outputs = jaxprs.bind(eqn, operands, **changes)
        origin[id(outputs[0])] = (outputs[0], name, operands)
        return outputs

    return [_promoted(value) for value in jaxprs.evaluate(closed, inputs, rule, consts=consts)]


def snapshot(constant: Any) -> Any:
    """A version of `constant` that the user's later writes cannot reach."""
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def has_user_rule(eqn: Any) -> bool:
    return eqn.primitive.name in _CUSTOM and jaxprs.calls_user_code(eqn)


def bind_within(eqn: Any, operands: Sequence[Any], rule: jaxprs.Rule) -> list[Any]:
    """Apply an equation, running the bodies of a loop or branch by `rule`."""

    def retraced(body: Any) -> Any:
        def run(*args: Any) -> list[Any]:
            outputs = jaxprs.evaluate(body, args, rule)
            return _cast_like(outputs, body.jaxpr.outvars)

        return jax.make_jaxpr(run)(*jaxprs.shapes_of(body.jaxpr.invars))

    changes = {}
    if eqn.primitive.name == "cond":
        changes["branches"] = tuple(map(retraced, eqn.params["branches"]))
    elif eqn.primitive.name in ("scan", "while"):
        bodies = eqn.params.keys() & {"jaxpr", "body_jaxpr", "cond_jaxpr"}
        changes = {key: retraced(eqn.params[key]) for key in bodies}
    return jaxprs.bind(eqn, operands, **changes)


def _call_opaque(eqn: Any, operands: list[Any], rule: jaxprs.Rule = jaxprs.bind) -> list[Any]:
    if has_user_rule(eqn):
        frozen = _frozen(lambda *args: jaxprs.bind(eqn, args), jaxprs.shapes_of(eqn.invars))
        return frozen(*_cast_like(operands, eqn.invars))
    if eqn.primitive.name == "custom_jvp_call":
        source = eqn.params["call_jaxpr"].jaxpr.debug_info.func_src_info
        if source.startswith("logaddexp at "):
            return [_logaddexp(*jnp.broadcast_arrays(*map(_promoted, operands)))]
    return bind_within(eqn, _cast_like(operands, eqn.invars), rule)


def _frozen(
    function: Callable[..., list[Any]], shapes: list[Any], orders: int = _FROZEN_ORDERS
) -> Callable[..., list[Any]]:
    """`function` with its derivative rules traced now, and usable in forward mode.

    JAX would otherwise call a user's rule much later, when its globals may have changed.
    """
    closed = jax.make_jaxpr(function)(*shapes)
    consts = [snapshot(value) for value in closed.consts]

    def primal(*args: Any) -> list[Any]:
        return jaxprs.evaluate(closed, args, consts=consts)

    moving = [k for k, shape in enumerate(shapes) if jnp.issubdtype(shape.dtype, jnp.floating)]
    if orders == 0 or not moving:
        return primal
    try:
        slopes = _frozen(
            lambda *args: jax.tree.leaves(jax.jacrev(function, moving)(*args)), shapes, orders - 1
        )
    except (TypeError, ValueError, NotImplementedError):
        # The rule stops at this order, which matters only if a higher one is asked for.
        return primal

    def rule(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        outputs, blocks = wrapped(*args), iter(slopes(*args))
        return outputs, [
            sum(jnp.tensordot(next(blocks), tangents[k], len(shapes[k].shape)) for k in moving)
            for _ in outputs
        ]

    wrapped: Any = jax.custom_jvp(primal)
    wrapped.defjvp(rule)
    return wrapped


@jax.custom_jvp
def _logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    """JAX's own rule evaluates the logarithm in every derivative, and loses curvature by 40."""
    return jnp.logaddexp(a, b)


@_logaddexp.defjvp
def _logaddexp_rule(operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    share_a, share_b = _shares(*operands)
    return _logaddexp(*operands), share_a * tangents[0] + share_b * tangents[1]


@jax.custom_jvp
def _shares(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """expit(a - b) and expit(b - a), each to full relative precision, from one exponential."""
    small = jnp.exp(jnp.where(a == b, 0.0, -jnp.abs(a - b)))
    large = 1 / (1 + small)
    return jnp.where(a < b, small, 1.0) * large, jnp.where(a < b, 1.0, small) * large


@_shares.defjvp
def _shares_rule(operands: Any, tangents: Any) -> tuple[Any, Any]:
    up, down = _shares(*operands)
    slope = up * down * (tangents[0] - tangents[1])
    return (up, down), (slope, -slope)


def _is_narrow(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype != np.float64


def _promoted(value: Any) -> Any:
    return jnp.asarray(value, float) if _is_narrow(getattr(value, "dtype", None)) else value


def _cast_like(values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
    return [
        jnp.asarray(value, atom.aval.dtype) if _is_narrow(atom.aval.dtype) else value
        for value, atom in zip(values, atoms, strict=True)
    ]
