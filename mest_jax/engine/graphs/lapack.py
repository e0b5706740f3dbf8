"""Batched factorisations as loops, because on a CPU two at once can hang jaxlib."""

from collections.abc import Callable
from functools import wraps

import jax

from mest_jax.engine.graphs import jaxprs
from mest_jax.engine.graphs.graph import Graph, Op, Value
from mest_jax.types import PyTree

PRIMITIVES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product"),
    *("lu", "qr", "schur", "svd", "triangular_solve", "tridiagonal"),
}


def one_matrix_at_a_time(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, not to be differentiated further, with batched factorisations as loops.

    jaxlib splits a batched LAPACK call over XLA's thread pool and waits for the parts from
    inside that pool. When every thread waits in such a call, as two can on two cores, none is
    left to run them and the process hangs.
    """

    @wraps(function)
    def looped(*args: PyTree) -> PyTree:
        return jaxprs.by_rule(function, _rule, *args)[0]

    return looped


def _rule(op: Op, operands: list[Value]) -> list[Value]:
    if op.name in PRIMITIVES and operands[0].ndim > 2:

        def loop(*matrices: Value) -> list[Value]:
            if matrices[0].ndim == 2:
                return op.bind(matrices)
            return jax.lax.map(lambda members: loop(*members), matrices)

        return jax.lax.platform_dependent(
            *operands, cpu=loop, default=lambda *matrices: op.bind(matrices)
        )
    if not any(inner.name in PRIMITIVES for inner in op.nested()):
        return op.bind(operands)
    if (call := op.as_call(operands)) is not None:
        return Graph.run(*call, _rule)
    return op.bind_within(operands, _rule)
