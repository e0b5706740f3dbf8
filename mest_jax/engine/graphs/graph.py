"""A traced function as a list of operations, and the walks over it that all analyses share."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np
from xxhash import xxh3_128

# What a variable holds in a run: an array, a tracer, or an analysis's own stand-in for one.
Value: TypeAlias = Any
Rule: TypeAlias = Callable[["Op", list[Value]], list[Value]]
# One of an operation's settings, as JAX has it.
Setting: TypeAlias = Any
# From a body to the function that replaces it, and the shapes of that function's arguments.
Retracer: TypeAlias = Callable[["Graph"], tuple[Callable[..., list[Value]], list[Value]]]

DTYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type")
REARRANGING = {
    *("broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "slice", "squeeze"),
    *("stack", "transpose"),
}
LINEAR = {"add", "add_any", "sub", "neg", *REARRANGING}
CONTROL_FLOW = ("cond", "scan", "while")
UNREAD = "code that could not be inspected under this version of JAX"


@dataclass(eq=False, slots=True)
class Var:
    """An array in a graph. A literal has its `value`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_weak: bool = False
    value: Value = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_literal(self) -> bool:
        return self.value is not None

    @property
    def is_float(self) -> bool:
        return jax.dtypes.issubdtype(self.dtype, np.floating)

    @property
    def is_inexact(self) -> bool:
        return jax.dtypes.issubdtype(self.dtype, np.inexact)


class Op:
    """One operation, under JAX's name for it.

    Attributes:
        params: Its settings, in which a nested function is a `Graph`.
        bodies: All of those functions.
    """

    name = UNREAD
    params: Mapping[str, Setting] = {}
    bodies: Sequence["Graph"] = ()
    has_effects = False
    inputs: list[Var]
    outputs: list[Var]

    def bind(self, operands: Sequence[Value], **changes: Setting) -> list[Value]:
        """Apply it to new operands, with some settings changed."""
        raise NotImplementedError

    def retraced(self, retracer: Retracer) -> dict[str, Setting]:
        """The changes for `bind` that replace the bodies of a loop, a branch or a scatter."""
        return {}

    def as_call(self, operands: list[Value]) -> tuple["Graph", list[Value]] | None:
        """A graph and inputs that give its value, if it merely wraps one."""
        return None

    def is_written_in(self, function: str) -> bool:
        """Whether that function of JAX's made it, and not by way of another in the same file."""
        return False

    def signature(self) -> Hashable:
        """What it computes. Derivative rules and callbacks are left out."""
        return self

    @property
    def is_black_box(self) -> bool:
        return self.name == UNREAD or "callback" in self.name

    @property
    def calls_user_code(self) -> bool:
        """Whether it holds a function that is not one of JAX's own."""
        if self.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            return any(body.is_users for body in self.bodies)
        # Loops and branches hide the body's source behind JAX's wrappers.
        return bool(self.bodies) or self.name == UNREAD

    def nested(self) -> Iterator["Op"]:
        return (op for body in self.bodies for op in body.all_ops)

    def bind_within(self, operands: Sequence[Value], rule: Rule) -> list[Value]:
        """`bind`, running the bodies of a loop or a branch by `rule`."""

        def retracer(body: Graph) -> tuple[Callable[..., list[Value]], list[Value]]:
            shapes = shapes_of(body.inputs)
            return lambda *args: cast_like(body.run(args, rule), body.outputs), shapes

        return self.bind(operands, **(self.retraced(retracer) if self.name in CONTROL_FLOW else {}))


def bind(op: Op, operands: list[Value]) -> list[Value]:
    """The rule that changes nothing."""
    return op.bind(operands)


@dataclass(frozen=True, eq=False)
class Graph:
    """Attributes:
    captured, consts: The variables that the function took from its closure, and their values.
    function, source: Its name, and the file and line of its definition.
    """

    captured: list[Var]
    consts: Sequence[Value]
    inputs: list[Var]
    ops: list[Op]
    outputs: list[Var]
    function: str = ""
    source: str = ""
    is_users: bool = True

    def run(
        self,
        inputs: Sequence[Value],
        rule: Rule = bind,
        wanted: Sequence[Var] | None = None,
        consts: Sequence[Value] | None = None,
    ) -> list[Value]:
        """Apply each operation by `rule`. Returns the outputs, or the variables `wanted`."""
        values = dict(zip(self.captured, self.consts if consts is None else consts, strict=True))
        values.update(zip(self.inputs, inputs, strict=True))
        for op in self.ops:
            operands = [values.get(v, v.value) for v in op.inputs]
            values.update(zip(op.outputs, rule(op, operands), strict=True))
        return [values.get(v, v.value) for v in (self.outputs if wanted is None else wanted)]

    @cached_property
    def all_ops(self) -> list[Op]:
        """At any depth."""
        return [own for op in self.ops for own in (op, *op.nested())]

    def dependents(self, sources: Iterable[Var], blocked: Var | None = None) -> set[Var]:
        """The top-level variables computed from any of `sources`, other than through `blocked`."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(v for v in op.outputs if v is not blocked)
        return reached

    def needed_for(self, wanted: Iterable[Var], barriers: Container[str] = ()) -> set[Var]:
        """Those from which `wanted` are computed, other than through the operations `barriers`."""
        needed = set(wanted)
        for op in reversed(self.ops):
            if op.name not in barriers and not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
        return needed

    def pruned(self, n_kept: int) -> tuple["Graph", list[bool]]:
        """Without dead code, or unread inputs past the first `n_kept`; and which inputs stay."""
        effects = [v for op in self.ops if op.has_effects for v in op.inputs]
        live = self.needed_for([*self.outputs, *effects, *self.inputs[:n_kept]])
        ops = [op for op in self.ops if op.has_effects or not live.isdisjoint(op.outputs)]
        graph = replace(self, inputs=among(self.inputs, live), ops=ops)
        return graph, [v in live for v in self.inputs]

    def nested_constants(self) -> Iterator[Value]:
        """The arrays that it embeds, besides `consts`."""
        for op in self.all_ops:
            yield from (v.value for v in op.inputs if v.is_literal and v.shape)
            yield from (value for body in op.bodies for value in body.consts)

    @cached_property
    def fingerprint(self) -> Hashable:
        """A key for what it computes from its inputs and `consts`, whatever their values."""
        numbers: dict[Var, Hashable] = {v: k for k, v in enumerate([*self.captured, *self.inputs])}

        def name(v: Var) -> Hashable:
            return (v.shape, v.dtype, v.is_weak, digest([v.value])) if v.is_literal else numbers[v]

        parts: list[Hashable] = [len(self.captured)]
        parts += ((v.shape, v.dtype, v.is_weak) for v in numbers)
        for position, op in enumerate(self.ops):
            parts += op.signature(), *map(name, op.inputs)
            numbers.update((v, (position, k)) for k, v in enumerate(op.outputs))
        return *parts, *map(name, self.outputs)

    def fingerprint_with_values(self) -> Hashable:
        return self.fingerprint, digest(self.consts)


def replacing(given: Mapping[Var, Value]) -> Rule:
    """A rule that gives some variables other values."""

    def rule(op: Op, operands: list[Value]) -> list[Value]:
        return [given.get(*pair) for pair in zip(op.outputs, op.bind(operands), strict=True)]

    return rule


def among(variables: Iterable[Var], chosen: Container[Var]) -> list[Var]:
    return [v for v in variables if v in chosen]


def shapes_of(variables: Iterable[Var]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in variables]


def widened(dtype: np.dtype) -> np.dtype:
    """Double precision, for a floating or complex type."""
    if jax.dtypes.issubdtype(dtype, np.floating):
        return np.dtype(float)
    return np.dtype(complex) if jax.dtypes.issubdtype(dtype, np.complexfloating) else dtype


def cast_like(values: Sequence[Value], variables: Sequence[Var]) -> list[Value]:
    """Back in single precision, where the variables have that."""
    return [
        value if widened(v.dtype) == v.dtype else jax.numpy.asarray(value, v.dtype)
        for value, v in zip(values, variables, strict=True)
    ]


def digest(arrays: Iterable[Value]) -> bytes:
    state = xxh3_128()
    for value in arrays:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8))  # type: ignore[arg-type]
    return state.digest()
