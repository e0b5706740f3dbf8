"""Where integers would not behave as the numbers they stand for: under `~`, and on overflow."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import jaxprs
from mest_jax.engine.graphs.flow import Flow
from mest_jax.engine.graphs.graph import REARRANGING, Graph, Op, Value, Var, shapes_of
from mest_jax.errors import InputError

_KEEP_TRUTH = {
    *REARRANGING,
    *("convert_element_type", "max", "min", "mul", "not", "or", "reduce_and", "reduce_max"),
    *("reduce_min", "reduce_or", "rev", "split", "unstack", "xor"),
}
_WIDE = (np.dtype(np.int64), np.dtype(np.uint64))
_MODULAR = {"add", "mul", "neg", "select_n", "sub", *REARRANGING}
_HUGE = 2**256


class _Truth(IntEnum):
    """What is known of a value. The larger of two holds for their mixture."""

    ZERO_ONE = 0
    FROM_A_COLUMN = 1
    UNKNOWN = 2


def has_bitwise_not(graph: Graph) -> bool:
    return any(map(_is_bitwise_not, graph.all_ops))


def with_logical_not(graph: Graph) -> Graph:
    """The same graph, in which `~` swaps the 0 and 1 of its boolean inputs, and gives no -1."""
    flow, inputs = _Truths(), shapes_of(graph.inputs)
    flow.run(graph, [_Truth.FROM_A_COLUMN if s.dtype == bool else _Truth.UNKNOWN for s in inputs])

    def rule(op: Op, operands: list[Value]) -> list[Value]:
        if flow.negated.get(op) == _Truth.FROM_A_COLUMN:
            return [operands[0] ^ 1]
        if not any(map(has_bitwise_not, op.bodies)):
            return op.bind(operands)
        if op.name in ("jit", "remat2") and (call := op.as_call(operands)):
            return Graph.run(*call, rule)
        return op.bind_within(operands, rule)

    return jaxprs.trace(lambda *args: graph.run(args, rule), *inputs)


class _Truths(Flow[_Truth]):
    """`negated` has what is known of the operand of each bitwise `not`."""

    def __init__(self) -> None:
        self.negated: dict[Op, _Truth] = {}

    def constant(self, value: Value) -> _Truth:
        dtype = jnp.result_type(value)
        is_known = jnp.issubdtype(dtype, np.integer) and not isinstance(value, jax.core.Tracer)
        is_binary = dtype == np.bool_ or (is_known and np.isin(value, (0, 1)).all())
        return _Truth.ZERO_ONE if is_binary else _Truth.UNKNOWN

    def join(self, first: _Truth, second: _Truth) -> _Truth:
        return max(first, second)

    def apply(self, op: Op, facts: list[_Truth]) -> list[_Truth]:
        if (outputs := self.within(op, facts)) is not None:
            return outputs
        name, fact = op.name, _Truth.UNKNOWN
        if _is_bitwise_not(op):
            self.negated[op] = max(facts[0], self.negated.get(op, facts[0]))
            fact = facts[0] if facts[0] == _Truth.FROM_A_COLUMN else fact
        elif name in _KEEP_TRUTH or name == "select_n":
            fact = max(facts[name == "select_n" :])
        elif name == "and":
            fact = max((f for f in facts if f != _Truth.UNKNOWN), default=fact)
        elif name in ("gather", "dynamic_slice"):
            fact = facts[0]
        is_open = fact == _Truth.UNKNOWN
        return [_Truth.ZERO_ONE if is_open and v.dtype == bool else fact for v in op.outputs]


def _is_bitwise_not(op: Op) -> bool:
    return op.name == "not" and op.inputs[0].dtype != bool


class Span(NamedTuple):
    """Bounds on an integer, as if it could not overflow, and whether it comes from the data."""

    low: int = 0
    high: int = 1
    is_data: bool = False

    @staticmethod
    def of(values: np.ndarray, is_data: bool = False) -> "Span":
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        return Span(int(np.nan_to_num(low)), int(np.nan_to_num(high)), is_data)

    @property
    def size(self) -> int:
        return max(-self.low, self.high)


def check_overflow(graph: Graph, spans: Sequence[Span]) -> None:
    """Refuse a function that uses an integer which may have wrapped around."""
    _check(graph.outputs, _Spans().run(graph, spans))


def _check(variables: Sequence[Var], spans: Sequence[Span]) -> None:
    for v, span in zip(variables, spans, strict=True):
        if span.is_data and v.dtype in _WIDE:
            limits = np.iinfo(v.dtype)
            if span.low < limits.min or span.high > limits.max:
                raise InputError(
                    "The function adds, multiplies or takes powers of whole numbers from the data, "
                    f"and could reach values where {limits.dtype} wraps around. Convert an operand "
                    "first, with astype(float)."
                )


class _Spans(Flow[Span]):
    def constant(self, value: Value) -> Span:
        if isinstance(value, jax.core.Tracer) or not np.size(value):
            return Span()
        return Span.of(np.atleast_1d(value)) if jnp.result_type(value) in _WIDE else Span()

    def join(self, first: Span, second: Span) -> Span:
        return first  # A loop counts as one turn, or its counter would have no bound.

    def apply(self, op: Op, facts: list[Span]) -> list[Span]:
        if (outputs := self.within(op, facts)) is not None:
            return outputs
        name, is_data = op.name, any(fact.is_data for fact in facts)
        # A value that has wrapped may wrap back, or be the branch that is not taken.
        if name not in _MODULAR:
            _check(op.inputs, facts)
        if not facts or not op.outputs or op.outputs[0].dtype not in _WIDE:
            is_false = name == "ne" and facts[0][:2] == facts[1][:2] == (0, 0)
            is_false &= all(v.dtype in _WIDE for v in op.inputs)
            is_data &= all(v.dtype == bool for v in op.outputs)
            return [Span(0, 1 - is_false, is_data)] * len(op.outputs)
        ends = _ends(op, facts)
        return [Span(max(min(ends), -_HUGE), min(max(ends), _HUGE), is_data)] * len(op.outputs)


def _ends(op: Op, facts: list[Span]) -> list[int]:
    """Values between which the result lies."""
    name, first, last = op.name, facts[0], facts[-1]
    terms = op.inputs[0].size
    if name in ("add", "sub"):
        other = last[:2] if name == "add" else (-last.high, -last.low)
        return [first.low + other[0], first.high + other[1]]
    if name in ("mul", "dot_general", "square"):
        return [a * b * terms ** (name == "dot_general") for a in first[:2] for b in last[:2]]
    if name == "integer_pow":
        return [0, *(end ** abs(op.params["y"]) for end in first[:2])]
    if name in ("reduce_sum", "cumsum"):
        return [*first[:2], first.low * terms, first.high * terms]
    if name == "and":
        return [0, min(fact.high if fact.low >= 0 else 2**63 - 1 for fact in facts)]
    if name == "shift_right_logical":
        return [0, (first.high if first.low >= 0 else 2**63 - 1) >> max(last.low, 0)]
    if name == "select_n":
        return [end for fact in facts[1 : first.high + 2] for end in fact[:2]]
    own = {
        "neg": [-first.low, -first.high],
        "abs": [0, first.size],
        "sign": [-(first.low < 0), 1],
        "rem": [-min(first.size, last.size) * (first.low < 0), min(first.size, last.size)],
        "div": [end // max(last.low, 1) for end in (0, *first[:2])],
    }
    if name == "convert_element_type" and op.inputs[0].dtype in _WIDE:
        # Between signed and unsigned, wrapping is what was asked for.
        limits = np.iinfo(op.outputs[0].dtype)
        return [min(max(end, limits.min), limits.max) for end in first[:2]]
    sources = facts[:1] if name in ("gather", "dynamic_slice") else facts
    return own.get(name) or [end for fact in sources for end in fact[:2]]
