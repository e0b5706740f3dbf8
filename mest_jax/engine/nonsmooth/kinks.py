"""Which switches are real kinks or jumps, and which are only how a smooth function is spelled.

For a sample of rows, the parameters are moved onto each switch's surface u = 0, and the formulas
of its two sides are compared there. Switches that share a surface change sides together.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing.compose import derivative
from mest_jax.runtime.perturb import perturbed
from mest_jax.types import Array

SURVEY_OFFSET = 1e-2
_CLOSE_OFFSET = 1e-6
_FEWEST_SURVEYED_ROWS, _MOST_SURVEYED_ROWS, _SURVEY_ENTRIES = 8, 512, 2**21
# A mean sense times this rounds to +-1 if over 10 rows in 11 agree that a surface is shared.
_CONSENSUS = 0.55
_PROJECTION_STEPS = 12
# Shares of u, or of the way from a surface back to theta.
_LEAST_MISS, _OFF_A_TIE, _REACHED, _BESIDE = 1e-16, 1e-14, 1e-5, 1e-4
# Two sides agree to within these shares of their own size, and of a typical row's.
_VALUE_ROUNDING, _SCORE_ROUNDING, _NOISE_FLOOR = 1e-9, 1e-7, 1e-13
# People also write a huge constant for infinity.
_HUGE = 1e4


class Break(IntEnum):
    """What happens at a surface, in increasing order of severity."""

    UNREACHED = 0
    UNDEFINED = 1  # A side's formula is not defined beyond it.
    NONE = 2
    KINK = 3  # The estimating function jumps.
    JUMP = 4  # The objective itself jumps.
    WALL_BELOW = 5  # The objective is infinite where u < 0.
    WALL_ABOVE = 6


@dataclass(frozen=True)
class Surface:
    """`sides` is +1 or -1 for the switches on this surface, by their sense, and 0 for the rest.

    A wall is oriented so that the function is finite on its positive side. A surface
    `is_partial` if it makes no break in some rows.
    """

    leader: int
    sides: tuple[int, ...]
    kind: Break
    is_partial: bool = field(default=False, compare=False)

    @property
    def is_wall(self) -> bool:
        return self.kind >= Break.WALL_BELOW


def sides_of(surfaces: tuple[Surface, ...]) -> np.ndarray:
    return np.array([surface.sides for surface in surfaces], float)


def find_surfaces(rows: Rows, theta: np.ndarray, on_all_rows: bool = False) -> tuple[Surface, ...]:
    """The surfaces where the function breaks, by default as far as a sample of the rows shows.

    Each switch is judged from beside `theta`; if its surface is out of reach, from nearer still.
    """
    count = rows.program.switches.count
    if not count:
        return ()
    everyone = np.arange(rows.sample.n_rows)
    sample = rows.take(everyone, (1, _cheap_size(rows))) if on_all_rows else some_of(rows, everyone)
    findings = sample.map(row_verdicts, perturbed(theta, SURVEY_OFFSET))
    if (unreached := (findings[:, :, 0] <= Break.UNDEFINED).all(0)).any():
        closer = sample.map(row_verdicts, perturbed(theta, _CLOSE_OFFSET))
        findings[:, unreached] = closer[:, unreached]
    verdicts, shared = findings[:, :, 0], findings[:, :, 1:]
    surfaces, seen = [], np.zeros(count, bool)
    for k in range(count):
        if seen[k]:
            continue
        reached = verdicts[:, k] > Break.UNREACHED
        sides = np.rint(shared[reached, k].sum(0) / max(reached.sum(), 1) * _CONSENSUS) * ~seen
        sides[k] = 1
        seen |= sides != 0
        kind = Break(verdicts[:, k].max())
        if kind not in (Break.NONE, Break.UNDEFINED):
            # A surface out of reach here may be within reach later, so it counts as a kink.
            sides *= -1 if kind == Break.WALL_ABOVE else 1
            senses, is_partial = tuple(sides.astype(int).tolist()), Break.NONE in verdicts[:, k]
            surfaces.append(Surface(k, senses, max(kind, Break.KINK), is_partial))
    return tuple(surfaces)


def is_surveyed_fully(rows: Rows) -> bool:
    """Whether `find_surfaces` sees all of the rows by default."""
    return not rows.program.switches.count or rows.sample.n_rows <= _cheap_size(rows)


def matters(rows: Rows, surfaces: tuple[Surface, ...], theta: np.ndarray) -> np.ndarray:
    """Whether a row's function depends on its side of a surface at all: rows by surfaces."""
    if not any(surface.is_partial for surface in surfaces):
        return np.ones((1, len(surfaces)), bool)
    return rows.map(_matters, perturbed(theta, _CLOSE_OFFSET), sides_of(surfaces))


def arguments(rows: Rows, surfaces: tuple[Surface, ...], theta: np.ndarray) -> np.ndarray:
    """Each row's u for each surface: rows by surfaces."""
    leaders = [surface.leader for surface in surfaces]
    return rows.map(row_arguments, theta)[:, leaders] * [s.sides[s.leader] for s in surfaces]


def argument_spreads(
    rows: Rows, surfaces: tuple[Surface, ...], theta: np.ndarray, moves: np.ndarray
) -> np.ndarray:
    """The root sum of squares of each u's change under the rows of `moves`: rows by surfaces."""
    return rows.map(_argument_spreads, theta, moves)[:, [surface.leader for surface in surfaces]]


def are_untouched(rows: Rows, surfaces: tuple[Surface, ...], theta: np.ndarray) -> bool:
    """Whether all rows lie on one side of each surface, as they do of a guard against log(0)."""
    u = arguments(rows, surfaces, theta)
    return bool(((u > 0).all(0) | (u < 0).all(0)).all())


def jump_sizes(rows: Rows, surfaces: tuple[Surface, ...], theta: np.ndarray) -> np.ndarray:
    """What the mean objective gains when a row crosses to a surface's positive side."""
    return rows.map(_jump_sizes, theta, sides_of(surfaces))


def linear_terms(
    rows: Rows, surfaces: tuple[Surface, ...], theta: np.ndarray, left: Array, right: Array
) -> np.ndarray:
    """u, its gradient and the score's jump in the frame, and the state; by surfaces by rows."""
    leaders = np.array([surface.leader for surface in surfaces])
    return rows.by_column(_linear_terms, theta, left, right, leaders, sides_of(surfaces))


def some_of(rows: Rows, chosen: np.ndarray) -> Rows:
    """The rows `chosen`, or as many of them as is cheap, in a shape that never recompiles."""
    limit = _cheap_size(rows)
    if len(chosen) > limit:
        chosen = np.sort(np.random.default_rng(0).choice(chosen, limit, replace=False))
    return rows.take(chosen, (1, limit))


def _cheap_size(rows: Rows) -> int:
    size = rows.program.switches.count * max(rows.program.switches.count, rows.program.size)
    fitting = 2 ** np.floor(np.log2(_SURVEY_ENTRIES / size))
    return int(np.clip(fitting, _FEWEST_SURVEYED_ROWS, _MOST_SURVEYED_ROWS))


def _across(
    tile: Tile, theta: jax.Array, sides: jax.Array, compare: Callable[..., jax.Array] = operator.sub
) -> jax.Array:
    """Each row's function on the positive side of one surface, compared with the other side's."""

    def of_row(*row: jax.Array) -> jax.Array:
        forced = partial(tile.program.switches.forced, [*tile.consts, theta, *row])
        return compare(forced(sides), forced(-sides))

    return tile.each_row(of_row)


def _matters(tile: Tile, theta: jax.Array, sides: jax.Array) -> jax.Array:
    return jax.vmap(partial(_across, tile, theta, compare=lambda a, b: jnp.any(a != b)))(sides)


def row_arguments(tile: Tile, theta: jax.Array) -> jax.Array:
    return tile.each_row(lambda *row: tile.program.switches.run([*tile.consts, theta, *row])[1])


def _argument_spreads(tile: Tile, theta: jax.Array, moves: jax.Array) -> jax.Array:
    return jnp.linalg.norm(tile.derivatives(partial(row_arguments, tile), theta, moves), axis=0)


def _linear_terms(
    tile: Tile, theta: jax.Array, left: Value, right: Value, leaders: Value, sides: Value
) -> jax.Array:
    def jump(own: jax.Array) -> jax.Array:
        if tile.program.is_objective:
            return tile.derivatives(lambda t: _across(tile, t, own), theta, left)
        return left @ _across(tile, theta, own)

    _, u, state = tile.each_row(lambda *row: tile.program.switches.run([*tile.consts, theta, *row]))
    slopes = tile.derivatives(lambda t: row_arguments(tile, t)[leaders], theta, right.T)
    jumps = jax.vmap(jump, out_axes=1)(sides)
    return jnp.concatenate([u[None, leaders], slopes, jumps, state[None, leaders]])


def _jump_sizes(tile: Tile, theta: jax.Array, sides: jax.Array) -> jax.Array:
    return jax.vmap(partial(_across, tile, theta))(sides) * tile.weight


def row_verdicts(tile: Tile, theta: jax.Array) -> jax.Array:
    """For each switch, its `Break` and then the sense of each switch that shares its surface."""
    switches, is_objective = tile.program.switches, tile.program.is_objective
    gradient = derivative(tile.program)

    def survey(k: jax.Array, *row: jax.Array) -> tuple[jax.Array, ...]:
        def us(t: jax.Array) -> jax.Array:
            return switches.run([*tile.consts, t, *row])[1]

        def project(_: jax.Array, t: jax.Array) -> jax.Array:
            normal = gradient(lambda t: us(t)[k])(t)
            return t - us(t)[k] * normal / (normal @ normal)

        near = jax.lax.fori_loop(0, _PROJECTION_STEPS, project, theta)
        # Two more steps leave only rounding error, which no seamless join can turn into a jump.
        on_surface = jax.lax.fori_loop(0, 2, project, near)
        remaining = jnp.linalg.norm(on_surface - near)
        # Exactly on a tie, the derivative of a maximum would be the same on both sides.
        back = theta - on_surface
        on_surface += _OFF_A_TIE * (back + jnp.sign(back) * jnp.abs(on_surface))
        before, after = us(theta), us(on_surface)
        miss = jnp.maximum(jnp.abs(after[k] / before[k]), _LEAST_MISS)
        # Steps that do not shrink are approaching a limit, not a crossing.
        reached = (miss < _REACHED) & (remaining <= _REACHED * jnp.linalg.norm(on_surface - theta))
        shares = (jnp.abs(after) <= jnp.sqrt(miss) * jnp.abs(before)) & reached
        sides = shares * jnp.sign(before * before[k])

        def side(t: jax.Array, sense: jax.Array) -> tuple[jax.Array, jax.Array]:
            def output(t: jax.Array) -> jax.Array:
                return switches.forced([*tile.consts, t, *row], sense * sides)

            return (output(t), gradient(output)(t)) if is_objective else (sense * 0, output(t))

        # At theta a second switch, as in a clip, may hide the difference between the two sides.
        beside = on_surface + _BESIDE * (theta - on_surface)
        points, senses = jnp.stack([on_surface, theta, beside]), jnp.array([1.0, -1] * 3)
        return reached, miss, sides, *jax.vmap(side)(points.repeat(2, 0), senses)

    def judge(k: jax.Array) -> jax.Array:
        reached, miss, sides, values, scores = tile.each_row(partial(survey, k))

        def breaks(x: jax.Array, rounding: float) -> jax.Array:
            # Across a seamless join, the difference shrinks with the distance to it.
            there, away = jnp.abs(x[0] - x[1]), jnp.fmax(jnp.abs(x[2] - x[3]), jnp.abs(x[4] - x[5]))
            typical = jnp.nan_to_num(jnp.abs(x[2]), posinf=0.0).mean(-1, keepdims=True)
            noise = rounding * (jnp.abs(x[0]) + jnp.abs(x[1])) + _NOISE_FLOOR * typical
            return (there > jnp.maximum(noise, jnp.sqrt(miss) * away)).reshape(-1, len(miss)).any(0)

        finite = jnp.isfinite(values)

        def is_wall(good: int, bad: int) -> jax.Array:
            is_huge = (values[bad] > _HUGE * jnp.abs(values[good])) & scores[good].any(0)
            is_constant = (values[good] != 0) & (scores[bad] == 0).all(0)
            is_stand_in = is_huge & is_constant & (values[bad] >= _HUGE)
            return finite[good] & ((values[bad] == jnp.inf) | is_stand_in)

        verdicts = {
            Break.UNREACHED: ~reached,
            Break.WALL_BELOW: is_wall(0, 1),
            Break.WALL_ABOVE: is_wall(1, 0),
            Break.JUMP: breaks(values, _VALUE_ROUNDING),
            Break.KINK: breaks(scores, _SCORE_ROUNDING),
            Break.NONE: finite[:4].all(0) & jnp.isfinite(scores[:4]).all((0, 1)),
        }
        verdict = jnp.select([*verdicts.values()], [*map(int, verdicts)], int(Break.UNDEFINED))
        return jnp.vstack([verdict, sides]).astype(jnp.int8)

    return jax.lax.map(judge, jnp.arange(switches.count))
