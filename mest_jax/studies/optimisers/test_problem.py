"""The problem that solvers are run on, and what is read from their errors."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from mest_jax.api import fit
from mest_jax.errors import InputError
from mest_jax.problem.arguments import positive, whole_number
from mest_jax.problem.definition import AnyModel, FitOptions
from mest_jax.results.convergence import Convergence
from mest_jax.solvers.gap import standard_errors
from mest_jax.solvers.linalg import EPS
from mest_jax.solvers.loop import Progress, Stop
from mest_jax.solvers.methods.first_order import State, assess, bursts, scales_at
from mest_jax.solvers.methods.method import Method
from mest_jax.studies.common import slope_weights
from mest_jax.types import Dataset, PyTree

# Shares of the start's error: at which a solver has arrived, and within which it may stop itself.
TOLERANCE, _STOPPING_TOLERANCE = 1e-10, 1e-5
_ROUNDING_MARGIN = 30
_LEAST_FALL = 1e-6  # In log error, for a path to have an order.


class Course:
    """A regular fit, over its free parameters.

    Attributes:
        goal: The estimate, polished to rounding error.
        floor: Errors below this are rounding.
        target: A solver has arrived when its error is this small.
    """

    def __init__(
        self,
        model: AnyModel,
        init: PyTree,
        data: Dataset,
        tol: float,
        max_steps: int,
        options: FitOptions,
    ) -> None:
        self.max_steps, tol = whole_number(max_steps, "max_steps"), positive(tol, "tol")
        self.result = fit(model, init, data, **options)
        fitted = self.result._fitted
        fitted.require_regular("A study of solvers")
        solution, system = fitted.solution, fitted.solution.system
        self.layout, free = fitted.parameters.layout, system.free
        self.system = system.on(system.rows.in_one_chunk())
        self.start = fitted.parameters.start[free]
        self.inverse = solution.right[free] @ solution.left[:, system.equations]
        self.goal = fitted.theta[free] - self.inverse @ system.score(fitted.theta[free])
        spread = standard_errors(solution.right, solution.meat) * np.sqrt(fitted.sample.n_obs)
        grain = np.linalg.norm(solution.right * solution.rounding)
        self.floor = float(_ROUNDING_MARGIN * (grain + EPS * np.linalg.norm(spread)))
        self.distance = float(np.linalg.norm(self.start - self.goal))
        self.target = max(tol * (self.distance + np.linalg.norm(spread) * EPS), 10 * self.floor)

    @cached_property
    def constants(self) -> Convergence:
        return self.result.convergence()

    @cached_property
    def scale(self) -> np.ndarray:
        """The parameters' scales at the start, as a fit gives them to a first-order solver."""
        return scales_at(assess(self.system, self.start))

    def require_distance(self) -> None:
        if self.distance <= self.target:
            raise InputError("init is the estimate already. Start the solvers further away.")

    def errors(self, thetas: np.ndarray) -> np.ndarray:
        return np.linalg.norm(thetas - self.goal, axis=-1)

    def descend(
        self, method: Method, memory: PyTree, start: np.ndarray, max_steps: int
    ) -> Iterator[Progress]:
        gauge = self.inverse * 2 * np.sqrt(len(self.goal)) / self.target
        steps = min(max_steps, self.max_steps) + 1
        state = State.at(start, memory, steps)
        return (run for _, run in bursts(self.system, method, state, gauge))

    def until_arrival(self, errors: np.ndarray) -> int:
        """How many iterates there are, up to the first that is within the target."""
        arrived = errors <= self.target
        return int(arrived.argmax()) + 1 if arrived.any() else len(errors)

    def status(self, errors: np.ndarray, values: np.ndarray, stop: int, limit: float) -> str:
        """`limit` is the predicted rate, if there is one. Above 1, the estimate repels."""
        if errors[-1] <= self.target:
            return "converged"
        if stop in (Stop.CONVERGED, Stop.FLAT):
            return "converged" if errors[-1] <= _STOPPING_TOLERANCE * self.distance else "elsewhere"
        has_diverged = stop == Stop.NOT_FINITE or values[-1] > values[0] or limit > 1
        return "diverged" if has_diverged else "unfinished"

    def rate_and_order(self, errors: np.ndarray) -> tuple[float, float]:
        """From the later half of a path: the slopes of log error on time, and on the one before."""
        logs = np.log(errors[(errors > self.floor) & np.isfinite(errors)])
        logs = logs[-max(len(logs) // 2, 4) :]
        if len(logs) < 2:
            return (float(errors[1] / errors[0]) if len(errors) > 1 else np.nan), np.nan
        rate = float(np.exp(slope_weights(np.arange(len(logs))) @ logs))
        is_falling = len(logs) > 2 and logs[-1] < logs[0] - _LEAST_FALL
        return rate, float(slope_weights(logs[:-1]) @ logs[1:]) if is_falling else np.nan
