"""A function with kinks at every level of smoothing."""

from dataclasses import dataclass

import numpy as np

from mest_jax.engine.nonsmooth import kinks
from mest_jax.engine.nonsmooth.kinks import Surface
from mest_jax.engine.nonsmooth.smoothing import Kernel, Tuning, smoothed
from mest_jax.engine.rows.sample import Rows
from mest_jax.runtime.perturb import perturbed
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.linalg import PERTURBATION
from mest_jax.solvers.system import System

LAST_LEVEL = 1e-10
# A row is on a kink if it is within this many of the last level's bandwidths.
ON_KINK = 1e3
# A wall's bandwidth is where its barrier turns quadratic, well short of the nearest row.
_WALL_STRENGTH, _WALL_BANDWIDTH = 0.01, 1e-3
# An argument's rounding error as a share of its terms, and a median's share of the ninth decile
# below which most values count as tied at 0.
_ARGUMENT_ROUNDING, _TIED = 1e-14, 1e-7
# No direction's spread counts as less than this share of the largest.
_LEAST_SPREAD = 1e-3


@dataclass(frozen=True)
class SmoothingPath:
    """The problem at every level of smoothing.

    Attributes:
        exact: The rows under the function as written.
        scales: The spread of each surface's argument: its bandwidth at level 1.
        floors: Bandwidths below these would be lost in the rounding of the arguments.
        near: A point near the solution, at which the size of each kink is measured.
    """

    exact: Rows
    surfaces: tuple[Surface, ...]
    scales: np.ndarray
    floors: np.ndarray
    near: np.ndarray

    @staticmethod
    def around(
        system: System,
        surfaces: tuple[Surface, ...],
        theta: np.ndarray,
        found: Candidate | None = None,
    ) -> "SmoothingPath":
        """The path whose scales are the spreads of the arguments at `theta`.

        Without a solve `found` near it, `theta` may be far off, and the scales span that too.
        """
        point = system.full(theta)
        u = kinks.arguments(system.rows, surfaces, point)
        scales = typical_size(u if found is None else u - np.median(thinned(u), axis=0))
        if found is not None and not (scales > 0).all():
            # With one value in all rows, as in a penalty, the scale is that of the parameters.
            moves = _typical_moves(system, found)
            reach = kinks.argument_spreads(system.rows, surfaces, point, moves).max(0)
            scales = np.where(scales > 0, scales, np.nan_to_num(reach, posinf=0.0))
        scales = np.where(scales > 0, scales, 1.0)
        terms = kinks.argument_spreads(system.rows, surfaces, point, np.diag(point)).max(0)
        floors = _ARGUMENT_ROUNDING * terms
        return SmoothingPath(system.rows, surfaces, np.maximum(scales, floors), floors, point)

    @property
    def is_wall(self) -> np.ndarray:
        return np.array([surface.is_wall for surface in self.surfaces])

    def bandwidths(self, level: float) -> np.ndarray:
        return np.maximum(level * self.scales, self.floors)

    def at(self, system: System, level: float, kernel: Kernel = "barrier") -> System:
        of_wall = _WALL_BANDWIDTH * _WALL_STRENGTH / self.exact.sample.n_obs
        shares = np.where(self.is_wall, of_wall, 1.0)
        strengths = np.where(self.is_wall, level * _WALL_STRENGTH, 1.0)
        return self.smoothed(system, kernel, self.bandwidths(level) * shares, strengths)

    def smoothed(
        self,
        system: System,
        kernel: Kernel,
        bandwidths: np.ndarray,
        strengths: np.ndarray,
        widening: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> System:
        references = self.near + np.outer([1, -1], perturbed(self.near, PERTURBATION) - self.near)
        factors, moves = widening or (0 * bandwidths, np.zeros((len(self.near),) * 2))
        tuning = Tuning(bandwidths, strengths, factors, moves, references)
        smooth = smoothed(self.exact, self.surfaces, kernel, tuning)
        program = smooth.program.in_forward_mode if system.program.forward_mode else smooth.program
        return system.on(system.source.under(program, smooth.consts))

    def unsmoothed(self, system: System) -> System:
        return system.on(system.source.under(self.exact.program, self.exact.consts))


def _typical_moves(system: System, found: Candidate) -> np.ndarray:
    """Moves, as rows, over which one observation's function changes by its own size."""
    factors = found.factors
    spread = np.sqrt(system.rows.sample.n_obs * np.abs(np.diag(factors.meat)))
    if system.is_objective:
        spread = np.maximum(spread, _LEAST_SPREAD * spread.max())
        lengths = system.first_order(found.theta).size / spread
    else:
        lengths = spread / factors.curvature
    _, right = system.frame(factors.left, factors.right)
    return (right * np.where(factors.flat, 0.0, lengths)).T


def thinned(values: np.ndarray) -> np.ndarray:
    """Enough rows for a median."""
    return values[:: len(values) // 4096 + 1]


def typical_size(values: np.ndarray) -> np.ndarray:
    """Each column's median absolute value; if most are tied at 0, their mean."""
    sizes = np.abs(thinned(values))
    medians, upper = np.quantile(sizes, [0.5, 0.9], axis=0)
    return np.where(medians > _TIED * upper, medians, sizes.mean(0))
