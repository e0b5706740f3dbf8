"""The equations that a solver sees: the free parameters only, within their bounds."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from mest_jax.engine import kernels, sparse, unframed
from mest_jax.engine.kernels import Local, Slope
from mest_jax.engine.passes import Kernel
from mest_jax.engine.rows import Rows
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers.arrays import namespace
from mest_jax.solvers.loop import Progress, Trace

EPS = float(np.finfo(np.float64).eps)
_CHEAP_HESSIAN = 2e6
_REMEMBERED_POINTS = 32


@dataclass(frozen=True)
class System:
    """Rows, and which parameters and equations are in play.

    Methods take and return arrays over the free parameters. With a leading axis, they evaluate
    a batch, whose members may have their own `base`, bounds and `counts`.

    Attributes:
        base: All parameters; it supplies the values of those that are not free.
        free: The positions of the parameters to solve for.
        equations: The positions of as many equations.
        lower, upper: Bounds on all parameters, a hair inside those that the caller gave,
            where a function such as `x * log(w)` is still defined.
    """

    rows: Rows
    base: np.ndarray
    free: np.ndarray
    equations: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    counts: Any = None
    second_order: Kernel = kernels.local

    @staticmethod
    def of(rows: Rows, parameters: Parameters) -> "System":
        def margin(bound: np.ndarray) -> np.ndarray:
            gap = np.maximum(EPS * np.abs(bound), 1e-20 * np.abs(parameters.start - bound))
            return np.where(np.isfinite(bound), gap, 0.0)

        free = np.flatnonzero(parameters.free)
        lower, upper = parameters.lower, parameters.upper
        return System(
            rows, parameters.start, free, free, lower + margin(lower), upper - margin(upper)
        )

    @property
    def parts(self) -> dict[str, Any]:
        """Its fields, from which to make a system of another kind."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def is_objective(self) -> bool:
        return self.rows.program.is_objective

    @property
    def is_sparse(self) -> bool:
        """Whether a Hessian costs little more than a gradient, however many the parameters."""
        return sparse.is_sparse(self.rows.program)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray] | None:
        lower, upper = self.lower[..., self.free], self.upper[..., self.free]
        return (lower, upper) if np.isfinite(lower).any() or np.isfinite(upper).any() else None

    def clip(self, theta: np.ndarray) -> np.ndarray:
        return theta if self.bounds is None else np.clip(theta, *self.bounds)

    def holding(self, held: np.ndarray, at: np.ndarray, dropped: Any = None) -> "System":
        """The system in which the parameters `held` keep their values in the full vector `at`."""
        return replace(
            self,
            base=at,
            free=np.setdiff1d(self.free, held),
            equations=np.setdiff1d(self.equations, held if dropped is None else dropped),
        )

    def full(self, theta: Any) -> np.ndarray:
        """All parameters, given the free ones."""
        theta = np.asarray(theta)
        if self._is_whole:
            return theta
        result = np.broadcast_to(self.base, (*theta.shape[:-1], self.base.shape[-1])).copy()
        result[..., self.free] = theta
        return result

    def frame(self, left: Any, right: Any) -> tuple[Any, Any]:
        """A frame over all parameters and equations, given one over the free ones."""
        if self._is_whole:
            return left, right
        wide, tall = np.zeros((2, *left.shape[:-1], self.base.shape[-1]))
        wide[..., self.equations] = left
        tall[..., self.free] = np.swapaxes(np.asarray(right), -1, -2)
        return wide, np.swapaxes(tall, -1, -2)

    def sum(self, kernel: Kernel, theta: Any, *args: Any) -> Any:
        if theta.ndim == 1:
            return self.rows.sum(kernel, self.full(theta), *args)
        return self.rows.sum_batch(kernel, self.counts, self.full(theta), *args)

    @cached_property
    def visited(self) -> deque[tuple[np.ndarray, np.ndarray]]:
        """The last points that were evaluated, with their scores."""
        return deque(maxlen=_REMEMBERED_POINTS)

    def note(self, theta: Any, score: Any) -> None:
        """Remember an evaluation. A batch on these same rows is of other points, or weights."""
        if theta.ndim == 1:
            self.visited.append((theta, score))

    @property
    def n_obs(self) -> float:
        return self.rows.sample.n_obs

    @property
    def has_cheap_hessian(self) -> bool:
        """Whether `local` costs less than compiling a leaner kernel would."""
        return self.rows.sample.n_rows * len(self.free) ** 2 < _CHEAP_HESSIAN

    @property
    def checks_with_hessian(self) -> bool:
        """Whether the few evaluations that check a solution should reuse `local`."""
        return self.has_cheap_hessian

    def slope(self, theta: Any) -> Slope:
        result = self.sum(kernels.slope, theta)
        return self._noted(theta, result._replace(score=result.score[..., self.equations]))

    def slope_near(self, theta: Any) -> Slope | Local:
        """`slope`. On little data, it reuses the code compiled for `local`."""
        if not self.checks_with_hessian:
            return self.slope(theta)
        identity = np.zeros((*theta.shape, 1)) + np.eye(theta.shape[-1])
        return self.local(theta, identity, identity)

    def score(self, theta: Any) -> np.ndarray:
        """The mean of psi, likewise."""
        if self.has_cheap_hessian:
            return self.slope_near(theta).score
        score = self.sum(kernels.score, theta)[..., self.equations]
        self.note(theta, score)
        return score

    def local(self, theta: Any, left: Any, right: Any) -> Local:
        raw = self.unframed(theta, right) if theta.ndim == 1 else None
        if result := raw and unframed.carried(raw, left, right):
            return result
        result = self._of_free(self.sum(self.second_order, theta, *self.frame(left, right)))
        return self._noted(theta, result)

    def unframed(self, theta: np.ndarray, right: np.ndarray, inverse: Any = None) -> Local | None:
        """`local` without a frame, if that is cheaper and the frame `right` says it is accurate."""
        is_cheaper = self.is_sparse or unframed.is_wide(self.rows.program)
        if not is_cheaper or self.second_order is not kernels.local:
            return None
        inverse = namespace(right).linalg.inv(right) if inverse is None else inverse
        if not unframed.inflation(right, inverse) <= unframed.MAX_CANCELLATION:
            return None
        raw = unframed.local(self.rows, self.full(theta))
        if raw is None:
            return None
        self.note(theta, raw.score[self.equations])
        if self._is_whole:
            return raw
        block = np.ix_(self.free, self.free)
        return self._of_free(raw._replace(jacobian=raw.jacobian[block], meat=raw.meat[block]))

    def badness(self, here: Slope | Local) -> Any:
        """The objective; for equations, their sum of squares on a fixed scale."""
        if self.is_objective:
            return here.value
        return np.sum(here.score**2 / self._typical_spread, axis=-1)

    def trace(self, progress: Progress) -> Trace:
        """The path of a single solve."""
        values = progress.value if self.is_objective else progress.value * np.nan
        return Trace.join([Trace(self.full(progress.theta), values, progress.gradient_norm)])

    def trace_through(self, points: Sequence[np.ndarray]) -> Trace:
        """The path through `points`, each of which is evaluated now."""
        values, _, scores = map(np.array, zip(*map(self.slope, points), strict=True))
        return self.trace(Progress(np.array(points), values, np.linalg.norm(scores, axis=1), None))

    def _noted(self, theta: Any, result: Any) -> Any:
        self.note(theta, result.score)
        return result

    def _of_free(self, local: Local) -> Local:
        if self._is_whole:
            return local
        return local._replace(
            score=local.score[..., self.equations], spread=local.spread[..., self.equations]
        )

    @cached_property
    def _typical_spread(self) -> np.ndarray:
        identity, start = np.eye(len(self.free)), self.base[self.free]
        spreads = [self.local(point, identity, identity).spread for point in (start, start / 1000)]
        spread = np.nan_to_num(spreads, posinf=0.0)
        spread = np.where(spread[0] > 1e-12 * spread[1], spread[0], spread[1])
        return np.where(spread > 0, spread, 1.0)

    @property
    def _is_whole(self) -> bool:
        return len(self.free) == self.base.shape[-1]
