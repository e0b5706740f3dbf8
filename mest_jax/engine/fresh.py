"""Tracing a caller's function as it is now, with nothing stale from JAX's caches."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from mest_jax.engine import jaxprs

_trace_context = jax.make_user_context(0)
_trace_numbers = itertools.count(1)
_true_float32: set[int] = set()


@contextmanager
def fresh_trace(make: Callable[[], Any]) -> Iterator[Any]:
    """Yield `make()`, a tuple that starts with a jaxpr."""
    with jaxprs.jitted_calls() as called:
        made = make()
    # A NumPy array that a live float32 `jit` has captured comes back from JAX rounded.
    if not _true_float32.issuperset(_float32_constants(made[0])):
        del made
        jax.clear_caches()
        made = make()
        _true_float32.update(_float32_constants(made[0]))
    calls_helpers = called is None or any(map(jaxprs.is_users, called))
    if not calls_helpers and not any(map(jaxprs.calls_user_code, jaxprs.equations(made[0].jaxpr))):
        yield made
        return
    # JAX caches the user's own jitted helpers and loop bodies, with the globals that they saw.
    with _trace_context(next(_trace_numbers)):
        made = make()
        yield made
    held = [value for own in filter(jaxprs.is_users, called or ()) for value in own.consts]
    if any(isinstance(v, np.ndarray) for v in (*held, *jaxprs.nested_constants(made[0].jaxpr))):
        # Those caches now hold the user's arrays as float64, which would break their own jit.
        jax.clear_caches()


def _float32_constants(closed: Any) -> list[int]:
    return [
        hash(value.tobytes())
        for value in (*closed.consts, *jaxprs.nested_constants(closed.jaxpr))
        if isinstance(value, np.ndarray) and value.dtype == np.float32
    ]
