"""From JAX's jaxprs to our graphs. No other module reads a jaxpr, or reaches into JAX's tracing.

Both are outside JAX's compatibility policy. So an operation whose settings have moved counts as one
that we do not know, and a jaxpr that cannot be read becomes a single such operation. Those are run
as written and checked on values.
"""

import os
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from threading import RLock, get_ident
from types import FunctionType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import jax
import numpy as np

from mest_jax.engine.graphs.graph import Graph, Op, Retracer, Rule, Setting, Value, Var, digest
from mest_jax.types import PyTree

# One of JAX's own objects: a jaxpr, or an equation, a variable or a setting in one.
_Internal: TypeAlias = Any

# The settings that the analyses read.
_SETTINGS = {
    "broadcast_in_dim": {"broadcast_dimensions"},
    "closed_call": {"call_jaxpr"},
    "concatenate": {"dimension"},
    "cond": {"branches"},
    "convert_element_type": {"new_dtype"},
    "custom_jvp_call": {"call_jaxpr"},
    "custom_linear_solve": {"const_lengths", "jaxprs"},
    "dot_general": {"dimension_numbers", "precision", "preferred_element_type"},
    "dynamic_slice": {"slice_sizes"},
    "gather": {"dimension_numbers", "fill_value", "mode"},
    "integer_pow": {"y"},
    "iota": {"dtype"},
    "jit": {"jaxpr", "name"},
    "remat2": {"jaxpr"},
    "reshape": {"dimensions"},
    "scan": {"jaxpr", "length"},
    "slice": {"limit_indices", "start_indices", "strides"},
    "while": {"body_jaxpr", "body_nconsts", "cond_jaxpr", "cond_nconsts"},
    **{name: {"axis", "reverse"} for name in ("cumprod", "cumsum")},
    **{f"reduce_{name}": {"axes"} for name in ("max", "min", "prod", "sum")},
}
_BODIES = {"body_jaxpr", "branches", "cond_jaxpr", "jaxpr", "update_jaxpr"}
_ADDRESS = re.compile(r" at 0x\w+")
_JAX_SOURCE = os.path.dirname(jax.__file__) + os.sep
# JAX reuses the jaxprs of its own functions, so those are read once.
_bodies: WeakKeyDictionary[_Internal, Graph] = WeakKeyDictionary()
_patching = RLock()


def trace(function: Callable[..., PyTree], *args: PyTree) -> Graph:
    """The graph from the leaves of `args` to those of the function's value."""
    return trace_with_shapes(function, *args)[0]


def trace_with_shapes(function: Callable[..., PyTree], *args: PyTree) -> tuple[Graph, PyTree]:
    # A new function object each time, which JAX therefore cannot have cached.
    jaxpr, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    try:
        return _read(jaxpr), shapes
    except AttributeError:
        return _unread(function, args, shapes), shapes


def by_rule(function: Callable[..., PyTree], rule: Rule, *args: PyTree) -> tuple[PyTree, PyTree]:
    """`function(*args)` with each operation applied by `rule`; and the shapes that it had."""
    graph, shapes = trace_with_shapes(function, *args)
    outputs = graph.run(jax.tree.leaves(args), rule)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), shapes


class _Equation(Op):
    def __init__(self, eqn: _Internal, variable: Callable[[_Internal], Var]) -> None:
        self._primitive, self._settings, self._origin = eqn.primitive, eqn.params, eqn.source_info
        self._context, self._to_bind = eqn.ctx, eqn.primitive.get_bind_params
        self._is_several, self.has_effects = eqn.primitive.multiple_results, bool(eqn.effects)
        self.inputs, self.outputs = [*map(variable, eqn.invars)], [*map(variable, eqn.outvars)]
        self.name, self.params, self.bodies = eqn.primitive.name, dict(eqn.params), []
        if self.name in _SETTINGS and not _SETTINGS[self.name] <= self.params.keys():
            self.name = f"an unknown form of {self.name}"
        for key, value in eqn.params.items():
            parts = value if isinstance(value, tuple) else (value,)
            if bodies := [_read_body(part) for part in parts if hasattr(part, "eqns")]:
                self.params[key] = bodies if parts is value else bodies[0]
                self.bodies += bodies

    def bind(self, operands: Sequence[Value], **changes: Setting) -> list[Value]:
        with self._context.manager:
            outputs = self._primitive.bind(
                *operands, **self._to_bind({**self._settings, **changes})
            )
        return list(outputs) if self._is_several else [outputs]

    def retraced(self, retracer: Retracer) -> dict[str, Setting]:
        def again(old: _Internal) -> _Internal:
            if isinstance(old, tuple):
                return tuple(map(again, old))
            function, shapes = retracer(_read_body(old))
            new = jax.make_jaxpr(function)(*shapes)
            return new if hasattr(old, "consts") else new.jaxpr

        return {k: again(v) for k, v in self._settings.items() if k in _BODIES and v is not None}

    def as_call(self, operands: list[Value]) -> tuple[Graph, list[Value]] | None:
        if self.name == "custom_linear_solve":
            lengths = self.params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            inputs = operands[start : start + lengths.solve] + operands[sum(lengths) :]
            return _read_body(self._settings["jaxprs"].solve), inputs
        body = self.params.get("jaxpr" if self.name in ("jit", "remat2") else "call_jaxpr")
        return None if body is None else (body, operands)

    def is_written_in(self, function: str) -> bool:
        frames = getattr(self._origin.traceback, "frames", ())
        frame = next((f for f in frames if f.file_name.endswith(f"{function}.py")), None)
        return bool(
            frame and frame.file_name.startswith(_JAX_SOURCE) and frame.function_name == function
        )

    def signature(self) -> Hashable:
        return self._primitive, *self.params, *map(_setting, self.params.values())


class _Unread(Op):
    def __init__(self, function: Callable[..., list[Value]], inputs: list[Var], outputs: list[Var]):
        self._function, self.inputs, self.outputs = function, inputs, outputs

    def bind(self, operands: Sequence[Value], **changes: Setting) -> list[Value]:
        return self._function(*operands)


def _read(closed: _Internal) -> Graph:
    jaxpr = closed.jaxpr if hasattr(closed, "jaxpr") else closed
    known: dict[int, Var] = {}

    def variable(atom: _Internal) -> Var:
        if id(atom) not in known:
            known[id(atom)] = _variable(atom.aval, getattr(atom, "val", None))
        return known[id(atom)]

    captured, inputs = [*map(variable, jaxpr.constvars)], [*map(variable, jaxpr.invars)]
    ops: list[Op] = [_Equation(eqn, variable) for eqn in jaxpr.eqns]
    function, _, source = (jaxpr.debug_info.func_src_info or "").partition(" at ")
    parts = captured, getattr(closed, "consts", ()), inputs, ops, [*map(variable, jaxpr.outvars)]
    return Graph(*parts, function, source, not source.startswith(_JAX_SOURCE))


def _read_body(closed: _Internal) -> Graph:
    return _bodies.get(closed) or _bodies.setdefault(closed, _read(closed))


def _unread(function: Callable[..., PyTree], args: PyTree, shapes: PyTree) -> Graph:
    """By JAX's public calls alone. Like a jaxpr, it is deaf to later changes of globals."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda x: x, args))

    def flat(*leaves: Value) -> list[Value]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    frozen, consts = jax.closure_convert(flat, *leaves)
    captured, inputs, outputs = (
        [*map(_variable, x)] for x in (consts, leaves, jax.tree.leaves(shapes))
    )
    return Graph(captured, consts, inputs, [_Unread(frozen, inputs + captured, outputs)], outputs)


def _variable(like: _Internal, value: Value = None) -> Var:
    return Var(like.shape, like.dtype, getattr(like, "weak_type", False), value)


def _setting(value: _Internal) -> Hashable:
    if value is None or isinstance(value, str | int | np.dtype):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    if isinstance(value, Graph):
        return value.fingerprint_with_values()
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, value.dtype, digest([value])
    if hasattr(value, "call_wrapped") or isinstance(value, FunctionType | partial):
        return None
    return _ADDRESS.sub("", repr(value))


@contextmanager
def private_constants() -> Iterator[None]:
    """Keep the NumPy arrays that a trace captures apart from those in the caller's own traces.

    JAX remembers the type that it gave each array, whatever the precision at the time. The caller's
    float32 `jit` would round our constants, and our float64 ones would break it. A view is spared.
    """
    views: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    thread = get_ident()

    def of_view(original: Callable[..., Value], value: Value) -> Value:
        if type(value) is np.ndarray and get_ident() == thread:
            value = views.setdefault(id(value), (value, value.view()))[1]
        return original(value)

    with _intercepting(sys.modules.get("jax._src.dtypes"), "canonicalize_value", of_view):
        yield


@contextmanager
def jitted_helpers() -> Iterator[list[bool]]:
    """For each jitted function that is called, collect whether it may be the user's own.

    One with `inline=True` leaves no other sign that it was there.
    """
    primitive = _jit_primitive()
    with nullcontext([True]) if primitive is None else _watching(primitive) as called:
        yield called


@contextmanager
def _watching(primitive: _Internal) -> Iterator[list[bool]]:
    called = []

    def watched(original: Callable[..., Value], *args: Value, **params: _Internal) -> Value:
        called.append("jaxpr" not in params or _read_body(params["jaxpr"]).is_users)
        return original(*args, **params)

    with _intercepting(primitive, "bind", watched):
        yield called


@cache
def _jit_primitive() -> _Internal:
    """None unless watching it shows every call."""
    op, helper = trace(jax.jit(lambda x: -x), 0.0).ops[0], jax.jit(lambda x: x, inline=True)
    if not isinstance(op, _Equation):
        return None
    with _watching(op._primitive) as called:
        trace(lambda x: helper(helper(x)), 0.0)
    return op._primitive if called == [True, True] else None


@contextmanager
def _intercepting(owner: _Internal, name: str, handler: Callable[..., Value]) -> Iterator[None]:
    """Send calls of `owner.name`, if there is one, to `handler(original, ...)`."""
    if not hasattr(owner, name):
        yield
        return
    with _patching:
        outer = vars(owner).get(name)
        setattr(owner, name, partial(handler, getattr(owner, name)))
        try:
            yield
        finally:
            setattr(owner, name, outer) if outer else delattr(owner, name)
