"""The kernels of the information matrix test, in a frame that makes the Hessian the identity.

A row's gap is its score's outer product less its Hessian; only the upper triangle is kept.
"""

import jax
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.structure import linear_predictors
from mest_jax.engine.tile import Tile


def gap_slopes(tile: Tile, theta: jax.Array, left: jax.Array) -> jax.Array:
    """The derivative of the mean gap along each direction of the frame."""

    def outer_product(t: jax.Array) -> jax.Array:
        scores = tile.masked(tile.projected_scores(t, left))
        return (scores * tile.weight) @ jax.lax.stop_gradient(scores).T

    half, (i, j) = tile.derivatives(outer_product, theta, left), np.triu_indices(len(left))
    third = linear_predictors.jacobian_derivatives(tile, theta, left, left.T, left)
    return (half + half.mT - third)[:, i, j]


def row_gaps(tile: Tile, theta: jax.Array, left: jax.Array, slopes: jax.Array) -> jax.Array:
    """Each row's gap, with the change in the mean gap that its pull on the estimate makes."""
    scores, (i, j) = tile.projected_scores(theta, left), np.triu_indices(len(left))
    hessians = kernels.row_jacobians(tile, theta, left, left.T)
    return scores[i] * scores[j] - hessians[i, j] - slopes.T @ scores


def gap_moments(
    tile: Tile, theta: jax.Array, left: jax.Array, slopes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean of `row_gaps`, and its variance for independent observations."""
    gaps = row_gaps(tile, theta, left, slopes)
    return tile.total(gaps), tile.meat(gaps)
