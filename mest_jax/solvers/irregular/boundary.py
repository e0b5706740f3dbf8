"""Whether the objective can be believed next to a bound."""

from dataclasses import replace

import numpy as np

from mest_jax.problem.parameters import Parameters
from mest_jax.solvers.candidate import SUM_ROUNDING, Candidate
from mest_jax.solvers.irregular import messages
from mest_jax.solvers.methods import newton

# Distances from a bound, as shares of the start's distance from it.
_SHARES = 10.0 ** -np.arange(2, 21, 2)
_MAX_STEPS = 200
# A point within this share is next to the bound.
_NEAR = 1e-6


def backed_off(found: Candidate, parameters: Parameters) -> Candidate:
    """`found`; or, if it ended so near a bound that the objective is noise, a solve further in.

    Towards a finite limit the objective's changes die out. A formula such as
    `gammaln(y + 1 / alpha) - gammaln(1 / alpha)` makes them grow again as it loses its digits.

    Raises:
        EstimationError: If they never die out, so that the objective is unbounded.
    """
    system = found.system
    if system.bounds is None or not system.is_objective:
        return found
    theta = system.full(found.theta)
    is_low = theta - parameters.lower < parameters.upper - theta
    bound = np.where(is_low, parameters.lower, parameters.upper)
    inward = parameters.start - bound
    is_near = np.abs(theta - bound) <= _NEAR * np.abs(inward)
    is_near &= parameters.free & np.isfinite(bound)
    if not is_near.any() or (found.is_verified and not found.factors.pinned.any()):
        return found

    points = [np.where(is_near, bound + share * inward, theta) for share in _SHARES]
    gains = -np.diff([system.merit_at(system.clip(point[system.free])) for point in points])
    noise = SUM_ROUNDING * found.derivatives.size
    is_growing = ~(np.abs(gains[1:]) <= np.maximum(np.abs(gains[:-1]) / 2, noise))
    if (gains[2:5] > 0).all() and is_growing[2:4].all():
        limits = {j: float(bound[j]) for j in np.flatnonzero(is_near).tolist()}
        raise messages.unbounded(found, parameters.layout.names, limits)
    if not is_growing[1:].any():
        return found
    edge = points[1 + int(np.argmax(is_growing[1:]))]
    lower = np.where(is_near & (inward > 0), edge, system.lower)
    upper = np.where(is_near & (inward < 0), edge, system.upper)
    retry = newton.solve(replace(system, lower=lower, upper=upper), edge[system.free], _MAX_STEPS)
    return retry.after(found) if retry.is_verified else found
