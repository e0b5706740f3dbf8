"""Routes to a solution, tried in turn when plain Newton steps are not enough."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows import checks
from mest_jax.errors import InputError, rows_named
from mest_jax.problem.parameters import Parameters
from mest_jax.runtime.perturb import perturbed
from mest_jax.runtime.settings import Route
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.factorisation import is_lagging
from mest_jax.solvers.linalg import PERTURBATION, TINY
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods import full_newton, newton
from mest_jax.solvers.methods.pseudo_transient import follow_flow
from mest_jax.solvers.strategy import subsample
from mest_jax.solvers.system import Form, System

CAUTIOUS = 0.03
_MAX_LEAPS = 4
_PILOT_STEPS = 500
# In standard errors: where Gauss-Newton steps give way to Newton's.
_HANDOVER = 1e-3
_FRESH_STEPS = 6
# The share by which a restart moves the start.
_WIDE_PERTURBATION = 0.3


@dataclass(frozen=True)
class Budget:
    """How hard to try: the most steps in one run, and whether others follow if it fails."""

    max_steps: int
    has_restarts: bool = True


@dataclass(frozen=True)
class Searcher:
    """The proposers, in the order in which they are tried.

    Attributes:
        is_loss: Whether the function is a plain loss, which may well be a sum of squares.
        is_pilot: Whether the rows are a subsample, whose solution is only a start.
    """

    parameters: Parameters
    budget: Budget
    is_loss: bool
    is_pilot: bool = False

    @property
    def max_steps(self) -> int:
        return self.budget.max_steps

    @property
    def names(self) -> tuple[str, ...]:
        return self.parameters.layout.names

    def first(
        self,
        system: System,
        start: np.ndarray,
        narrow: Callable[[System, np.ndarray], System] | None = None,
    ) -> Candidate:
        """The candidate that ordinary problems need. If shortcuts decline, `narrow` the system."""
        pilot = replace(self, budget=Budget(min(self.max_steps, _PILOT_STEPS)), is_pilot=True)
        if Route.SUBSAMPLE.is_enabled:
            search = partial(pilot.first, start=start)
            if found := subsample.solve(system, start, self.max_steps, search, self.is_pilot):
                return found
        is_enabled = Route.FULL_NEWTON.is_enabled
        if not is_enabled or not (found := full_newton.solve(system, start, self.max_steps)):
            if narrow is not None and len((fewer := narrow(system, start)).free) < len(start):
                return self.first(fewer, system.full(start)[fewer.free])
            found = self.descend(system, start)
        if found.stop == Stop.NOT_FINITE:
            found = self._finite_start(found, start)
        if self.is_loss and found.needs_second_opinion:
            return best_of([found, self._by_gauss_newton(found.system, start)], start)
        return found

    def others(self, first: Candidate, start: np.ndarray) -> Iterator[Candidate]:
        """Further candidates, the likeliest first."""
        if self.budget.has_restarts and not first.is_cut_short:
            yield from (found.by_way_of(Route.RESTART) for found in self._restarts(first, start))

    def _restarts(self, first: Candidate, start: np.ndarray) -> Iterator[Candidate]:
        system = first.system
        # Exactly at the start, a derivative may be wrong or zero by accident.
        yield self.descend(system, perturbed(first.theta, PERTURBATION)).after(first)
        if first.flags.met_nan and not system.rows.program.forward_mode:
            yield self.descend(system.in_forward_mode(), start)
        if not system.is_objective:
            for path in follow_flow(system, start):
                yield self.descend(system, path[-1]).after(partial(system.trace_through, path))
        yield self.descend(system, start, CAUTIOUS)
        beginning = partial(system.trace_through, [start])
        # From a saddle, the first step's sign was a toss-up.
        mirrored = 2 * start - first.trace.estimates[:2][-1, system.free]
        for restart in (mirrored, perturbed(start, _WIDE_PERTURBATION), start / 10, start / 1000):
            if (restart != start).any():
                yield self.descend(system, restart, CAUTIOUS).after(beginning)

    def descend(self, system: System, start: np.ndarray, initial_radius: float = 1.0) -> Candidate:
        """Newton's method, leaping ahead whenever it creeps along a straight line."""
        found = newton.solve(system, start, self.max_steps, initial_radius=initial_radius)
        for _ in range(_MAX_LEAPS):
            landing = _leap(found) if found.stop == Stop.DRIFTING else None
            if landing is None:
                break
            further = newton.solve(system, landing, self.max_steps)
            if further.stop == Stop.NOT_FINITE:
                break
            found = further.after(found)
        is_root = found.is_verified and not system.is_objective
        if is_root and is_lagging(found.derivatives.spread, found.factors):
            # In that frame the equation's variance would pass for rounding error.
            afresh = newton.solve(system, found.estimate, _FRESH_STEPS)
            found = afresh.after(found) if afresh.is_verified else found
        return found

    def _by_gauss_newton(self, system: System, start: np.ndarray) -> Candidate:
        linearised = replace(system, form=Form(kernels.gauss_newton))
        near = newton.propose(linearised, start, self.max_steps, None, CAUTIOUS, _HANDOVER)
        return self.descend(system, near.theta).after(replace(near, route=(Route.GAUSS_NEWTON,)))

    def _finite_start(self, found: Candidate, start: np.ndarray) -> Candidate:
        """Recover from a function that is not finite at the start, or name the rows at fault."""
        system = found.system
        forward_mode, beside = system.in_forward_mode(), perturbed(start, PERTURBATION)
        # A large start may overflow where a smaller one does not.
        routes = [(system, start / 10), (system, start / 1000)]
        value, _, score = found.derivatives[:3]
        if np.isfinite(value) and (system.is_objective or np.isfinite(score).all()):
            routes = [(system, beside), *routes, (forward_mode, start), (forward_mode, beside)]
        for route, point in routes:
            found = self.descend(route, point)
            if found.stop != Stop.NOT_FINITE:
                return found
        checks.check_finite(system.rows, system.full(start))
        point = system.full(beside)
        at_fault = checks.rows_not_finite(forward_mode.rows, kernels.row_scores, point)
        where = f" in {rows_named(at_fault)}" if len(at_fault) else ""
        raise InputError(
            f"At the start values the function is finite, but a derivative is not{where}. "
            "Look for sqrt, log, norm or a power at 0. With jnp.where, guard the input as well "
            "as the output: where(t > 0, log(where(t > 0, t, 1)), 0)."
        )


def best_of(candidates: list[Candidate], start: np.ndarray) -> Candidate:
    """The lowest; among equals a verified one; among those, the nearest to the start."""
    lowest = min(candidates, key=lambda found: found.merit)
    limit = lowest.merit + lowest.resolution

    def is_level(found: Candidate) -> bool:
        is_root = found.is_verified and not found.system.is_objective
        return bool(found is lowest or found.merit <= limit or is_root)

    level = list(filter(is_level, candidates))
    scale = np.max([np.abs(start), *(np.abs(found.theta) for found in level)], axis=0) + TINY

    def rank(found: Candidate) -> tuple[bool, float]:
        return not found.is_verified, round(float(np.linalg.norm((found.theta - start) / scale)), 3)

    return min(level, key=rank)


def _leap(found: Candidate) -> np.ndarray | None:
    """The last point ahead before the Newton step turns round; None if it never does."""
    system, factors, stride = found.system, found.factors, found.flags.last_move
    heading = factors.step_of(stride)

    def turned(distance: float) -> bool:
        theta = found.theta + distance * stride
        push = -(factors.left @ system.first_order(theta).score) @ heading
        return bool(push < 0 or (system.clip(theta) != theta).any())

    behind = 0.0
    for ahead in 2.0 ** np.arange(60):
        if turned(ahead):
            for _ in range(6):
                middle = (behind + ahead) / 2
                behind, ahead = (behind, middle) if turned(middle) else (middle, ahead)
            return found.theta + behind * stride
        behind = ahead
    return None
