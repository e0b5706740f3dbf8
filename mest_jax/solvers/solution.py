"""A verified solution, in the form that inference needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mest_jax.engine.rows.sample import Rows
from mest_jax.problem.parameters import Parameters
from mest_jax.runtime.settings import Route
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.factorisation import Factorisation
from mest_jax.solvers.gap import PROMISED_TOLERANCE, standard_errors
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.smoothing_path import SmoothingPath
from mest_jax.solvers.system import System

ZERO_CURVATURE = "zero curvature"
# A direction changes a parameter if it moves it by this share of the most that it moves any.
_LEAST_LOADING = 1e-7


class Optimum(NamedTuple):
    """A local optimum or root, and how many of the starts led to it."""

    estimate: np.ndarray
    objective: float
    starts: int


class FlatSet(NamedTuple):
    """The set of equally good solutions around a singular one.

    Attributes:
        directions: Its tangents, p by k.
        scale: Each parameter's natural scale, for comparing entries of `directions`.
        witness: Another point on it. Since it may curve, tangents alone can miss a change.
    """

    directions: np.ndarray
    scale: np.ndarray
    witness: np.ndarray

    def moves(self) -> np.ndarray:
        """For each direction, the parameters that it changes: p by k."""
        relative = np.abs(self.directions) / self.scale[:, None]
        return relative > _LEAST_LOADING * relative.max(0)


class NonsmoothFit(NamedTuple):
    """How a function with kinks or jumps was handled.

    Attributes:
        exact: The rows under the function as written.
        smoothing: Its smoothings, if it has breaks that can be smoothed.
        coarse: The frame at the widest smoothing.
        curved: The evaluation that gave the bread, under the normal kernel.
        cause: Why some parameters are not asymptotically normal: "wall", "jump",
            "scale-free jump", "kink" (one that no data smooth out), "ties" (on a step) or "sparse"
            (too few rows near a kink); `ZERO_CURVATURE` for a smooth function; or None.
        bandwidths: Those of the bread.
        for_ties: The largest factor by which ties on a kink shrank its part of the bread.
        convolved: Evaluates the function under the normal kernel as it is, with no factor on it.
        is_narrow: Whether some bandwidth is below two standard errors of its argument.
        measured: If the bread is the measured slope, the operations that autodiff could not see
            through; none if the function is smooth but bends as sharply as a kink.
    """

    exact: Rows
    smoothing: SmoothingPath | None
    coarse: Factorisation
    curved: Candidate
    cause: str | None = None
    bandwidths: np.ndarray = np.zeros(0)
    for_ties: float = 1.0
    is_unique: bool = True
    convolved: Callable[[], Candidate] | None = None
    is_narrow: bool = False
    measured: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Solution:
    """All arrays are over all parameters, the fixed ones included.

    `left @ jacobian @ right` is the identity over the directions that were estimated, so an
    observation's influence is `-right @ left @ psi`.

    Attributes:
        candidate: The run that verified it. In a singular fit it holds some parameters; in a
            nonsmooth one it is at the finest smoothing, where rows on a kink get the share of
            each side's score that makes the scores sum to zero.
        meat: The variance of `left @ mean psi`, for independent observations.
        rounding: How far rounding error alone could move each coordinate of the frame.
    """

    candidate: Candidate
    estimate: np.ndarray
    value: float
    path: Callable[[], Trace]
    left: np.ndarray
    right: np.ndarray
    meat: np.ndarray
    rounding: np.ndarray
    on_bound: np.ndarray
    unidentified: np.ndarray
    not_normal: np.ndarray
    flat_set: FlatSet | None = None
    nonsmooth: NonsmoothFit | None = None
    optima: tuple[Optimum, ...] = ()

    @property
    def system(self) -> System:
        return self.candidate.system

    @property
    def is_regular(self) -> bool:
        return not (self.nonsmooth or self.flat_set or self.on_bound.any())

    def by_way_of(self, *route: Route) -> "Solution":
        return replace(self, candidate=self.candidate.by_way_of(*route))

    @property
    def cause(self) -> str | None:
        """Why some parameters are not asymptotically normal; see `NonsmoothFit`."""
        return None if self.nonsmooth is None else self.nonsmooth.cause

    @property
    def trace(self) -> Trace:
        """The path, ending on the estimate, which is a hair from the last iterate."""
        trace = self.path()
        estimates = np.vstack([trace.estimates[:-1], self.estimate])
        return Trace(estimates, trace.objectives, trace.gradient_norms) if len(trace) > 1 else trace


def locate(found: Candidate, parameters: Parameters, theta: np.ndarray) -> Solution:
    """The solution `theta`, with the frame of `found`, put exactly on any bound that it touches."""
    system = found.system
    estimate = system.full(theta).copy()
    left, right, meat = found.unit_frame()
    nowhere = low = high = np.zeros(len(estimate), bool)
    if system.bounds is not None:
        near = PROMISED_TOLERANCE * standard_errors(right, meat)
        low = system.is_free & (estimate <= system.lower + near)
        high = system.is_free & (estimate >= system.upper - near)
        estimate = np.where(low, parameters.lower, np.where(high, parameters.upper, estimate))
    rounding = found.unit_rounding()
    facts = found, estimate, float(found.derivatives.value), lambda: found.trace
    return Solution(*facts, left, right, meat, rounding, low | high, nowhere, nowhere)


def without_bread(
    nonsmooth: NonsmoothFit, theta: np.ndarray, trace: Callable[[], Trace], parameters: Parameters
) -> Solution:
    """A solution to which normal theory does not apply, for the reason `nonsmooth.cause`."""
    exact, size = nonsmooth.curved.system.on(nonsmooth.exact), parameters.layout.size
    facts = nonsmooth.curved, exact.full(theta), float(exact.first_order(theta).value), trace
    frame = np.zeros((0, size)), np.zeros((size, 0)), np.zeros((0, 0)), np.zeros(0)
    nowhere = np.zeros(size, bool)
    return Solution(*facts, *frame, nowhere, nowhere, parameters.free, nonsmooth=nonsmooth)
