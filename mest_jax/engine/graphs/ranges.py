"""The values that a traced function can take, by interval arithmetic.

The result may be wider than the truth, but never narrower: an operation that is not known here can
give anything.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import numpy as np

from mest_jax.engine.graphs import intervals
from mest_jax.engine.graphs.graph import REARRANGING, Graph, Op, Setting, Value, Var
from mest_jax.engine.graphs.intervals import Interval, above, increasing, negative

_MAX_PRODUCTS = 2**20
_INCREASING: dict[str, Callable[..., np.ndarray]] = {
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "cbrt": np.cbrt,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "sinh": np.sinh,
    "stop_gradient": np.positive,
    "tanh": np.tanh,
}
_RULES: dict[str, Callable[..., Interval]] = {
    **{name: partial(increasing, function) for name, function in _INCREASING.items()},
    **dict.fromkeys(("add", "add_any"), intervals.add),
    **dict.fromkeys(("cos", "sin"), lambda _: Interval.between(-1.0, 1.0)),
    "abs": intervals.absolute,
    "clamp": lambda low, x, high: intervals.minimum(intervals.maximum(x, low), high),
    "cosh": lambda x: increasing(np.cosh, intervals.absolute(x)),
    "div": lambda x, y: intervals.multiply(x, intervals.reciprocal(y)),
    "erfc": lambda x: increasing(np.vectorize(lambda v: math.erfc(-v)), negative(x)),
    "log": lambda x: increasing(np.log, above(x, 0.0)),
    "log1p": lambda x: increasing(np.log1p, above(x, -1.0)),
    "max": intervals.maximum,
    "min": intervals.minimum,
    "mul": intervals.multiply,
    "neg": negative,
    "rsqrt": lambda x: intervals.reciprocal(increasing(np.sqrt, above(x, 0.0))),
    "select_n": lambda _, *cases: reduce(intervals.either, cases),
    "sqrt": lambda x: increasing(np.sqrt, above(x, 0.0)),
    "square": lambda x: intervals.power(x, 2),
    "sub": lambda x, y: intervals.add(x, negative(y)),
}
_REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}
_CUMULATIVE = {"cumsum": "add", "cumprod": "mul"}
# Operations that only move entries, and which of their operands hold those.
_MOVES = {
    **dict.fromkeys((*REARRANGING, "rev", "split", "tile", "unstack"), slice(None)),
    **dict.fromkeys(("dynamic_slice", "gather"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}


def range_of(graph: Graph, inputs: Sequence[Value]) -> Interval:
    """Of the first output. Each input is an array, or an `Interval` if it varies."""
    return _as_interval(graph.run(inputs, _apply)[0])


def _apply(op: Op, operands: list[Value]) -> list[Value]:
    name, varies = op.name, [isinstance(x, Interval) for x in operands]
    if (call := op.as_call(operands)) is not None:
        return Graph.run(*call, _apply)
    if not any(varies):
        return _bind(op, operands)
    if name == "ne" and op.inputs[0] is op.inputs[1]:
        return [np.zeros(op.outputs[0].shape, bool)]  # A test for NaN.
    if name in _MOVES and sum(varies[_MOVES[name]]) == sum(varies):
        return _moved(op, operands, _MOVES[name])
    if (result := _arithmetic(op, operands)) is None:
        return [unknown(v) for v in op.outputs]
    return [result.map(lambda field: np.broadcast_to(field, op.outputs[0].shape))]


def unknown(like: Var | jax.ShapeDtypeStruct) -> Interval:
    """Any value of a shape and type."""
    if like.dtype == bool:
        return Interval.between(np.zeros(like.shape), 1.0)
    return Interval.anything(like.shape)


def _arithmetic(op: Op, operands: list[Value]) -> Interval | None:
    name, params = op.name, op.params
    kinds = [getattr(v.dtype, "kind", "") for v in (*op.inputs, *op.outputs)]
    if not op.outputs or kinds[-1] != "f" or not set(kinds) <= set("biuf"):
        return None
    first, *rest = arguments = [*map(_as_interval, operands)]
    if name == "mul" and op.inputs[0] is op.inputs[1]:
        return intervals.power(first, 2)
    if name in _RULES:
        return _RULES[name](*arguments)
    if name in _REDUCTIONS and first.low.size:
        return intervals.reduced(_RULES[_REDUCTIONS[name]], first, params["axes"])
    if name in _CUMULATIVE and not params["reverse"]:
        return intervals.accumulated(_RULES[_CUMULATIVE[name]], first, params["axis"])
    if name == "dot_general":
        return _dot(first, rest[0], params["dimension_numbers"])
    if name == "integer_pow":
        return intervals.power(first, params["y"])
    if name == "pow":
        return _power(first, rest[0])
    return first if name == "convert_element_type" else None


def _power(base: Interval, exponent: Interval) -> Interval | None:
    is_whole = (exponent.low == exponent.high) & (exponent.low % 1 == 0)
    if is_whole.any() and (base.low < 0).any():
        return intervals.power(base, int(exponent.low.item())) if is_whole.size == 1 else None
    return _RULES["exp"](intervals.multiply(exponent, _RULES["log"](base)))


def _dot(x: Interval, y: Interval, dimensions: Setting) -> Interval | None:
    """For an operand that is a vector."""
    (summed, batch), sizes = dimensions, (x.low.size, y.low.size)
    if x.is_anything or y.is_anything or batch[0] or not 0 < max(sizes) <= _MAX_PRODUCTS:
        return None
    if min(x.low.ndim, y.low.ndim) != 1 or not summed[0]:
        return None
    x = x.map(lambda field: np.moveaxis(field, summed[0], -1))
    y = y.map(lambda field: np.moveaxis(field, summed[1], -1))
    return intervals.reduced(intervals.add, intervals.multiply(x, y), (-1,))


def _moved(op: Op, operands: list[Value], held: slice) -> list[Interval]:
    """By applying the operation to the entries' places."""
    parts = [*map(_as_interval, operands[held])]
    anything = [Interval.anything(v.shape) for v in op.outputs]
    if all(part.is_anything for part in parts):
        return anything
    starts = np.cumsum([0, *(part.low.size for part in parts)])
    pool = intervals.joined(*(part.map(np.ravel) for part in parts))
    operands = list(operands)
    operands[held] = [
        np.arange(start, start + part.low.size, dtype=float).reshape(part.low.shape)
        for start, part in zip(starts, parts, strict=False)
    ]
    has_fill = op.params.get("fill_value") is not None
    found = op.bind(operands, fill_value=np.nan) if has_fill else _bind(op, operands)
    if not all(np.isfinite(places).all() for places in found):
        return anything
    return [pool.at(np.asarray(places).astype(np.int64)) for places in found]


def _bind(op: Op, operands: list[Value]) -> list[Value]:
    """The commonest operations go to NumPy, which spares compiling each of them."""
    name, params, shape = op.name, op.params, op.outputs[0].shape if op.outputs else ()
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return [np.reshape(operands[0], shape)]
    if name == "concatenate":
        return [np.concatenate(operands, params["dimension"])]
    if name == "slice" and params["strides"] is None:
        return [operands[0][tuple(map(slice, params["start_indices"], params["limit_indices"]))]]
    if name == "broadcast_in_dim":
        added = [k for k in range(len(shape)) if k not in params["broadcast_dimensions"]]
        return [np.broadcast_to(np.expand_dims(operands[0], added), shape)]
    return op.bind(operands)


def _as_interval(value: Value) -> Interval:
    if isinstance(value, Interval):
        return value
    value = np.asarray(value, float)
    return Interval.between(value, value)
