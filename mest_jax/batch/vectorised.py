"""The members that can be solved in packs, and their covariances.

A member leaves here only if a single fit would call it regular and give it every standard error.
The thresholds are stricter than that fit's, which takes all other members.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from mest_jax.batch.datasets import Members
from mest_jax.engine import kernels
from mest_jax.engine.graphs import out_of_range
from mest_jax.engine.nonsmooth import census
from mest_jax.engine.rows import checks
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.segments import Pool, Segments
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing import closures
from mest_jax.engine.tracing.program import trace
from mest_jax.engine.tracing.row_function import RowFunction
from mest_jax.errors import InputError
from mest_jax.inference.covariances import kinds
from mest_jax.inference.covariances.kinds import CovarianceChoice
from mest_jax.problem.data import Data, read_data
from mest_jax.problem.definition import Missing
from mest_jax.problem.model import Model, sign_of
from mest_jax.problem.parameters import Parameters
from mest_jax.problem.read_design import SELECTING, read_sample
from mest_jax.problem.sample import Sample
from mest_jax.runtime.blas import serial_if_small
from mest_jax.runtime.scope import default_device, in_parallel
from mest_jax.runtime.settings import Route
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.linalg import diagonal_of, inverse_root
from mest_jax.solvers.methods import full_newton, newton
from mest_jax.solvers.slope import agreement
from mest_jax.solvers.system import System

_MAX_PARAMETERS = 64
_MAX_SWITCHES = 32
# Fewer members than this are fitted singly sooner than a further route is compiled.
_WORTH_COMPILING = 16
_TRUST_REGION_MEMBERS, _TRUST_REGION_STEPS = 64, 100
# A variance must exceed its noise: a share of the scores' spread, and a multiple of their rounding.
_NOISE_SHARE, _ROUNDING_MARGIN = 1e-10, 1e4
_SINGULAR_MEAT = 1e-8  # A pivot's square, as a share of the trace.
_NEAR_LEVERAGE_ONE = 1e-3
_NEAR_BOUND = 1e-3  # In standard errors.


class Solved(NamedTuple):
    members: np.ndarray
    estimate: np.ndarray
    cov: np.ndarray
    objective: np.ndarray
    n_obs: np.ndarray
    cov_type: str
    route: tuple[str, ...]


_Proposer = Callable[[System, np.ndarray], Candidate]


def solve(
    model: Model,
    parameters: Parameters,
    members: Members,
    cov: CovarianceChoice | None,
    missing: Missing,
) -> Iterator[Solved]:
    """Yield the members that are verified, a pack at a time."""
    source = read_data(members.data)
    traced = trace(RowFunction(model, parameters.layout, source))
    sample, columns, intact = _read_rows(source, traced.dtypes, members, missing)
    kind, program = kinds.read_kind(cov, model.kind, sample.facts), traced.program
    closures.check_reads_its_row(traced, columns, int(members.edges[1]))
    if (
        kind not in kinds.OF_ROWS
        or program.size > _MAX_PARAMETERS
        or program.switches.has_others
        or program.switches.count > _MAX_SWITCHES
    ):
        return
    order, edges = _placed(members, sample)
    pool = Pool(program, traced.consts, columns, sample, order, edges, default_device())
    if program.primitives & out_of_range.PRIMITIVES:
        try:
            rows = Rows(program, traced.consts, columns, sample, (pool.device,))
            checks.check_indexing(rows, parameters.start)
        except InputError:
            return  # Single fits say which members and rows are at fault.

    # Each proposer, with the size of batch for which its step is compiled.
    proposers: list[tuple[_Proposer, int | None]] = [
        (full_newton.solve_each, None)
    ] * Route.FULL_NEWTON.is_enabled
    proposers.append((partial(_by_trust_region, model.kind == "loss"), _TRUST_REGION_MEMBERS))
    sizes = np.diff(pool.edges)
    waiting = np.flatnonzero(intact & (sizes > 0))
    with serial_if_small(program.size):
        for propose, size in proposers:
            run = partial(
                _solve_pack, pool, parameters, sign_of(model.kind), str(kind), propose, size
            )
            packs = [waiting[own] for own in pool.packed(sizes[waiting], size)]
            left_over = [waiting[:0]]
            for solved, rest in in_parallel(run, packs, pool.device):
                left_over.append(rest)
                yield from solved
            waiting = np.concatenate(left_over)
            if len(waiting) < _WORTH_COMPILING:
                return


def _by_trust_region(is_loss: bool, system: System, starts: np.ndarray) -> Candidate:
    found = newton.solve(system, starts, _TRUST_REGION_STEPS).by_way_of(Route.VECTORISED)
    is_open = is_loss & found.needs_second_opinion  # Which only a single fit gets.
    return replace(found, is_verified=found.is_verified & ~is_open)


def _solve_pack(
    pool: Pool,
    parameters: Parameters,
    sign: float,
    kind: str,
    propose: _Proposer,
    size: int | None,
    chosen: np.ndarray,
) -> tuple[list[Solved], np.ndarray]:
    """The members solved, and those that another proposer might solve."""
    is_real = np.arange(size or len(chosen)) < len(chosen)
    rows = Segments(pool, chosen := np.resize(chosen, len(is_real)))
    system, starts = System.of(rows, parameters), np.tile(parameters.start, (len(chosen), 1))
    if not (is_smooth := is_real & _is_smooth(rows, starts)).any():
        return [], chosen[:0]
    found = propose(system, starts[:, system.free])
    estimate, cov, is_plain = _conclude(found, rows.observations[:, None], kind)
    kept = is_smooth & found.is_verified & is_plain & _is_smooth(rows, estimate)
    # The census has seen every row's switches, so only other operations are in doubt.
    kept &= ~np.logical_or.reduce(
        agreement.compare(system, found, not rows.program.switches.others, None, kept)
    )
    value = found.derivatives.value * (sign if system.is_objective else np.nan)
    figures = (array[kept] for array in (chosen, estimate, cov, value, rows.observations))
    return [Solved._make([*figures, kind, found.route])], chosen[is_smooth & ~found.is_verified]


def _read_rows(
    source: Data, dtypes: Mapping[Hashable, np.dtype], members: Members, missing: Missing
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


def _is_smooth(rows: Segments, thetas: np.ndarray) -> np.ndarray:
    if not rows.program.switches.count:
        return np.ones(len(thetas), bool)
    return census.is_smooth(rows.sum_batch(census.census, thetas))


def _conclude(
    found: Candidate, n: np.ndarray, kind: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Estimates, covariances, and which members show nothing that needs a closer look."""
    system, factors, gap = found.system, found.factors, found.gap
    theta, size = found.estimate, len(system.free)
    root = np.sqrt(factors.curvature)
    right = factors.right / root[:, None, :]
    meat = factors.meat / root[:, None, :] / root[:, :, None]
    variance = np.vecdot(right @ meat, right)

    spread = np.trace(meat, axis1=1, axis2=2)[:, None]
    noise = _NOISE_SHARE * spread * np.vecdot(right, right)
    noise += _ROUNDING_MARGIN * np.matvec(factors.right**2, gap.rounding**2)
    is_plain = (diagonal_of(inverse_root(meat)[1]) ** 2 > _SINGULAR_MEAT * spread).all(1)
    if not system.is_objective:
        left = factors.left / root[:, :, None]
        uncancelled = np.matvec(np.abs(right @ left), np.sqrt(found.derivatives.spread / n))
        noise += _NOISE_SHARE * uncancelled**2
        if not is_plain[found.is_verified].all():
            # An equation may well be the same in all rows, but must not rest on a single one.
            contrast = system.sum(_odd_less_even_rows, found.theta, *system.frame(left, right))
            sizes = np.abs(np.linalg.eigvals(np.nan_to_num(contrast, posinf=0.0, neginf=0.0)))
            is_plain |= (np.abs(sizes - 1) > _NEAR_LEVERAGE_ONE).all(1)
    is_plain &= (variance > noise).all(1) & (n[:, 0] > size) & ~factors.pinned.any(1)
    if system.bounds is not None:
        room = np.minimum(theta - system.bounds[0], system.bounds[1] - theta)
        is_plain &= (room > _NEAR_BOUND * np.sqrt(variance)).all(1)

    meat = kinds.from_rows(kind, meat, n[:, :, None], size)
    right = system.frame(right, right)[1]
    cov = right @ meat @ right.mT
    return system.full(theta), (cov + cov.mT) / 2, is_plain


def _odd_less_even_rows(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array
) -> jax.Array:
    """The difference of their Jacobians, in which a row of leverage 1 is an eigenvalue of +-1."""
    signed = replace(tile, unit_weight=tile.unit_weight * (-1.0) ** np.arange(len(tile.count)))
    return kernels.jacobian(signed, theta, left, right.T)
