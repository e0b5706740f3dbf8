"""Objectives in which each row looks up a few of many parameters, such as its group's effect.

A row's derivatives are then taken in the parameters that every row reads and in those that it
looks up, and are added into place. A pass costs about n, not n times p squared.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs, kernels, lookups
from mest_jax.engine.kernels import Local
from mest_jax.engine.program import Program
from mest_jax.engine.rows import Rows
from mest_jax.engine.tile import Tile

_FEWEST_PARAMETERS = 40
_MAX_LOOKUPS = 8
# Sums taken outside the frame lose this factor in accuracy when they are carried into it.
_MAX_CANCELLATION = 1e6


class Pattern(NamedTuple):
    """The parameters that all rows read; and by lookup, the parameter in each place of its array.

    A place that holds a constant has the number p.
    """

    shared: np.ndarray
    tables: dict[Any, np.ndarray]


class _Derivatives(NamedTuple):
    """With rows on the last axis: what each looks up, its score, and its Hessian's last rows."""

    shared: np.ndarray
    places: np.ndarray
    scores: np.ndarray
    bending: np.ndarray


def local(rows: Rows, theta: np.ndarray, left: np.ndarray, right: np.ndarray) -> Local | None:
    """The sum of `kernels.local`; None without such lookups, or if this would lose its digits."""
    if (found := _derivatives(rows, theta)) is None:
        return None
    size, (shared, _, scores, bending), sample = len(theta), found, rows.sample
    weights, basis = sample.row_weights, np.eye(size)[shared]
    squares = scores * weights * sample.unit_weights
    among_shared = rows.sum(kernels.score_and_jacobian, theta, basis, basis.T)[1]
    hessian = _assemble(size, found, among_shared, bending * weights)
    own = squares[: len(shared)] @ scores[: len(shared)].T
    meat = _assemble(size, found, own, squares[len(shared) :, None] * scores)
    framed = [left @ matrix @ right for matrix in (hessian, meat)]
    for raw, matrix in zip((hessian, meat), framed, strict=True):
        if not (
            left**2 @ np.abs(np.diag(raw)) <= _MAX_CANCELLATION * np.abs(np.diag(matrix))
        ).all():
            return None
    return Local._make([*rows.sum(kernels.slope, theta), *framed, np.zeros(size)])


def absolute_score(rows: Rows, theta: np.ndarray) -> np.ndarray:
    """The sum of `kernels.absolute_score`, for any function."""
    matrix = _scores(rows, theta)
    return rows.sum(kernels.absolute_score, theta) if matrix is None else abs(matrix).sum(0)


def unit_totals(rows: Rows, theta: np.ndarray, left: np.ndarray) -> np.ndarray:
    """The unit sums of `kernels.row_projected_scores`, for any function."""
    clusters = rows.sample.clusters
    if clusters is None or (matrix := _scores(rows, theta)) is None:
        return rows.unit_sums(kernels.row_projected_scores, theta, left)
    members = type(matrix)((np.ones(len(clusters)), clusters, np.arange(len(clusters) + 1)))
    return members.T @ matrix @ left.T


def _scores(rows: Rows, theta: np.ndarray) -> Any:
    """Each row's score times its weight, as a sparse matrix; None without such lookups."""
    if (found := _derivatives(rows, theta)) is None:
        return None
    from scipy.sparse import csr_array

    count, n_rows = found.scores.shape
    shared = np.broadcast_to(found.shared[:, None], (len(found.shared), n_rows))
    entries = (
        (found.scores * rows.sample.row_weights).T.ravel(),
        np.r_[shared, found.places].T.ravel(),
    )
    matrix = csr_array((*entries, count * np.arange(n_rows + 1)), (n_rows, len(theta) + 1))
    return matrix[:, :-1]


def find_pattern(program: Program) -> Pattern | None:
    jaxpr, size = program.closed.jaxpr, program.size
    is_large = size >= _FEWEST_PARAMETERS and program.is_objective and not program.careful
    if not is_large or not program.primitives & lookups.PRIMITIVES:
        return None
    theta = jaxpr.invars[program.n_consts]
    varying, places = jaxprs.dependents(jaxpr, [theta]), {theta: np.arange(size, dtype=float)}
    is_shared, tables = np.zeros(size + 1, bool), {}
    for eqn in jaxpr.eqns:
        moving, name = jaxprs.among(eqn.invars, varying), eqn.primitive.name
        if moving and name in jaxprs.REARRANGING and all(v in places for v in moving):
            operands = [
                places[v] if jaxprs.among([v], places) else np.full(v.aval.shape, float(size))
                for v in eqn.invars
            ]
            with jax.ensure_compile_time_eval():
                places[eqn.outvars[0]] = np.asarray(jaxprs.bind(eqn, operands)[0])
        elif name in lookups.PRIMITIVES and moving == [eqn.invars[0]] and moving[0] in places:
            tables[eqn.outvars[0]] = places[moving[0]]
        else:
            for variable in jaxprs.among(moving, places):
                is_shared[places[variable].astype(int)] = True
    shared, count = np.flatnonzero(is_shared[:-1]), sum(math.prod(v.aval.shape) for v in tables)
    return (
        Pattern(shared, tables) if 0 < count <= _MAX_LOOKUPS and 4 * len(shared) <= size else None
    )


def _derivatives(rows: Rows, theta: np.ndarray) -> _Derivatives | None:
    if (pattern := rows.program.derived(find_pattern)) is None:
        return None
    table = rows.by_column(_row_derivatives, theta)
    places = np.nan_to_num(table[0, len(pattern.shared) :], nan=len(theta)).astype(np.int64)
    is_read_twice = np.isin(places, pattern.shared).any()
    return None if is_read_twice else _Derivatives(pattern.shared, places, table[1], table[2:])


def _row_derivatives(tile: Tile, theta: jax.Array) -> jax.Array:
    shared, tables = tile.program.derived(find_pattern)
    ends = len(shared) + np.cumsum([0, *(math.prod(v.aval.shape) for v in tables)])
    spans = {v: slice(*ends[k : k + 2]) for k, v in enumerate(tables)}

    def of_row(*row: jax.Array) -> jax.Array:
        def moved(change: jax.Array) -> tuple[jax.Array, jax.Array]:
            places = [jnp.zeros(len(shared))]

            def rule(eqn: Any, operands: list[Any]) -> list[Any]:
                outputs = jaxprs.bind(eqn, operands)
                if not eqn.outvars or (variable := eqn.outvars[0]) not in tables:
                    return outputs
                places.append(jaxprs.bind(eqn, [tables[variable], *operands[1:]])[0].ravel())
                own = change[spans[variable]].reshape(variable.aval.shape)
                return [jax.lax.stop_gradient(outputs[0]) + own]

            value = tile.function(theta.at[shared].add(change[: len(shared)]), *row, rule=rule)
            return value, jnp.concatenate(places)

        def along(direction: jax.Array) -> tuple[Any, ...]:
            return jax.jvp(jax.jacfwd(moved, has_aux=True), (zero,), (direction,), has_aux=True)

        zero = jnp.zeros(ends[-1])
        score, bending, places = jax.vmap(along)(jnp.eye(ends[-1])[len(shared) :])
        return jnp.vstack([places[0], score[0], bending])

    return tile.each_row(of_row)


def _assemble(size: int, found: _Derivatives, among_shared: Any, by_lookup: Any) -> np.ndarray:
    """A symmetric matrix, from its block of shared parameters and the rows' other entries."""
    shared, places = found.shared, found.places
    matrix = np.zeros((size + 1, size + 1))
    matrix[np.ix_(shared, shared)] = among_shared
    for own, entries in zip(places, by_lookup, strict=True):
        for j, values in zip(shared, entries, strict=False):
            sums = np.bincount(own, values, size + 1)
            matrix[j] += sums
            matrix[:, j] += sums
        for other, values in zip(places, entries[len(shared) :], strict=True):
            np.add.at(matrix.reshape(-1), own * (size + 1) + other, values)
    return matrix[:-1, :-1]
