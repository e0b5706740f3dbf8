"""Inverse links, for a traced row and for arrays. NumPy's compile nothing for any length."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Inverse(NamedTuple):
    """An increasing function in JAX, the same in NumPy, and its derivative."""

    traced: Callable[[jax.Array], jax.Array]
    value: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray], np.ndarray]


def _expit(x: np.ndarray) -> np.ndarray:
    """Faster than SciPy's, which does not use vector instructions."""
    result = np.negative(x)
    np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def _ndtr(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return ndtr(x)


INVERSES = {
    "identity": Inverse(lambda x: x, lambda x: x, np.ones_like),
    "exp": Inverse(jnp.exp, np.exp, np.exp),
    "expit": Inverse(jax.nn.sigmoid, _expit, lambda x: _expit(x) * _expit(-x)),
    "normal": Inverse(
        jax.scipy.special.ndtr, _ndtr, lambda x: np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
    ),
    "loglog": Inverse(
        lambda x: jnp.exp(-jnp.exp(-x)),
        lambda x: np.exp(-np.exp(-x)),
        lambda x: np.exp(-x - np.exp(-x)),
    ),
}
