"""The members that can be solved in stacks, and their covariances.

A member leaves here only if a single fit would call it regular and give it every standard error.
The thresholds are stricter than that fit's, which takes all other members.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mest_jax.batch.members import Members
from mest_jax.engine import closures, faults, kernels, lookups, smoothness
from mest_jax.engine.lapack import serial_if_small
from mest_jax.engine.program import trace
from mest_jax.engine.row_function import RowFunction
from mest_jax.engine.rows import Rows
from mest_jax.engine.runtime import default_device, in_parallel
from mest_jax.engine.stack import Pool, Stack
from mest_jax.engine.tile import Tile
from mest_jax.errors import InputError
from mest_jax.inference.covariance import read_kind
from mest_jax.problem.data import Data, read_data
from mest_jax.problem.model import Model, sign_of
from mest_jax.problem.parameters import Parameters
from mest_jax.problem.sample import Sample
from mest_jax.problem.selection import SELECTING, read_sample
from mest_jax.solvers import agreement, stacked
from mest_jax.solvers.stacked import Found, StackedSystem
from mest_jax.solvers.system import System

_COVARIANCES = ("HC0", "HC1", "model", "opg")
_MAX_PARAMETERS = 64
_MAX_SWITCHES = 32
# Fewer members than this are fitted singly sooner than a further route is compiled.
_WORTH_COMPILING = 16


class Solved(NamedTuple):
    members: np.ndarray
    estimate: np.ndarray
    cov: np.ndarray
    objective: np.ndarray
    n_obs: np.ndarray
    cov_type: str


def solve(
    model: Model, parameters: Parameters, members: Members, cov: Any, missing: str
) -> Iterator[Solved]:
    """Yield the members that are verified, a stack at a time."""
    source = read_data(members.data)
    traced = trace(RowFunction(model, parameters.layout, source))
    sample, columns, intact = _read_rows(source, traced.dtypes, members, missing)
    kind, program = read_kind(cov, model.kind, sample), traced.program
    closures.check_reads_its_row(traced, columns, int(members.edges[1]))
    if (
        kind not in _COVARIANCES
        or program.size > _MAX_PARAMETERS
        or program.switches.has_others
        or program.switches.count > _MAX_SWITCHES
    ):
        return
    pool = Pool(
        program, traced.consts, columns, sample, *_placed(members, sample), default_device()
    )
    if program.primitives & lookups.PRIMITIVES:
        try:
            rows = Rows(program, traced.consts, columns, sample, (pool.device,))
            faults.check_indexing(rows, parameters.start)
        except InputError:
            return  # Single fits say which members and rows are at fault.

    safeguarded = partial(stacked.by_trust_region, is_loss=model.kind == "loss")
    routes = (stacked.by_plain_steps, None), (safeguarded, stacked.TRUST_REGION_MEMBERS)
    waiting = np.flatnonzero(intact & (np.diff(pool.edges) > 0))
    with serial_if_small(program.size):
        for route, at_most in routes:
            run = partial(_solve_stack, pool, parameters, sign_of(model.kind), str(kind), route)
            left_over = [waiting[:0]]
            for solved, rest in in_parallel(run, pool.packed(waiting, at_most), pool.device):
                left_over.append(rest)
                yield from solved
            waiting = np.concatenate(left_over)
            if len(waiting) < _WORTH_COMPILING:
                return


def _solve_stack(
    pool: Pool,
    parameters: Parameters,
    sign: float,
    kind: str,
    route: Callable[[StackedSystem], Found],
    chosen: np.ndarray,
) -> tuple[list[Solved], np.ndarray]:
    """The members solved, and those that another route might solve."""
    stack: Any = Stack(pool, chosen)
    is_smooth = _is_smooth(stack, np.tile(parameters.start, (len(chosen), 1)))
    if not is_smooth.any():
        return [], chosen[:0]
    system = StackedSystem(**System.of(stack, parameters).parts)
    found = route(system)
    estimate, cov, is_plain = _conclude(system, found, kind)
    kept = is_smooth & found.verified & is_plain & _is_smooth(stack, estimate)
    # The census has seen every row's switches, so only other operations are in doubt.
    faults_in_slope = agreement.compare(
        system, found, not stack.program.switches.others, None, kept
    )
    kept &= ~np.logical_or.reduce(faults_in_slope)
    value = found.local.value * (sign if system.is_objective else np.nan)
    solved = Solved(chosen[kept], estimate[kept], cov[kept], value[kept], stack.n_obs[kept], kind)
    return [solved], chosen[is_smooth & ~found.verified]


def _read_rows(
    source: Data, dtypes: Any, members: Members, missing: str
) -> tuple[Sample, list[np.ndarray], np.ndarray]:
    """The pooled sample, and the members that have no missing value to be refused."""
    design = {name: members.design.get(name) for name in SELECTING}
    try:
        return *read_sample(source, dtypes, missing=missing, **design), np.ones(len(members), bool)
    except InputError:
        if missing not in ("raise", "pass"):
            raise
    sample, columns = read_sample(source, dtypes, missing="drop", **design)
    return sample, columns, np.diff(_placed(members, sample)[1]) == np.diff(members.edges)


def _placed(members: Members, sample: Sample) -> tuple[np.ndarray | None, np.ndarray]:
    """The members' order and edges among the rows that the sample kept."""
    if not sample.n_left_out:
        return members.order, members.edges
    place = np.full(sample.n_rows + sample.n_left_out, -1)
    place[sample.positions] = np.arange(sample.n_rows)
    place = place if members.order is None else place[members.order]
    return place[place >= 0], np.r_[0, np.cumsum(place >= 0)][members.edges]


def _is_smooth(stack: Stack, thetas: np.ndarray) -> np.ndarray:
    if not stack.program.switches.count:
        return np.ones(len(thetas), bool)
    return smoothness.is_smooth(stack.sum_batch(smoothness.census, None, thetas))


def _conclude(system: StackedSystem, found: Found, kind: str) -> tuple[Any, Any, Any]:
    """Estimates, covariances, and which members show nothing that needs a closer look."""
    diagonal, gap, n = found.diagonal, found.gap, system.rows.n_obs[:, None]
    theta, size = found.theta + np.matvec(diagonal.right, gap.step), len(system.free)
    root = np.sqrt(diagonal.curvature)
    right = diagonal.right / root[:, None, :]
    meat = diagonal.meat / root[:, None, :] / root[:, :, None]
    variance = np.vecdot(right @ meat, right)

    spread = np.trace(meat, axis1=1, axis2=2)[:, None]
    noise = 1e-10 * spread * np.vecdot(right, right)
    noise += 1e4 * np.matvec(diagonal.right**2, gap.rounding**2)
    whiten, pivots = stacked.inverse_root(meat)
    is_plain = (pivots > 1e-8 * spread).all(1)
    if not system.is_objective:
        left = diagonal.left / root[:, :, None]
        noise += 1e-10 * np.matvec(np.abs(right @ left), np.sqrt(found.local.spread / n)) ** 2
        if not is_plain[found.verified].all():
            # An equation may well be the same in all rows, but must not rest on a single one.
            contrast = system.sum(_odd_less_even_rows, found.theta, *system.frame(left, right))
            sizes = np.abs(np.linalg.eigvals(np.nan_to_num(contrast, posinf=0.0, neginf=0.0)))
            is_plain |= (np.abs(sizes - 1) > 1e-3).all(1)
    is_plain &= (variance > noise).all(1) & (n[:, 0] > size) & ~diagonal.pinned.any(1)
    if system.bounds is not None:
        room = np.minimum(theta - system.bounds[0], system.bounds[1] - theta)
        is_plain &= (room > 1e-3 * np.sqrt(variance)).all(1)

    n = n[:, :, None]
    if kind == "model":
        meat = np.eye(size) / n
    elif kind == "opg":
        meat = whiten.mT @ whiten / n**2
    elif kind == "HC1":
        meat = meat * n / (n - size)
    right = system.frame(right, right)[1]
    cov = right @ meat @ right.mT
    return system.full(theta), (cov + cov.mT) / 2, is_plain


def _odd_less_even_rows(tile: Tile, theta: Any, left: Any, right: Any) -> Any:
    """The difference of their Jacobians, in which a row of leverage 1 is an eigenvalue of +-1."""
    signed = replace(tile, unit_weight=tile.unit_weight * (-1.0) ** np.arange(len(tile.count)))
    return kernels.jacobian(signed, theta, left, right.T)
