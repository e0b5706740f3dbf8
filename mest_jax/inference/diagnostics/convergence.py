"""The constants that govern how fast an optimiser approaches the estimate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mest_jax.errors import InputError
from mest_jax.inference.diagnostics.derivative_bounds import Landscape
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.arguments import positive
from mest_jax.solvers.gap import standard_errors
from mest_jax.solvers.linalg import TINY

# The default step, as a share of gamma0, which the bound's step must stay below.
_STEP_SHARE = 0.99
# A function counts as quadratic if it is so this many standard errors away.
_FAR = 1e6
_GROWTH = 8
_MAX_SEARCHES = 24
_SLACK = 1.02


@dataclass(frozen=True, repr=False)
class Constants:
    """Of the mean objective f, in the Euclidean norm of the free parameters' own units.

    For equations f is half the squared norm of their mean. The region is the ball of radius
    `zeta1` around the estimate, within any bounds.

    Attributes:
        lambda_min, lambda_max: The Hessian's extreme eigenvalues at the estimate.
        phi3: The Hessian's Lipschitz constant: the third derivatives' largest norm in the region.
        phi3_at_estimate: Their operator norm at the estimate.
        h_max: The Hessian's largest norm in the region.
        start_distance: From the fit's start to the estimate.
        has_switches: Whether the Hessian may jump, so that `phi3` includes secant slopes.
    """

    lambda_min: float
    lambda_max: float
    phi3: float
    phi3_at_estimate: float
    h_max: float
    start_distance: float
    is_objective: bool
    has_switches: bool

    @property
    def exact(self) -> dict[str, bool]:
        """For each constant, whether it is exact. The others rest on a search for a supremum."""
        searched = ("phi3_at_estimate", "phi3", "h_max", "zeta1", "zeta0", "gamma0")
        return {"lambda_min": True, "lambda_max": True, **dict.fromkeys(searched, False)}

    @property
    def zeta1(self) -> float:
        """`lambda / (2 phi3)`: within this distance f is `lambda / 2`-strongly convex."""
        return self.lambda_min / (2 * self.phi3) if self.phi3 else math.inf

    @property
    def zeta0(self) -> float:
        """`lambda / (4 phi3)`: the bounds hold for a start within this distance."""
        return self.zeta1 / 2

    @property
    def gamma0(self) -> float:
        """`min(1 / (2 h_max), 4 / lambda)`: the bound on descent holds for steps up to this."""
        return min(1 / (2 * self.h_max), 4 / self.lambda_min)

    @property
    def default_step(self) -> float:
        return _STEP_SHARE * self.gamma0

    def rho(self, step: float | None = None) -> float:
        """`1 - step lambda / 4`: the bound on each descent step's factor on the squared error."""
        step = self._step(step)
        if step > self.gamma0:
            raise InputError(
                f"The bound holds for steps up to gamma0 = {self.gamma0:.4g}, not {step:.4g}. "
                "rate(step) gives the limiting rate of any step."
            )
        return 1 - step * self.lambda_min / 4

    def rate(self, step: float | None = None) -> float:
        """`max |1 - step eigenvalue|`: the factor on the error, not squared, in the limit.

        It is exact for a quadratic. Above 1, descent moves away from the estimate.
        """
        step = self._step(step)
        return max(abs(1 - step * self.lambda_min), abs(1 - step * self.lambda_max))

    def steps(
        self, tol: float = 1e-8, step: float | None = None, distance: float | None = None
    ) -> int:
        """The most steps that descent needs to bring the error from `distance` to `tol`.

        `distance` is by default the fit's start's, or `zeta0` if that is less.
        """
        self.rho(step)
        fall = -math.log1p(-self._step(step) * self.lambda_min / 4) / 2
        return math.ceil(self._log_gain(tol, distance) / fall)

    def expected_steps(
        self, tol: float = 1e-8, step: float | None = None, distance: float | None = None
    ) -> float:
        """The steps that descent takes at its limiting `rate`; infinite if it moves away."""
        rate, gain = self.rate(step), self._log_gain(tol, distance)
        return math.ceil(gain / -math.log(max(rate, TINY))) if rate < 1 else math.inf

    def newton_steps(self, tol: float = 1e-8, distance: float | None = None) -> int:
        """The most steps of Newton's method on f, by `next error <= phi3 / lambda * error^2`."""
        self._log_gain(tol, distance)
        error, count = self._distance(distance), 0
        while error > tol:
            error, count = self.phi3 / self.lambda_min * error * error, count + 1
        return count

    def _step(self, step: float | None) -> float:
        return self.default_step if step is None else positive(step, "step")

    def _distance(self, distance: float | None) -> float:
        if distance is None:
            return min(self.start_distance, self.zeta0)
        if positive(distance, "distance") > self.zeta0:
            raise InputError(
                f"The predictions hold within zeta0 = {self.zeta0:.4g}, not at {distance:.4g}."
            )
        return float(distance)

    def _log_gain(self, tol: float, distance: float | None) -> float:
        return math.log(max(self._distance(distance) / positive(tol, "tol"), 1.0))


def constants(fitted: Fitted) -> Constants:
    fitted.require_regular("The theory of convergence rates")
    solution, system = fitted.solution, fitted.solution.system
    free, is_objective = system.free, system.is_objective
    # From the frame, in which small eigenvalues keep their digits.
    inverse = solution.right[free] @ (np.eye(len(free)) if is_objective else solution.left[:, free])
    axes, roots, _ = np.linalg.svd(inverse)
    lambda_min = 1 / roots[0] ** 2
    lambda_max = np.linalg.norm(np.linalg.inv(inverse), 2) ** 2

    system = system.on(system.rows.in_one_chunk())
    landscape = Landscape(system, fitted.theta[free], axes.T)
    has_switches = bool(system.rows.program.switches.count)

    def lipschitz(radius: float) -> float:
        return max(landscape.third(radius), landscape.secant(radius) if has_switches else 0.0)

    distance = float(np.linalg.norm((fitted.parameters.start - fitted.theta)[free]))
    scale = np.linalg.norm(standard_errors(solution.right, solution.meat)) or distance or 1.0
    at_estimate = landscape.third(0.0)
    phi3 = _over_own_region(lipschitz, at_estimate, lambda_min, float(scale))
    h_max = max(lambda_max, landscape.second(lambda_min / (2 * phi3))) if phi3 else lambda_max
    figures = float(lambda_min), float(lambda_max), float(phi3), at_estimate, float(h_max)
    return Constants(*figures, distance, is_objective, has_switches)


def _over_own_region(
    lipschitz: Callable[[float], float], at_centre: float, lambda_min: float, scale: float
) -> float:
    """A constant phi that holds over the ball of radius `lambda / (2 phi)`, and is nearly least.

    A search of radius r that finds phi shows `max(phi, lambda / 2r)` to be such a constant. The
    radius grows by stages, because a search of a vast ball would miss what lies near its centre.
    """
    low, high = 0.0, lambda_min / (2 * at_centre) if at_centre else math.inf
    radius, inside = min(high, scale), at_centre
    for _ in range(_MAX_SEARCHES):
        phi = max(lipschitz(radius), inside)
        allowed = lambda_min / (2 * phi) if phi else math.inf
        inside = phi if allowed >= radius else inside
        low, high = max(low, min(radius, allowed)), min(high, max(radius, allowed))
        if low >= _FAR * scale:
            return phi
        if high <= _SLACK * low:
            break
        middle = math.sqrt(low * high) if low else 0.0
        radius = min(max(middle, radius / _GROWTH), _GROWTH * radius, high)
    return lambda_min / (2 * low) if low else math.inf
