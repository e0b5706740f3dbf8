"""Leaving a region where some parameters have no effect."""

import numpy as np

from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.system import System

_MAGNITUDES = 10.0 ** np.arange(-6, 12.5, 0.5)
_SCANNED_SINGLY = 8


def scan(system: System, found: Candidate, dead: np.ndarray) -> tuple[np.ndarray | None, bool]:
    """Try the parameters `dead` at values of every size, and at values from the data.

    Returns the best point if it beats `found` (for equations, a point where they respond), and
    whether any value changed the function at all.
    """
    theta = found.system.full(found.theta)
    here = system.first_order(theta[system.free])
    observed = np.unique(system.rows.typical_rows())
    values = np.r_[0.0, _MAGNITUDES, -_MAGNITUDES, observed[:: len(observed) // 128 + 1]]
    groups = dead[:, None] if len(dead) <= _SCANNED_SINGLY else [dead]
    best, lowest, responds = None, here.value - found.resolution, False
    for group in groups:
        for value in values:
            point = theta.copy()
            point[group] = value
            point = system.clip(point[system.free])
            there = system.first_order(point)
            if not np.isfinite(there.value + there.score.sum()):
                continue
            if system.is_objective:
                responds |= bool(abs(there.value - here.value) > found.resolution)
                if there.value < lowest:
                    best, lowest = point, there.value
            elif (there.score != here.score).any():
                return point, True
    return best, responds
