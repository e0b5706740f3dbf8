"""The array functions for a solver's step: JAX's under a trace, and otherwise NumPy's.

One fit takes its steps in NumPy, which needs no compiling. A batch traces the same code.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.types import Array, PyTree

EPS = float(np.finfo(np.float64).eps)
# Added to a divisor that may be zero.
TINY = 1e-300
# An objective's rounding error, as a share of its size.
ROUNDING = 1e-12
# The share by which a point is moved to avoid an accident of its exact value.
PERTURBATION = 1e-6
# The relative change at which a contraction has settled.
_SETTLED = 3e-3
_LARGEST_DIRECT_INVERSE = 64

# `jax.numpy`, or NumPy made to behave like it.
Namespace: TypeAlias = Any
Truth: TypeAlias = Array | np.bool_


def namespace(array: object) -> Namespace:
    return _NUMPY if isinstance(array, np.ndarray | np.generic) else jnp


def inverse_root(matrix: Array) -> tuple[Array, Array]:
    """The inverse of the Cholesky factor, and that factor. NaN unless it is positive definite.

    Under a leading axis, one failure stops no other, as it would in NumPy.
    """
    if matrix.ndim == 2:
        root = namespace(matrix).linalg.cholesky(matrix)
        return _lower_inverse(root), root
    size = matrix.shape[1]
    work = np.empty((size, 2 * size, len(matrix)))
    work[:, :size], work[:, size:] = matrix.T, np.eye(size)[..., None]
    for k in range(size - 1):
        work[k + 1 :] -= (work[k + 1 :, k] / work[k, k])[:, None] * work[k]
    work = np.moveaxis(work / np.sqrt(np.diagonal(work).T)[:, None], -1, 0)
    return work[..., size:].copy(), work[..., :size].mT


def _lower_inverse(matrix: Array) -> Array:
    if (xp := namespace(matrix)) is jnp:
        from jax.scipy.linalg import solve_triangular

        return xp.asarray(solve_triangular(matrix, jnp.eye(len(matrix)), lower=True))
    if len(matrix) <= _LARGEST_DIRECT_INVERSE:
        return _NUMPY.linalg.inv(matrix.T).T
    # SciPy has a routine for this, but its BLAS threads and NumPy's would spin against each other.
    k, inverse = len(matrix) // 2, np.zeros_like(matrix)
    inverse[:k, :k] = _lower_inverse(matrix[:k, :k])
    inverse[k:, k:] = _lower_inverse(matrix[k:, k:])
    inverse[k:, :k] = -inverse[k:, k:] @ (matrix[k:, :k] @ inverse[:k, :k])
    return inverse


def exceeds(matrix: np.ndarray, least: float) -> bool:
    """Whether all eigenvalues of a symmetric matrix do, at a tenth of the cost of finding them."""
    shifted = matrix.copy()
    shifted.flat[:: len(matrix) + 1] -= least
    return bool(np.isfinite(_NUMPY.linalg.cholesky(shifted)[-1:, -1:]).all())


def settle(refine: Callable[[Array], Array], positive: Array, rounds: int) -> Array:
    """Repeat a contraction for so many rounds, or in NumPy until it hardly moves."""
    if namespace(positive) is jnp:
        return jax.lax.fori_loop(0, rounds, lambda _, x: refine(x), positive)
    for _ in range(rounds):
        positive, previous = refine(positive), positive
        if np.abs(positive / previous - 1).max() < _SETTLED:
            break
    return positive


def _nan_on_failure(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """As in JAX, where NumPy would raise."""

    def safe(matrix: np.ndarray, *others: np.ndarray) -> PyTree:
        try:
            if np.isfinite(matrix).all():
                return function(matrix, *others)
        except np.linalg.LinAlgError:
            pass
        return jax.tree.map(lambda x: x * np.nan, function(np.eye(len(matrix)), *others))

    return safe


def diagonal_of(matrix: Array) -> Array:
    return matrix.diagonal(0, -2, -1)


def _norm(x: np.ndarray, axis: int | None = None) -> Array:
    return np.sqrt(np.vdot(x, x) if axis is None else (x * x).sum(axis))


_FACTORISATIONS = ("cholesky", "eigh", "inv", "qr", "solve", "svd")
_NUMPY = SimpleNamespace(**{name: vars(np)[name] for name in np.__all__ if name in vars(np)})
_NUMPY.linalg = SimpleNamespace(
    norm=_norm, **{name: _nan_on_failure(getattr(np.linalg, name)) for name in _FACTORISATIONS}
)
