"""A model in two steps: the inputs that it wants, and its plan once it has seen them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypedDict

import numpy as np

from mest_jax.errors import InputError, rows_named
from mest_jax.models.formulas.columns import Label
from mest_jax.models.formulas.inputs import Input
from mest_jax.models.formulas.reader import Reader
from mest_jax.problem.counts import nearly_whole
from mest_jax.problem.model import Model
from mest_jax.problem.sample import Sample
from mest_jax.types import Function, PyTree

Notes: TypeAlias = Callable[[PyTree, PyTree], list[str]]


class Quantity(NamedTuple):
    """Something to predict: `inverse(function(params, row))`.

    Intervals are symmetric in `function`, so they stay within the range of `inverse`.

    Attributes:
        outputs: A name for each of the values in a row, if there are several.
        traced: The quantity itself, if `function` may be infinite, where it has no derivative.
        is_users: Whether the function is the caller's, whose derivative may need checking.
    """

    function: Function
    inverse: str = "identity"
    outputs: list[str] | None = None
    traced: Function | None = None
    is_users: bool = False


class Extras(TypedDict, total=False):
    """The fields of a `Plan` that a regression passes on."""

    bounds: Mapping[str, tuple[float | None, float | None]]
    columns: Mapping[str, np.ndarray]
    quantities: Mapping[str, Quantity]
    notes: Notes | None
    advice: str
    has_one_root: bool


@dataclass(frozen=True, eq=False)
class Plan:
    """What to fit.

    Attributes:
        model: A function `(params, row)` of a `ModelRow`.
        start: A pytree, or in a stack a function that makes one from the earlier stages'.
        names: Of the flat parameters; by default, from `start`.
        columns: Arrays for the rows used, which join or replace the inputs.
        quantities: What `predict` offers, the default first.
        slopes: Which of the first parameters a ridge penalty shrinks.
        notes: For the summary, given this stage's estimates and those of all stages.
        advice: What to add if no solution is found.
        has_one_root: Whether it is convex or linear, so that any isolated root is the estimate.
        counterfactual: An earlier stage whose row it reads with columns set, and their values.
    """

    model: Model
    start: PyTree
    title: str
    names: list[str] | None = None
    bounds: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    quantities: Mapping[str, Quantity] = field(default_factory=dict)
    slopes: np.ndarray | None = None
    notes: Notes | None = None
    advice: str = ""
    has_one_root: bool = False
    counterfactual: tuple[str, Mapping[str, int]] | None = None

    def with_note(self, note: str) -> "Plan":
        notes = self.notes
        return replace(self, notes=lambda *params: [*(notes(*params) if notes else []), note])


@dataclass(frozen=True)
class StageData:
    """A stage's inputs in the rows that the fit uses: `seen["y"]`.

    Attributes:
        earlier, plans: The same for the stages before it, and their plans.
    """

    values: dict[str, np.ndarray]
    readers: dict[str, Reader]
    sample: Sample
    earlier: dict[str, "StageData"]
    plans: dict[str, Plan]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def names(self, name: str) -> list[Label]:
        return self.readers[name].names

    @cached_property
    def weights(self) -> np.ndarray | None:
        """Each row's weight in a mean, unless all are equal."""
        sample = self.sample
        return None if sample.weights is None and sample.counts is None else sample.row_weights

    def mean(self, values: np.ndarray) -> float:
        is_even = self.weights is None or not np.ndim(values)
        return float(np.mean(values) if is_even else self.weights @ values)

    def require(self, name: str, holds: np.ndarray, rule: str) -> None:
        """Refuse the input `name` unless `holds` in every row. `rule` follows "must"."""
        if not holds.all():
            raise InputError(
                f"{self.readers[name].what} must {rule}, but is not in "
                f"{rows_named(self.sample.positions[~holds])}: the first value is "
                f"{self[name][~holds][0]:.15g}."
            )

    def whole(self, name: str) -> np.ndarray:
        """Which of an input's values are whole up to rounding. If all are, it is rounded."""
        rounded, holds = nearly_whole(self[name])
        if holds.all():
            self.values[name] = rounded
        return holds

    def indicator(self, name: str) -> np.ndarray:
        """An input of zeros and ones. NaN stays where the input may be missing."""
        is_whole = self.whole(name)
        self.require(name, is_whole & ~(np.abs(np.rint(self[name]) - 0.5) > 1), "be 0 or 1")
        return self[name]


@dataclass(frozen=True, eq=False)
class Stage:
    """A model before it has seen the data.

    Attributes:
        is_users: Whether the function is the caller's, which may read any column.
        reads_clusters: Whether the plan needs the sample's clusters, which are slow to read.
        sizes: For some inputs, the value at which a row can only have the response 0, and so says
            nothing: 0 for trials, or minus infinity for the log of an exposure.
        is_decisive: Whether such rows leave every stage. Otherwise the others still use them.
    """

    inputs: Mapping[str, Input]
    plan: Callable[[StageData], Plan]
    is_users: bool = False
    reads_clusters: bool = False
    sizes: Mapping[str, float] = field(default_factory=dict)
    is_decisive: bool = False
