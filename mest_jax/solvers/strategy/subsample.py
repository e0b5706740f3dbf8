"""On many rows, get close with a subsample and gradients, so that one full Hessian is enough."""

from collections.abc import Callable

import numpy as np

from mest_jax.engine import kernels
from mest_jax.runtime.settings import Route
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.gap import gauge
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods import broyden, newton
from mest_jax.solvers.system import System
from mest_jax.solvers.verify import CURVATURE_ERROR, Witness, verify
from mest_jax.types import Array

SHARE = 16
LEAST_RATE = 0.05
_ROWS_PER_PARAMETER = 100
_FEWEST_ROWS = 2000
# A Hessian costs, for each row, the parameters squared and about this much for the function itself.
_ROW_COST = 40
_WORTHWHILE = 1.5e6
# In standard errors. A subsample's solution is several of them off anyway.
_PILOT_TOLERANCE = 0.1
_SAMPLING_ERRORS = 2.0
# A standard error counts as at least this share of its parameter.
_LEAST_RELATIVE_ERROR = 1e-9


def solve(
    system: System,
    start: Array,
    max_steps: int,
    search: Callable[[System], Candidate],
    is_pilot: bool,
) -> Candidate | None:
    """Solve by way of `search` on a subsample, or decline. A pilot's solution is only a start."""
    n_rows, size = system.rows.n_rows, len(system.free)
    needed = _ROWS_PER_PARAMETER * size // (3 if is_pilot else 1)
    n_chosen = max(n_rows // SHARE, needed, _FEWEST_ROWS)
    if n_rows * (size**2 + _ROW_COST) < _WORTHWHILE or 4 * n_chosen > n_rows or system.is_sparse:
        return None
    pilot = search(system.on(system.rows.subsample(n_chosen, system.rows.shape)))
    if not pilot.has_converged or pilot.factors.pinned.all():
        return None
    # Over one standard error, curvature typically changes by about 1 / sqrt(n).
    tolerance = _PILOT_TOLERANCE if is_pilot else CURVATURE_ERROR * np.sqrt(n_rows)
    points, witness = _approach(system, pilot, start, tolerance)
    found = newton.propose(system, points[-1], max_steps, pilot.factors, tolerance=2 * tolerance)
    if found.stop == Stop.NOT_FINITE:
        return None
    if found.has_converged and not is_pilot:
        near, found = found, verify(found, witness)
        if not found.is_verified:
            found = newton.solve(system, near.estimate, max_steps, near.factors).after(near)
    found = found.by_way_of(Route.SUBSAMPLE)
    return found.after(lambda: system.trace_through([start, *points]))


def _approach(
    system: System, pilot: Candidate, start: Array, tolerance: float
) -> tuple[list[Array], Witness | None]:
    """Points that close in on the solution, and the last one whose score was taken."""
    left, right, meat = pilot.unit_frame()
    # A start that the pilot cannot tell from its own solution is most likely the better one.
    offset = pilot.factors.step_of(start - pilot.estimate)
    is_close = offset @ offset <= _SAMPLING_ERRORS**2 * pilot.gap.se @ pilot.gap.se
    first = start if is_close and not pilot.factors.pinned.any() else pilot.estimate
    origin, seen = system.full(first), list[Witness]()
    floor = np.abs(origin) * _LEAST_RELATIVE_ERROR
    sizes = gauge(right, meat * pilot.system.n_obs / system.n_obs, floor)
    chart = broyden.Chart(origin, left, right, sizes, system.lower, system.upper)

    def score(theta: Array) -> Array:
        values = system.rows.sum(kernels.score, theta)
        seen.append(Witness(theta[system.free], values[system.equations]))
        system.note(*seen[-1])
        return values

    last = broyden.run(score, broyden.at_origin(chart), chart, tolerance, LEAST_RATE)
    if last.stop != Stop.CONVERGED:
        return [first], None
    return [*(own.theta for own in seen), last.theta[system.free]], seen[-1] if seen[1:] else None
