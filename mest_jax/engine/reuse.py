"""Compiling a caller's function once for what it computes, however often it is passed in."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from mest_jax.engine import jaxprs, rewrite, threefry
from mest_jax.engine.fresh import fresh_trace

_CACHED_FUNCTIONS = 64


@dataclass(frozen=True)
class _Computation:
    fingerprint: Hashable
    closed: Any = field(compare=False)


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for a function that is made afresh. Each call traces, but seldom compiles."""

    def call(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
        outputs = compiled(closed, operator.call)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call


def freshly(
    function: Callable[..., Any], extend: Callable[..., Any], *args: Any
) -> tuple[Callable[..., Any], Any]:
    """`compiled` for a caller's function as it is now, and the shapes of its outputs."""

    def trace() -> Any:
        return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)

    with fresh_trace(trace) as (closed, shapes):
        return compiled(closed, extend), shapes


def compiled(closed: Any, extend: Callable[..., Any]) -> Callable[..., Any]:
    """`jit` of `extend(function, *args)`, where `function` runs the jaxpr `closed`.

    `extend` may map the function but not differentiate it, because a fingerprint leaves out
    custom derivative rules. Constants keep the values that they have now.
    """
    consts = [rewrite.snapshot(value) for value in closed.consts]
    has_callback = any("callback" in eqn.primitive.name for eqn in jaxprs.equations(closed.jaxpr))
    # A kept jaxpr would also keep the caller's arrays inside it alive.
    is_private = has_callback or any(True for _ in jaxprs.nested_constants(closed.jaxpr))
    build = _build.__wrapped__ if is_private else _build
    own = ClosedJaxpr(closed.jaxpr, consts)
    return partial(build(_Computation(jaxprs.fingerprint(closed), own), extend), consts)


@lru_cache(_CACHED_FUNCTIONS)
def _build(computation: _Computation, extend: Callable[..., Any]) -> Any:
    def run(consts: Any, *args: Any) -> Any:
        def function(*inputs: Any) -> list[Any]:
            return jaxprs.evaluate(computation.closed, inputs, threefry.rule, consts=consts)

        return extend(function, *args)

    return jax.jit(run, compiler_options=threefry.COMPILER_OPTIONS)
