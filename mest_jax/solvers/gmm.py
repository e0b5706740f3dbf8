"""GMM's criterion and its first-order conditions, as algebra on the sums of the moments.

The sums do not depend on the weight matrix, so one pass serves every use of a point.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.kernels import FirstOrder, SecondOrder
from mest_jax.engine.rows import checks
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.source import RowSource
from mest_jax.engine.structure import dispatch
from mest_jax.engine.structure.moment_sums import MomentSums
from mest_jax.engine.tracing import compose
from mest_jax.problem.parameters import Parameters
from mest_jax.runtime.settings import Route
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.methods import newton
from mest_jax.solvers.slope import agreement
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

    def first_order(self, source: RowSource, theta: Array) -> FirstOrder:
        no_frame = np.zeros((len(theta), 0))
        return FirstOrder(*self.second_order(source, theta, no_frame.T, no_frame)[:3])

    def score(self, source: RowSource, theta: Array) -> Array:
        return self.first_order(source, theta).score

    def second_order(
        self, source: RowSource, theta: Array, left: Array, right: Array
    ) -> SecondOrder:
        sums, root = self.sums_at(theta), self.root_at(theta)
        residual, slopes = root @ sums.mean, root @ sums.jacobian
        value, score = residual @ residual / 2, slopes.T @ residual
        if self.variance is not None:
            combined = self.rows.by_column(kernels.row_combination, theta, residual @ root)
            score = score - self.variance(combined)[0, 1:]
        slopes = slopes @ right
        left = slopes.T @ root
        return SecondOrder(
            value, value, score, slopes.T @ slopes, left @ sums.meat @ left.T, 0 * score
        )


@dataclass(frozen=True)
class _AtMinimum(Form):
    """The conditions of `compose.with_multipliers`, valid only beside the point of the `sums`."""

    moments: Rows
    root: Array
    sums: MomentSums

    def second_order(
        self, source: RowSource, theta: Array, left: Array, right: Array
    ) -> SecondOrder:
        meat = self.sums.meat_about(self.sums.mean)
        weighted = left[:, -len(self.root) :] @ self.root
        spread = np.vecdot(self.root @ meat, self.root) / self.sums.total_weight
        spread, zero = np.r_[np.zeros(self.moments.program.size), spread], np.zeros(())
        jacobian = left @ self._jacobian @ right
        return SecondOrder(zero, zero, 0 * spread, jacobian, weighted @ meat @ weighted.T, spread)

    def first_order(self, source: RowSource, theta: Array) -> FirstOrder:
        return FirstOrder(np.zeros(()), np.zeros(()), self.score(source, theta))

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
        is_plain = found.is_verified and _keeps_its_digits(found, root, sums)
        if is_plain and (rows.program.is_polynomial or agreement.is_straight(found)):
            checks.check_indexing(rows, extended.start[: rows.program.size])
            found = replace(found, system=system, route=(Route.GMM_SUMS,))
            return locate(found, extended, found.estimate)
    return solve(system.rows, extended, is_loss=False)


def _keeps_its_digits(found: Candidate, root: Array, sums: MomentSums) -> bool:
    """Whether sums taken without a frame are accurate in this one."""
    factors = found.factors
    left = found.system.frame(factors.left, factors.right)[0][:, -len(root) :] @ root
    cancellation = left**2 @ sums.meat.diagonal() / factors.meat.diagonal().max()
    inflation = dispatch.inflation(factors.right, factors.right_inverse)
    return bool(np.append(cancellation, inflation).max() <= dispatch.MAX_CANCELLATION)
