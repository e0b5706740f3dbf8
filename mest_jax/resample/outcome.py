"""What solving a replicate comes to."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np


class Outcome(IntEnum):
    SOLVED = 0
    SINGULAR = 1
    NO_SOLUTION = 2


# From a batch of replicate numbers to their parameters and outcomes.
Solver = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
