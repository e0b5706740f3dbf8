"""What a bootstrap consists of, apart from the model: all that a checkpoint holds."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from mest_jax.inference.delta_method.estimates import Estimates
from mest_jax.problem.parameters import Layout
from mest_jax.resample import rates

_REPLICATES_FOR_A_RATE = 200


class Outcome(IntEnum):
    SOLVED = 0
    SINGULAR = 1
    NO_SOLUTION = 2


class JobPlan(NamedTuple):
    """The job, in words and numbers.

    Attributes:
        size: How many of the `population` of units a replicate stands for.
        rate: A number, "estimate", or None for the nearest rate that theory allows for `cause`.
        method: The default interval.
        refused: Interval methods that do not hold, and why.
        note: What a reader needs to know of the scheme.
        warning: What is amiss with the checkpoint from which the job was loaded.
    """

    sample: str
    scheme: str
    seed: int
    reps: int
    size: int
    population: int
    replace: bool
    rate: float | str | None
    cause: str | None
    method: str
    refused: dict[str, str]
    note: str
    warning: str = ""

    @property
    def wanted(self) -> dict[int, int]:
        """How many resamples of each size the job solves, in order."""
        is_known = isinstance(self.rate, float | int)
        others = [] if is_known else sorted(rates.other_sizes(self.size, self.population))
        return {**dict.fromkeys(others, _REPLICATES_FOR_A_RATE), self.size: self.reps}


class Subject(NamedTuple):
    """What is being estimated. The masks are those of `Estimand`.

    Attributes:
        se: The sandwich standard errors.
        acceleration, error: BCa's constant and the studentizing standard error, if known.
        leverage_one: Entries that rest in part on one unit, whose variance no weights can show.
    """

    layout: Layout
    estimate: np.ndarray
    unidentified: np.ndarray
    irregular: np.ndarray
    constant: np.ndarray
    notes: list[str]
    se: np.ndarray
    acceleration: np.ndarray | None = None
    error: np.ndarray | None = None
    leverage_one: np.ndarray | bool = False

    @staticmethod
    def of(estimates: Estimates, leverage_one: np.ndarray) -> "Subject":
        target = estimates.target
        masks = target.unidentified, target.irregular, target.constant
        notes, se = target.notes, estimates.se
        return Subject(target.layout, target.estimate, *masks, notes, se, leverage_one=leverage_one)


class Replicates(NamedTuple):
    """One row for each replicate.

    Attributes:
        thetas: All of the model's parameters.
        values: The subject.
        errors: Its standard errors; without columns unless the job was studentized.
    """

    numbers: np.ndarray
    outcomes: np.ndarray
    thetas: np.ndarray
    values: np.ndarray
    errors: np.ndarray

    @staticmethod
    def join(parts: Sequence["Replicates"], reps: int) -> "Replicates":
        """Those numbered below `reps`, once each and in order."""
        numbers, first = np.unique(np.concatenate([p.numbers for p in parts]), return_index=True)
        first = first[(numbers >= 0) & (numbers < reps)]
        return Replicates(*(np.concatenate(arrays)[first] for arrays in zip(*parts, strict=True)))
