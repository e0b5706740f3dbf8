"""Where integers would not behave as the numbers they stand for: under `~`, and in products."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs, rewrite
from mest_jax.engine.flow import Flow
from mest_jax.errors import InputError

_KEEP_TRUTH = {
    *jaxprs.REARRANGING,
    *("convert_element_type", "max", "min", "mul", "not", "or", "reduce_and", "reduce_max"),
    *("reduce_min", "reduce_or", "rev", "split", "unstack", "xor"),
}


class _Truth(IntEnum):
    """What is known of a value. The larger of two holds for their mixture."""

    ZERO_ONE = 0
    FROM_A_COLUMN = 1
    UNKNOWN = 2


def has_bitwise_not(closed: Any) -> bool:
    return any(map(_is_bitwise_not, jaxprs.equations(closed.jaxpr)))


def with_logical_not(closed: Any) -> Any:
    """The same jaxpr, in which `~` swaps the 0 and 1 of its boolean inputs, and gives no -1."""
    flow, inputs = _Truths(), jaxprs.shapes_of(closed.jaxpr.invars)
    flow.run(closed, [_Truth.FROM_A_COLUMN if s.dtype == bool else _Truth.UNKNOWN for s in inputs])

    def rule(eqn: Any, operands: list[Any]) -> list[Any]:
        if flow.negated.get(id(eqn)) == _Truth.FROM_A_COLUMN:
            return [operands[0] ^ 1]
        if not any(map(_is_bitwise_not, jaxprs.equations_within(eqn))):
            return jaxprs.bind(eqn, operands)
        if eqn.primitive.name in ("jit", "remat2") and (call := jaxprs.as_call(eqn, operands)):
            return jaxprs.evaluate(*call, rule)
        return rewrite.bind_within(eqn, operands, rule)

    return jax.make_jaxpr(lambda *args: jaxprs.evaluate(closed, args, rule))(*inputs)


class _Truths(Flow[_Truth]):
    """Attributes:
    negated: By the id of each bitwise `not`, what is known of its operand.
    """

    def __init__(self) -> None:
        self.negated: dict[int, _Truth] = {}

    def constant(self, value: Any) -> _Truth:
        if isinstance(value, jax.core.Tracer) or not jnp.issubdtype(
            jnp.result_type(value), np.integer
        ):
            return _Truth.ZERO_ONE if jnp.result_type(value) == np.bool_ else _Truth.UNKNOWN
        return _Truth.ZERO_ONE if np.isin(value, (0, 1)).all() else _Truth.UNKNOWN

    def join(self, first: _Truth, second: _Truth) -> _Truth:
        return max(first, second)

    def apply(self, eqn: Any, facts: list[_Truth]) -> list[_Truth]:
        if (outputs := self.within(eqn, facts)) is not None:
            return outputs
        name, fact = eqn.primitive.name, _Truth.UNKNOWN
        if _is_bitwise_not(eqn):
            self.negated[id(eqn)] = max(facts[0], self.negated.get(id(eqn), facts[0]))
            fact = facts[0] if facts[0] == _Truth.FROM_A_COLUMN else fact
        elif name in _KEEP_TRUTH or name == "select_n":
            fact = max(facts[name == "select_n" :])
        elif name == "and":
            fact = max((f for f in facts if f != _Truth.UNKNOWN), default=fact)
        elif name in ("gather", "dynamic_slice"):
            fact = facts[0]
        is_open = fact == _Truth.UNKNOWN
        return [_Truth.ZERO_ONE if is_open and v.aval.dtype == bool else fact for v in eqn.outvars]


def _is_bitwise_not(eqn: Any) -> bool:
    return eqn.primitive.name == "not" and eqn.invars[0].aval.dtype != bool


def size_of(values: Any) -> float:
    """The largest absolute value, whatever the type."""
    ends = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    return max(abs(float(end)) for end in ends) if np.size(values) else 0.0


def check_products(closed: Any, sizes: Sequence[float]) -> None:
    """Refuse a product of integer inputs, as large as `sizes` at most, that could wrap around."""
    _Sizes().run(closed, [(size, size > 0) for size in sizes])


class _Sizes(Flow[tuple[float, bool]]):
    """A bound on each integer's size, and whether it comes from the data."""

    def constant(self, value: Any) -> tuple[float, bool]:
        is_integer = not isinstance(value, jax.core.Tracer) and jnp.result_type(value) == np.int64
        return size_of(np.atleast_1d(value)) if is_integer else 1.0, False

    def join(self, first: tuple[float, bool], second: tuple[float, bool]) -> tuple[float, bool]:
        return first  # A loop counts as one turn, or its counter would have no bound.

    def apply(self, eqn: Any, facts: list[tuple[float, bool]]) -> list[tuple[float, bool]]:
        if (outputs := self.within(eqn, facts)) is not None:
            return outputs
        name, is_data = eqn.primitive.name, any(own for _, own in facts)
        if not facts or not eqn.outvars or eqn.outvars[0].aval.dtype != np.int64:
            return [(1.0, False)] * len(eqn.outvars)
        sizes = np.array([size for size, _ in facts])
        if name in ("mul", "dot_general", "integer_pow", "square"):
            size = sizes.prod() ** eqn.params.get("y", 1 + (name == "square"))
            if is_data and size >= 2.0**63:
                raise InputError(
                    f"The function multiplies whole numbers from the data, up to {size:.1e}, "
                    "where int64 wraps around. Convert a factor first, with astype(float)."
                )
        elif name in ("add", "sub", "reduce_sum", "cumsum"):
            is_long = name not in ("add", "sub")
            size = sizes.sum() * (math.prod(eqn.invars[0].aval.shape) if is_long else 1)
        elif name in ("rem", "and"):
            size = sizes.min()
        elif name in ("div", "gather", "dynamic_slice"):
            size = sizes[0]
        else:
            size = 1.0 if name == "sign" else sizes.max()
        return [(float(size), is_data)] * len(eqn.outvars)
