"""A function with its kinks and jumps smoothed over a bandwidth h.

With f* the formula of the other side of a surface, and a = |u| / h, each surface adds

    (f* - f) tail(a) + J h bump(a)

to f. `tail` is a kernel's mass beyond a, and J is the jump in df/du at a kink. The second term
makes this the convolution with that kernel, so that a convex function stays convex however it
was spelled. J is measured at two fixed reference points, and is not differentiated.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.nonsmooth.kinks import Break, Surface, sides_of
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tracing.compose import Group, build
from mest_jax.engine.tracing.program import Program
from mest_jax.types import Array

# "barrier" has tails long enough to guide Newton's method at any bandwidth: it traces the central
# path of an interior-point method. "normal" estimates a density. "logistic" is not a smoothing:
# it replaces each jump of an objective by its convex logistic surrogate.
Kernel = Literal["barrier", "normal", "logistic"]

_UNROLLED_SURFACES = 8


class Tuning(NamedTuple):
    """Arrays over surfaces, except the last two, which have a column for each parameter.

    Attributes:
        strengths: Factors on each surface's term. A wall's term is `-log(u / h)`.
        widening, moves: Under the normal kernel, a row's bandwidth is multiplied by `widening`
            times the spread of its u under the rows of `moves`, where that exceeds 1.
    """

    bandwidths: np.ndarray
    strengths: np.ndarray
    widening: np.ndarray
    moves: np.ndarray
    references: np.ndarray


def smoothed(rows: Rows, surfaces: tuple[Surface, ...], kernel: Kernel, tuning: Tuning) -> Rows:
    """The same rows under the smoothed function."""
    return rows.under(rows.program.derived(_build, surfaces, kernel), [*rows.consts, *tuning])


class _Sides:
    """One row's function at one point, and what it would be across each surface."""

    def __init__(self, program: Program, surfaces: tuple[Surface, ...], inputs: Group) -> None:
        self._forced = partial(program.switches.forced, inputs)
        self._is_objective = program.is_objective
        sides = sides_of(surfaces)
        leaders = np.array([surface.leader for surface in surfaces])
        is_wall = np.array([surface.is_wall for surface in surfaces])
        senses = sides[np.arange(len(sides)), leaders]
        self._sides, self._inside = jnp.asarray(sides), sides[is_wall].sum(0)
        _, arguments, states = program.switches.run(inputs)
        self.u = arguments[leaders] * senses
        self.sign = jnp.where(states[leaders], senses, -senses)
        # Where u is exactly 0, switches on one surface may disagree unless they are told.
        self.value = self._forced(self.sign @ (sides * ~is_wall[:, None]) + self._inside)

    def change(self, k: int | Array) -> jax.Array:
        """f* - f for surface k."""
        own = self._sides[k]
        change = self._forced(jnp.where(own == 0, self._inside, -self.sign[k] * own)) - self.value
        return jnp.where(jnp.isfinite(change), change, 0.0) if self._is_objective else change


def _build(program: Program, surfaces: tuple[Surface, ...], kernel: Kernel) -> Program:
    walls = [k for k, surface in enumerate(surfaces) if surface.is_wall]
    others = [k for k, surface in enumerate(surfaces) if not surface.is_wall]
    is_kink = np.array([surface.kind == Break.KINK for surface in surfaces])
    has_steps = not program.is_objective or not is_kink[others].all()

    def function(consts: Group, tuning: Group, theta: jax.Array, row: Group) -> jax.Array:
        def at(t: jax.Array) -> _Sides:
            return _Sides(program, surfaces, [*consts, t, *row])

        bandwidths, strengths, widening, moves, references = tuning
        if kernel == "normal":
            slopes = jax.jacfwd(lambda t: at(t).u)(references[0])
            bandwidths *= jnp.maximum(1, widening * jnp.linalg.norm(slopes @ moves.T, axis=1))
        here, *elsewhere = map(at, (theta, *references))

        def term(k: int | Array) -> jax.Array:
            change, a = here.change(k), here.sign[k] * here.u[k] / bandwidths[k]
            if has_steps:
                # A row that stays on the step wherever the parameters go counts as written.
                change *= (here.u[k] != 0) | (elsewhere[0].u[k] != 0) | (elsewhere[1].u[k] != 0)
            if kernel == "logistic":
                loss = jnp.logaddexp(0.0, -jnp.sign(change) * a)
                return jnp.minimum(change, 0) + jnp.abs(change) * loss
            tail, bump = (strengths[k] * _chained(shape)(a) for shape in _SHAPES[kernel])
            if not program.is_objective:
                return change * tail
            slope_jump = -sum(there.change(k) * there.sign[k] * there.u[k] for there in elsewhere)
            slope_jump = jnp.nan_to_num(slope_jump / sum(there.u[k] ** 2 for there in elsewhere))
            return change * tail + jnp.asarray(is_kink)[k] * slope_jump * bandwidths[k] * bump

        barriers = (strengths[k] * _relaxed_barrier(here.u[k] / bandwidths[k]) for k in walls)
        value = sum(barriers, here.value)
        if len(others) > _UNROLLED_SURFACES:
            return value + jax.vmap(term)(np.array(others)).sum(0)
        return sum(map(term, others), value)

    each, size = np.zeros(len(surfaces)), program.size
    tuning = [each, each, each, np.zeros((size, size)), np.zeros((2, size))]
    return build(function, [program.const_shapes, tuning], size, [program.row_shapes])


def _chained(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """A function of one number whose derivatives are each formed once, not once per direction."""
    wrapped = jax.custom_jvp(function)

    def slope(a: jax.Array) -> jax.Array:
        return jax.jvp(function, (a,), (jnp.ones_like(a),))[1]

    wrapped.defjvp(lambda x, t: (wrapped(*x), _chained(slope)(*x) * t[0]))
    return wrapped


def _barrier_tail(a: jax.Array) -> jax.Array:
    root = jnp.sqrt(1 + a * a)
    return (1 + 1 / (root + a)) / (2 + 2 * root)


# Each kernel's tail and bump.
_SHAPES = {
    "barrier": (_barrier_tail, lambda a: -jnp.log(1 + jnp.sqrt(1 + a * a)) / 2),
    "normal": (
        lambda a: jax.lax.erfc(a / np.sqrt(2)) / 2,
        lambda a: jnp.exp(-a * a / 2) / np.sqrt(2 * np.pi),
    ),
}


def _relaxed_barrier(z: jax.Array) -> jax.Array:
    """-log(z), continued below 1 by its parabola so that a start beyond the wall is usable."""
    is_inside = z > 1
    return jnp.where(is_inside, -jnp.log(jnp.where(is_inside, z, 1.0)), (z - 1) * (z - 3) / 2)
