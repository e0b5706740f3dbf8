"""Reading and re-running jaxprs: the part of JAX outside its compatibility policy."""

import os
import re
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from threading import RLock
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params
from jax.extend.core.primitives import jit_p
from jax.interpreters.partial_eval import dce_jaxpr
from xxhash import xxh3_128

Rule = Callable[[Any, list[Any]], list[Any]]

DTYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type")
REARRANGING = {
    *("broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "slice", "squeeze"),
    *("stack", "transpose"),
}
LINEAR = {"add", "add_any", "sub", "neg", *REARRANGING}
_ADDRESS = re.compile(r" at 0x\w+")
# JAX reuses the jaxprs of its own functions, so those are read once.
_structures: WeakKeyDictionary[Any, Hashable] = WeakKeyDictionary()
_jit_lock = RLock()
_JAX_SOURCE = os.path.dirname(jax.__file__) + os.sep


def bind(eqn: Any, inputs: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation's primitive to new inputs, with some parameters changed."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    with eqn.ctx.manager:
        outputs = eqn.primitive.bind(*inputs, **params)
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def evaluate(
    closed: Any,
    inputs: Sequence[Any],
    rule: Rule = bind,
    wanted: Sequence[Any] | None = None,
    consts: Sequence[Any] | None = None,
) -> list[Any]:
    """Run a jaxpr, applying each equation by `rule`. Returns its outputs or `wanted` variables."""
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.constvars, closed.consts if consts is None else consts, strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if is_literal(atom) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, rule(eqn, [read(v) for v in eqn.invars]), strict=True))
    return [read(v) for v in (jaxpr.outvars if wanted is None else wanted)]


def replacing(given: Mapping[Any, Any]) -> Rule:
    """A rule that gives some variables other values."""

    def rule(eqn: Any, operands: list[Any]) -> list[Any]:
        return [given.get(*pair) for pair in zip(eqn.outvars, bind(eqn, operands), strict=True)]

    return rule


def is_literal(atom: Any) -> bool:
    return isinstance(atom, Literal)


def among(atoms: Iterable[Any], variables: Container[Any]) -> list[Any]:
    return [atom for atom in atoms if not is_literal(atom) and atom in variables]


def as_closed(jaxpr: Any) -> Any:
    return jaxpr if hasattr(jaxpr, "consts") else ClosedJaxpr(jaxpr, [])


def shapes_of(atoms: Iterable[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]


def prune(closed: Any, keep: Sequence[bool]) -> tuple[Any, list[bool]]:
    """Remove dead code and unread inputs, except those in `keep`. Says which inputs remain."""
    jaxpr, used = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=keep)
    return ClosedJaxpr(jaxpr, closed.consts), list(used)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        yield from equations_within(eqn)


def equations_within(eqn: Any) -> Iterator[Any]:
    for inner in jaxprs_in_params(eqn.params):
        yield from equations(inner)


def as_call(eqn: Any, operands: list[Any]) -> tuple[Any, list[Any]] | None:
    """A jaxpr and inputs that give the equation's value, if it merely wraps one."""
    name = eqn.primitive.name
    if name == "custom_linear_solve":
        lengths = eqn.params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        inputs = operands[start : start + lengths.solve] + operands[sum(lengths) :]
        return eqn.params["jaxprs"].solve, inputs
    if name in ("jit", "remat2"):
        return as_closed(eqn.params["jaxpr"]), operands
    return (as_closed(eqn.params["call_jaxpr"]), operands) if "call_jaxpr" in eqn.params else None


def dependents(jaxpr: Any, sources: Iterable[Any], blocked: Any = None) -> set[Any]:
    """The top-level variables computed from any of `sources`, other than through `blocked`."""
    reached = set(sources)
    for eqn in jaxpr.eqns:
        if among(eqn.invars, reached):
            reached.update(v for v in eqn.outvars if v is not blocked)
    return reached


def source_of(jaxpr: Any) -> tuple[str, str]:
    """The name of the function that was traced, and the file and line of its definition."""
    name, _, source = (as_closed(jaxpr).jaxpr.debug_info.func_src_info or "").partition(" at ")
    return name, source


def is_call_of(eqn: Any, function: str) -> bool:
    """Whether the equation calls that jitted function of JAX's."""
    is_named = eqn.primitive.name == "jit" and eqn.params["name"] == function
    return is_named and not is_users(eqn.params["jaxpr"])


def is_written_in(eqn: Any, function: str) -> bool:
    """Whether that function of JAX's made the equation, and not by way of another in its file."""
    frames = getattr(eqn.source_info.traceback, "frames", ())
    own = (f for f in frames if f.file_name.endswith(f"{function}.py"))
    frame: Any = next(own, None)
    return bool(
        frame and frame.file_name.startswith(_JAX_SOURCE) and frame.function_name == function
    )


def is_users(jaxpr: Any) -> bool:
    return not source_of(jaxpr)[1].startswith(_JAX_SOURCE)


def sources_of(jaxpr: Any, name: str) -> set[Any]:
    """The top-level variables from which an operand of the primitive `name` is computed."""
    needed: set[Any] = set()
    for eqn in reversed(jaxpr.eqns):
        inner = (own.primitive.name for own in (eqn, *equations_within(eqn)))
        if needed.intersection(eqn.outvars) or name in inner:
            needed.update(v for v in eqn.invars if not is_literal(v))
    return needed


@contextmanager
def jitted_calls() -> Iterator[list[Any] | None]:
    """Collect the jaxpr of each jitted function that is called; None if JAX does not show them.

    One with `inline=True` leaves no other sign that it was there.
    """
    if not _shows_jitted_calls():
        yield None
        return
    with _watching_jit() as called:
        yield called


@contextmanager
def _watching_jit() -> Iterator[list[Any]]:
    called = []

    def watched(*args: Any, **params: Any) -> Any:
        called.append(params.get("jaxpr"))
        return bind(*args, **params)

    with _jit_lock:
        bind, outer = jit_p.bind, vars(jit_p).get("bind")
        vars(jit_p)["bind"] = watched
        try:
            yield called
        finally:
            del vars(jit_p)["bind"]
            vars(jit_p).update({"bind": outer} if outer else {})


@cache
def _shows_jitted_calls() -> bool:
    helper = jax.jit(lambda x: x, inline=True)
    with _watching_jit() as called:
        jax.make_jaxpr(lambda x: helper(helper(x)))(0.0)
    return len(called) == 2 and all(own is not None and is_users(own) for own in called)


def calls_user_code(eqn: Any) -> bool:
    """True if the equation holds a function that is not one of JAX's own."""
    inner = list(jaxprs_in_params(eqn.params))
    if eqn.primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return any(map(is_users, inner))
    # Loops and branches hide the body's source behind JAX's wrappers.
    return bool(inner)


def nested_constants(jaxpr: Any) -> Iterator[Any]:
    """The arrays that a jaxpr embeds below its top level, which its text leaves out."""
    for eqn in equations(jaxpr):
        yield from (v.val for v in eqn.invars if is_literal(v) and v.aval.shape)
        for param in eqn.params.values():
            for item in param if isinstance(param, tuple) else (param,):
                yield from getattr(item, "consts", ())


def fingerprint(closed: Any, constants: Iterable[Any] = ()) -> Hashable:
    """A key for what a jaxpr computes from its inputs and top-level constants."""
    return _structure(closed.jaxpr), digest(constants)


def _structure(jaxpr: Any) -> Hashable:
    if (known := _structures.get(jaxpr)) is not None:
        return known
    numbers = {v: k for k, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> Hashable:
        return (atom.aval, digest([atom.val])) if is_literal(atom) else numbers[atom]

    parts: list[Any] = [len(jaxpr.constvars), *(v.aval for v in numbers)]
    for position, eqn in enumerate(jaxpr.eqns):
        parts += eqn.primitive, *map(name, eqn.invars), _setting((*eqn.params.items(),))
        numbers.update((v, (position, k)) for k, v in enumerate(eqn.outvars))  # type: ignore[misc]
    return _structures.setdefault(jaxpr, (*parts, *map(name, jaxpr.outvars)))


def _setting(value: Any) -> Hashable:
    """An equation's parameter. Functions, such as derivative rules, are left out."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    if hasattr(value, "eqns"):
        return fingerprint(as_closed(value), getattr(value, "consts", ()))
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, value.dtype, digest([value])
    if hasattr(value, "call_wrapped") or isinstance(value, FunctionType | partial):
        return None
    return value if isinstance(value, np.dtype) else _ADDRESS.sub("", repr(value))


def digest(arrays: Iterable[Any]) -> bytes:
    state = xxh3_128()
    for value in arrays:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8))  # type: ignore[arg-type]
    return state.digest()
