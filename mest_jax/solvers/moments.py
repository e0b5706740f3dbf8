"""GMM's criterion and its first-order conditions, as algebra on the sums of the moments.

The sums do not depend on the weight matrix, so one pass serves every use of a point.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mest_jax.engine import compose, faults, kernels, unframed
from mest_jax.engine.kernels import Local, Slope
from mest_jax.engine.moments import Sums
from mest_jax.engine.passes import Kernel
from mest_jax.engine.rows import Rows
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers import agreement
from mest_jax.solvers.attempt import inspect
from mest_jax.solvers.solution import Solution, locate
from mest_jax.solvers.solve import solve
from mest_jax.solvers.system import System


@dataclass(frozen=True)
class Criterion(System):
    """`|root @ gbar|^2 / 2` as an objective, with the Gauss-Newton Hessian.

    Attributes:
        sums_at, root_at: The moments' sums and the root of W, at all parameters.
        variance: If W moves with them, the estimator of W^-1 for values with rows on the last axis.
    """

    sums_at: Any = None
    root_at: Any = None
    variance: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def is_objective(self) -> bool:
        return True

    def sum(self, kernel: Kernel, theta: Any, *frame: Any) -> Any:
        theta = self.full(theta)
        sums, root = self.sums_at(theta), self.root_at(theta)
        residual, slopes = root @ sums.mean, root @ sums.jacobian
        value, score = residual @ residual / 2, slopes.T @ residual
        if self.variance is not None:
            combined = self.rows.by_column(kernels.row_combination, theta, residual @ root)
            score = score - self.variance(combined)[0, 1:]
        slope = Slope(value, value, score)
        if not frame:
            return slope if kernel is kernels.slope else score
        slopes = slopes @ frame[1]
        left = slopes.T @ root
        return Local(*slope, slopes.T @ slopes, left @ sums.meat @ left.T, 0 * score)


@dataclass(frozen=True)
class _AtMinimum(System):
    """The conditions of `compose.with_multipliers`, valid only beside the point `base`."""

    moments: Any = None
    root: Any = None
    sums: Any = None

    def local(self, theta: Any, left: Any, right: Any) -> Local:
        (left, right), sums = self.frame(left, right), self.sums
        meat, weighted = sums.meat_about(sums.mean), left[:, -len(self.root) :] @ self.root
        spread = np.vecdot(self.root @ meat, self.root) / sums.total_weight
        spread = np.r_[np.zeros(self.moments.program.size), spread][self.equations]
        zero = np.float64(0)
        jacobian = left @ self._jacobian @ right
        return Local(zero, zero, 0 * spread, jacobian, weighted @ meat @ weighted.T, spread)

    def slope_near(self, theta: Any) -> Slope:
        return Slope(0.0, 0.0, self.score(theta))

    def score(self, theta: Any) -> np.ndarray:
        point, size = self.full(theta), self.moments.program.size
        change = self.moments.sum(kernels.score, point[:size]) - self.sums.mean
        score = self._jacobian[:, size:] @ point[size:] + np.r_[np.zeros(size), self.root @ change]
        return score[self.equations]

    @property
    def _jacobian(self) -> np.ndarray:
        slopes = self.root @ self.sums.jacobian
        corner = np.zeros((slopes.shape[1],) * 2)
        return np.block([[corner, slopes.T], [slopes, -np.eye(len(slopes))]])


def restated(rows: Rows, extended: Parameters, root: np.ndarray, sums: Sums) -> Solution:
    """The minimum, at which `extended` starts, as a solution of its first-order conditions."""
    program = rows.program.derived(compose.with_multipliers)
    system = System.of(rows.under(program, [*rows.consts, root, sums.mean]), extended)
    if not rows.program.unproved:
        beside = _AtMinimum(**system.parts, moments=rows, root=root, sums=sums)
        found = inspect(beside, extended.start[system.free])
        is_plain = found.regular and _keeps_its_digits(beside, found.diagonal)
        if is_plain and (rows.program.is_polynomial or agreement.is_straight(found)):
            faults.check_indexing(rows, extended.start[: rows.program.size])
            return locate(replace(found, system=system), extended, found.estimate)
    return solve(system.rows, extended, is_loss=False)


def _keeps_its_digits(beside: _AtMinimum, diagonal: Any) -> bool:
    """Whether sums taken without a frame are accurate in this one."""
    left = beside.frame(diagonal.left, diagonal.right)[0][:, -len(beside.root) :] @ beside.root
    cancellation = left**2 @ beside.sums.meat.diagonal() / diagonal.meat.diagonal().max()
    inflation = unframed.inflation(diagonal.right, diagonal.right_inverse)
    return bool(np.append(cancellation, inflation).max() <= unframed.MAX_CANCELLATION)
