"""The array functions for a solver's step: JAX's under a trace, and otherwise NumPy's.

One fit takes its steps in NumPy, which needs no compiling. A batch traces the same code.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LARGEST_DIRECT_INVERSE = 64


def namespace(array: Any) -> Any:
    return _NUMPY if isinstance(array, np.ndarray | np.generic) else jnp


def lower_inverse(matrix: Any) -> Any:
    if namespace(matrix) is jnp:
        from jax.scipy.linalg import solve_triangular

        return solve_triangular(matrix, jnp.eye(len(matrix)), lower=True)
    if len(matrix) <= _LARGEST_DIRECT_INVERSE:
        return _NUMPY.linalg.inv(matrix.T).T
    # SciPy has a routine for this, but its BLAS threads and NumPy's would spin against each other.
    k, inverse = len(matrix) // 2, np.zeros_like(matrix)
    inverse[:k, :k], inverse[k:, k:] = lower_inverse(matrix[:k, :k]), lower_inverse(matrix[k:, k:])
    inverse[k:, :k] = -inverse[k:, k:] @ (matrix[k:, :k] @ inverse[:k, :k])
    return inverse


def exceeds(matrix: np.ndarray, least: float) -> bool:
    """Whether all eigenvalues of a symmetric matrix do, at a tenth of the cost of finding them."""
    shifted = matrix.copy()
    shifted.flat[:: len(matrix) + 1] -= least
    return bool(np.isfinite(_NUMPY.linalg.cholesky(shifted)[-1:, -1:]).all())


def repeat_while(
    goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: Any, xp: Any
) -> Any:
    if xp is jnp:
        return jax.lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def settle(refine: Callable[[Any], Any], positive: Any, rounds: int) -> Any:
    """Repeat a contraction for so many rounds, or in NumPy until it hardly moves."""
    if namespace(positive) is jnp:
        return jax.lax.fori_loop(0, rounds, lambda _, x: refine(x), positive)
    for _ in range(rounds):
        positive, previous = refine(positive), positive
        if np.abs(positive / previous - 1).max() < 3e-3:
            break
    return positive


def _nan_on_failure(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in JAX, where NumPy would raise."""

    def safe(matrix: np.ndarray, *others: np.ndarray) -> Any:
        try:
            if np.isfinite(matrix).all():
                return function(matrix, *others)
        except np.linalg.LinAlgError:
            pass
        return jax.tree.map(lambda x: x * np.nan, function(np.eye(len(matrix)), *others))

    return safe


def _norm(x: np.ndarray, axis: int | None = None) -> Any:
    return np.sqrt(np.vdot(x, x) if axis is None else (x * x).sum(axis))


_FACTORISATIONS = ("cholesky", "eigh", "inv", "qr", "solve", "svd")
_NUMPY = SimpleNamespace(**{name: vars(np)[name] for name in np.__all__ if name in vars(np)})
_NUMPY.linalg = SimpleNamespace(
    norm=_norm, **{name: _nan_on_failure(getattr(np.linalg, name)) for name in _FACTORISATIONS}
)
