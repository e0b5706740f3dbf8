"""Any optax optimiser, applied to the flat vector of free parameters."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import jaxprs
from mest_jax.problem.arguments import whole_number
from mest_jax.solvers.methods.method import Iterate, Method
from mest_jax.types import Array, PyTree


class Optimiser(Protocol):
    """One of optax's."""

    @property
    def init(self) -> Callable[..., PyTree]: ...
    @property
    def update(self) -> Callable[..., PyTree]: ...


@dataclass(frozen=True)
class Optax:
    """An optax optimiser with a step limit. `fit` also accepts the optimiser itself."""

    optimiser: Optimiser
    max_steps: int = 200_000

    def __post_init__(self) -> None:
        whole_number(self.max_steps, "max_steps")

    def init(self, theta: np.ndarray, scale: np.ndarray) -> tuple[Method, PyTree]:
        import optax

        optimiser = optax.with_extra_args_support(self.optimiser)
        memory = optimiser.init(jnp.asarray(theta))

        def example(memory: PyTree, theta: Array, value: Array, gradient: Array) -> PyTree:
            return _Update(b"", optimiser)(memory, Iterate(theta, value, gradient, jnp.sum))

        traced = jaxprs.trace(example, memory, theta, np.float64(0), theta)
        update = _Update(traced.fingerprint_with_values(), optimiser)
        return Method(update, backtracks=False), memory


@dataclass(frozen=True)
class _Update:
    """Equal for optimisers that compute the same, so that a fresh one does not recompile."""

    fingerprint: Hashable
    optimiser: Optimiser = field(compare=False)

    def __call__(self, memory: PyTree, here: Iterate) -> tuple[Array, PyTree]:
        extras = {"value": here.value, "grad": here.gradient, "value_fn": here.objective}
        return self.optimiser.update(here.gradient, memory, here.theta, **extras)
