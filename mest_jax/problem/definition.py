"""A fit as it was asked for, whether by the caller or by a ready-made model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict, cast

from mest_jax.problem.data import Data, read_data
from mest_jax.problem.model import Model, as_model
from mest_jax.problem.parameters import Parameters, read_parameters
from mest_jax.problem.sample import Sample
from mest_jax.types import Bounds, Dataset, Fixed, Function, Names, PerRow, PyTree

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from mest_jax.inference.covariances.kinds import CovarianceChoice
    from mest_jax.results.result import Result
    from mest_jax.runtime.devices import DeviceChoice
    from mest_jax.runtime.settings import Route
    from mest_jax.solvers.methods.first_order import Optimiser, Solver

Missing: TypeAlias = Literal["raise", "drop", "pass"]


class ModelOptions(TypedDict, total=False):
    """The options of `fit` that say what is estimated, and from which rows."""

    weights: PerRow
    freq_weights: PerRow
    cluster: PerRow
    strata: PerRow
    subset: PerRow
    fpc: PerRow
    replicate_weights: PerRow
    replicate_scale: ArrayLike | None
    cov: CovarianceChoice | None
    bounds: Bounds | None
    fixed: Fixed | None
    names: Names | None
    missing: Missing
    starts: int | Sequence[PyTree] | None
    dtype: DTypeLike | None
    devices: DeviceChoice | None


# The next three are for functions that have a solver, a seed or a progress bar of their own.
class RunOptions(ModelOptions, total=False):
    seed: int
    progress: bool | None


class SolverOptions(ModelOptions, total=False):
    solver: Solver | Optimiser | None


class SeededOptions(SolverOptions, total=False):
    seed: int


class FitOptions(SeededOptions, total=False):
    """All keyword arguments of `fit`."""

    progress: bool | None


def only(options: FitOptions, keys: Container[str]) -> FitOptions:
    return cast(FitOptions, {key: value for key, value in options.items() if key in keys})


def parameters_of(init: PyTree, options: FitOptions) -> Parameters:
    return read_parameters(init, options.get("names"), options.get("bounds"), options.get("fixed"))


@dataclass(frozen=True)
class Problem:
    """A function, its parameters and its data, with how they were sampled and how to solve.

    Attributes:
        advice, label: What its maker can add after a failure's cause, and before it.
        members: If each row is a whole cluster, the sample of the observations in them.
        route: How its start was found.
        fallback: If a few Newton steps find no regular solution, makes it anew with a better start.
        present: Makes the result into its maker's own kind.
    """

    model: Model
    parameters: Parameters
    data: Data
    options: FitOptions
    advice: str = ""
    label: str = ""
    members: Sample | None = None
    route: tuple[Route, ...] = ()
    fallback: Callable[[], Problem] | None = None
    present: Callable[[Result], Result] | None = None

    @staticmethod
    def of(model: Model | Function, init: PyTree, data: Dataset, options: FitOptions) -> Problem:
        model, source = as_model(model), read_data(data)
        return Problem(model, parameters_of(init, options), source, options)


class Recipe(ABC):
    """A model that builds its function, start and names once it has seen the data."""

    @abstractmethod
    def build(self, init: PyTree, data: Dataset, options: FitOptions) -> Problem:
        """`init` may be None."""


AnyModel: TypeAlias = Function | Model | Recipe
