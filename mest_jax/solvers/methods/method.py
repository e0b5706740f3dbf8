"""What a first-order method is."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Iterate(NamedTuple):
    """An accepted point. `objective` evaluates other points, for a method's own line search."""

    theta: Any
    value: Any
    gradient: Any
    objective: Callable[[Any], Any]


class Method(NamedTuple):
    """`propose(memory, iterate)` returns a move and the new memory.

    If `backtracks`, the move is shortened until the objective falls; otherwise it is taken.
    """

    propose: Callable[[Any, Iterate], tuple[Any, Any]]
    backtracks: bool
