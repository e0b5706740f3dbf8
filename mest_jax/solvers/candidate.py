"""A point that a method proposes as the solution, with what is known there."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mest_jax.engine.kernels import SecondOrder
from mest_jax.runtime.settings import Route
from mest_jax.solvers.factorisation import Factorisation
from mest_jax.solvers.gap import Gap, standard_errors
from mest_jax.solvers.linalg import ROUNDING, namespace
from mest_jax.solvers.loop import Progress, Stop, Trace
from mest_jax.solvers.system import System
from mest_jax.types import Array

# What summing over rows leaves uncertain, as a share of an objective's size; and in one row's
# squared equations.
SUM_ROUNDING, _EQUATION_ROUNDING = 1e-11, 1e-16
# A path of fewer evaluations that was cut off says nothing of where it leads.
_TELLING_PATH = 100

_NO = np.asarray(False)


class PathFlags(NamedTuple):
    """What the path so far suggests. The counts are of consecutive steps, except `accepted`."""

    accepted: Array
    rejected: Array
    idle: Array
    parallel: Array
    last_move: Array
    met_concavity: Array
    met_nan: Array

    @staticmethod
    def after(accepted: int, theta: Array) -> "PathFlags":
        """That many steps which showed nothing amiss."""
        xp = namespace(theta)
        number = xp.zeros(theta.shape[:-1])
        count, no = number.astype(np.int64), number > 0
        return PathFlags(count + accepted, count, number, count, xp.zeros(theta.shape), no, no)


@dataclass(frozen=True)
class Candidate:
    """Where a method ended. In a batch, each array has a leading axis of members.

    Attributes:
        theta: The last point evaluated, over the system's free parameters.
        derivatives: The evaluation there.
        history: The method's own path; a batch or a traced solve may keep none.
        earlier: The paths that led to its start, made when they are asked for.
        is_verified, is_refuted: What `verify` found, if the method had converged.
    """

    system: System
    theta: Array
    derivatives: SecondOrder
    stop: Array
    factors: Factorisation
    gap: Gap
    flags: PathFlags
    history: Progress | None
    route: tuple[Route, ...]
    earlier: tuple[Callable[[], Trace], ...] = ()
    is_verified: Array = field(default_factory=lambda: _NO)
    is_refuted: Array = field(default_factory=lambda: _NO)

    @property
    def has_converged(self) -> Array:
        """To the method's own tolerance, which is enough for a point that is only a start."""
        return (self.stop == Stop.CONVERGED) & ~self.is_refuted

    @property
    def is_stationary(self) -> Array:
        return np.asarray((self.stop == Stop.CONVERGED) | (self.stop == Stop.FLAT))

    @property
    def is_cut_short(self) -> bool:
        assert self.history is not None
        return bool(self.stop == Stop.RUNNING) and len(self.history.stop) < _TELLING_PATH

    @property
    def is_sum_of_squares(self) -> Array:
        """Whether no row's objective is negative."""
        return self.derivatives.value >= self.derivatives.size * (1 - ROUNDING)

    @property
    def needs_second_opinion(self) -> Array:
        """For a loss: Newton's path over a sum of squares is erratic where that is not convex."""
        return self.flags.met_concavity & self.is_sum_of_squares

    @property
    def estimate(self) -> Array:
        """`theta` after the last, negligible, Newton step."""
        stepped = self.system.clip(self.theta + self.factors.move(self.gap.step))
        return namespace(self.theta).where(self.has_converged[..., None], stepped, self.theta)

    @property
    def merit(self) -> Array:
        return np.where(self.stop == Stop.NOT_FINITE, np.inf, self.system.merit(self.derivatives))

    @property
    def resolution(self) -> float:
        """Differences in `merit` below this mean nothing."""
        if not self.system.is_objective:
            return _EQUATION_ROUNDING / self.system.n_obs
        size = self.derivatives.size
        grain = np.max(self.gap.rounding**2 * np.abs(self.factors.curvature))
        return SUM_ROUNDING * size + np.nan_to_num(8 * np.sqrt(size * grain) + grain)

    @property
    def trace(self) -> Trace:
        return Trace.join([path() for path in self._paths])

    def after(self, before: "Candidate | Callable[[], Trace]") -> "Candidate":
        """This one as the continuation of another, or of a path."""
        if not isinstance(before, Candidate):
            return replace(self, earlier=(before, *self.earlier))
        return replace(self, earlier=(*before._paths, *self.earlier)).by_way_of(*before.route)

    def by_way_of(self, *route: Route) -> "Candidate":
        return replace(self, route=tuple(dict.fromkeys((*route, *self.route))))

    def unit_frame(self) -> tuple[Array, Array, Array]:
        """Left, right and meat over all parameters, scaled so that the Jacobian is the identity."""
        factors, moves = self.factors, ~self.factors.pinned
        left, right = self.system.frame(factors.left, factors.right)
        root = np.sqrt(factors.curvature[moves])
        meat = factors.meat[np.ix_(moves, moves)] / np.outer(root, root)
        return left[moves] / root[:, None], right[:, moves] / root, meat

    def unit_rounding(self) -> Array:
        """How far rounding error alone could move each coordinate of that frame."""
        return (self.gap.rounding * np.sqrt(np.abs(self.factors.curvature)))[~self.factors.pinned]

    def meat_along(self, left: Array) -> Array:
        """The variance of `left @ mean psi`, for combinations of all equations."""
        change = np.linalg.solve(self.factors.left.T, left[:, self.system.equations].T).T
        return change @ self.factors.meat @ change.T

    def standard_errors(self) -> Array:
        """Of all parameters, for independent observations."""
        return standard_errors(*self.unit_frame()[1:])

    @property
    def _paths(self) -> tuple[Callable[[], Trace], ...]:
        assert self.history is not None
        return *self.earlier, partial(self.system.trace, self.history)
