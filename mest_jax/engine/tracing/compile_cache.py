"""Compiling a caller's function once for what it computes, however often it is passed in."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import jax

from mest_jax.engine.graphs import jaxprs, rewrite, threefry
from mest_jax.engine.graphs.graph import Graph, Value
from mest_jax.engine.tracing.fresh import fresh_trace
from mest_jax.types import PyTree

_CACHED_FUNCTIONS = 64


@dataclass(frozen=True)
class _Computation:
    fingerprint: Hashable
    graph: Graph = field(compare=False)


def jit(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jax.jit` for a function that is made afresh. Each call traces, but seldom compiles."""

    def call(*args: PyTree) -> PyTree:
        graph, shapes = jaxprs.trace_with_shapes(function, *args)
        outputs = compiled(graph, operator.call)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call


def freshly(
    function: Callable[..., PyTree], extend: Callable[..., PyTree], *args: PyTree
) -> tuple[Callable[..., PyTree], PyTree]:
    """`compiled` for a caller's function as it is now, and the shapes of its outputs."""
    with fresh_trace(partial(jaxprs.trace_with_shapes, function, *args)) as (graph, shapes):
        return compiled(graph, extend), shapes


def compiled(graph: Graph, extend: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jit` of `extend(function, *args)`, where `function` runs the graph.

    `extend` may map the function but not differentiate it, because a fingerprint leaves out
    custom derivative rules. Constants keep the values that they have now.
    """
    consts = [rewrite.snapshot(value) for value in graph.consts]
    has_callback = any(op.is_black_box for op in graph.all_ops)
    # A kept graph would also keep the caller's arrays inside it alive.
    is_private = has_callback or any(True for _ in graph.nested_constants())
    build = _build.__wrapped__ if is_private else _build
    computation = _Computation(graph.fingerprint, replace(graph, consts=consts))
    return partial(build(computation, extend), consts)


@lru_cache(_CACHED_FUNCTIONS)
def _build(computation: _Computation, extend: Callable[..., PyTree]) -> Callable[..., PyTree]:
    def run(consts: list[Value], *args: PyTree) -> PyTree:
        return extend(lambda *x: computation.graph.run(x, consts=consts), *args)

    return jax.jit(run, compiler_options=threefry.COMPILER_OPTIONS)
