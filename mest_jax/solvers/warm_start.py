"""On many rows, get close with a subsample and gradients, so that one full Hessian is enough."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mest_jax.engine import kernels
from mest_jax.solvers import loop, secant
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.loop import Progress, Stop, Trace
from mest_jax.solvers.solution import unit_frame
from mest_jax.solvers.system import System

_SHARE = 16
_ROWS_PER_PARAMETER = 100
_WORTHWHILE = 2e7  # In rows times parameters squared: the cost of one Hessian.
# In standard errors. On so many rows, the covariance changes by about 1e-8 over this distance.
_TOLERANCE = 1e-6


def warm_attempt(
    system: System, start: np.ndarray, max_steps: int, search: Callable[[System], Attempt]
) -> Attempt | None:
    """Solve the full problem by way of `search` on a subsample, or decline."""
    n_rows, size = system.rows.sample.n_rows, len(system.free)
    n_chosen = max(n_rows // _SHARE, _ROWS_PER_PARAMETER * size, 2000)
    if n_rows * size**2 < _WORTHWHILE or 4 * n_chosen > n_rows:
        return None
    at_start = _point(system, system.full(start))
    if not np.isfinite(at_start.value + at_start.gradient_norm):
        return None
    # One row at random from each run of rows: spread out, whatever their order or period.
    edges = np.linspace(0, n_rows, n_chosen + 1).astype(np.int64)
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    pilot = search(replace(system, rows=system.rows.take(chosen, system.rows.shape)))
    if not pilot.regular or pilot.diagonal.pinned.all():
        return None

    left, right, meat = unit_frame(pilot)
    origin = system.full(pilot.estimate)
    gauge = secant.gauge(right, meat * n_chosen / n_rows, np.abs(origin) * 1e-9)
    chart = secant.Chart(origin, left, right, gauge, system.lower, system.upper)

    def advance(state: secant.State) -> tuple[secant.State, Progress]:
        theta = np.asarray(state.theta)
        slope = system.rows.sum(kernels.slope, theta)
        state = secant.step_one(state, slope.score, chart, _TOLERANCE / 4, 0.05)
        return state, _progress(system, theta, slope, state.stop)

    zero = np.zeros(len(meat))
    first = secant.State(
        origin, zero, np.eye(len(meat)), zero * np.nan, zero, np.float64(np.inf), np.int64(0)
    )
    state, history = loop.run(advance, first, secant.MAX_PASSES)
    converged = history.stop[-1] == Stop.CONVERGED
    path = [system.trace(at_start), system.trace(history)][: 1 + converged]
    near = np.asarray(state.theta)[system.free] if converged else pilot.estimate
    found = attempt(system, near, max_steps, tolerance=_TOLERANCE, like=pilot.diagonal)
    return found.after(Trace.join(path))


def _point(system: System, theta: np.ndarray) -> Progress:
    return _progress(system, theta, system.rows.sum(kernels.slope, theta), Stop.RUNNING)


def _progress(system: System, theta: np.ndarray, slope: kernels.Slope, stop: int) -> Progress:
    norm = np.linalg.norm(slope.score[system.equations])
    return Progress(*(np.asarray(x)[None] for x in (theta[system.free], slope.value, norm, stop)))
