"""A solved problem as numbers alone: all that inference needs, once it has left the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from mest_jax.engine.graphs.intervals import Interval
from mest_jax.problem.model import Kind
from mest_jax.problem.parameters import Layout
from mest_jax.problem.sample import DesignFacts
from mest_jax.runtime.scope import float64
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.solution import FlatSet, Optimum

Found = TypeVar("Found")


class Lazy(Generic[Found]):
    """A value that is found when it is first asked for, or pickled."""

    def __init__(self, find: Callable[[], Found] | None, *known: Found) -> None:
        self._find, self._known = find, known

    @staticmethod
    def of(value: Found) -> "Lazy[Found]":
        return Lazy(None, value)

    def __call__(self) -> Found:
        if (find := self._find) is not None:
            with float64():
                self._known, self._find = (find(),), None
        return self._known[0]

    def __reduce__(self) -> tuple[object, ...]:
        return Lazy, (None, self())


@dataclass(frozen=True)
class Linearised:
    """The estimate moves by `right @ z`, where z has the variance `meat` for independent rows.

    Arrays are over all parameters, as in `Solution`.

    Attributes:
        layout, visible_layout: All parameters, and those that the user's function takes.
        rank: How many of the user's were estimated.
        weighting: GMM's method, or None.
        is_gmm_alone: Whether its only other parameters are GMM's multipliers.
        cause, is_nonsmooth: As in `NonsmoothFit`, and whether there is one.
        objective: The mean of the function as written.
        kept: Which of the caller's rows were used, as packed bits; empty if all were.
        range: The values that each parameter can take.
    """

    kind: Kind
    layout: Layout
    visible_layout: Layout
    rank: int
    weighting: str | None
    is_gmm_alone: bool
    design: DesignFacts
    lower: np.ndarray
    upper: np.ndarray
    free: np.ndarray
    estimate: np.ndarray
    right: np.ndarray
    meat: np.ndarray
    rounding: np.ndarray
    on_bound: np.ndarray
    unidentified: np.ndarray
    not_normal: np.ndarray
    flat_set: FlatSet | None
    cause: str | None
    is_nonsmooth: bool
    objective: float
    optima: tuple[Optimum, ...]
    route: tuple[str, ...]
    kept: Lazy[np.ndarray | None]
    range: Lazy[Interval]
    trace: Lazy[Trace]
    notes: Lazy[list[str]]

    @property
    def has_profile_intervals(self) -> bool:
        """Next to a bound, Wald intervals mislead for the other parameters too."""
        is_plain = self.flat_set is None and not self.is_nonsmooth
        return self.kind != "equations" and is_plain and bool(self.on_bound.any())

    @property
    def flat_directions(self) -> list[dict[str, float]]:
        """The changes that leave the fit as it is, by name, each scaled to a largest entry of 1."""
        if self.flat_set is None:
            return []
        result, flat_set = [], self.flat_set
        for direction, moves in zip(flat_set.directions.T, flat_set.moves().T, strict=True):
            own, names = direction[moves], (self.layout.names[j] for j in np.flatnonzero(moves))
            entries = own / np.abs(own).max() * np.sign(own[0])
            result.append(dict(zip(names, entries.tolist(), strict=True)))
        return result
