"""Objectives in which each row looks up a few of many parameters, such as its group's effect.

A row's derivatives are then taken in the parameters that every row reads and in those that it
looks up, and are added into place. A pass costs about n, not n times p squared.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs import out_of_range
from mest_jax.engine.graphs.graph import REARRANGING, Op, Value, Var, among
from mest_jax.engine.kernels import SecondOrder
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing.program import Program
from mest_jax.runtime.settings import Route

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_FEWEST_PARAMETERS = 40
_MAX_LOOKUPS = 8


class Pattern(NamedTuple):
    """The parameters that all rows read; and by lookup, the parameter in each place of its array.

    A place that holds a constant has the number p.
    """

    shared: np.ndarray
    tables: dict[Var, np.ndarray]
    n_lookups: int


class _Derivatives(NamedTuple):
    """With rows on the last axis: what each looks up, its score, and its Hessian's last rows."""

    places: jax.Array
    scores: jax.Array
    bending: jax.Array


def is_sparse(program: Program) -> bool:
    return Route.STRUCTURE.is_enabled and program.derived(find_pattern) is not None


def second_order(rows: Rows, theta: np.ndarray) -> SecondOrder | None:
    """`kernels.second_order` without a frame; None if a row reads a parameter both ways."""
    size, pattern = len(theta), rows.program.derived(find_pattern)
    slope, among_shared, by_place, is_read_twice = rows.sum(_sums, theta)
    if is_read_twice:
        return None
    shared, everything = pattern.shared, np.arange(size + 1)
    matrices = np.zeros((2, size + 1, size + 1))
    matrices[:, shared] = by_place[:, :, :-1].transpose(1, 2, 0)
    matrices[:, :, shared] = by_place[:, :, :-1].transpose(1, 0, 2)
    matrices[:, everything, everything] = by_place[:, :, -1].T
    matrices[:, shared[:, None], shared] = among_shared
    if pattern.n_lookups > 1:
        places, *products = rows.by_column(_crossings, theta)
        for matrix, values in zip(matrices, products, strict=True):
            crossed = np.bincount(places.astype(np.int64).ravel(), values.ravel(), matrix.size)
            matrix += crossed.reshape(matrix.shape) + crossed.reshape(matrix.shape).T
    return SecondOrder._make([*slope, *matrices[:, :-1, :-1], np.zeros(size)])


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


def _scores(rows: Rows, theta: np.ndarray) -> "csr_array | None":
    """Each row's score times its weight, as a sparse matrix; None without such lookups."""
    if not is_sparse(rows.program):
        return None
    from scipy.sparse import csr_array

    pattern = rows.program.derived(find_pattern)
    places, scores = rows.by_column(_placed_scores, theta)
    if np.isin(places[len(pattern.shared) :], pattern.shared).any():
        return None
    count, n_rows = scores.shape
    entries = (scores * rows.sample.row_weights).T.ravel(), places.T.astype(np.int64).ravel()
    matrix = csr_array((*entries, count * np.arange(n_rows + 1)), (n_rows, len(theta) + 1))
    return matrix[:, :-1]


def find_pattern(program: Program) -> Pattern | None:
    graph, size = program.graph, program.size
    is_large = size >= _FEWEST_PARAMETERS and program.is_objective and not program.forward_mode
    if not is_large or not program.primitives & out_of_range.PRIMITIVES:
        return None
    theta = graph.inputs[program.n_consts]
    varying, places = graph.dependents([theta]), {theta: np.arange(size, dtype=float)}
    is_shared, tables = np.zeros(size + 1, bool), {}
    for op in graph.ops:
        moving, name = among(op.inputs, varying), op.name
        if moving and name in REARRANGING and all(v in places for v in moving):
            operands = [
                places[v] if among([v], places) else np.full(v.shape, float(size))
                for v in op.inputs
            ]
            with jax.ensure_compile_time_eval():
                places[op.outputs[0]] = np.asarray(op.bind(operands)[0])
        elif name in out_of_range.PRIMITIVES and moving == [op.inputs[0]] and moving[0] in places:
            tables[op.outputs[0]] = places[moving[0]]
        else:
            for variable in among(moving, places):
                is_shared[places[variable].astype(int)] = True
    shared, count = np.flatnonzero(is_shared[:-1]), sum(v.size for v in tables)
    is_worthwhile = 0 < count <= _MAX_LOOKUPS and 4 * len(shared) <= size
    return Pattern(shared, tables, count) if is_worthwhile else None


def _sums(
    tile: Tile, theta: jax.Array
) -> tuple[kernels.FirstOrder, jax.Array, jax.Array, jax.Array]:
    """The Hessian and the meat among the shared parameters; and by place, with those and itself."""
    shared, size = tile.program.derived(find_pattern).shared, len(theta)
    places, scores, bending = _derivatives(tile, theta)
    first, basis = len(shared), 1.0 * (shared[:, None] == np.arange(size))
    squares = scores * tile.unit_weight
    by_place = jnp.zeros((size + 1, 2, first + 1))
    for k, own in enumerate(places):
        entries = np.r_[:first, first + k]
        products = jnp.stack([bending[k, entries], squares[first + k] * scores[entries]])
        by_place = by_place.at[own].add(jnp.moveaxis(products * tile.weight, -1, 0))
    among_shared = jnp.stack(
        [kernels.jacobian(tile, theta, basis, basis), tile.meat(scores[:first])]
    )
    is_read_twice = jnp.asarray(np.append(basis.any(0), False))[places].sum()
    return kernels.first_order(tile, theta), among_shared, by_place, is_read_twice


def _crossings(tile: Tile, theta: jax.Array) -> jax.Array:
    """For each pair of a row's lookups: its place in a flat matrix, and its two terms there."""
    places, scores, bending = _derivatives(tile, theta)
    i, j = np.triu_indices(len(places), 1)
    scores, bending = scores[-len(places) :], bending[:, -len(places) :]
    terms = jnp.stack([bending[i, j], scores[i] * scores[j] * tile.unit_weight]) * tile.weight
    return jnp.concatenate([(places[i] * (len(theta) + 1) + places[j])[None], terms])


def _placed_scores(tile: Tile, theta: jax.Array) -> jax.Array:
    shared = tile.program.derived(find_pattern).shared
    places, scores, _ = _derivatives(tile, theta)
    return jnp.stack([jnp.vstack([jnp.tile(shared[:, None], len(tile.count)), places]), scores])


def _derivatives(tile: Tile, theta: jax.Array) -> _Derivatives:
    shared, tables, _ = tile.program.derived(find_pattern)
    ends = len(shared) + np.cumsum([0, *(v.size for v in tables)])
    spans = {v: slice(*ends[k : k + 2]) for k, v in enumerate(tables)}

    def of_row(*row: jax.Array) -> _Derivatives:
        def moved(change: jax.Array) -> tuple[jax.Array, jax.Array]:
            places = []

            def rule(op: Op, operands: list[Value]) -> list[Value]:
                outputs = op.bind(operands)
                if not op.outputs or (variable := op.outputs[0]) not in tables:
                    return outputs
                places.append(op.bind([tables[variable], *operands[1:]])[0].ravel())
                own = change[spans[variable]].reshape(variable.shape)
                return [jax.lax.stop_gradient(outputs[0]) + own]

            value = tile.function(theta.at[shared].add(change[: len(shared)]), *row, rule=rule)
            return value, jnp.concatenate(places)

        def along(direction: jax.Array) -> tuple[jax.Array, ...]:
            return jax.jvp(jax.jacfwd(moved, has_aux=True), (zero,), (direction,), has_aux=True)

        zero = jnp.zeros(ends[-1])
        score, bending, places = jax.vmap(along)(jnp.eye(ends[-1])[len(shared) :])
        return _Derivatives(
            jnp.nan_to_num(places[0], nan=len(theta)).astype(int), score[0], bending
        )

    return tile.each_row(of_row)
