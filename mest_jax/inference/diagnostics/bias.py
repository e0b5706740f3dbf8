"""First-order bias and its removal, from the sample's own derivatives (Kosmidis and Lunardon).

In a frame where the mean Jacobian is the identity, let s_g and M_g be a unit's shares of the
mean score and Jacobian, and T the score's second derivative. The bias is

    sum_g M_g s_g - T[sum_g s_g s_g'] / 2.

T enters only through p directional derivatives, so no p-by-p-by-p array is formed.
"""

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.tile import outer_sum
from mest_jax.errors import EstimationError, InputError
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.covariances.leverage import cluster_shares
from mest_jax.inference.fitted import Fitted
from mest_jax.solvers.gap import gauge, standard_errors
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods import broyden

_MAX_STEPS = 200
# The tolerance is in standard errors, each of which counts as at least that share of its parameter.
_TOLERANCE, _LEAST_RELATIVE_ERROR = 1e-9, 1e-6
_REACH = 10  # In standard errors: a root further away is not the estimate's own.


def first_order(fitted: Fitted, covariance: Covariance) -> np.ndarray:
    """The bias of all parameters."""
    fitted.require_regular("The bias")
    if fitted.sample.is_complex or covariance.is_serial:
        raise InputError(
            "The bias is defined for independent rows or one-way clusters, without strata, "
            "fpc or replicate weights."
        )
    return fitted.solution.right @ _score_and_bias(fitted, fitted.theta)[1]


def implicit_shift(fitted: Fitted, covariance: Covariance) -> np.ndarray:
    """The move to the root of `mean psi + J bias`, with the bias taken at that root."""
    solution, system = fitted.solution, fitted.solution.system
    theta = fitted.theta - first_order(fitted, covariance)
    size = len(solution.left)
    sizes = gauge(solution.right, solution.meat, _LEAST_RELATIVE_ERROR * np.abs(theta))
    # Unlike a replicate, this has no safer solver to give way to, so it may take its time.
    chart = broyden.Chart(
        theta, np.eye(size), solution.right, sizes, system.lower, system.upper, np.inf
    )

    def adjusted(theta: np.ndarray) -> np.ndarray:
        return np.add(*_score_and_bias(fitted, theta))

    state = broyden.run(adjusted, broyden.at_origin(chart), chart, _TOLERANCE, 0.5, _MAX_STEPS)
    shift = np.asarray(state.theta) - fitted.theta
    is_near = np.abs(shift) <= _REACH * standard_errors(solution.right, solution.meat)
    if state.stop != Stop.CONVERGED or not is_near.all():
        message = 'The adjusted equations have no root near the estimate. Use method="explicit".'
        raise EstimationError(message, np.asarray(state.theta))
    return shift


def _score_and_bias(fitted: Fitted, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both at `theta`, as steps along the solution's frame."""
    rows, right = fitted.rows, fitted.solution.right
    score, jacobian = rows.sum(kernels.score_and_jacobian, theta, fitted.solution.left, right)
    if not np.isfinite(jacobian).all():
        return score * np.nan, score * np.nan
    left = np.linalg.solve(jacobian, fitted.solution.left)
    if fitted.sample.clusters is None:
        products, meat = rows.sum(kernels.score_products, theta, left, right)
    else:
        totals = rows.unit_sums(kernels.row_projected_scores, theta, left)
        products = np.matvec(cluster_shares(rows, theta, left, right), totals).sum(0)
        meat = outer_sum(totals.T)
    variances, axes = np.linalg.eigh(np.nan_to_num(meat))
    directions = (right @ axes * np.sqrt(np.abs(variances))).T
    bending = left @ rows.sum(kernels.score_bending, theta, directions)
    return np.linalg.solve(jacobian, score), products - bending / 2
