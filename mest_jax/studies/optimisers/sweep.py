"""One first-order method over many step sizes, in batches."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, TypeAlias, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mest_jax.errors import InputError
from mest_jax.problem.definition import AnyModel, FitOptions
from mest_jax.report import study_plots
from mest_jax.report.numbers import columns_table
from mest_jax.report.summary import Summary, summary
from mest_jax.results.convergence import Convergence
from mest_jax.runtime.scope import float64, in_parallel
from mest_jax.solvers.methods.gradient_descent import GradientDescent
from mest_jax.solvers.methods.method import Method
from mest_jax.solvers.methods.optax_optimiser import Optax
from mest_jax.studies.common import Frozen, numbers
from mest_jax.studies.optimisers.test_problem import TOLERANCE, Course
from mest_jax.types import Dataset, PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from optax import GradientTransformation

_Optimiser: TypeAlias = Callable[[ArrayLike], "GradientTransformation"]
_BATCH = 8


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Frozen):
    """What `sweep_steps` returns. Each array has an entry for each step, as a `Run` has."""

    steps: np.ndarray
    status: np.ndarray
    iterations: np.ndarray
    error: np.ndarray
    rate: np.ndarray
    predicted_rate: np.ndarray
    convergence: Convergence

    @property
    def best_step(self) -> float:
        """The step that arrived soonest, or else came nearest; NaN if every one diverged."""
        usable = np.flatnonzero(np.isin(self.status, ("converged", "unfinished")))
        order = np.lexsort((self.error[usable], self.iterations[usable]))
        return float(self.steps[usable[order[0]]]) if len(usable) else np.nan

    def summary(self) -> Summary:
        facts = {"Best step": f"{self.best_step:.4g}"}
        facts.update({name: f"{step:.4g}" for name, step in self._marks().items()})
        columns = {
            "status": self.status,
            "iterations": [f"{count:,}" for count in self.iterations],
            "error": [f"{error:.2g}" for error in self.error],
            "rate": self.rate,
            **({"predicted": self.predicted_rate} if self._marks() else {}),
        }
        table = columns_table((f"{step:.4g}" for step in self.steps), columns, "step")
        return summary("Step sizes", facts, table, [])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The measured and predicted rate against the step."""
        return study_plots.sweep(self.steps, self.rate, self.predicted_rate, self._marks(), ax)

    def _marks(self) -> dict[str, float]:
        own = self.convergence
        marks = {"gamma0": own.gamma0, "2 / lambda_max": 2 / own.lambda_max}
        return marks if np.isfinite(self.predicted_rate).any() else {}


@float64()
def sweep_steps(
    model: AnyModel,
    init: PyTree = None,
    data: Dataset = None,
    steps: ArrayLike | None = None,
    *,
    optimiser: _Optimiser | None = None,
    tol: float = TOLERANCE,
    max_steps: int = 2000,
    **options: Unpack[FitOptions],
) -> Sweep:
    """Run gradient descent, or an optax optimiser, from `init` with each of `steps`.

    Args:
        steps: By default 24, from a hundredth of `2 / lambda_max` to twice it.
        optimiser: A function from the learning rate to an optax optimiser, such as `optax.adam`.
        tol, max_steps, options: As in `compare_solvers`.
    """
    course = Course(model, init, data, tol, max_steps, options)
    course.require_distance()
    constants = course.constants
    usual = np.geomspace(0.02, 4, 24) / constants.lambda_max
    steps = usual if steps is None else numbers(steps, "steps")
    method, rest = _method(course, optimiser, steps[0])
    predicted = np.array([np.nan if optimiser else constants.rate(step) for step in steps])

    def sweep(begin: int) -> list[tuple[str, int, float, float]]:
        own = np.resize(steps[begin : begin + _BATCH], _BATCH)
        start, others = jax.tree.map(lambda leaf: np.stack([leaf] * _BATCH), (course.start, rest))
        runs = course.descend(method, (own, others) if optimiser else own, start, max_steps)
        parts = [(course.errors(run.theta), run.value, run.stop) for run in runs]
        errors, values, stops = map(np.concatenate, zip(*parts, strict=True))
        rows = []
        for k, limit in enumerate(predicted[begin : begin + _BATCH]):
            path = errors[: int(np.argmax(stops[:, k] != 0)) + 1, k]
            path = path[: course.until_arrival(path)]
            status = course.status(path, values[:, k], stops[-1, k], limit)
            rows.append((status, len(path) - 1, path[-1], course.rate_and_order(path)[0]))
        return rows

    batches = in_parallel(sweep, range(0, len(steps), _BATCH), course.system.rows.device)
    statuses, iterations, error, rate = map(np.array, zip(*chain(*batches), strict=True))
    return Sweep(steps, statuses, iterations, error, rate, predicted, constants)


def _method(course: Course, optimiser: _Optimiser | None, example: float) -> tuple[Method, PyTree]:
    """A method that keeps its step in its memory, and the rest of that memory."""
    if optimiser is None:
        return GradientDescent(1.0).init(course.start, course.start)[0], ()
    if not callable(optimiser) or not hasattr(optimiser(example), "update"):
        raise InputError(
            "optimiser must be a function from the learning rate to an optax optimiser: "
            "optax.adam, not optax.adam(0.1)."
        )
    import optax

    def init(theta: PyTree) -> PyTree:
        return jnp.asarray(example), optimiser(example).init(theta)

    def update(gradient: PyTree, memory: PyTree, theta: PyTree, **extras: PyTree) -> PyTree:
        step, rest = memory
        chosen = optax.with_extra_args_support(optimiser(step))
        move, rest = chosen.update(gradient, rest, theta, **extras)
        return move, (step, rest)

    solver = Optax(optax.GradientTransformationExtraArgs(init, update))
    method, (_, rest) = solver.init(course.start, course.start)
    return method, rest
