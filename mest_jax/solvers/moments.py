"""GMM's criterion and its first-order conditions, as algebra on the sums of the moments.

The sums do not depend on the weight matrix, so one pass serves every use of a point.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mest_jax.engine import compose, faults, kernels, unframed
from mest_jax.engine.kernels import Local, Slope
from mest_jax.engine.moments import MomentSums
from mest_jax.engine.rows import Rows
from mest_jax.engine.settings import Route
from mest_jax.engine.source import RowSource
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers import agreement, newton
from mest_jax.solvers.attempt import Attempt
from mest_jax.solvers.solution import Solution, locate
from mest_jax.solvers.solve import solve
from mest_jax.solvers.system import Form, System
from mest_jax.solvers.verify import verify
from mest_jax.types import Array


@dataclass(frozen=True)
class Criterion(Form):
    """`|root @ gbar|^2 / 2` as an objective, with the Gauss-Newton Hessian.

    Attributes:
        sums_at, root_at: The moments' sums and the root of W, at all parameters.
        variance: If W moves with them, the estimator of W^-1 for values with rows on the last axis.
    """

    rows: Rows
    sums_at: Callable[[Array], MomentSums]
    root_at: Callable[[Array], Array]
    variance: Callable[[Array], Array] | None = None

    is_objective = True

    def slope(self, source: RowSource, theta: Array) -> Slope:
        return Slope(*self.local(source, theta, theta[:0], np.zeros((len(theta), 0)))[:3])

    def score(self, source: RowSource, theta: Array) -> Array:
        return self.slope(source, theta).score

    def local(self, source: RowSource, theta: Array, left: Array, right: Array) -> Local:
        sums, root = self.sums_at(theta), self.root_at(theta)
        residual, slopes = root @ sums.mean, root @ sums.jacobian
        value, score = residual @ residual / 2, slopes.T @ residual
        if self.variance is not None:
            combined = self.rows.by_column(kernels.row_combination, theta, residual @ root)
            score = score - self.variance(combined)[0, 1:]
        slopes = slopes @ right
        left = slopes.T @ root
        return Local(value, value, score, slopes.T @ slopes, left @ sums.meat @ left.T, 0 * score)


@dataclass(frozen=True)
class _AtMinimum(Form):
    """The conditions of `compose.with_multipliers`, valid only beside the point of the `sums`."""

    moments: Rows
    root: Array
    sums: MomentSums

    def local(self, source: RowSource, theta: Array, left: Array, right: Array) -> Local:
        meat, weighted = (
            self.sums.meat_about(self.sums.mean),
            left[:, -len(self.root) :] @ self.root,
        )
        spread = np.vecdot(self.root @ meat, self.root) / self.sums.total_weight
        spread, zero = np.r_[np.zeros(self.moments.program.size), spread], np.zeros(())
        return Local(
            zero,
            zero,
            0 * spread,
            left @ self._jacobian @ right,
            weighted @ meat @ weighted.T,
            spread,
        )

    def slope(self, source: RowSource, theta: Array) -> Slope:
        return Slope(np.zeros(()), np.zeros(()), self.score(source, theta))

    def score(self, source: RowSource, theta: Array) -> Array:
        size = self.moments.program.size
        change = self.moments.sum(kernels.score, theta[:size]) - self.sums.mean
        return self._jacobian[:, size:] @ theta[size:] + np.r_[np.zeros(size), self.root @ change]

    @property
    def _jacobian(self) -> Array:
        slopes = self.root @ self.sums.jacobian
        corner = np.zeros((slopes.shape[1],) * 2)
        return np.block([[corner, slopes.T], [slopes, -np.eye(len(slopes))]])


def restated(rows: Rows, extended: Parameters, root: Array, sums: MomentSums) -> Solution:
    """The minimum, at which `extended` starts, as a solution of its first-order conditions."""
    program = rows.program.derived(compose.with_multipliers)
    system = System.of(rows.under(program, [*rows.consts, root, sums.mean]), extended)
    if Route.GMM_SUMS.is_enabled and not rows.program.unproved:
        beside = replace(system, form=_AtMinimum(rows, root, sums))
        found = verify(newton.evaluate(beside, extended.start[system.free]))
        is_plain = found.regular and _keeps_its_digits(found, root, sums)
        if is_plain and (rows.program.is_polynomial or agreement.is_straight(found)):
            faults.check_indexing(rows, extended.start[: rows.program.size])
            return locate(
                replace(found, system=system, route=(Route.GMM_SUMS,)), extended, found.estimate
            )
    return solve(system.rows, extended, is_loss=False)


def _keeps_its_digits(found: Attempt, root: Array, sums: MomentSums) -> bool:
    """Whether sums taken without a frame are accurate in this one."""
    diagonal = found.diagonal
    left = found.system.frame(diagonal.left, diagonal.right)[0][:, -len(root) :] @ root
    cancellation = left**2 @ sums.meat.diagonal() / diagonal.meat.diagonal().max()
    inflation = unframed.inflation(diagonal.right, diagonal.right_inverse)
    return bool(np.append(cancellation, inflation).max() <= unframed.MAX_CANCELLATION)
