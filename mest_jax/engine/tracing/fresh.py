"""Tracing a caller's function as it is now, with nothing stale from JAX's caches."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import jax

from mest_jax.engine.graphs import jaxprs
from mest_jax.engine.graphs.graph import Graph

More = TypeVar("More")

_trace_context = jax.make_user_context(0)
_trace_numbers = itertools.count(1)


@contextmanager
def fresh_trace(make: Callable[[], tuple[Graph, More]]) -> Iterator[tuple[Graph, More]]:
    """Yield `make()`. Derivative rules that are traced within the block are as fresh."""
    with jaxprs.private_constants():
        with jaxprs.jitted_helpers() as called:
            made = make()
        if not any(called) and not any(op.calls_user_code for op in made[0].all_ops):
            yield made
            return
        # JAX caches the user's own jitted helpers and loop bodies, with the globals that they saw.
        with _trace_context(next(_trace_numbers)):
            yield make()
