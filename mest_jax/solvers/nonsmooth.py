"""Solving a function with kinks, jumps or walls, and deciding what can be said of the result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mest_jax.engine import kernels, kinks
from mest_jax.engine.kinks import Break, Surface
from mest_jax.errors import EstimationError
from mest_jax.solvers import failure, interior, jumps, polish
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.bandwidth import bandwidth
from mest_jax.solvers.continuation import LAST_LEVEL, Family, follow, levels, solve_at
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.search import Searcher
from mest_jax.solvers.solution import Optimum, Roughness, Solution, locate, unit_frame
from mest_jax.solvers.starts import other_points, tally
from mest_jax.solvers.system import System
from mest_jax.solvers.verdict import Judge

_MAX_LINEARISATIONS = 6
_DEFAULT_STARTS_WITH_JUMPS = 8


def solve(
    system: System,
    surfaces: tuple[Surface, ...],
    judge: Judge,
    starts: np.ndarray | int,
    seed: int,
) -> Solution:
    start = system.base[system.free]
    has_starts = not np.isscalar(starts) or starts > 1
    if not has_starts and (plain := _if_untouched(system, surfaces, judge, start)):
        return plain
    if any(surface.kind == Break.JUMP for surface in surfaces):
        return _with_jumps(system, surfaces, judge, starts, seed)

    family, found = _coarsest(system, surfaces, judge.searcher, start)
    verdict = None
    if found.stop in (Stop.FLAT, Stop.DRIFTING) and not any(s.is_wall for s in surfaces):
        verdict = judge.conclude(found.system, found)
        found = verdict.attempt
    solution = _descend(family, found, found.theta, 1.0, judge)
    if has_starts:
        solution = _best_of_starts(family, found, solution, judge, starts, seed)
    if verdict is not None and verdict.ridge is not None:
        ridge = verdict.ridge._replace(
            witness=verdict.ridge.witness - verdict.estimate + solution.estimate
        )
        return replace(solution, ridge=ridge, unidentified=verdict.unidentified)
    return (
        _if_untouched(system, surfaces, judge, solution.estimate[system.free], solution) or solution
    )


def _if_untouched(
    system: System,
    surfaces: tuple[Surface, ...],
    judge: Judge,
    start: np.ndarray,
    known: Solution | None = None,
) -> Solution | None:
    """The regular solution, if every row stays on one side of each surface, as with a guard."""

    def is_untouched(theta: np.ndarray) -> bool:
        return kinks.are_untouched(system.rows, surfaces, system.full(theta))

    if not is_untouched(start) or (known is not None and known.not_normal.any()):
        return None
    identity = np.eye(len(start))
    if not system.local(start, identity, identity).jacobian.any():
        return None
    found = attempt(system, start, 60)
    if not found.regular or not is_untouched(found.theta):
        return None
    if known is None:
        # A jump that no row has crossed may hide a better fit beyond it.
        return (
            None if any(s.kind == Break.JUMP for s in surfaces) else judge.conclude(system, found)
        )
    return replace(judge.conclude(system, found.after(known.attempt)), optima=known.optima)


def _family(
    system: System, surfaces: tuple[Surface, ...], theta: np.ndarray, old: Family | None
) -> Family:
    point = system.full(theta)
    u = kinks.arguments(system.rows, surfaces, point)
    size = np.abs(u[:: len(u) // 4096 + 1])
    scales = np.median(size, axis=0)
    scales = (
        np.where(scales > 1e-3 * size.mean(0), scales, size.mean(0))
        if (scales == 0).any()
        else scales
    )
    fallback = np.ones(len(scales)) if old is None else old.scales
    # With one value in all rows, as in a penalty, u says how far off the kink is and no more.
    scales = np.where(np.ptp(u, axis=0) > 0, scales, np.maximum(scales, fallback))
    scales = np.where(scales > 0, scales, fallback)
    grain = np.abs(kinks.arguments(system.rows, surfaces, point * (1 + 1e-9)) - u).max(0) * 1e-5
    return Family(system.rows, surfaces, np.maximum(scales, grain), grain, point)


def _coarsest(
    system: System, surfaces: tuple[Surface, ...], searcher: Searcher, theta: np.ndarray
) -> tuple[Family, Attempt]:
    """Solve with each bandwidth as wide as its argument's spread, which shrinks on the way."""
    family = _family(system, surfaces, theta, None)
    for _ in range(20):
        found = replace(searcher, max_steps=100, is_loss=False).first(family.at(system, 1.0), theta)
        if found.stop == Stop.DRIFTING:
            break
        theta, old = found.theta, family
        family = _family(system, surfaces, theta, old)
        if (np.abs(np.log(family.scales / old.scales)) < 1.5).all():
            break
    return family, found


def _descend(
    family: Family, first: Attempt, start: np.ndarray, level: float, judge: Judge
) -> Solution:
    """Take the smoothing away, finish on the exact function, and estimate the bread."""
    system, exact = first.system, family.unsmoothed(first.system)
    start = first.system.base[system.free] if first.stop == Stop.DRIFTING else start
    stages = _by_interior_point(family, first, start, level) or list(
        follow(family, system, start, levels(level / 10), first.diagonal)
    )
    found, limit = stages[-1]
    path = [system.base[system.free], start, *(stage.theta for stage, _ in stages)]
    if not found.is_stationary:
        raise failure.explain(found.after(first), judge.names, 0)
    theta, is_unique = polish.finish(family, exact, found, limit)
    trace = partial(exact.trace_through, [*path, theta])
    return _with_bread(family, first, found, theta, trace, is_unique, judge)


def _by_interior_point(
    family: Family, first: Attempt, theta: np.ndarray, level: float
) -> list[tuple[Attempt, np.ndarray]]:
    """The verified solve at the finest level, by repeated linearisation; empty if that fails."""
    for _ in range(_MAX_LINEARISATIONS):
        model = interior.linearise(family, first.system, theta, first.diagonal)
        if model is None:
            break
        theta, previous = model.propose(first.system, level), theta
        found = solve_at(family, first.system, theta, LAST_LEVEL, first.diagonal, 4)
        if found.is_stationary:
            return [(found, found.theta)]
        if (theta == previous).all() or (first.system.clip(theta) != theta).any():
            break
    return []


def _with_bread(
    family: Family,
    first: Attempt,
    found: Attempt,
    theta: np.ndarray,
    trace: Callable,
    is_unique: bool,
    judge: Judge,
) -> Solution:
    exact, sample = family.unsmoothed(found.system), family.exact.sample
    point = exact.full(theta)
    u = kinks.arguments(family.exact, family.surfaces, point)
    finest = family.bandwidths(LAST_LEVEL)
    touches = np.abs(u) <= 1e3 * finest
    is_wall = np.array([surface.is_wall for surface in family.surfaces])
    if (touches & is_wall).any():
        return _without_bread(family, first, theta, trace, "wall", judge)

    is_spread = np.ptp(u, axis=0) > 1e3 * finest
    widths = np.array(
        [
            bandwidth(column, sample) if wide else 0.0
            for column, wide in zip(u.T, is_spread & ~is_wall, strict=True)
        ]
    )
    bread = family.with_bandwidths(found.system, np.maximum(widths, finest), "normal")
    # With a parameter held by a kink, the frame needs more than one evaluation to adapt.
    steps = 1 if is_spread.all() else 3
    curved = attempt(bread, theta, steps, boldness=0.0, like=first.diagonal, confirm=False)
    diagonal = curved.diagonal
    if diagonal.flat.any() or not (diagonal.curvature > 0).all():
        return _without_bread(family, first, theta, trace, "sparse", judge)

    stuck = touches.all(0)
    not_normal = np.zeros(len(point), bool)
    if stuck.any():
        not_normal = kinks.normals(family.exact, family.surfaces, point, np.arange(1))[1][
            0, stuck
        ].any(0)
    left, right, _ = unit_frame(curved)
    meat = found.system.rows.sum(kernels.local, exact.full(found.theta), left, right).meat
    repeats = np.ones(len(u)) if sample.counts is None else sample.counts
    roughness = Roughness(
        family,
        first.diagonal,
        curved,
        "kink" if stuck.any() else None,
        widths[widths > 0],
        int(repeats @ touches[:, ~stuck].any(1)),
        is_unique,
    )
    solution = locate(curved, judge.parameters, theta)
    return replace(
        solution,
        attempt=replace(found, regular=np.asarray(False)),
        meat=meat,
        value=float(exact.slope(theta).value),
        path=trace,
        not_normal=not_normal & judge.parameters.free,
        roughness=roughness,
    )


def _without_bread(
    family: Family, found: Attempt, theta: np.ndarray, trace: Callable, cause: str, judge: Judge
) -> Solution:
    exact = family.unsmoothed(found.system)
    point, size = exact.full(theta), len(exact.base)
    nowhere = np.zeros(size, bool)
    return Solution(
        found,
        point,
        float(exact.slope(theta).value),
        trace,
        left=np.zeros((0, size)),
        right=np.zeros((size, 0)),
        meat=np.zeros((0, 0)),
        rounding=np.zeros(0),
        on_bound=nowhere,
        unidentified=nowhere,
        not_normal=judge.parameters.free,
        roughness=Roughness(family, found.diagonal, found, cause, np.zeros(0), 0, True),
    )


def _best_of_starts(
    family: Family,
    first: Attempt,
    best: Solution,
    judge: Judge,
    starts: np.ndarray | int,
    seed: int,
) -> Solution:
    """Each further start begins with less smoothing, so that it keeps to its own basin."""
    solutions = [best]
    for start in other_points(first, starts, seed):
        try:
            solutions.append(_descend(family, first, start, 0.1, judge))
        except EstimationError:
            continue
    resolution = 1e-9 * first.local.size
    is_objective = first.system.is_objective
    if is_objective:
        limit = min(solution.value for solution in solutions) + resolution
        solutions.sort(key=lambda solution: max(solution.value, limit))

    def is_same(known: Optimum, k: int) -> bool:
        # A flat-bottomed minimum is one optimum, wherever on it a start ends.
        is_level = is_objective and abs(known.objective - solutions[k].value) <= resolution
        return is_level or np.allclose(known.estimate, solutions[k].estimate, rtol=1e-6, atol=0)

    optima = tally([Optimum(s.estimate, s.value, 1) for s in solutions], is_same)
    return replace(solutions[0], optima=optima)


def _with_jumps(
    system: System, surfaces: tuple[Surface, ...], judge: Judge, starts: np.ndarray | int, seed: int
) -> Solution:
    """The best point found; an objective that jumps offers no test of having found the best."""
    start = system.base[system.free]
    family = _family(system, surfaces, start, None)
    convex = jumps.surrogate_solution(family, system, start)
    family = _family(system, surfaces, convex if np.isfinite(convex).all() else start, family)
    coarse = attempt(family.at(system, 1.0), convex, 1)
    count = _DEFAULT_STARTS_WITH_JUMPS if np.isscalar(starts) and starts == 1 else starts
    points = np.vstack([convex, start, other_points(coarse, count, seed)])
    ends = np.array([jumps.anneal(family, system, point) for point in points])
    values = np.nan_to_num([system.slope(end).value for end in ends], nan=np.inf)
    best = ends[np.argmin(values)]
    # A classifier's loss ignores the parameters' scale, which annealing inflates without end.
    rescaled = best * np.nan_to_num(np.linalg.norm(convex) / np.linalg.norm(best), nan=1.0)
    is_scale_free = all(system.slope(x).value == values.min() for x in (rescaled, 3 * best))
    best = rescaled if is_scale_free and convex.any() else best
    theta = jumps.refine(family, system, best, coarse.diagonal.right, seed)

    # Parameters in which the objective is smooth are finished without crossing any jump.
    family = _family(system, surfaces, theta, family)
    found = attempt(family.at(system, LAST_LEVEL), theta, 30, confirm=False)
    if system.slope(found.theta).value < system.slope(theta).value:
        theta = found.theta
    trace = partial(system.trace_through, [start, best, theta])
    return _without_bread(
        family, coarse, theta, trace, "scale-free jump" if is_scale_free else "jump", judge
    )
