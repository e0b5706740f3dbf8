"""A solved problem, and the derivatives of the user's function on its data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows import Rows
from mest_jax.errors import InputError
from mest_jax.problem.model import Kind, sign_of
from mest_jax.problem.parameters import Parameters
from mest_jax.problem.sample import Sample
from mest_jax.solvers.attempt import Attempt
from mest_jax.solvers.solution import Solution

MAX_THIRD_DERIVATIVE_PARAMETERS = 400


@dataclass(frozen=True)
class Fitted:
    kind: Kind
    parameters: Parameters
    solution: Solution

    @property
    def rows(self) -> Rows:
        return self.solution.attempt.system.rows

    @property
    def rows_as_written(self) -> Rows:
        roughness = self.solution.roughness
        return self.rows if roughness is None else roughness.family.exact

    @property
    def curved(self) -> Attempt:
        """The evaluation that gave the bread, on rows smoothed to stand for their expectation."""
        roughness = self.solution.roughness
        return self.solution.attempt if roughness is None else roughness.curved

    @property
    def sample(self) -> Sample:
        return self.rows.sample

    @property
    def theta(self) -> np.ndarray:
        """The estimate, but a hair inside any bound, where the function is still defined."""
        attempt = self.solution.attempt
        return attempt.system.full(attempt.estimate)

    @property
    def objective(self) -> float:
        if self.kind == "equations":
            return np.nan
        return sign_of(self.kind) * self.solution.value

    def scores(self, at: Any) -> np.ndarray:
        rows = self.rows if at is None else self.rows_as_written
        return sign_of(self.kind) * rows.map(kernels.row_scores, self._point(at))

    def hessian(self, at: Any) -> np.ndarray:
        identity = np.eye(len(self.theta))
        matrix = self.curved.system.rows.sum(
            kernels.local, self._point(at), identity, identity
        ).jacobian
        return matrix.copy() if self.kind == "equations" else sign_of(self.kind) * symmetric(matrix)

    def third_derivatives(self, at: Any) -> np.ndarray:
        size = len(self.theta)
        if size > MAX_THIRD_DERIVATIVE_PARAMETERS:
            raise InputError(
                f"Dense third derivatives of {size:,} parameters would take "
                f"{8 * size**3 / 1e9:,.1f} GB; the limit is {MAX_THIRD_DERIVATIVE_PARAMETERS} "
                "parameters. diagnose() measures their size without forming them."
            )
        theta, identity = self._point(at), np.eye(size)
        result = np.empty((size, size, size))
        for k in range(size):
            result[:, :, k] = self.curved.system.rows.sum(
                kernels.jacobian_derivatives, theta, identity, identity, identity[k : k + 1]
            )[0]
        result *= sign_of(self.kind)
        return result

    def influence(self, right: np.ndarray) -> np.ndarray:
        """Each row's `-right @ left @ psi`, times its sampling weight."""
        values = self.rows.map(kernels.row_projected_scores, self.theta, self.solution.left)
        weights = self.sample.weights
        return -(values if weights is None else values * weights[:, None]) @ right.T

    def _point(self, at: Any) -> np.ndarray:
        return self.theta if at is None else self.parameters.layout.flatten(at, "at")


def symmetric(matrix: np.ndarray) -> np.ndarray:
    return (matrix + matrix.T) / 2
