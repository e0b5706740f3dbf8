"""Keeping LAPACK's threads and XLA's out of each other's way on a CPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from threading import Lock
from typing import Any

import jax

from mest_jax.engine import jaxprs, rewrite

_LARGEST_SERIAL_MATRIX = 400
_limits: list[Any] = []
_limits_lock = Lock()

PRIMITIVES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product"),
    *("lu", "qr", "schur", "svd", "triangular_solve", "tridiagonal"),
}


@contextmanager
def serial_if_small(size: int) -> Iterator[None]:
    """Use one BLAS thread for small matrices; idle ones spin, on cores that the rows need."""
    if size > _LARGEST_SERIAL_MATRIX:
        yield
        return
    with _limits_lock:
        _limits.append(_blas("scipy.linalg" in sys.modules).limit(limits=1))
    try:
        yield
    finally:
        # The setting is the whole process's, so overlapping calls unwind it as a stack.
        with _limits_lock:
            _limits.pop().restore_original_limits()


@cache
def _blas(has_scipy: bool) -> Any:
    """The libraries loaded so far. JAX loads SciPy's copy of BLAS when it first needs it."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def one_matrix_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, not to be differentiated further, with batched factorisations as loops.

    jaxlib splits a batched LAPACK call over XLA's thread pool and waits for the parts from
    inside that pool. When every thread waits in such a call, as two can on two cores, none is
    left to run them and the process hangs.
    """

    @wraps(function)
    def looped(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = jaxprs.evaluate(closed, jax.tree.leaves(args), _rule)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return looped


def _rule(eqn: Any, operands: list[Any]) -> list[Any]:
    if eqn.primitive.name in PRIMITIVES and operands[0].ndim > 2:

        def loop(*matrices: Any) -> list[Any]:
            if matrices[0].ndim == 2:
                return jaxprs.bind(eqn, matrices)
            return jax.lax.map(lambda members: loop(*members), matrices)

        return jax.lax.platform_dependent(
            *operands, cpu=loop, default=lambda *matrices: jaxprs.bind(eqn, matrices)
        )
    if not any(inner.primitive.name in PRIMITIVES for inner in jaxprs.equations_within(eqn)):
        return jaxprs.bind(eqn, operands)
    if (call := jaxprs.as_call(eqn, operands)) is not None:
        return jaxprs.evaluate(*call, _rule)
    return rewrite.bind_within(eqn, operands, _rule)
