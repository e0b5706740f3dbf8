"""Following the solution of a smoothed problem as the smoothing is taken away."""

from collections.abc import Iterator

import numpy as np

from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.factorisation import Factorisation
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods import newton
from mest_jax.solvers.smoothing_path import LAST_LEVEL, SmoothingPath
from mest_jax.solvers.system import System

# The scores must balance to this share of one observation's.
_BALANCE = 1e-3


def levels(first: float, last: float = LAST_LEVEL, factor: float = 10.0) -> np.ndarray:
    count = max(int(np.ceil(np.log(first / last) / np.log(factor))), 1)
    return np.geomspace(first, last, count + 1)


def solve_at(
    smoothing: SmoothingPath,
    system: System,
    start: np.ndarray,
    level: float,
    like: Factorisation | None,
    max_steps: int,
) -> Candidate:
    tolerance = _BALANCE / np.sqrt(smoothing.exact.sample.n_obs)
    smooth = smoothing.at(system, level)
    return newton.propose(smooth, start, max_steps, like, tolerance=tolerance)


def follow(
    smoothing: SmoothingPath,
    system: System,
    start: np.ndarray,
    schedule: np.ndarray,
    like: Factorisation | None = None,
    max_steps: int = 200,
) -> Iterator[tuple[Candidate, np.ndarray]]:
    """Yield the solve at each level, for one start or a batch, and the limit that it points to.

    Once the rows that end on a kink have been picked out, the path is a straight line in the
    level. So each solve starts from the line through the last two, and the limit is on it too.
    """
    theta, velocity, previous = start, np.zeros_like(start), None
    for level in schedule:
        guess = theta if previous is None else theta + velocity * (level - previous)
        found = solve_at(smoothing, system, guess, level, like, max_steps)
        is_usable = np.asarray((found.stop != Stop.NOT_FINITE) & (found.stop != Stop.DRIFTING))
        reached = np.where(is_usable[..., None], found.theta, theta)
        if previous is not None:
            velocity = (reached - theta) / (level - previous) * found.is_stationary[..., None]
        like = found.factors if is_usable.all() else like
        theta, previous = reached, level
        yield found, system.clip(theta - level * velocity)
