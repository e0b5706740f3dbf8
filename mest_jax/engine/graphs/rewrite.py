"""Rewriting a traced function into one that is flat, float64, frozen and cheap to differentiate.

Every rule is an identity on JAX's own operations; none knows about any statistical model.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import jaxprs, stable_derivatives
from mest_jax.engine.graphs.graph import (
    DTYPE_PARAMS,
    Graph,
    Op,
    Value,
    cast_like,
    shapes_of,
    widened,
)
from mest_jax.problem.mapped import require_readable

_Flat = Callable[..., list[Value]]
_INLINED = ("jit", "remat2", "closed_call")
CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_FROZEN_ORDERS = 3
_SIGNS = {"add": (1, 1), "sub": (1, -1)}
_FEWEST_PRODUCTS = 4
_MOST_TERMS = 4096
_COMPARED_DEPTH = 8
_NO_ORIGIN = None, Op(), list[Value]()
_KEEP_ONE_ENTRY = ("broadcast_in_dim", "convert_element_type", "reduce_sum", "reshape", "squeeze")


def opened(graph: Graph, position: int, opens: Callable[[Op], bool]) -> Graph:
    """A rewritten graph, with the formulas behind some of its derivative rules in their place.

    `position` is that of theta among its inputs.
    """

    def run(*inputs: Value) -> list[Value]:
        return graph.run(inputs, _Opener(inputs[position], inputs[position + 1 :], opens))

    return jaxprs.trace(run, *shapes_of(graph.inputs))


def simplify(graph: Graph, consts: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
    """Run a graph of `(theta, *row)` in its rewritten form. Call this under a trace."""
    rewriter = _Rewriter(inputs[0], inputs[1:])
    outputs = graph.run(inputs, rewriter, consts=consts)
    return [_promoted(rewriter.collected(value)) for value in outputs]


class _Rewriter:
    """A rule that remembers, by identity, how each value was made."""

    def __init__(self, theta: Value, row: Sequence[Value]) -> None:
        # Holding each value keeps its id from being reused.
        self._origins: dict[int, tuple[Value, Op, list[Value]]] = {}
        self._from_theta = {id(theta): theta}
        self._from_row = {id(column): column for column in row}
        self._squares: dict[int, Value] = {}
        self._collected: dict[int, tuple[Value, Value]] = {}

    def __call__(self, op: Op, operands: list[Value]) -> list[Value]:
        if op.name not in _SIGNS:
            operands = [*map(self.collected, operands)]
        outputs = self._apply(op, operands)
        if not _is_inlined(op):
            self._inherit(outputs, operands)
        return outputs

    def collected(self, value: Value) -> Value:
        """A sum written as `b1 * x1 + b2 * x2 + ...`, with those terms as one dot product."""
        if not self._varies(value) or np.ndim(value) or value.dtype != float:
            return value
        if id(value) not in self._collected:
            terms, products, others = [(value, 1.0)], [], []
            for term, sign in terms:
                _, op, operands = self._origins.get(id(term), _NO_ORIGIN)
                factors = sorted(operands, key=self._varies, reverse=True)
                kinds = [(self._varies(x), id(x) in self._from_row) for x in factors]
                if op.name in _SIGNS and self._varies(term) and len(terms) < _MOST_TERMS:
                    terms += zip(operands, (sign * s for s in _SIGNS[op.name]), strict=True)
                elif op.name == "mul" and kinds == [(True, False), (False, True)]:
                    products.append((factors[0] if sign > 0 else -factors[0], factors[1]))
                else:
                    others.append((term, sign))
            total = value
            if len(products) >= _FEWEST_PRODUCTS:
                total = jnp.dot(*map(jnp.stack, zip(*products, strict=True)))
                for term, sign in others[::-1]:
                    total = total + term if sign > 0 else total - term
                self._inherit([total], [value])
            self._collected[id(value)] = value, total
        return self._collected[id(value)][1]

    def _inherit(self, outputs: list[Value], operands: list[Value]) -> None:
        for known in (self._from_theta, self._from_row):
            if any(id(value) in known for value in operands):
                known.update({id(value): value for value in outputs})

    def _apply(self, op: Op, operands: list[Value]) -> list[Value]:
        name = op.name
        # For these, newer versions of JAX switch among many formulas, which would pass for kinks.
        if _is_call_of(op, "_betaln"):
            a, b = (jnp.asarray(x, float) for x in operands)
            return [
                stable_derivatives.lgamma(a)
                + stable_derivatives.lgamma(b)
                - stable_derivatives.lgamma(a + b)
            ]
        if _is_call_of(op, "ndtr"):
            return [jax.lax.erfc(-jnp.asarray(operands[0], float) / np.sqrt(2)) / 2]
        if name in ("min", "max", "jit") and op.is_written_in("betaln"):
            # It sorts its arguments, and at 8 steps by 1e-6 to a series. The first formula holds.
            return [_promoted(jnp.broadcast_to(operands[name != "min"], op.outputs[0].shape))]
        if _is_inlined(op) and (call := op.as_call(operands)):
            return Graph.run(*call, self, consts=[*map(snapshot, call[0].consts)])
        if name in CUSTOM or op.is_black_box or name == "bitcast_convert_type":
            return _call_opaque(op, operands)
        if op.bodies:
            return op.bind_within(cast_like(operands, op.inputs), self)
        operands = [_promoted(value) for value in operands]
        if (simpler := self._respelled(op, operands)) is not None:
            return [simpler]
        changes = {k: widened(op.params[k]) for k in DTYPE_PARAMS if _is_narrow(op.params.get(k))}
        outputs = op.bind(operands, **changes)
        if len(outputs) != 1:
            return outputs
        self._origins[id(outputs[0])] = outputs[0], op, operands
        if _exponent(op) == 2 or (name in ("mul", "dot_general") and self._are_same(*operands)):
            if all(np.size(x) == 1 for x in operands) or name != "dot_general":
                self._squares[id(outputs[0])] = operands[0]
        elif name in _KEEP_ONE_ENTRY and np.size(operands[0]) == np.size(outputs[0]) == 1:
            self._squares[id(outputs[0])] = self._squares.get(id(operands[0]))
        return outputs

    def _respelled(self, op: Op, operands: list[Value]) -> jax.Array | None:
        """The operation's value by a better formula, or None. They hold for real numbers."""
        name = op.name
        if not all(v.is_float for v in (*op.inputs, *op.outputs)):
            return None
        if name in ("log", "log1p") and (argument := self._softplus_argument(name, operands[0])):
            return stable_derivatives.logaddexp(jnp.zeros_like(argument[0]), argument[0])
        if name in ("lgamma", "digamma"):
            x = jnp.asarray(operands[0])
            return (
                stable_derivatives.lgamma(x)
                if name == "lgamma"
                else stable_derivatives.polygamma(0, x)
            )
        is_root = name == "sqrt" or _exponent(op) == 0.5
        if is_root and (base := self._squares.get(id(operands[0]))) is not None:
            return jnp.abs(base).reshape(op.outputs[0].shape)
        if name == "reduce_sum" and (factors := self._made_by(operands[0], "mul")):
            left, right = map(np.shape, factors)
            if left == right != (1,) and len(left) == len(op.params["axes"]) == 1:
                return self._dot(factors, ((0,), (0,)))
        if name == "dot_general" and 1 in map(np.ndim, operands):
            contracted, batch = op.params["dimension_numbers"]
            if contracted[0] and not batch[0] and any(np.size(x) > 1 for x in operands):
                return self._dot(operands, contracted)
        return None

    def _are_same(self, first: Value, second: Value, depth: int = _COMPARED_DEPTH) -> bool:
        """Whether two values were made in the same way, as the factors of `(y - m) * (y - m)`."""
        if first is second:
            return True
        if not isinstance(first, jax.core.Tracer) and not isinstance(second, jax.core.Tracer):
            return np.array_equal(first, second)
        if not depth or id(first) not in self._origins or id(second) not in self._origins:
            return False
        (_, one, left), (_, other, right) = self._origins[id(first)], self._origins[id(second)]
        is_alike = one.name == other.name and repr(one.params) == repr(other.params)
        return is_alike and all(map(partial(self._are_same, depth=depth - 1), left, right))

    def _dot(self, operands: list[Value], contracted: Sequence[Sequence[int]]) -> jax.Array:
        """A product with a vector, parameters first.

        Mapped over rows and directions it becomes a matrix product with rows on the last axis,
        the only layout for which XLA's CPU backend uses its fastest kernels.
        """
        order = -1 if self._varies(operands[1]) and not self._varies(operands[0]) else 1
        (left, right), (left_axes, right_axes) = operands[::order], contracted[::order]
        return jax.lax.dot_general(left, right, ((left_axes, right_axes), ((), ())))

    def _softplus_argument(self, name: str, value: Value) -> list[Value]:
        """[x] if `name(value)` is log(1 + exp(x)), which overflows as written."""
        if name == "log1p":
            return self._made_by(value, "exp")
        terms = self._made_by(value, "add")
        for one, other in (terms, terms[::-1]) if terms else ():
            if not isinstance(one, jax.core.Tracer) and np.ndim(one) == 0 and one == 1:
                return self._made_by(other, "exp")
        return []

    def _made_by(self, value: Value, name: str) -> list[Value]:
        _, op, operands = self._origins.get(id(value), _NO_ORIGIN)
        return operands if op.name == name else []

    def _varies(self, value: Value) -> bool:
        return id(value) in self._from_theta


class _Opener(_Rewriter):
    def __init__(self, theta: Value, row: Sequence[Value], opens: Callable[[Op], bool]) -> None:
        super().__init__(theta, row)
        self._opens = opens

    def _apply(self, op: Op, operands: list[Value]) -> list[Value]:
        if op.name not in CUSTOM:
            return super()._apply(op, operands)
        if self._opens(op) and (call := op.as_call(operands)):
            return Graph.run(*call, self)
        return op.bind(cast_like(operands, op.inputs))


def snapshot(constant: Value) -> jax.Array | np.ndarray:
    """A version of `constant` that the user's later writes cannot reach."""
    require_readable(constant, "an array in the function's closure")
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def has_user_rule(op: Op) -> bool:
    return op.name in CUSTOM and op.calls_user_code


def _is_call_of(op: Op, function: str) -> bool:
    """Whether the operation calls that jitted function of JAX's."""
    return op.name == "jit" and op.params["name"] == function and not op.calls_user_code


def _jax_function(op: Op) -> str | None:
    """The name of the function, if it is one of JAX's own with a derivative rule."""
    return op.bodies[0].function if op.name == "custom_jvp_call" and not has_user_rule(op) else None


def _is_inlined(op: Op) -> bool:
    # The rules of these two would hide their kinks.
    return op.name in _INLINED or _jax_function(op) in ("relu", "relu6")


def _call_opaque(op: Op, operands: list[Value]) -> list[Value]:
    if has_user_rule(op):
        frozen = _frozen(lambda *args: op.bind(args), shapes_of(op.inputs))
        return frozen(*cast_like(operands, op.inputs))
    if _jax_function(op) == "logaddexp" and op.outputs[0].dtype.kind == "f":
        return [stable_derivatives.logaddexp(*jnp.broadcast_arrays(*map(_promoted, operands)))]
    if _jax_function(op) == "log_ndtr":
        return [stable_derivatives.log_ndtr(_promoted(operands[0]))]
    return op.bind(cast_like(operands, op.inputs))


def _frozen(
    function: _Flat, shapes: list[jax.ShapeDtypeStruct], orders: int = _FROZEN_ORDERS
) -> _Flat:
    """`function` with its derivative rules traced now, and usable in forward mode.

    JAX would otherwise call a user's rule much later, when its globals may have changed.
    """
    graph = jaxprs.trace(function, *shapes)
    consts = [snapshot(value) for value in graph.consts]

    def primal(*args: Value) -> list[Value]:
        return graph.run(args, consts=consts)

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

    def rule(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        outputs, blocks = wrapped(*args), iter(slopes(*args))
        return outputs, [
            sum(jnp.tensordot(next(blocks), tangents[k], len(shapes[k].shape)) for k in moving)
            for _ in outputs
        ]

    wrapped = jax.custom_jvp(primal)
    wrapped.defjvp(rule)
    return wrapped


def _exponent(op: Op) -> float | None:
    """The constant power that an operation takes, if it is one."""
    if op.name == "pow" and not op.inputs[1].shape:
        return op.inputs[1].value
    return 2 if op.name == "square" else op.params["y"] if op.name == "integer_pow" else None


def _is_narrow(dtype: np.dtype | None) -> bool:
    return dtype is not None and widened(dtype) != dtype


def _promoted(value: Value) -> Value:
    dtype = getattr(value, "dtype", None)
    return jnp.asarray(value, widened(value.dtype)) if _is_narrow(dtype) else value
