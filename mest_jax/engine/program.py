"""A user's function as a frozen program, shared between fits that compute the same thing."""

import copy
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from threading import Lock
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs, lapack, lookups, proof, reuse, rewrite
from mest_jax.engine.column_types import trace_typed
from mest_jax.engine.fresh import fresh_trace
from mest_jax.engine.runtime import OVER_ROWS, QUICK_TO_COMPILE
from mest_jax.engine.switches import Switches
from mest_jax.engine.totals import Total
from mest_jax.errors import InputError
from mest_jax.problem.function import RowFunction

_CACHED_PROGRAMS = 64

_programs: OrderedDict[Hashable, tuple["Program", list[bool]]] = OrderedDict()
_programs_lock = Lock()


class Program:
    """The function `(consts, theta, *row)` as a jaxpr, and the kernels compiled for it.

    Attributes:
        is_objective: True if it returns a value to minimise, False for equations.
        careful: Whether to differentiate each row in forward mode, and mask rows of weight
            zero. That is slower, but finite where `where` hides a NaN, and it handles loops.
    """

    def __init__(self, closed: Any, n_consts: int) -> None:
        self.closed, self.n_consts = closed, n_consts
        theta, *self.row_shapes = jaxprs.shapes_of(closed.jaxpr.invars[n_consts:])
        self.const_shapes = jaxprs.shapes_of(closed.jaxpr.invars[:n_consts])
        self.size: int = theta.shape[0]
        self.outputs = math.prod(closed.jaxpr.outvars[0].aval.shape)
        self.is_objective = not self.closed.jaxpr.outvars[0].aval.shape
        self.primitives = {eqn.primitive.name for eqn in jaxprs.equations(self.closed.jaxpr)}
        self.careful = "while" in self.primitives
        self._compiled: dict[Hashable, Any] = {}

    @cached_property
    def carefully(self) -> "Program":
        twin = copy.copy(self)
        twin.careful, twin._compiled = True, {}
        return twin

    @cached_property
    def switches(self) -> Switches:
        return Switches(self.closed, self.n_consts, self.unproved)

    @cached_property
    def unproved(self) -> tuple[str, ...]:
        """The operations on the parameters that are not known to be smooth."""
        return proof.unproved(self.closed, [self.closed.jaxpr.invars[self.n_consts]])

    @property
    def is_polynomial(self) -> bool:
        return self.primitives <= proof.POLYNOMIAL

    @cached_property
    def total(self) -> Total:
        return Total(self.closed.jaxpr, self.closed.jaxpr.invars[self.n_consts + 1 :])

    @cached_property
    def width(self) -> int:
        """The size of the largest array that must be held for each row and each direction."""
        jaxpr = self.closed.jaxpr
        theta, *row = jaxpr.invars[self.n_consts :]
        varying = jaxprs.dependents(jaxpr, [theta]) & jaxprs.dependents(jaxpr, row)
        needed = jaxpr.outvars if self.is_objective else self.total.needs
        live = {v for v in needed if not jaxprs.is_literal(v)}
        width = 1
        for eqn in reversed(jaxpr.eqns):
            if live.intersection(eqn.outvars):
                live.update(v for v in eqn.invars if not jaxprs.is_literal(v))
                sizes = [math.prod(v.aval.shape) for v in eqn.outvars if v in varying]
                width = max(width, eqn.params.get("length", 1) * sum(sizes))
        return width

    def derived(self, build: Callable[..., Any], *static: Hashable) -> Any:
        """`build(self, *static)`, kept for as long as this program is."""
        key = (build, *static)
        if key not in self._compiled:
            self._compiled.setdefault(key, build(self, *static))
        return self._compiled[key]

    def compiled(
        self, function: Callable[..., Any], *static: Hashable, is_brief: bool = False
    ) -> Callable[..., Any]:
        """`jit` of `function(self, *static, ...)`, kept for as long as this program is.

        If a call `is_brief`, optimising it would take longer than a thousand calls save.
        """
        key = (function, *static, is_brief)
        if key not in self._compiled:
            bound: Callable[..., Any] = partial(function, self, *static)
            if self.primitives & lapack.PRIMITIVES:
                bound = lapack.one_matrix_at_a_time(bound)
            options = QUICK_TO_COMPILE if is_brief else OVER_ROWS
            self._compiled.setdefault(key, jax.jit(bound, compiler_options=options))
        return self._compiled[key]


class Traced(NamedTuple):
    """A program with the values that its closure held, and the columns that it reads."""

    program: Program
    consts: list[Any]
    dtypes: dict[Hashable, np.dtype]

    def outline(self) -> str:
        """The operations and their literal operands, as text that any process would agree on."""
        return repr(
            [
                (eqn.primitive.name, [v if jaxprs.is_literal(v) else v.aval for v in eqn.invars])
                for eqn in jaxprs.equations(self.program.closed.jaxpr)
            ]
        )


def trace(function: RowFunction) -> Traced:
    """Trace `function` afresh, and find the program that computes the same, or make it."""
    with fresh_trace(partial(trace_typed, function)) as (closed, dtypes):
        consts = _snapshots(closed)
        program, reads = program_of(closed)
    return Traced(program, consts, dict(itertools.compress(dtypes.items(), reads)))


def freeze(function: Callable[[Any], jax.Array], example: np.ndarray) -> Callable[[Any], jax.Array]:
    """A function of one vector as it is now: in float64, and deaf to later changes of globals."""
    with fresh_trace(lambda: (jax.make_jaxpr(lambda x: function(x))(example),)) as (closed,):
        consts = _snapshots(closed)
        flat = jax.make_jaxpr(lambda x: rewrite.simplify(closed, consts, [x]))(example)
    has_lookups = any(
        eqn.primitive.name in lookups.PRIMITIVES for eqn in jaxprs.equations(flat.jaxpr)
    )
    if has_lookups and reuse.jit(lambda x: lookups.reads_out_of_range(flat, [x]))(example):
        raise InputError(f"The function indexes past the end of an array. {lookups.ADVICE}")
    return lambda x: jaxprs.evaluate(flat, [x])[0]


def _snapshots(closed: Any) -> list[Any]:
    if any(isinstance(value, jax.core.Tracer) for value in closed.consts):
        raise InputError("The function reads a traced value; fit cannot run under jit or grad.")
    return [rewrite.snapshot(value) for value in closed.consts]


def program_of(closed: Any) -> tuple[Program, list[bool]]:
    eqns = list(jaxprs.equations(closed.jaxpr))
    if any("callback" in eqn.primitive.name for eqn in eqns):
        return _rewritten(closed)  # A callback's text says nothing about what it does.
    key: Hashable = jaxprs.fingerprint(closed), jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if any(map(rewrite.has_user_rule, eqns)):
        key = key, _fingerprint_of_rules(closed)
    with _programs_lock:
        program = _programs.pop(key, None) or _rewritten(closed)
        _programs[key] = program
        if len(_programs) > _CACHED_PROGRAMS:
            _programs.popitem(last=False)
    return program


def _rewritten(traced: Any) -> tuple[Program, list[bool]]:
    """The program, and which of the traced columns it reads."""
    consts, inputs = map(jaxprs.shapes_of, (traced.jaxpr.constvars, traced.jaxpr.invars))
    flat = jax.make_jaxpr(partial(rewrite.simplify, traced))(consts, inputs)
    closed, used = jaxprs.prune(flat, [k <= len(consts) for k in range(len(consts + inputs))])
    return Program(closed, len(consts)), used[len(consts) + 1 :]


def _fingerprint_of_rules(closed: Any) -> Hashable:
    """Custom derivative rules show only in the text of a derivative."""

    def function(*inputs: Any) -> jax.Array:
        return jnp.sum(rewrite.simplify(closed, closed.consts, inputs)[0])

    inputs = jaxprs.shapes_of(closed.jaxpr.invars)
    derivative = jax.make_jaxpr(jax.jacfwd(jax.jacfwd(function)))(*inputs)
    return jaxprs.fingerprint(derivative, derivative.consts)
