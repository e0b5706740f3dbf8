"""A solved problem with its rows, which can be refitted and differentiated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs import ranges
from mest_jax.engine.graphs.intervals import Interval, joined
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.structure import linear_predictors
from mest_jax.engine.tracing.program import Program
from mest_jax.errors import InputError
from mest_jax.inference.linearised import Lazy, Linearised
from mest_jax.inference.remarks import remarks
from mest_jax.problem.data import StoredColumns
from mest_jax.problem.model import Kind, Weighting, sign_of
from mest_jax.problem.origin import Origin
from mest_jax.problem.parameters import Layout, Parameters
from mest_jax.problem.sample import Sample
from mest_jax.runtime.blas import serial_if_small
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.gmm import Criterion
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.solution import Solution
from mest_jax.solvers.solve import solve
from mest_jax.types import PyTree

MAX_THIRD_DERIVATIVE_PARAMETERS = 400
_MAX_PARAMETERS_IN_ONE_PASS = 64


class FirstStep(NamedTuple):
    """GMM's first weight matrix `root' root`, and the minimum `theta` under it.

    Attributes:
        kind, start: What the matrix was made of, as in `Form.first`, and at which parameters.
    """

    kind: str
    start: np.ndarray
    root: np.ndarray
    theta: np.ndarray
    on_bound: np.ndarray


class Moments(NamedTuple):
    """What a GMM fit was, before it was restated as equations with multipliers.

    Attributes:
        root: `W = root' root`, in the last step.
        centre: The mean moments at the estimate.
        variance: The estimator of S behind W, for values with rows on the last axis.
        criterion: What the last step minimised.
    """

    rows: Rows
    parameters: Parameters
    weighting: Weighting
    first: FirstStep
    root: np.ndarray
    centre: np.ndarray
    variance: Callable[[np.ndarray], np.ndarray]
    criterion: Criterion
    trace: Trace

    @property
    def layout(self) -> Layout:
        return self.parameters.layout

    @property
    def method(self) -> str:
        return self.weighting.method


@dataclass(frozen=True)
class Fitted:
    """A solution with the problem that it solves.

    Attributes:
        n_auxiliary: How many of the last parameters are GMM's multipliers or means over rows.
        dtype: The precision that was asked for, for replicates.
        averaged: The function whose means over rows are the last parameters, if any are.
    """

    kind: Kind
    parameters: Parameters
    solution: Solution
    data: StoredColumns
    moments: Moments | None = None
    n_auxiliary: int = 0
    dtype: np.dtype | None = None
    averaged: Program | None = None
    origin: Origin = field(default_factory=Origin)

    @property
    def visible_layout(self) -> Layout:
        """The parameters that the user's function takes."""
        return self.parameters.layout if self.moments is None else self.moments.layout

    @property
    def rank(self) -> int:
        """How many of the user's parameters were estimated."""
        return len(self.solution.meat) - self.n_auxiliary

    @property
    def moving(self) -> np.ndarray:
        """Which of the user's parameters are neither fixed nor held, on a bound or a flat set."""
        return np.asarray(self.solution.right[: self.visible_layout.size].any(1))

    @property
    def linearised(self) -> Linearised:
        solution, parameters, gmm = self.solution, self.parameters, self.moments
        return Linearised(
            self.kind,
            parameters.layout,
            self.visible_layout,
            self.rank,
            None if gmm is None else gmm.method,
            gmm is not None and self.n_auxiliary == len(gmm.centre),
            self.sample.facts,
            *(parameters.lower, parameters.upper, parameters.free),
            *(solution.estimate, solution.right, solution.meat, solution.rounding),
            *(solution.on_bound, solution.unidentified, solution.not_normal),
            *(solution.flat_set, solution.cause, solution.nonsmooth is not None),
            *(self.objective, solution.optima, tuple(map(str, solution.candidate.route))),
            *(Lazy(self._kept), Lazy(self._range), Lazy(self._trace)),
            Lazy(lambda: remarks(self._of_user(self.rows_as_written), solution.nonsmooth)),
        )

    def refit(self, parameters: Parameters, rows: Rows | None = None) -> "Fitted":
        rows = rows or self.rows_as_written
        with serial_if_small(parameters.layout.size):
            solution = solve(rows, parameters, self.kind == "loss")
        count = self.n_auxiliary + parameters.layout.size - self.parameters.layout.size
        return replace(self, parameters=parameters, solution=solution, n_auxiliary=count)

    def on(self, device: jax.Device) -> "Fitted":
        """The same fit, ready to solve replicates on another device."""

        def moved(candidate: Candidate) -> Candidate:
            system = candidate.system
            return replace(candidate, system=system.on(system.rows.on(device)))

        solution = replace(self.solution, candidate=moved(self.solution.candidate))
        if (nonsmooth := solution.nonsmooth) is not None:
            exact, curved = nonsmooth.exact.on(device), moved(nonsmooth.curved)
            smoothing = nonsmooth.smoothing and replace(nonsmooth.smoothing, exact=exact)
            nonsmooth = nonsmooth._replace(exact=exact, smoothing=smoothing, curved=curved)
            solution = replace(solution, nonsmooth=nonsmooth)
        return replace(self, solution=solution)

    def require_regular(self, what: str) -> None:
        if self.moments is not None:
            raise InputError(f"{what} is not available for GMM.")
        if not self.solution.is_regular:
            raise InputError(f'{what} needs a fit whose status is "regular".')

    @property
    def rows(self) -> Rows:
        return self.solution.system.rows

    @property
    def rows_as_written(self) -> Rows:
        nonsmooth = self.solution.nonsmooth
        return self.rows if nonsmooth is None else nonsmooth.exact

    @property
    def curved(self) -> Candidate:
        """The evaluation that gave the bread, on rows smoothed to stand for their expectation."""
        nonsmooth = self.solution.nonsmooth
        return self.solution.candidate if nonsmooth is None else nonsmooth.curved

    @property
    def curved_rows(self) -> Rows:
        return self.curved.system.rows

    @property
    def sample(self) -> Sample:
        return self.rows.sample

    @property
    def theta(self) -> np.ndarray:
        """The estimate, but a hair inside any bound, where the function is still defined."""
        candidate = self.solution.candidate
        return candidate.system.full(candidate.estimate)

    @property
    def objective(self) -> float:
        if self.moments is not None:
            return float(np.sum((self.moments.root @ self.moments.centre) ** 2))
        if self.kind == "equations":
            return np.nan
        return sign_of(self.kind) * self.solution.value

    def scores(self, at: PyTree | None) -> np.ndarray:
        rows = self._of_user(self.rows if at is None else self.rows_as_written)
        return sign_of(self.kind) * rows.map(kernels.row_scores, self._point(at))

    def hessian(self, at: PyTree | None) -> np.ndarray:
        rows, frame = self._of_user(self.curved_rows), self._identities()
        _, matrix = rows.sum(kernels.score_and_jacobian, self._point(at), *frame)
        return matrix.copy() if self.kind == "equations" else sign_of(self.kind) * symmetric(matrix)

    def third_derivatives(self, at: PyTree | None) -> np.ndarray:
        size = self.visible_layout.size
        if size > MAX_THIRD_DERIVATIVE_PARAMETERS:
            raise InputError(
                f"Dense third derivatives of {size:,} parameters would take "
                f"{8 * size**3 / 1e9:,.1f} GB; the limit is {MAX_THIRD_DERIVATIVE_PARAMETERS} "
                "parameters. diagnose() measures their size without forming them."
            )
        rows, theta = self._of_user(self.curved_rows), self._point(at)
        left, right = self._identities()
        result = np.empty((len(left), size, size))
        for k, change in enumerate(jacobian_derivatives(rows, theta, left, right, right)):
            result[:, :, k] = change
        result *= sign_of(self.kind)
        return result

    def projected_scores(self, left: np.ndarray) -> np.ndarray:
        """`left @ psi` at the estimate, with rows on the last axis."""
        return self.rows.by_column(kernels.row_projected_scores, self.theta, left)

    def influence(self, right: np.ndarray) -> np.ndarray:
        """Each row's `-right @ left @ psi`, times its sampling weight."""
        values, weights = self.projected_scores(-right @ self.solution.left), self.sample.weights
        return (values if weights is None else values * weights).T

    def _kept(self) -> np.ndarray | None:
        sample = self.sample.members or self.sample
        if not sample.n_left_out:
            return np.zeros(0, np.uint8)
        return np.packbits(np.bincount(sample.positions))

    def _range(self) -> Interval:
        """The bounds. A mean over rows lies in the range of what is averaged, whatever the data."""
        bounds = Interval.between(self.parameters.lower, self.parameters.upper)
        if (values := self.averaged) is None:
            return bounds
        consts = self.rows_as_written.consts
        inputs = [*consts[len(consts) - values.n_consts :], bounds.at(slice(values.size))]
        means = ranges.range_of(values.graph, [*inputs, *map(ranges.unknown, values.row_shapes)])
        means = means._replace(skips_zero=np.zeros(values.outputs, bool))
        return joined(bounds.at(slice(-values.outputs)), means)

    def _trace(self) -> Trace:
        if self.moments is not None:
            return self.moments.trace.as_written(2.0)
        return self.solution.trace.as_written(sign_of(self.kind))

    def _point(self, at: PyTree | None) -> np.ndarray:
        layout = self.visible_layout
        return self.theta[: layout.size] if at is None else layout.flatten(at, "at")

    def _of_user(self, rows: Rows) -> Rows:
        return rows if self.moments is None else self.moments.rows

    def _identities(self) -> tuple[np.ndarray, np.ndarray]:
        size = self.visible_layout.size
        return np.eye(size if self.moments is None else len(self.moments.centre)), np.eye(size)


def jacobian_derivatives(
    rows: Rows, theta: np.ndarray, left: np.ndarray, right: np.ndarray, directions: np.ndarray
) -> Iterator[np.ndarray]:
    """Along each row of `directions`: in one pass, unless the matrices are large."""
    for some in np.split(
        directions, 1 if len(theta) <= _MAX_PARAMETERS_IN_ONE_PASS else len(directions)
    ):
        yield from rows.sum(linear_predictors.jacobian_derivatives, theta, left, right, some)


def symmetric(matrix: np.ndarray) -> np.ndarray:
    return (matrix + matrix.T) / 2
