"""The equations that a solver sees: the free parameters only, within their bounds."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, TypeVar

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.kernels import FirstOrder, SecondOrder
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.source import RowSource
from mest_jax.engine.structure import dispatch, group_effects
from mest_jax.engine.tile import Kernel, Sums
from mest_jax.engine.tracing.program import Program
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers.linalg import EPS, namespace
from mest_jax.solvers.loop import Progress, Trace
from mest_jax.types import Array

# A bound is kept this share of the start's distance away, or at least one rounding error.
_MARGIN = 1e-20
# A spread that is this share of the one at a smaller start is an accident of the start.
_VANISHED = 1e-12
# In rows times parameters squared.
_CHEAP_HESSIAN = 2e6
_REMEMBERED_POINTS = 32

Box: TypeAlias = tuple[Array, Array]
_Evaluation = TypeVar("_Evaluation", FirstOrder, SecondOrder)


class Form:
    """How a system's values and derivatives follow from its rows, over all parameters.

    By default they are the sums of kernels; `second_order` gives the last.

    Attributes:
        is_objective: True if it makes an objective of whatever the function returns.
    """

    is_objective = False

    def __init__(self, second_order: Kernel = kernels.second_order) -> None:
        self._second_order = second_order

    def first_order(self, source: RowSource, theta: Array) -> FirstOrder:
        return _sum(source, kernels.first_order, theta)

    def score(self, source: RowSource, theta: Array) -> Array:
        return _sum(source, kernels.score, theta)

    def second_order(
        self, source: RowSource, theta: Array, left: Array, right: Array
    ) -> SecondOrder:
        return _sum(source, self._second_order, theta, left, right)


AS_WRITTEN = Form()


def _sum(source: RowSource, kernel: Kernel, theta: Array, *args: Value) -> Sums:
    return (source.sum if theta.ndim == 1 else source.sum_batch)(kernel, theta, *args)


@dataclass(frozen=True)
class System:
    """Rows, and which parameters and equations are in play.

    Methods take and return arrays over the free parameters. With a leading axis, they evaluate
    a batch, whose members may have their own `base`, bounds and rows.

    Attributes:
        base: All parameters; it supplies the values of those that are not free.
        free: The positions of the parameters to solve for.
        equations: The positions of as many equations.
        lower, upper: Bounds on all parameters, a hair inside those that the caller gave,
            where a function such as `x * log(w)` is still defined.
    """

    source: RowSource
    base: np.ndarray
    free: np.ndarray
    equations: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    form: Form = AS_WRITTEN

    @staticmethod
    def of(rows: RowSource, parameters: Parameters) -> "System":
        def margin(bound: np.ndarray) -> np.ndarray:
            gap = np.maximum(EPS * np.abs(bound), _MARGIN * np.abs(parameters.start - bound))
            return np.where(np.isfinite(bound), gap, 0.0)

        free = np.flatnonzero(parameters.free)
        lower, upper = parameters.lower, parameters.upper
        return System(
            rows, parameters.start, free, free, lower + margin(lower), upper - margin(upper)
        )

    @property
    def rows(self) -> Rows:
        """The source, for the routes that need a sample's own rows."""
        assert isinstance(self.source, Rows)
        return self.source

    @property
    def program(self) -> Program:
        return self.source.program

    @property
    def is_objective(self) -> bool:
        return self.form.is_objective or self.program.is_objective

    @property
    def is_sparse(self) -> bool:
        """Whether a Hessian costs little more than a gradient, however many the parameters."""
        return group_effects.is_sparse(self.program)

    @property
    def start(self) -> Array:
        return self.base[self.free]

    @property
    def is_free(self) -> Array:
        return np.isin(np.arange(len(self.base)), self.free)

    def on(self, source: RowSource) -> "System":
        return replace(self, source=source)

    def in_forward_mode(self) -> "System":
        return self.on(self.source.in_forward_mode())

    @cached_property
    def bounds(self) -> Box | None:
        lower, upper = self.lower[..., self.free], self.upper[..., self.free]
        return (lower, upper) if np.isfinite(lower).any() or np.isfinite(upper).any() else None

    def clip(self, theta: np.ndarray) -> np.ndarray:
        return theta if self.bounds is None else np.clip(theta, *self.bounds)

    def holding(self, held: Array, at: Array, dropped: Array | None = None) -> "System":
        """The system in which the parameters `held` keep their values in the full vector `at`."""
        equations = np.setdiff1d(self.equations, held if dropped is None else dropped)
        return replace(self, base=at, free=np.setdiff1d(self.free, held), equations=equations)

    def full(self, theta: Array) -> np.ndarray:
        """All parameters, given the free ones."""
        theta = theta if self.source.is_traced else np.asarray(theta)
        if self._is_all_free:
            return theta
        result = np.broadcast_to(self.base, (*theta.shape[:-1], self.base.shape[-1])).copy()
        result[..., self.free] = theta
        return result

    def frame(self, left: Array, right: Array) -> tuple[Array, Array]:
        """A frame over all parameters and equations, given one over the free ones."""
        if self._is_all_free:
            return left, right
        wide, tall = np.zeros((2, *left.shape[:-1], self.base.shape[-1]))
        wide[..., self.equations] = left
        tall[..., self.free] = np.swapaxes(np.asarray(right), -1, -2)
        return wide, np.swapaxes(tall, -1, -2)

    def sum(self, kernel: Kernel, theta: Array, *args: Value) -> Sums:
        return _sum(self.source, kernel, self.full(theta), *args)

    def visited(self, like: Array) -> deque[tuple[Array, Array]]:
        """The last points that were evaluated, with their scores; or the last batches."""
        return self._visited[like.ndim - 1]

    def note(self, theta: Array, score: Array) -> None:
        if not self.source.is_traced:
            self.visited(theta).append((np.asarray(theta), score))

    @property
    def n_obs(self) -> float:
        return self.source.n_obs

    @property
    def has_cheap_hessian(self) -> bool:
        """Whether `second_order` costs less than compiling a leaner kernel would."""
        is_small = self.source.n_rows * len(self.free) ** 2 < _CHEAP_HESSIAN
        return is_small and self.form is AS_WRITTEN and not self.source.is_traced

    def checks_with_hessian(self, theta: Array) -> bool:
        """Whether checks reuse `second_order`. Few batches need any, and should not compile."""
        return self.has_cheap_hessian or theta.ndim > 1

    def first_order(self, theta: Array) -> FirstOrder:
        result = self.form.first_order(self.source, self.full(theta))
        return self._noted(theta, result._replace(score=result.score[..., self.equations]))

    def first_order_near(self, theta: Array) -> FirstOrder | SecondOrder:
        """`first_order`, for the few evaluations that check a solution."""
        evaluate = self.plain_second_order if self.checks_with_hessian(theta) else self.first_order
        return evaluate(theta)

    def score(self, theta: Array) -> Array:
        """The mean of psi."""
        if self.has_cheap_hessian:
            return self.plain_second_order(theta).score
        score = self.form.score(self.source, self.full(theta))[..., self.equations]
        self.note(theta, score)
        return score

    def plain_second_order(self, theta: Array) -> SecondOrder:
        """`second_order` in the parameters' own units."""
        identity = np.zeros((*theta.shape, 1)) + np.eye(theta.shape[-1])
        return self.second_order(theta, identity, identity)

    def second_order(self, theta: Array, left: Array, right: Array) -> SecondOrder:
        raw = self.structured(theta, right)
        if result := raw and dispatch.carried(raw, left, right):
            return result
        result = self.form.second_order(self.source, self.full(theta), *self.frame(left, right))
        return self._noted(theta, self._of_free(result))

    def structured(
        self, theta: Array, right: Array, inverse: Array | None = None
    ) -> SecondOrder | None:
        """`second_order` without a frame, if that is cheaper and, judging by `right`, accurate."""
        if theta.ndim > 1 or self.source.is_traced or self.form is not AS_WRITTEN:
            return None
        if not (self.is_sparse or dispatch.is_wide(self.program)):
            return None
        inverse = namespace(right).linalg.inv(right) if inverse is None else inverse
        if not dispatch.inflation(right, inverse) <= dispatch.MAX_CANCELLATION:
            return None
        raw = dispatch.second_order(self.rows, self.full(theta))
        if raw is None:
            return None
        self.note(theta, raw.score[self.equations])
        if self._is_all_free:
            return raw
        block = np.ix_(self.free, self.free)
        return self._of_free(raw._replace(jacobian=raw.jacobian[block], meat=raw.meat[block]))

    def merit(self, here: FirstOrder | SecondOrder) -> Array:
        """The objective; for equations, their sum of squares on a fixed scale."""
        if self.is_objective:
            return here.value
        return np.sum(here.score**2 / self._typical_spread, axis=-1)

    def merit_at(self, theta: Array) -> Array:
        return self.merit(self.first_order(theta))

    def trace(self, progress: Progress) -> Trace:
        """The path of a single solve."""
        values = progress.value if self.is_objective else progress.value * np.nan
        return Trace.join([Trace(self.full(progress.theta), values, progress.gradient_norm)])

    def trace_through(self, points: Sequence[np.ndarray]) -> Trace:
        """The path through `points`, each of which is evaluated now."""
        values, _, scores = map(np.array, zip(*map(self.first_order, points), strict=True))
        stops = np.zeros(len(points), int)
        return self.trace(Progress(np.array(points), values, np.linalg.norm(scores, axis=1), stops))

    def _noted(self, theta: Array, result: _Evaluation) -> _Evaluation:
        self.note(theta, result.score)
        return result

    def _of_free(self, derivatives: SecondOrder) -> SecondOrder:
        if self._is_all_free:
            return derivatives
        score, spread, kept = derivatives.score, derivatives.spread, self.equations
        return derivatives._replace(score=score[..., kept], spread=spread[..., kept])

    @cached_property
    def _visited(self) -> list[deque[tuple[Array, Array]]]:
        return [deque(maxlen=_REMEMBERED_POINTS) for _ in ("points", "batches")]

    @cached_property
    def _typical_spread(self) -> np.ndarray:
        spreads = [self.plain_second_order(self.start / k).spread for k in (1, 1000)]
        spread = np.nan_to_num(spreads, posinf=0.0)
        spread = np.where(spread[0] > _VANISHED * spread[1], spread[0], spread[1])
        return np.where(spread > 0, spread, 1.0)

    @property
    def _is_all_free(self) -> bool:
        return len(self.free) == self.base.shape[-1]
