"""What a first-order method is."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from mest_jax.types import Array, PyTree

# Armijo's condition: the least share of its promised gain that a step must make.
ARMIJO = 1e-4


class Iterate(NamedTuple):
    """An accepted point. `objective` evaluates other points, for a method's own line search."""

    theta: Array
    value: Array
    gradient: Array
    objective: Callable[[Array], Array | jax.Array]


class Method(NamedTuple):
    """`propose(memory, iterate)` returns a move and the new memory.

    If `backtracks`, the move is shortened until the objective falls; otherwise it is taken.
    """

    propose: Callable[[PyTree, Iterate], tuple[Array, PyTree]]
    backtracks: bool
