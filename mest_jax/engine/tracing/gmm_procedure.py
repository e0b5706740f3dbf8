"""All of GMM as one set of equations, in which the weight matrix is estimated with the rest.

With S the inverse of W, the multipliers `l = W gbar` turn a step's minimum into
`mean(G' l) = 0` and `mean(g) - S l = 0`. Each S is a mean over rows, so `S l` is one too, and W
needs no parameters of its own. Moments are whitened by their step's root, so that S is about I.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs.graph import Value
from mest_jax.engine.tracing.compose import Group, build, derivative, of_theta
from mest_jax.engine.tracing.program import Program
from mest_jax.types import Array


class ProcedureForm(NamedTuple):
    """Which equations there are.

    Attributes:
        method: As in `Weighting`.
        first: S in the first step: "given"; or, for a column f, the mean of `f f'` for
            "instruments" and of `diag(f^2)` for "squares".
    """

    method: str
    first: str
    is_centered: bool
    is_clustered: bool

    def sizes(self, size: int, count: int) -> list[int]:
        """Of the parts of `Unknowns`, for `size` parameters and `count` moments."""
        is_twice, centred = self.method == "two-step", self.is_centered
        first = [size * is_twice, count * is_twice]
        return [size, count, *first, count * centred, int(centred and self.method == "cue")]


class Unknowns(NamedTuple):
    """The last step's, the first's of two, and the means of the moments and of `own` below."""

    theta: Array
    multipliers: Array
    first_theta: Array
    first_multipliers: Array
    centre: Array
    offset: Array


class Constants(NamedTuple):
    """Each step's root, and the part of its S that no row owns; and where S was taken."""

    root: Array
    remainder: Array
    first_root: Array
    first_remainder: Array
    anchor: Array


class Columns(NamedTuple):
    """What each row holds besides its data. What a form does not need has no entries.

    Attributes:
        factor: f, whitened.
        weight: That of the row's unit: its own sampling weight, or its cluster's total.
        total, slope: The cluster's moments at the anchor, and the gradient of `l @ total`.
    """

    factor: Array
    weight: Array
    total: Array
    slope: Array


def with_weighting(moments: Program, form: ProcedureForm) -> Program:
    """Equations in the flattened `Unknowns`.

    With clusters they are linear about the anchor in the other rows of a cluster, which leaves
    their values and slopes there exact.
    """
    size, count = moments.size, moments.outputs
    sizes = form.sizes(size, count)

    def function(consts: Group, given: Constants, joint: Value, row: Group, more: Columns) -> Value:
        g = of_theta(moments, consts, row)
        at = Unknowns._make(jnp.split(joint, np.cumsum(sizes)[:-1]))

        def gradient(root: Array, theta: Array, multipliers: Array) -> jax.Array:
            return derivative(moments)(lambda t: (multipliers @ root) @ g(t))(theta)

        def first_step(theta: Array, multipliers: Array) -> list[jax.Array]:
            product = given.first_remainder @ multipliers
            product += _FIRST[form.first](more.factor, multipliers)
            root = given.first_root
            return [gradient(root, theta, multipliers), root @ g(theta) - product]

        if form.method == "fixed":
            return jnp.concatenate(first_step(at.theta, at.multipliers))
        anchor = at.first_theta if form.method == "two-step" else at.theta
        centre = at.centre if form.is_centered else 0.0
        deviation = given.root @ g(anchor) - centre
        # The unit's total of the deviations, times the multipliers.
        own = more.weight * deviation @ at.multipliers
        if form.is_clustered:
            own = (more.total - more.weight * centre) @ at.multipliers
            own += more.slope @ (anchor - given.anchor)
        conditions = gradient(given.root, at.theta, at.multipliers)
        if form.method == "cue":
            conditions *= 1 - own + at.offset.sum()
        product = deviation * own + given.remainder @ at.multipliers
        parts = [conditions, given.root @ g(at.theta) - product]
        if form.method == "two-step":
            parts += first_step(at.first_theta, at.first_multipliers)
        return jnp.concatenate([*parts, deviation[: len(at.centre)], own - at.offset])

    square, has_factor = np.zeros((count, count)), form.first != "given"
    given = Constants(square, square, square, square, np.zeros(size))
    clustered = np.zeros(count * form.is_clustered), np.zeros(size * form.is_clustered)
    more = Columns(np.zeros(count * has_factor), np.zeros(()), *clustered)
    return build(function, [moments.const_shapes, given], sum(sizes), [moments.row_shapes, more])


_FIRST: dict[str, Callable[[Array, Array], Array | float]] = {
    "given": lambda factor, multipliers: 0.0,
    "instruments": lambda factor, multipliers: factor * (factor @ multipliers),
    "squares": lambda factor, multipliers: factor**2 * multipliers,
}
