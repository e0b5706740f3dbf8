"""Gradient descent."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError
from mest_jax.problem.arguments import whole_number
from mest_jax.solvers.methods.method import Iterate, Method
from mest_jax.types import Array, PyTree


@dataclass(frozen=True)
class GradientDescent:
    """`theta <- theta - step * gradient` on the mean objective, in the parameters' own units.

    Args:
        step: A fixed step. By default each step is `s'y / y'y`, from the last changes s in the
            parameters and y in the gradient (Barzilai and Borwein), shortened until the
            objective falls.
        max_steps: The most evaluations of the gradient.
    """

    step: float | None = None
    max_steps: int = 200_000

    def __post_init__(self) -> None:
        whole_number(self.max_steps, "max_steps")
        if self.step is not None and not 0 < self.step < np.inf:
            raise InputError(f"step must be a positive number, not {self.step!r}.")

    def init(self, theta: np.ndarray, scale: np.ndarray) -> tuple[Method, PyTree]:
        if self.step is None:
            return Method(_automatic, backtracks=True), (theta, 0 * theta, np.float64(0.5))
        return Method(_fixed, backtracks=False), np.float64(self.step)


def _fixed(step: Array, here: Iterate) -> tuple[Array, Array]:
    return -step * here.gradient, step


def _automatic(memory: PyTree, here: Iterate) -> tuple[Array, PyTree]:
    last_theta, last_gradient, last_step = memory
    s, y = here.theta - last_theta, here.gradient - last_gradient
    step = jnp.where(s @ y > 0, (s @ y) / (y @ y), 2 * last_step)
    return here.gradient * -step, (here.theta, here.gradient, step)
