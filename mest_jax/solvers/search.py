"""Routes to a solution, tried in turn when plain Newton steps are not enough."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mest_jax.engine import faults, kernels
from mest_jax.engine.nudges import nudged
from mest_jax.errors import InputError, rows_named
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.flow import follow_flow
from mest_jax.solvers.frames import is_lagging
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.system import System
from mest_jax.solvers.undamped import undamped_attempt
from mest_jax.solvers.warm_start import warm_attempt

_CAUTIOUS = 0.03
_MAX_LEAPS = 4
_FRESH_STEPS = 6


@dataclass(frozen=True)
class Searcher:
    """Ways of running Newton's method.

    Attributes:
        is_loss: Whether the function is a plain loss, which may well be a sum of squares.
        is_pilot: Whether the rows are a subsample, whose solution is only a start.
    """

    max_steps: int
    is_loss: bool
    is_pilot: bool = False

    def first(
        self,
        system: System,
        start: np.ndarray,
        narrow: Callable[[System, np.ndarray], System] | None = None,
    ) -> Attempt:
        """The attempt that ordinary problems need. If plain steps fail, `narrow` the system."""

        pilot = Searcher(min(self.max_steps, 500), self.is_loss, is_pilot=True)
        on_subsample = partial(pilot.first, start=start)
        found = warm_attempt(system, start, self.max_steps, on_subsample, self.is_pilot)
        if found is not None and found.stop != Stop.NOT_FINITE:
            return found
        if (found := undamped_attempt(system, start, self.max_steps)) is None:
            if narrow is not None and len((fewer := narrow(system, start)).free) < len(start):
                return self.first(fewer, system.full(start)[fewer.free])
            found = self.descend(system, start)
        if found.stop == Stop.NOT_FINITE:
            found = self._finite_start(found, start)
        if found.watch.met_concavity and self._is_sum_of_squares(found):
            # Newton's path through a non-convex region is erratic, so get a second opinion.
            return best_of([found, self._by_gauss_newton(found.system, start)], start)
        return found

    def others(self, first: Attempt, start: np.ndarray) -> Iterator[Attempt]:
        """Further attempts, the likeliest first."""
        system = first.system
        if first.stop == Stop.RUNNING and self.max_steps < 100:
            return
        # Exactly at the start, a derivative may be wrong or zero by accident.
        yield self.descend(system, nudged(first.theta, 1e-6)).after(first)
        if first.watch.met_nan and not system.rows.program.careful:
            yield self.descend(replace(system, rows=system.rows.carefully()), start)
        if not system.is_objective:
            for path in follow_flow(system, start):
                yield self.descend(system, path[-1]).after(partial(system.trace_through, path))
        yield self.descend(system, start, _CAUTIOUS)
        beginning = partial(system.trace_through, [start])
        # From a saddle, the first step's sign was a toss-up.
        mirrored = 2 * start - first.trace.estimates[:2][-1, system.free]
        for restart in (mirrored, nudged(start, 0.3), start / 10, start / 1000):
            if (restart != start).any():
                yield self.descend(system, restart, _CAUTIOUS).after(beginning)

    def descend(self, system: System, start: np.ndarray, boldness: float = 1.0) -> Attempt:
        """Newton's method, leaping ahead whenever it creeps along a straight line."""
        found = attempt(system, start, self.max_steps, boldness=boldness)
        for _ in range(_MAX_LEAPS):
            landing = _leap(found) if found.stop == Stop.DRIFTING else None
            if landing is None:
                break
            further = attempt(system, landing, self.max_steps)
            if further.stop == Stop.NOT_FINITE:
                break
            found = further.after(found)
        if (
            found.regular
            and not system.is_objective
            and is_lagging(found.local.spread, found.diagonal)
        ):
            # In that frame the equation's variance would pass for rounding error.
            afresh = attempt(system, found.estimate, _FRESH_STEPS)
            found = afresh.after(found) if afresh.regular else found
        return found

    def _is_sum_of_squares(self, found: Attempt) -> bool:
        return self.is_loss and bool(found.local.value >= found.local.size * (1 - 1e-12))

    def _by_gauss_newton(self, system: System, start: np.ndarray) -> Attempt:
        rough = replace(system, second_order=kernels.gauss_newton)
        near = attempt(
            rough, start, self.max_steps, tolerance=1e-3, boldness=_CAUTIOUS, confirm=False
        )
        return self.descend(system, near.theta).after(near)

    def _finite_start(self, found: Attempt, start: np.ndarray) -> Attempt:
        """Recover from a function that is not finite at the start, or name the rows at fault."""
        system = found.system
        careful, beside = replace(system, rows=system.rows.carefully()), nudged(start, 1e-6)
        # A large start may overflow where a smaller one does not.
        routes = [(system, start / 10), (system, start / 1000)]
        if np.isfinite(found.local.value) and (
            system.is_objective or np.isfinite(found.local.score).all()
        ):
            routes = [(system, beside), *routes, (careful, start), (careful, beside)]
        for route, point in routes:
            found = self.descend(route, point)
            if found.stop != Stop.NOT_FINITE:
                return found
        faults.check_finite(system.rows, system.full(start))
        at_fault = faults.rows_not_finite(careful.rows, kernels.row_scores, system.full(beside))
        where = f" in {rows_named(at_fault)}" if len(at_fault) else ""
        raise InputError(
            f"At the start values the function is finite, but a derivative is not{where}. "
            "Look for sqrt, log, norm or a power at 0. With jnp.where, guard the input as well "
            "as the output: where(t > 0, log(where(t > 0, t, 1)), 0)."
        )


def best_of(attempts: list[Attempt], start: np.ndarray) -> Attempt:
    """The lowest; among equals a verified one; among those, the nearest to the start."""
    lowest = min(attempts, key=lambda found: found.badness)
    limit = lowest.badness + lowest.resolution
    level = [
        found
        for found in attempts
        if found is lowest
        or found.badness <= limit
        or (found.regular and not found.system.is_objective)
    ]
    scale = np.max([np.abs(start), *(np.abs(found.theta) for found in level)], axis=0) + 1e-300

    def rank(found: Attempt) -> tuple[bool, float]:
        return not found.regular, round(float(np.linalg.norm((found.theta - start) / scale)), 3)

    return min(level, key=rank)


def _leap(found: Attempt) -> np.ndarray | None:
    """The last point ahead before the Newton step turns round; None if it never does."""
    system, diagonal, stride = found.system, found.diagonal, found.watch.last_move
    heading = diagonal.right_inverse @ stride

    def turned(distance: float) -> bool:
        theta = found.theta + distance * stride
        push = -(diagonal.left @ system.slope(theta).score) @ heading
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
