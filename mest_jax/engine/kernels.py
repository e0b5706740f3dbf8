"""What the engine computes on one tile. `Rows.sum` and `Rows.map` extend it to all rows.

With psi the estimating function (the gradient, for an objective), derivatives are taken in a
frame: parameters move along the columns of `right`, and equations are combined by the rows of
`left`. Sums taken in a frame that makes the Jacobian nearly the identity lose digits in
proportion to the condition number of the design, not its square.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from mest_jax.engine.tile import Sums, Tile, outer_sum

# A power series: the terms so far, the last of them, and their sum.
_Series: TypeAlias = tuple[int | jax.Array, jax.Array, jax.Array]
_SERIES_TOLERANCE = 1e-24  # For the last term's square, as a share of the sum's.
_MAX_TERMS = 12
MAX_SERIES_LEVERAGE = 0.5


class FirstOrder(NamedTuple):
    """Weighted means at one point. `value` and `size` are 0 for equations.

    Attributes:
        value: The objective.
        size: The mean absolute objective, which sets its rounding error.
        score: The mean of psi, in the parameters' own coordinates.
    """

    value: Sums
    size: Sums
    score: Sums


class SecondOrder(NamedTuple):
    """A `FirstOrder` and the second-order terms, in a frame.

    Attributes:
        jacobian: `left @ d score / d theta @ right`.
        meat: The variance of `left @ score` for independent observations, not centred.
        spread: For equations, the mean square of each one, in its own units.
    """

    value: Sums
    size: Sums
    score: Sums
    jacobian: Sums
    meat: Sums
    spread: Sums


def score(tile: Tile, theta: jax.Array) -> jax.Array:
    return tile.score(theta)


def first_order(tile: Tile, theta: jax.Array) -> FirstOrder:
    if not tile.program.is_objective:
        return FirstOrder(jnp.zeros(()), jnp.zeros(()), tile.score(theta))
    values = tile.outputs(theta)
    return FirstOrder(tile.total(values), tile.total(jnp.abs(values)), tile.score(theta))


def absolute_score(tile: Tile, theta: jax.Array) -> jax.Array:
    return tile.total(jnp.abs(tile.scores(theta)))


def weighted_score_gradient(tile: Tile, theta: jax.Array, weights: jax.Array) -> jax.Array:
    """The gradient of `weights @ score`."""
    gradient = jax.jacfwd if tile.program.forward_mode else jax.grad
    return gradient(lambda t: weights @ tile.score(t))(theta)


def jacobian(tile: Tile, theta: jax.Array, left: jax.Array, directions: jax.Array) -> jax.Array:
    return left @ _as_laid_out(tile.derivatives(tile.score, theta, directions)).T


def second_order(tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array) -> SecondOrder:
    objective, directions = tile.program.is_objective, _as_laid_out(right.T)
    variance = tile.meat(tile.projected_scores(theta, directions if objective else left))
    spread = jnp.zeros_like(theta) if objective else tile.total(tile.outputs(theta) ** 2)
    return SecondOrder(
        *first_order(tile, theta), jacobian(tile, theta, left, directions), variance, spread
    )


def sandwich(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array
) -> tuple[jax.Array, jax.Array]:
    terms = second_order(tile, theta, left, right)
    return terms.jacobian, terms.meat


def score_and_jacobian(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return left @ tile.score(theta), jacobian(tile, theta, left, right.T)


def gauss_newton(tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array) -> SecondOrder:
    """`second_order` for a non-negative loss f, as the square of a linearised residual.

    The Hessian becomes the mean of `grad f grad f' / 2f`, which is never indefinite.
    """
    scores, values = tile.masked(tile.projected_scores(theta, right.T)), tile.outputs(theta)
    residual_slopes = scores * jnp.where(values > 0, jnp.sqrt(tile.weight / (2 * values)), 0.0)
    return SecondOrder(
        *first_order(tile, theta), outer_sum(residual_slopes), tile.meat(scores), 0 * theta
    )


def jacobian_derivatives(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array, directions: jax.Array
) -> jax.Array:
    """The derivative of `jacobian` along each row of `directions`."""

    def along(direction: jax.Array) -> jax.Array:
        return jax.jvp(lambda t: jacobian(tile, t, left, right.T), (theta,), (direction,))[1]

    return jax.lax.map(along, directions)


def score_products(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """With s and M an observation's shares of the score and Jacobian: sums of M s and of s s'."""
    scores = tile.masked(tile.projected_scores(theta, left))
    products = left @ tile.total(tile.own_derivatives(theta, right @ (scores * tile.unit_weight)))
    return products, tile.meat(scores)


def score_powers(tile: Tile, theta: jax.Array, left: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums of the squares and cubes of the observations' shares of `left @ score`."""
    shares = tile.masked(tile.projected_scores(theta, left)) * tile.unit_weight
    return shares**2 @ tile.count, shares**3 @ tile.count


def score_bending(tile: Tile, theta: jax.Array, directions: jax.Array) -> jax.Array:
    """The sum of the score's second derivatives along each row of `directions`."""

    def twice(d: jax.Array) -> jax.Array:
        return jax.jvp(lambda t: jax.jvp(tile.score, (t,), (d,))[1], (theta,), (d,))[1]

    return tile.each_direction(twice, directions).sum(0)


def row_leveraged_scores(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array, power: jax.Array
) -> jax.Array:
    """`(I - M)^-power` times each row's score by a power series; NaN where that is too slow."""

    def is_open(carry: _Series) -> jax.Array:
        _, term, total = carry
        return jnp.sum(term**2, axis=0) > _SERIES_TOLERANCE * jnp.sum(total**2, axis=0)

    def add_term(carry: _Series) -> _Series:
        k, term, total = carry
        term = left @ tile.own_derivatives(theta, right @ term) * tile.unit_weight
        term *= (power + k) / (k + 1)
        return k + 1, term, total + term

    scores = tile.projected_scores(theta, left)
    first: _Series = 0, scores, scores
    last = jax.lax.while_loop(lambda c: is_open(c).any() & (c[0] < _MAX_TERMS), add_term, first)
    # A row that is fitted exactly has no score to show its leverage.
    is_suspect = row_leverages(tile, theta, left, right) * tile.unit_weight > MAX_SERIES_LEVERAGE
    return jnp.where(is_open(last) | is_suspect, jnp.nan, last[2])


def row_combination(tile: Tile, theta: jax.Array, weights: jax.Array) -> jax.Array:
    """`weights @ psi` in each row, followed by its gradient."""

    def combined(t: jax.Array) -> jax.Array:
        return weights @ tile.outputs(t)

    return jnp.vstack([combined(theta), tile.derivatives(combined, theta, jnp.eye(len(theta)))])


def row_outputs(tile: Tile, theta: jax.Array) -> jax.Array:
    return tile.outputs(theta)


def row_scores(tile: Tile, theta: jax.Array) -> jax.Array:
    return tile.scores(theta)


def row_projected_scores(tile: Tile, theta: jax.Array, left: jax.Array) -> jax.Array:
    return tile.projected_scores(theta, left)


def row_scores_at_each(tile: Tile, thetas: jax.Array, left: jax.Array) -> jax.Array:
    return jax.vmap(lambda theta: tile.projected_scores(theta, left))(thetas)


def row_jacobians(tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """Each row's own Jacobian in the frame, unweighted: q by q by rows."""
    changes = tile.each_direction(
        lambda d: jax.jvp(lambda t: tile.projected_scores(t, left), (theta,), (d,))[1],
        right.T,
        width=len(left),
    )
    return changes.swapaxes(0, 1)


def row_expansions(
    tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array, entries: jax.Array
) -> jax.Array:
    """Each row's score in the frame, followed by some entries of its flattened Jacobian."""
    jacobians = row_jacobians(tile, theta, left, right).reshape(len(left) ** 2, -1)
    return jnp.concatenate([tile.projected_scores(theta, left), jacobians[entries]])


def row_leverages(tile: Tile, theta: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """The absolute diagonal of each row's Jacobian in the frame, summed and unweighted."""

    def diagonal(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        combination, direction = pair
        return jax.jvp(
            lambda t: tile.projected_scores(t, combination[None])[0], (theta,), (direction,)
        )[1]

    width = 1 if tile.program.is_objective else len(theta)
    return jnp.abs(tile.each_direction(diagonal, (left, right.T), width)).sum(0)


def _as_laid_out(matrix: jax.Array) -> jax.Array:
    """Stop XLA from folding a small transpose into a large product, and so into a slow kernel."""
    return jax.lax.optimization_barrier(matrix)
