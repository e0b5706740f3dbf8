"""Following the solution of a smoothed problem as the smoothing is taken away."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mest_jax.engine import kinks
from mest_jax.engine.kinks import Surface
from mest_jax.engine.nudges import nudged
from mest_jax.engine.rows import Rows
from mest_jax.engine.smoothing import Kernel, Tuning, smoothed
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.bandwidth import typical_size
from mest_jax.solvers.frames import Diagonal
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.system import System

LAST_LEVEL = 1e-10
_WALL_STRENGTH = 0.01


@dataclass(frozen=True)
class Family:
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
        found: Attempt | None = None,
    ) -> "Family":
        """The family whose scales are the spreads of the arguments at `theta`.

        Without a solve `found` near it, `theta` may be far off, and the scales span that too.
        """
        point = system.full(theta)
        u = kinks.arguments(system.rows, surfaces, point)
        scales = typical_size(
            u if found is None else u - np.median(u[:: len(u) // 4096 + 1], axis=0)
        )
        if found is not None and not (scales > 0).all():
            # With one value in all rows, as in a penalty, the scale is that of the parameters.
            moves = _typical_moves(system, found)
            reach = kinks.argument_spreads(system.rows, surfaces, point, moves).max(0)
            scales = np.where(scales > 0, scales, np.nan_to_num(reach, posinf=0.0))
        scales = np.where(scales > 0, scales, 1.0)
        floors = 1e-14 * kinks.argument_spreads(system.rows, surfaces, point, np.diag(point)).max(0)
        return Family(system.rows, surfaces, np.maximum(scales, floors), floors, point)

    @property
    def is_wall(self) -> np.ndarray:
        return np.array([surface.is_wall for surface in self.surfaces])

    def bandwidths(self, level: float) -> np.ndarray:
        return np.maximum(level * self.scales, self.floors)

    def at(self, system: System, level: float, kernel: Kernel = "barrier") -> System:
        # A wall's bandwidth is where its barrier turns quadratic, well short of the nearest row.
        shares = np.where(self.is_wall, 1e-3 * _WALL_STRENGTH / self.exact.sample.n_obs, 1.0)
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
        references = self.near + np.outer([1, -1], nudged(self.near, 1e-6) - self.near)
        factors, moves = widening or (0 * bandwidths, np.zeros((len(self.near),) * 2))
        tuning = Tuning(bandwidths, strengths, factors, moves, references)
        rows = smoothed(self.exact, self.surfaces, kernel, tuning)
        return replace(system, rows=rows.carefully() if system.rows.program.careful else rows)

    def unsmoothed(self, system: System) -> System:
        return replace(system, rows=self.exact)


def _typical_moves(system: System, found: Attempt) -> np.ndarray:
    """Moves, as rows, over which one observation's function changes by its own size."""
    diagonal = found.diagonal
    spread = np.sqrt(system.rows.sample.n_obs * np.abs(np.diag(diagonal.meat)))
    if system.is_objective:
        lengths = system.slope(found.theta).size / np.maximum(spread, 1e-3 * spread.max())
    else:
        lengths = spread / diagonal.curvature
    _, right = system.frame(diagonal.left, diagonal.right)
    return (right * np.where(diagonal.flat, 0.0, lengths)).T


def levels(first: float, last: float = LAST_LEVEL, factor: float = 10.0) -> np.ndarray:
    return np.geomspace(
        first, last, max(int(np.ceil(np.log(first / last) / np.log(factor))), 1) + 1
    )


def solve_at(
    family: Family,
    system: System,
    start: np.ndarray,
    level: float,
    like: Diagonal | None,
    max_steps: int,
) -> Attempt:
    """Solve at one level, until the scores balance to a thousandth of one observation's."""
    tolerance = 1e-3 / np.sqrt(family.exact.sample.n_obs)
    smooth = family.at(system, level)
    return attempt(smooth, start, max_steps, tolerance=tolerance, like=like, confirm=False)


def follow(
    family: Family,
    system: System,
    start: np.ndarray,
    schedule: np.ndarray,
    like: Diagonal | None = None,
    max_steps: int = 200,
) -> Iterator[tuple[Attempt, np.ndarray]]:
    """Yield the solve at each level, for one start or a batch, and the limit that it points to.

    Once the rows that end on a kink have been picked out, the path is a straight line in the
    level. So each solve starts from the line through the last two, and the limit is on it too.
    """
    theta, velocity, previous = start, np.zeros_like(start), None
    for level in schedule:
        guess = theta if previous is None else theta + velocity * (level - previous)
        found = solve_at(family, system, guess, level, like, max_steps)
        is_usable = np.asarray((found.stop != Stop.NOT_FINITE) & (found.stop != Stop.DRIFTING))
        reached = np.where(is_usable[..., None], found.theta, theta)
        if previous is not None:
            velocity = (reached - theta) / (level - previous) * found.is_stationary[..., None]
        like = found.diagonal if is_usable.all() else like
        theta, previous = reached, level
        yield found, system.clip(theta - level * velocity)
