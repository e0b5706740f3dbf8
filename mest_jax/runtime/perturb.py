"""Points and directions that avoid the accidents of a round start value."""

from functools import cache
from typing import TypeVar

import jax
import numpy as np

from mest_jax.problem.parameters import read_only

Vector = TypeVar("Vector", np.ndarray, jax.Array)


@cache
def irregular_pattern(size: int) -> np.ndarray:
    """Fixed numbers of either sign and size near 1, aligned with no structure of a problem."""
    wave = np.cos(2.4 * np.arange(size) + 0.3)
    return read_only(np.sign(wave) + wave / 2)


def perturbed(theta: Vector, share: float) -> Vector:
    """A point beside `theta` at which nothing is zero or equal by accident. Traceable."""
    scale = abs(theta) + (theta == 0) * np.sqrt(share)
    return theta + share * scale * irregular_pattern(len(theta))
