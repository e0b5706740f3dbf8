"""Several solvers from one start, beside the theory of their rates."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias, Unpack

import numpy as np

from mest_jax.errors import InputError, optional
from mest_jax.problem.definition import AnyModel, FitOptions
from mest_jax.problem.parameters import read_only
from mest_jax.report import study_plots
from mest_jax.report.numbers import columns_table
from mest_jax.report.summary import Summary, summary
from mest_jax.results.convergence import Convergence
from mest_jax.runtime.blas import serial_if_small
from mest_jax.runtime.scope import float64
from mest_jax.solvers.loop import Progress
from mest_jax.solvers.methods import newton
from mest_jax.solvers.methods.first_order import Optimiser, Solver, read_solver
from mest_jax.solvers.methods.gradient_descent import GradientDescent
from mest_jax.solvers.methods.lbfgs import LBFGS
from mest_jax.solvers.methods.method import Method
from mest_jax.solvers.methods.newton import Newton
from mest_jax.studies.common import Frozen, FrozenMap
from mest_jax.studies.optimisers.test_problem import TOLERANCE, Course
from mest_jax.types import Dataset, PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure
    from pandas import DataFrame

_Choice: TypeAlias = Solver | Optimiser
_Solvers: TypeAlias = _Choice | Sequence[_Choice] | Mapping[str, _Choice]


@dataclass(frozen=True, eq=False)
class Run:
    """One solver's path.

    Attributes:
        status: "converged", "diverged", "elsewhere" (at another stationary point) or "unfinished".
        errors: The distance to the estimate at each iterate, from the start on.
        seconds: When each was reached: its evaluations times their mean cost, once compiled.
        bound: Theory's limit on each error; NaN where there is none.
        rate: The fitted factor on the error at each step, over the later half of the path.
        order: The fitted q in `next error ~ error^q`.
        predicted_rate: For descent with a fixed step, `max |1 - step eigenvalue|`.
    """

    status: str
    errors: np.ndarray
    seconds: np.ndarray
    bound: np.ndarray
    rate: float
    order: float
    predicted_rate: float

    @property
    def iterations(self) -> int:
        return len(self.errors) - 1


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Frozen):
    """What `compare_solvers` returns. Index it by a solver's name for its `Run`."""

    runs: Mapping[str, Run]
    convergence: Convergence
    target: float

    def __getitem__(self, name: str) -> Run:
        return self.runs[name]

    def to_frame(self) -> "DataFrame":
        pandas = optional("pandas", "formula")
        return pandas.DataFrame(self._columns(), index=list(self.runs))

    def summary(self) -> Summary:
        start = next(iter(self.runs.values())).errors[0]
        facts = {
            "Start": f"{start:.4g} from the estimate; zeta0 is {self.convergence.zeta0:.4g}",
            "Target": f"an error of {self.target:.2g}",
        }
        columns = self._columns()
        columns["iterations"] = [f"{count:,}" for count in columns["iterations"]]
        for key, digits in (("seconds", 2), ("error", 2), ("order", 3), ("predicted", 4)):
            columns[key] = ["" if np.isnan(v) else f"{v:.{digits}g}" for v in columns[key]]
        note = (
            "The rate is the factor on the error at each step, late in the path. A bound applies "
            "once the path is within zeta0, and rests on constants found by search."
        )
        return summary("Solvers", facts, columns_table(self.runs, columns), [note])

    def plot(self, ax: "Sequence[Axes] | np.ndarray | None" = None) -> "Figure | SubFigure":
        """Errors against iterations, with their bounds, and against time. Returns the figure."""
        return study_plots.paths(self.runs, ax)

    def _columns(self) -> dict[str, list[PyTree]]:
        def verdict(run: Run) -> str:
            is_over = (run.errors > run.bound).any()
            return "" if np.isnan(run.bound).all() else "exceeded" if is_over else "held"

        runs = self.runs.values()
        return {
            "status": [run.status for run in runs],
            "iterations": [run.iterations for run in runs],
            "seconds": [run.seconds[-1] for run in runs],
            "error": [run.errors[-1] for run in runs],
            "order": [run.order for run in runs],
            "rate": [run.rate for run in runs],
            "predicted": [run.predicted_rate for run in runs],
            "bound": [verdict(run) for run in runs],
        }


@float64()
def compare_solvers(
    model: AnyModel,
    init: PyTree = None,
    data: Dataset = None,
    solvers: _Solvers | None = None,
    *,
    tol: float = TOLERANCE,
    max_steps: int = 5000,
    **options: Unpack[FitOptions],
) -> Comparison:
    """Run each solver from `init`, and measure its distance to the estimate at every iterate.

    Descent with a step up to gamma0 is bounded by `error_t^2 <= rho^t error_0^2`, and Newton's
    method by `next error <= phi3 / lambda * error^2`; see `Result.convergence`.

    Args:
        solvers: `{name: solver}` or a list, of anything that `fit` takes as a solver. By default:
            descent with a step just under gamma0; momentum with Polyak's step and weight; Adam
            with a learning rate of a tenth of the start's error; L-BFGS; and Newton's method.
        tol: A solver has converged when its error is this share of the start's, or is rounding.
        max_steps: The most evaluations for each solver.
        options: Those of `fit`.
    """
    course = Course(model, init, data, tol, max_steps, options)
    course.require_distance()
    with serial_if_small(len(course.start)):
        runs = {name: _run(course, solver) for name, solver in _named(course, solvers).items()}
    return Comparison(FrozenMap(runs), course.constants, course.target)


def _named(course: Course, solvers: _Solvers | None) -> dict[str, Solver]:
    if solvers is None:
        import optax

        constants = course.constants
        low, high = np.sqrt([constants.lambda_min, constants.h_max])
        solvers = {
            "gradient descent": GradientDescent(constants.default_step),
            "momentum": optax.sgd(4 / (high + low) ** 2, ((high - low) / (high + low)) ** 2),
            "Adam": optax.adam(course.distance / 10),
            "L-BFGS": LBFGS(),
            "Newton": Newton(),
        }
    if not isinstance(solvers, Mapping):
        # An optax optimiser is itself a named tuple.
        several: PyTree = solvers if type(solvers) in (list, tuple) else [solvers]
        listed = list(map(read_solver, several))
        kinds = [type(solver).__name__ for solver in listed]
        solvers = {
            f"{kind} {kinds[: k + 1].count(kind)}" if kinds.count(kind) > 1 else kind: listed[k]
            for k, kind in enumerate(kinds)
        }
    if not solvers:
        raise InputError("solvers is empty. Leave it out to compare the usual five.")
    return {str(name): read_solver(solver) for name, solver in solvers.items()}


def _run(course: Course, solver: Solver) -> Run:
    follow = partial(_newton, course)
    if not isinstance(solver, Newton):
        follow = partial(_first_order, course, *solver.init(course.start, course.scale))
    follow(2)  # Compiles.
    began = time.perf_counter()
    errors, values, stop = follow(solver.max_steps)
    seconds = (time.perf_counter() - began) * np.arange(1, len(errors) + 1) / len(errors)
    # A rejected trial leaves the iterate where it was.
    moved = np.flatnonzero(np.diff(errors, prepend=-1.0))
    moved = moved[: course.until_arrival(errors[moved])]
    errors, step = errors[moved], solver.step if isinstance(solver, GradientDescent) else None
    predicted = np.nan if step is None else course.constants.rate(step)
    bound = _bound(course, solver, errors)
    errors, seconds, bound = map(read_only, (errors, seconds[moved], bound))
    status = course.status(errors, values, stop, predicted)
    return Run(status, errors, seconds, bound, *course.rate_and_order(errors), predicted)


def _newton(course: Course, max_steps: int) -> tuple[np.ndarray, np.ndarray, int]:
    found = newton.propose(course.system, course.start, min(max_steps, course.max_steps) + 1)
    assert found.history is not None
    thetas = np.vstack([found.history.theta, found.estimate])
    return course.errors(thetas), found.history.value, int(found.stop)


def _first_order(
    course: Course, method: Method, memory: PyTree, max_steps: int
) -> tuple[np.ndarray, np.ndarray, int]:
    runs = course.descend(method, memory, course.start, max_steps)
    parts = [run._replace(theta=course.errors(run.theta)) for run in runs]
    whole = Progress(*map(np.concatenate, zip(*parts, strict=True)))
    return whole.theta, whole.value, int(whole.stop[-1])


def _bound(course: Course, solver: Solver, errors: np.ndarray) -> np.ndarray:
    constants, bound = course.constants, np.full(len(errors), np.nan)
    is_near = errors <= constants.zeta0
    step = solver.step if isinstance(solver, GradientDescent) else None
    if step is not None and step <= constants.gamma0 and is_near.any():
        first = is_near.argmax()
        bound[first:] = errors[first] * constants.rho(step) ** (np.arange(len(errors) - first) / 2)
    if isinstance(solver, Newton) and constants.is_objective and not constants.has_switches:
        squared = constants.phi3 / constants.lambda_min * errors[:-1] ** 2
        bound[1:] = np.where(is_near[:-1], squared, np.nan)
    return np.maximum(bound, course.floor)
