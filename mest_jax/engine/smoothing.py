"""A function with its kinks and jumps smoothed over a bandwidth h.

With f* the formula of the other side of a surface, and a = |u| / h, each surface adds

    (f* - f) tail(a) + J h bump(a)

to f. `tail` is a kernel's mass beyond a, and J is the jump in df/du at a kink. The second term
makes this the convolution with that kernel, so that a convex function stays convex however it
was spelled. J is measured at two fixed reference points, and is not differentiated.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs
from mest_jax.engine.kinks import Break, Surface
from mest_jax.engine.program import Program
from mest_jax.engine.rows import Rows

# "barrier" has tails long enough to guide Newton's method at any bandwidth: it traces the central
# path of an interior-point method. "normal" estimates a density. "logistic" is not a smoothing:
# it replaces each jump of an objective by its convex logistic surrogate.
Kernel = Literal["barrier", "normal", "logistic"]

_UNROLLED_SURFACES = 8


def smoothed(
    rows: Rows,
    surfaces: tuple[Surface, ...],
    kernel: Kernel,
    bandwidths: np.ndarray,
    references: np.ndarray,
    wall_weight: float = 0.0,
) -> Rows:
    """The same rows under the smoothed function. A wall becomes `-wall_weight * log(u)`."""
    program = rows.program.derived(_build, surfaces, kernel)
    return rows.under(program, [*rows.consts, bandwidths, references, np.float64(wall_weight)])


def _build(program: Program, surfaces: tuple[Surface, ...], kernel: Kernel) -> Program:
    switches = program.switches
    sides = np.array([surface.sides for surface in surfaces], float)
    leaders = np.array([surface.leader for surface in surfaces])
    senses = sides[np.arange(len(sides)), leaders]
    is_wall = np.array([surface.is_wall for surface in surfaces])
    is_kink = np.array([surface.kind == Break.KINK for surface in surfaces])
    inside = sides[is_wall].sum(0)

    def function(
        consts: list[Any], bandwidths: Any, references: Any, wall_weight: Any, theta: Any, *row: Any
    ) -> Any:
        def across(t: Any) -> tuple[Any, Callable[[Any], tuple[Any, Any, Any]]]:
            """f, and for a surface: f* - f, u, and the sign of the side that the row is on."""
            inputs = [*consts, t, *row]
            _, arguments, states = switches.run(inputs)
            signs = jnp.where(states[leaders], senses, -senses)
            # Where u is exactly 0, switches on one surface may disagree unless they are told.
            agreed = signs @ (sides * ~is_wall[:, None]) + inside
            own = switches.forced(inputs, agreed)

            def other(k: Any) -> tuple[Any, Any, Any]:
                mine = jnp.asarray(sides)[k]
                change = (
                    switches.forced(inputs, jnp.where(mine == 0, inside, -signs[k] * mine)) - own
                )
                u = arguments[jnp.asarray(leaders)[k]] * jnp.asarray(senses)[k]
                return (
                    jnp.where(jnp.isfinite(change), change, 0.0)
                    if program.is_objective
                    else change,
                    u,
                    signs[k],
                )

            return own, other

        value, here = across(theta)
        elsewhere = [across(point)[1] for point in references] if program.is_objective else []

        def correction(k: Any) -> Any:
            change, u, sign = here(k)
            if kernel == "logistic":
                return jnp.minimum(change, 0) + jnp.abs(change) * jnp.logaddexp(
                    0.0, -jnp.sign(change) * sign * u / bandwidths[k]
                )
            tail, bump = (_chained(shape)(sign * u / bandwidths[k]) for shape in _SHAPES[kernel])
            if not program.is_objective:
                return change * tail
            changes, us, signs = map(
                jnp.stack, zip(*(there(k) for there in elsewhere), strict=True)
            )
            slope_jump = jnp.nan_to_num(-jnp.sum(changes * signs * us) / jnp.sum(us**2))
            return change * tail + jnp.asarray(is_kink)[k] * slope_jump * bandwidths[k] * bump

        for k in np.flatnonzero(is_wall):
            value += wall_weight * _relaxed_barrier(here(k)[1] / bandwidths[k])
        soft = np.flatnonzero(~is_wall)
        if len(soft) > _UNROLLED_SURFACES:
            return value + jax.vmap(correction)(soft).sum(0)
        return sum(map(correction, soft.tolist()), value)

    shapes = jaxprs.shapes_of(program.closed.jaxpr.invars)
    extras = [np.zeros(len(surfaces)), np.zeros((2, program.size)), np.float64(0)]
    traced = jax.make_jaxpr(function)(
        shapes[: program.n_consts], *extras, *shapes[program.n_consts :]
    )
    closed, _ = jaxprs.prune(traced, [True] * len(traced.jaxpr.invars))
    return Program(closed, program.n_consts + len(extras))


def _chained(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function of one number whose derivatives are each formed once, not once per direction."""
    wrapped: Any = jax.custom_jvp(function)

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
