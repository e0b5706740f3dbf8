"""Limited-memory BFGS."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from mest_jax.problem.arguments import whole_number
from mest_jax.solvers.methods.method import Iterate, Method
from mest_jax.types import Array, PyTree

_MEMORY = 20


@dataclass(frozen=True)
class LBFGS:
    """L-BFGS with backtracking, on parameters scaled by their curvature at the start.

    Args:
        max_steps: The most evaluations of the gradient.
    """

    max_steps: int = 50_000

    def __post_init__(self) -> None:
        whole_number(self.max_steps, "max_steps")

    def init(self, theta: np.ndarray, scale: np.ndarray) -> tuple[Method, PyTree]:
        import optax

        return Method(_propose, backtracks=True), (optax.scale_by_lbfgs(_MEMORY).init(theta), scale)


def _propose(memory: PyTree, here: Iterate) -> tuple[Array, PyTree]:
    import optax

    history, scale = memory
    gradient = here.gradient * scale
    uphill, history = optax.scale_by_lbfgs(_MEMORY).update(gradient, history, here.theta / scale)
    # Without a curvature condition in the line search, the estimate can be indefinite.
    uphill = jnp.where(uphill @ gradient < 0, -uphill, uphill)
    uphill = jnp.where(uphill @ gradient > 0, uphill, gradient)
    return -uphill * scale, (history, scale)
