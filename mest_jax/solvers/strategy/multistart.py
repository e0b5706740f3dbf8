"""Solving from many start points at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mest_jax.errors import InputError
from mest_jax.problem.parameters import Parameters
from mest_jax.runtime.memory import require_room
from mest_jax.runtime.scope import in_parallel
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.methods import newton
from mest_jax.solvers.solution import Optimum
from mest_jax.solvers.system import System
from mest_jax.types import Array, PyTree

_MAX_STEPS = 500
_CPU_BATCH = 64
# Two ends are one solution within these multiples of the standard error and of rounding error.
_SAME_IN_ERRORS, _SAME_IN_ROUNDINGS = 1e-3, 100

# How many start points there are in all, or those besides `init` as rows.
Starts = int | np.ndarray


def read_starts(starts: int | Sequence[PyTree] | None, parameters: Parameters) -> Starts | None:
    if starts is None:
        return None
    if isinstance(starts, int | np.integer) and starts >= 1:
        # Each start keeps its point, its end and how near another end may lie.
        require_room(int(starts), 3 * (8 * parameters.layout.size + 112), "starts")
        return int(starts) if starts > 1 else None
    is_scalar = not isinstance(starts, list | tuple) and np.ndim(starts) == 0
    if isinstance(starts, int) or is_scalar or not len(starts):
        raise InputError(
            f"starts must be a positive count or a list of points shaped like init, not {starts!r}."
        )
    points = [parameters.layout.flatten(point, "Each point in starts") for point in starts]
    return np.array([parameters.admissible(point) for point in points])


def batch_size(system: System, at_most: int) -> int:
    """How many members Newton's method can carry at once."""
    size, tile_rows = system.rows.program.size, system.rows.shape[1]
    member_bytes = 8 * size * (40 * size + 4 * tile_rows * system.rows.program.width)
    fits = system.rows.working_bytes // member_bytes
    return 2 ** int(np.log2(max(min(fits, at_most), 1)))


def in_batches(
    system: System, starts: np.ndarray, solve: Callable[[np.ndarray], Sequence[Array]]
) -> list[np.ndarray]:
    """The arrays that `solve` gives for a batch of starts, over all of them."""
    rows = system.rows
    # A batch runs until its slowest member ends, and a CPU gains nothing from a large one.
    most = _CPU_BATCH if rows.device.platform == "cpu" else len(starts) * 2
    size = batch_size(system, min(2 * len(starts) - 1, most))

    def run(begin: int) -> list[np.ndarray]:
        own = starts[begin : begin + size]
        return [array[: len(own)] for array in solve(np.resize(own, (size, *own.shape[1:])))]

    # The first batch compiles. The rest share the threads, unless the rows do.
    first, rest = run(0), range(size, len(starts), size)
    others = in_parallel(run, rest, rows.device) if rows.is_resident else map(run, rest)
    return [np.concatenate(parts) for parts in zip(first, *others, strict=True)]


def explore(first: Candidate, starts: Starts, seed: int) -> tuple[np.ndarray, tuple[Optimum, ...]]:
    """The best point reached, and the distinct solutions, best first.

    Roots cannot be ranked, so they stand in the order found, with the one from `init` first.
    """
    system, points = first.system, other_points(first, starts, seed)
    others = in_batches(system, points, lambda own: _ends(newton.solve(system, own, _MAX_STEPS)))
    ends = [_End(*end) for end in (_ends(first), *zip(*others, strict=True))]

    # A start that runs off, as a mixture's can to a spike, does not outrank a solution.
    ends = [end for end in ends if end.is_stationary] or ends
    is_ranked = system.is_objective
    limit = min(float(end.value) for end in ends) + first.resolution
    ends.sort(
        key=lambda end: (max(float(end.value), limit) if is_ranked else 0, not end.is_verified)
    )
    solutions = [end for end in ends if end.is_verified]

    def is_same(known: Optimum, k: int) -> bool:
        end = solutions[k]
        return bool((np.abs(known.estimate[system.free] - end.theta) <= end.nearness).all())

    optima = [Optimum(system.full(end.theta), float(end.value), 1) for end in solutions]
    return ends[0].theta, tally(optima, is_same)


def tally(solutions: list[Optimum], is_same: Callable[[Optimum, int], bool]) -> tuple[Optimum, ...]:
    """Merge repeats. `is_same(known, k)` says whether the k-th solution is a known one."""
    optima: list[Optimum] = []
    for k, solution in enumerate(solutions):
        twin = next((j for j, known in enumerate(optima) if is_same(known, k)), None)
        if twin is None:
            optima.append(solution)
        else:
            optima[twin] = optima[twin]._replace(starts=optima[twin].starts + 1)
    return tuple(optima)


def other_points(first: Candidate, starts: Starts, seed: int) -> np.ndarray:
    """The start points besides `init`, over the free parameters."""
    if isinstance(starts, int):
        return _random_points(first, starts - 1, np.random.default_rng(seed))
    return starts[:, first.system.free]


class _End(NamedTuple):
    """Solutions within `nearness` of `theta` in every parameter are the same one."""

    value: Array
    is_verified: Array
    is_stationary: Array
    theta: np.ndarray
    nearness: np.ndarray


def _ends(found: Candidate) -> tuple[Array, ...]:
    widths = _SAME_IN_ERRORS * found.gap.se + _SAME_IN_ROUNDINGS * found.gap.rounding
    nearness = np.matvec(np.abs(found.factors.right), widths)
    return found.merit, found.is_verified, found.is_stationary, found.estimate, nearness


def _random_points(first: Candidate, count: int, rng: np.random.Generator) -> np.ndarray:
    """Points at which the function is finite, scattered on the scales that the problem shows."""
    system = first.system
    start, lower, upper = (a[system.free] for a in (system.base, system.lower, system.upper))
    centre, spread = start, np.zeros(len(start))
    if first.is_verified:
        centre = first.estimate
        spread = first.standard_errors()[system.free] * np.sqrt(system.rows.sample.n_obs)
    scale = np.maximum(np.abs(start), np.abs(centre))
    scale = np.where(np.maximum(scale, spread) > 0, np.maximum(scale, spread), 1.0)
    observed = system.rows.typical_rows()

    points: list[np.ndarray] = []
    for k in range(20 * count):
        width = scale * 10 ** rng.uniform(-0.5, 1.0)
        point = (start, centre)[k % 2] + width * rng.normal(size=len(start))
        # Locations, such as a peak's or a component's, lie among the data.
        if k % 4 == 2:
            point = np.resize(rng.choice(observed), len(start))
        elif k % 4 == 3:
            from_data = rng.random(len(start)) < max(rng.random(), 1 / len(start))
            point = np.where(from_data, rng.choice(observed.ravel(), len(start)), centre)
        is_box = np.isfinite(upper - lower)
        point = np.where(is_box, lower + rng.random(len(start)) * (upper - lower), point)
        point = np.where(point < lower, 2 * lower - point, point)
        point = np.where(point > upper, 2 * upper - point, point)
        there = system.first_order(point)
        if np.isfinite(there.value + there.score.sum()):
            points.append(point)
        if len(points) == count:
            break
    return np.array(points or [start])
