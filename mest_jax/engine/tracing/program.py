"""A user's function as a frozen program, shared between fits that compute the same thing."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from threading import Lock
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import jaxprs, lapack, out_of_range, proof, rewrite
from mest_jax.engine.graphs.graph import Graph, Value, among, shapes_of
from mest_jax.engine.graphs.scalar_times_vector import Total
from mest_jax.engine.graphs.switches import Switches
from mest_jax.engine.tracing import compile_cache
from mest_jax.engine.tracing.column_types import trace_typed
from mest_jax.engine.tracing.fresh import fresh_trace
from mest_jax.engine.tracing.row_function import RowFunction
from mest_jax.errors import InputError
from mest_jax.runtime.scope import OVER_ROWS, QUICK_TO_COMPILE
from mest_jax.types import PyTree

# Whatever a builder makes of a program, which only its caller knows.
Derived: TypeAlias = Any

_CACHED_PROGRAMS = 64

_programs: OrderedDict[Hashable, tuple["Program", list[bool]]] = OrderedDict()
_programs_lock = Lock()


class Program:
    """The function `(consts, theta, *row)` as a graph, and the kernels compiled for it.

    Attributes:
        is_objective: True if it returns a value to minimise, False for equations.
        forward_mode: Whether to differentiate each row in forward mode, and mask rows of weight
            zero. That is slower, but finite where `where` hides a NaN, and it handles loops.
    """

    def __init__(self, graph: Graph, n_consts: int) -> None:
        self.graph, self.n_consts = graph, n_consts
        theta, *self.row_shapes = shapes_of(graph.inputs[n_consts:])
        self.const_shapes = shapes_of(graph.inputs[:n_consts])
        self.size: int = theta.shape[0]
        self.outputs = graph.outputs[0].size
        self.is_objective = not graph.outputs[0].shape
        self.primitives = {op.name for op in graph.all_ops}
        self.forward_mode = "while" in self.primitives
        self._compiled: dict[Hashable, Derived] = {}

    @cached_property
    def in_forward_mode(self) -> "Program":
        twin = copy.copy(self)
        twin.forward_mode, twin._compiled = True, {}
        return twin

    @cached_property
    def switches(self) -> Switches:
        return Switches(self.graph, self.n_consts, self.unproved)

    @cached_property
    def unproved(self) -> tuple[str, ...]:
        """The operations on the parameters that are not known to be smooth."""
        return proof.unproved(self.graph, [self.graph.inputs[self.n_consts]])

    @property
    def is_polynomial(self) -> bool:
        return self.primitives <= proof.POLYNOMIAL

    @cached_property
    def total(self) -> Total:
        return Total(self.graph, self.graph.inputs[self.n_consts + 1 :])

    @cached_property
    def width(self) -> int:
        """The size of the largest array that must be held for each row and each direction."""
        graph = self.graph
        theta, *row = graph.inputs[self.n_consts :]
        varying = graph.dependents([theta]) & graph.dependents(row)
        live = graph.needed_for(graph.outputs if self.is_objective else self.total.needs)
        widths = (
            op.params.get("length", 1) * sum(v.size for v in among(op.outputs, varying))
            for op in graph.ops
            if not live.isdisjoint(op.outputs)
        )
        return max([1, *widths])

    def derived(self, build: Callable[..., Derived], *static: Hashable) -> Derived:
        """`build(self, *static)`, kept for as long as this program is."""
        key = (build, *static)
        if key not in self._compiled:
            self._compiled.setdefault(key, build(self, *static))
        return self._compiled[key]

    def compiled(
        self, function: Callable[..., PyTree], *static: Hashable, is_brief: bool = False
    ) -> Callable[..., PyTree]:
        """`jit` of `function(self, *static, ...)`, kept for as long as this program is.

        If a call `is_brief`, optimising it would take longer than a thousand calls save.
        """
        return self.derived(Program._jit, function, is_brief, *static)

    def _jit(self, function: Callable[..., PyTree], is_brief: bool, *static: Hashable) -> Derived:
        bound: Callable[..., PyTree] = partial(function, self, *static)
        if self.primitives & lapack.PRIMITIVES:
            bound = lapack.one_matrix_at_a_time(bound)
        return jax.jit(bound, compiler_options=QUICK_TO_COMPILE if is_brief else OVER_ROWS)


class Traced(NamedTuple):
    """A program with the values that its closure held, and the columns that it reads."""

    program: Program
    consts: list[Value]
    dtypes: dict[Hashable, np.dtype]

    def outline(self) -> str:
        """The operations and their literal operands, as text that any process would agree on."""
        ops = self.program.graph.all_ops
        parts = [(op.name, [(v.shape, str(v.dtype), v.value) for v in op.inputs]) for op in ops]
        return repr(parts)


def trace(function: RowFunction, under_transformation: bool = False) -> Traced:
    """Trace `function` afresh, and find the program that computes the same, or make it.

    `under_transformation`, its closure may hold values that the caller is tracing.
    """
    with fresh_trace(partial(trace_typed, function)) as (graph, dtypes):
        consts = _snapshots(graph, under_transformation)
        stand_ins = [np.ones(c.shape, c.dtype) if is_traced(c) else c for c in consts]
        program, reads = _program_of(replace(graph, consts=stand_ins))
    return Traced(program, consts, dict(itertools.compress(dtypes.items(), reads)))


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def freeze(
    function: Callable[[Value], jax.Array], example: np.ndarray
) -> Callable[[Value], jax.Array]:
    """A function of one vector as it is now: in float64, and deaf to later changes of globals."""
    with fresh_trace(partial(jaxprs.trace_with_shapes, function, example)) as (graph, _):
        consts = _snapshots(graph)
        flat = jaxprs.trace(lambda x: rewrite.simplify(graph, consts, [x]), example)
    has_lookups = any(op.name in out_of_range.PRIMITIVES for op in flat.all_ops)
    misreads = partial(out_of_range.reads_out_of_range, flat)
    if has_lookups and compile_cache.jit(lambda x: misreads([x]))(example):
        raise InputError(f"The function indexes past the end of an array. {out_of_range.ADVICE}")
    return lambda x: flat.run([x])[0]


def _snapshots(graph: Graph, may_be_traced: bool = False) -> list[Value]:
    if not may_be_traced and any(map(is_traced, graph.consts)):
        raise InputError("The function reads a traced value; fit cannot run under jit or grad.")
    return [value if is_traced(value) else rewrite.snapshot(value) for value in graph.consts]


def _program_of(graph: Graph) -> tuple[Program, list[bool]]:
    if any(op.is_black_box for op in graph.all_ops):
        return _rewritten(graph)  # No fingerprint says what it does.
    key: Hashable = graph.fingerprint, jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if any(map(rewrite.has_user_rule, graph.all_ops)):
        key = key, _fingerprint_of_rules(graph)
    with _programs_lock:
        program = _programs.pop(key, None) or _rewritten(graph)
        _programs[key] = program
        if len(_programs) > _CACHED_PROGRAMS:
            _programs.popitem(last=False)
    return program


def _rewritten(traced: Graph) -> tuple[Program, list[bool]]:
    """The program, and which of the traced columns it reads."""
    consts, inputs = map(shapes_of, (traced.captured, traced.inputs))
    flat = jaxprs.trace(partial(rewrite.simplify, traced), consts, inputs)
    graph, used = flat.pruned(len(consts) + 1)
    return Program(graph, len(consts)), used[len(consts) + 1 :]


def _fingerprint_of_rules(graph: Graph) -> Hashable:
    """Custom derivative rules show only in the text of a derivative."""

    def function(*inputs: jax.Array) -> jax.Array:
        return jnp.sum(rewrite.simplify(graph, graph.consts, inputs)[0])

    inputs = shapes_of(graph.inputs)
    return jaxprs.trace(jax.jacfwd(jax.jacfwd(function)), *inputs).fingerprint_with_values()
