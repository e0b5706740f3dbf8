"""Newton's method with a trust region, for objectives and for equations.

In the frame of `factorisation.py`, with score g and curvature c, an objective's step is
`-g / (|c| + mu)` and an equation's is `-c g / (c^2 + mu)`, with the least `mu >= 0` that keeps
it inside the radius. Progress on equations is measured by `|left @ psi|^2 / 2`.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs.lapack import one_matrix_at_a_time
from mest_jax.engine.kernels import SecondOrder
from mest_jax.problem.arguments import whole_number
from mest_jax.runtime.scope import QUICK_TO_COMPILE
from mest_jax.runtime.settings import Route
from mest_jax.solvers import factorisation, loop
from mest_jax.solvers.candidate import Candidate, PathFlags
from mest_jax.solvers.factorisation import FLAT_CURVATURE, Factorisation, Point
from mest_jax.solvers.gap import PROMISED_TOLERANCE, TOLERANCE, Gap, measure_gap
from mest_jax.solvers.linalg import ROUNDING, Truth, namespace
from mest_jax.solvers.loop import Progress, Stop, all_finite, choose, first_reason
from mest_jax.solvers.methods.method import ARMIJO
from mest_jax.solvers.system import Box, System
from mest_jax.solvers.verify import verify
from mest_jax.types import Array

_MEMORY = 0.5
_PASSES_TO_SETTLE = 4
_DAMPING_LADDER = np.append(0.0, 2.0 ** np.linspace(-80, 0, 161))[:, None]
_MAX_REJECTIONS = 60
_MAX_IDLE_STEPS = 12
_MAX_PARALLEL_STEPS = 25
# A step is idle if it gains under this share of the objective, or this much on equations. One that
# gains the last share of what a standard error is worth is a tenth of an idle one.
_IDLE_GAIN, _IDLE_EQUATION_GAIN, _CREEPING_GAIN = 1e-14, 1e-28, 1e-6
# A point that a step shrinks to this share is taken for zero; a step may overrun the radius by it.
_VANISHED, _RADIUS_SLACK = 1e-9, 1e-9
# Where the quadratic model holds to the first share, slopes overrule the objective by the second.
_QUADRATIC_ERROR, _QUADRATIC_SLACK = 0.05, 1e-3
# The least curvature behind a first radius where the problem is not convex; and a step, in radii
# and in standard errors, that is too short to leave a saddle.
_LEAST_BENDING, _AT_SADDLE = 1e-2, 1e-2


@dataclass(frozen=True)
class Newton:
    """Safeguarded Newton's method, the default solver.

    Args:
        max_steps: The most evaluations of the Hessian in one run.
    """

    max_steps: int = 5000

    def __post_init__(self) -> None:
        whole_number(self.max_steps, "max_steps")


class StepSettings(NamedTuple):
    """`initial_radius` is a share of the first Newton step. Without `moves`, it stays put."""

    tolerance: float = TOLERANCE
    initial_radius: float = 1.0
    moves: bool = True


class Search(NamedTuple):
    """The trust region's own state.

    Attributes:
        step: The move to `trial`, in the frame.
        blocked: Parameters on a bound that the step, though not the gradient, pushes against.
    """

    trial: Array
    step: Array
    is_full_step: Array
    radius: Array
    blocked: Array


class State(NamedTuple):
    progress: Progress
    point: Point
    factors: Factorisation
    gap: Gap
    search: Search
    flags: PathFlags

    @property
    def stop(self) -> Array:
        return self.progress.stop


def solve(
    system: System,
    start: Array,
    max_steps: int,
    like: Factorisation | None = None,
    initial_radius: float = 1.0,
) -> Candidate:
    """`propose`, and verify."""
    return verify(propose(system, start, max_steps, like, initial_radius))


def propose(
    system: System,
    start: Array,
    max_steps: int,
    like: Factorisation | None = None,
    initial_radius: float = 1.0,
    tolerance: float = TOLERANCE,
) -> Candidate:
    """Run from `start`, or from each row of it.

    `like` is the frame of a nearby solution, which spares the steps that find one.
    """
    return _run(system, start, max_steps, like, StepSettings(tolerance, initial_radius))


def evaluate(
    system: System,
    theta: Array,
    passes: int = _PASSES_TO_SETTLE,
    like: Factorisation | None = None,
    tolerance: float = PROMISED_TOLERANCE / 2,
) -> Candidate:
    """Judge `theta` without moving. Each pass refines the frame of the last."""
    return _run(system, theta, passes, like, StepSettings(tolerance, moves=False))


def _run(
    system: System, start: Array, max_steps: int, like: Factorisation | None, settings: StepSettings
) -> Candidate:
    first = init(system.clip(start), like)
    state, history = loop.record(partial(advance, system, settings), first, max_steps)
    return concluded(system, state if start.ndim == 1 else jax.tree.map(np.asarray, state), history)


def advance(system: System, settings: StepSettings, state: State) -> State:
    trial = state.search.trial
    derivatives = system.second_order(trial, state.factors.left, state.factors.right)
    take = step if trial.ndim == 1 else _step_each
    return take(system.is_objective, state, derivatives, system.bounds, settings)


def concluded(system: System, state: State, history: Progress | None) -> Candidate:
    point, judged = state.point, (state.stop, state.factors, state.gap, state.flags)
    route = (Route.TRUST_REGION,)
    return Candidate(system, point.theta, point.derivatives, *judged, history, route)


def init(theta: Array, like: Factorisation | None = None) -> State:
    """The state before the first evaluation. A leading axis of `theta` makes a batch."""
    xp = namespace(theta)
    number, vector = xp.zeros(theta.shape[:-1]), xp.zeros(theta.shape)
    matrix = xp.zeros((*theta.shape, theta.shape[-1]))
    if like is None:
        right = np.eye(theta.shape[-1]) * xp.where(theta == 0, 1.0, abs(theta))[..., None]
        left, scale = right, vector
    else:
        left, right, scale = matrix + like.left, matrix + like.right, vector + like.equation_scale
    nowhere, derivatives = vector > 0, SecondOrder(number, number, vector, matrix, matrix, vector)
    return State(
        Progress(theta, number, number, number.astype(np.int64)),
        Point(theta, derivatives, left, right, number, scale),
        Factorisation(left, right, matrix, vector + 1, vector, matrix, nowhere, nowhere, scale),
        Gap(vector, vector, vector, number + np.inf),
        Search(theta, vector, number > 0, number + np.nan, nowhere),
        PathFlags.after(int(like is not None), theta),
    )


def step(
    is_objective: bool,
    state: State,
    derivatives: SecondOrder,
    bounds: Box | None,
    settings: StepSettings,
) -> State:
    """Judge the evaluation `second_order` of the trial point, and choose the next trial."""
    xp = namespace(derivatives.score)
    old, search = state.factors, state.search
    is_first = xp.isnan(search.radius)
    stood_still = (search.trial == state.point.theta).all()
    finite = all_finite(derivatives.value, derivatives.score, derivatives.jacobian)
    predicted, gain = _predicted_and_actual_gain(is_objective, state, derivatives)
    ratio = xp.where(finite & (predicted > 0), gain / predicted, -1.0)
    accepted = finite & (stood_still | (ratio > ARMIJO))

    trusted = stood_still | (search.is_full_step & (xp.abs(ratio - 1) < 0.25))
    memory = xp.where(trusted, 0.0, _MEMORY)
    arrived = Point(search.trial, derivatives, old.left, old.right, memory, old.equation_scale)
    point = choose(accepted | is_first, arrived, state.point)
    outward = None
    if is_objective and bounds is not None:
        outward = _pushes_outward(point.theta, -point.derivatives.score, bounds)
    if is_objective:
        on_bound = None if outward is None else outward | search.blocked
        factors = factorisation.factorise_objective(point, on_bound)
    else:
        factors = factorisation.factorise_equations(point)
    convex = (factors.flat | (factors.curvature > 0)).all()

    negligible = _IDLE_GAIN * point.derivatives.size if is_objective else _IDLE_EQUATION_GAIN
    is_creeping = gain <= _CREEPING_GAIN * xp.mean(state.gap.se**2 * xp.abs(old.curvature))
    idleness = xp.where(stood_still | (gain <= negligible), 1.0, 0.1 * is_creeping)
    flags = _watched(state, accepted, idleness, search.is_full_step | (ratio > 0.75))._replace(
        met_concavity=state.flags.met_concavity | ~convex,
        met_nan=state.flags.met_nan | xp.isnan(derivatives.value + derivatives.jacobian.sum()),
    )

    gap = measure_gap(point.theta, factors)
    stagnant = ~is_first & (~accepted | (gap.distance > state.gap.distance / 2))
    # The first evaluations are made in frames too crude to judge rank or give a covariance.
    flats = factors.flat.sum()
    settled = (flags.accepted >= 2 + (flats > 0)) & (flats == old.flat.sum())
    is_near = (gap.distance <= settings.tolerance) | (stagnant & gap.is_within_promise)
    converged = convex & settled & is_near

    model = _quadratic_model(is_objective, factors)
    radius = xp.where(stood_still | (predicted <= 0), search.radius, _resized(search, ratio))
    # A radius that shrank while other directions were closed says nothing about these.
    opened = (flats < old.flat.sum()) | (factors.pinned.sum() < old.pinned.sum())
    restart = is_first | opened | (accepted & (radius == 0))
    first_radius = settings.initial_radius * _first_radius(*model, convex, point.derivatives.size)
    first_radius *= settings.moves
    radius = xp.where(restart, first_radius, radius)
    proposal, is_full_step = _within_radius(*model, radius, gap)
    move = factors.move(proposal)
    # Rounding would leave a solution of exactly zero as far away, for its size, after every step.
    before = factors.step_of(point.theta)
    vanishes = xp.linalg.norm(before + proposal) < _VANISHED * xp.linalg.norm(before)
    move = xp.where(vanishes, -point.theta, move)
    trial, blocked = point.theta + move, search.blocked
    if bounds is not None:
        trial, proposal = _within_bounds(point.theta, move, bounds, factors, *model)
        is_full_step &= (trial == point.theta + move).all()
        if outward is not None:
            release = converged & (blocked & ~outward).any()
            converged &= ~release
            blocked = ~release & (blocked | _pushes_outward(point.theta, move, bounds))

    stalled = (flags.rejected > _MAX_REJECTIONS) | (flags.idle > _MAX_IDLE_STEPS)
    reasons = {
        Stop.NOT_FINITE: is_first & ~finite,
        Stop.FLAT: converged & (flats > 0),
        Stop.CONVERGED: converged,
        Stop.DRIFTING: flags.parallel > _MAX_PARALLEL_STEPS,
        Stop.STALLED: stalled | ~all_finite(trial),
    }
    norm = xp.linalg.norm(point.derivatives.score)
    progress = Progress(point.theta, point.derivatives.value, norm, first_reason(reasons))
    search = Search(trial, proposal, is_full_step, radius, blocked)
    return State(progress, point, factors, gap, search, flags)


@partial(jax.jit, static_argnums=0, compiler_options=QUICK_TO_COMPILE)
def _step_each(
    is_objective: bool,
    state: State,
    derivatives: SecondOrder,
    bounds: Box | None,
    settings: StepSettings,
) -> State:
    def member(own: State, derivatives: SecondOrder, bounds: Box | None) -> State:
        running = own.progress.stop == Stop.RUNNING
        return choose(running, step(is_objective, own, derivatives, bounds, settings), own)

    bounds = jax.tree.map(lambda b: jnp.broadcast_to(b, state.point.theta.shape), bounds)
    return one_matrix_at_a_time(jax.vmap(member))(state, derivatives, bounds)


def _watched(state: State, accepted: Array, idleness: Array, went_well: Array) -> PathFlags:
    xp = namespace(accepted)
    flags, step = state.flags, state.search.step
    last = state.factors.step_of(flags.last_move)
    lengths = xp.linalg.norm(last), xp.linalg.norm(step)
    is_parallel = last @ step > 0.9 * lengths[0] * xp.maximum(*lengths)
    after_accepting = flags._replace(
        accepted=flags.accepted + 1,
        rejected=0 * flags.rejected,
        idle=(idleness > 0) * (flags.idle + idleness),
        parallel=(is_parallel & went_well) * (flags.parallel + 1),
        last_move=state.search.trial - state.point.theta,
    )
    return choose(accepted, after_accepting, flags._replace(rejected=flags.rejected + 1))


def _resized(search: Search, ratio: Array) -> Array:
    xp = namespace(ratio)
    length = xp.linalg.norm(search.step)
    radius = xp.clip(search.radius, xp.where(ratio > 0.75, 3 * length, 0.0), 10 * length)
    return xp.where(ratio < 0.25, length / 4, radius)


def _quadratic_model(is_objective: bool, factors: Factorisation) -> tuple[Array, Array]:
    """The slope and curvature of the quantity that a step should reduce."""
    xp = namespace(factors.score)
    moves = ~(factors.flat | factors.pinned)
    factor = 1.0 if is_objective else factors.curvature
    slope, bending = factor * factors.score, factor * factors.curvature
    return xp.where(moves, slope, 0.0), xp.where(moves, bending, 1.0)


def _predicted_and_actual_gain(
    is_objective: bool, state: State, derivatives: SecondOrder
) -> tuple[Array, Array]:
    xp = namespace(derivatives.score)
    old, step = state.factors, state.search.step
    slope, bending = _quadratic_model(is_objective, old)
    score = old.left @ derivatives.score
    if not is_objective:
        change = xp.where(old.flat, 0.0, old.score**2 - score**2)
        return -step @ (slope + bending * step / 2), change.sum() / 2

    predicted = -step @ (old.score + bending * step / 2)
    gain = state.point.derivatives.value - derivatives.value
    # Close to the solution, differences of the objective are rounding error; slopes are not.
    by_slopes = -step @ (old.score + score) / 2
    bend = step @ derivatives.jacobian @ step
    is_quadratic = xp.abs(by_slopes - predicted) < _QUADRATIC_ERROR * predicted
    is_quadratic &= xp.abs(bend - step @ (bending * step)) < _QUADRATIC_ERROR * bend
    size = state.point.derivatives.size
    noise = xp.where(is_quadratic, _QUADRATIC_SLACK, ROUNDING) * size
    noise += 4 * xp.sqrt(size * xp.max(state.gap.rounding**2 * xp.abs(old.curvature)))
    return predicted, xp.where(xp.abs(gain - by_slopes) <= noise, by_slopes, gain)


def _first_radius(slope: Array, bending: Array, convex: Truth, size: Array) -> Array:
    xp = namespace(slope)
    floor = xp.where(convex & (bending > FLAT_CURVATURE), 0.0, _LEAST_BENDING)
    length = 1.01 * xp.linalg.norm(slope / xp.maximum(xp.abs(bending), floor))
    at_saddle = xp.where(size > 0, 0.1 * xp.sqrt(size), 1.0)
    return xp.where(convex, length, xp.maximum(length, at_saddle))


def _within_radius(slope: Array, bending: Array, radius: Array, gap: Gap) -> tuple[Array, Array]:
    """The step for the least damping that fits, and whether it is Newton's own."""
    xp = namespace(slope)
    damping = _DAMPING_LADDER * xp.linalg.norm(slope) / radius
    steps = xp.where((slope == 0) | (radius == 0), 0.0, -slope / (xp.abs(bending) + damping))
    chosen = xp.argmax(xp.linalg.norm(steps, axis=1) <= radius * (1 + _RADIUS_SLACK))
    step = steps[chosen]
    # At a saddle or a maximum the slope gives no lead, so follow the negative curvature.
    downhill = (bending < 0) & (xp.arange(len(step)) == xp.argmin(bending))
    stuck = downhill & (xp.linalg.norm(step) < _AT_SADDLE * radius) & (gap.distance < _AT_SADDLE)
    step = xp.where(stuck, xp.where(step < 0, -radius, radius), step)
    return step, (chosen == 0) & (bending > 0).all()


def _pushes_outward(theta: Array, direction: Array, bounds: Box) -> Array:
    lower, upper = bounds
    return ((theta <= lower) & (direction <= 0)) | ((theta >= upper) & (direction >= 0))


def _within_bounds(
    theta: Array, move: Array, bounds: Box, factors: Factorisation, slope: Array, bending: Array
) -> tuple[Array, Array]:
    """The better of the step clipped to the bounds and the step cut short at the first one."""
    xp = namespace(move)
    target = xp.where(move < 0, bounds[0], bounds[1])
    reach = xp.where(move == 0, xp.inf, (target - theta) / move)
    share = xp.minimum(reach.min(), 1.0)
    cut = xp.clip(xp.where(reach <= share, target, theta + share * move), *bounds)
    trials = xp.stack([xp.clip(theta + move, *bounds), cut])
    steps = (trials - theta) @ factors.right_inverse.T
    best = xp.argmin(xp.sum(steps * (slope + bending * steps / 2), axis=1))
    return trials[best], steps[best]
