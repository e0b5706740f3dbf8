"""`kernels.second_order` in the parameters' own coordinates, where structure makes that cheaper.

Carrying such sums into a frame cancels as many digits as the variance inflation factors have, so
they serve only well-conditioned problems.
"""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.kernels import SecondOrder
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.structure import group_effects, linear_predictors
from mest_jax.engine.tile import Tile
from mest_jax.engine.tracing.program import Program
from mest_jax.runtime.settings import Route

MAX_CANCELLATION = 1e6
# A direction may have no variance at all, as that of a group of one row has.
_VARIANCE_FLOOR = 1e-8
_FEWEST_PARAMETERS = 40
_BAND_ROWS = 200
_MAX_BANDS = 8


def is_wide(program: Program) -> bool:
    """Whether one index holds so many parameters that the frame's product is worth sparing."""
    is_large = program.size >= _FEWEST_PARAMETERS
    return is_large and Route.STRUCTURE.is_enabled and linear_predictors.has_one_index(program)


def second_order(rows: Rows, theta: np.ndarray) -> SecondOrder | None:
    """None if the function has no such structure."""
    if group_effects.is_sparse(rows.program):
        return group_effects.second_order(rows, theta)
    if not is_wide(rows.program):
        return None
    slope, bands = rows.sum(_upper_bands, theta)
    size = len(theta)
    matrices = np.empty((2, size, size))
    for band in bands:
        first = size - band.shape[2]
        span = slice(first, first + band.shape[1])
        matrices[:, span, first:], matrices[:, first:, span] = band, band.mT
    return SecondOrder._make([*slope, *matrices, np.zeros(size)])


def carried(raw: SecondOrder, left: np.ndarray, right: np.ndarray) -> SecondOrder | None:
    """The same in a frame; None if that loses too many digits."""
    framed = [left @ matrix @ right for matrix in (raw.jacobian, raw.meat)]
    least = 0.0, _VARIANCE_FLOOR * framed[1].diagonal().mean()
    for before, after, floor in zip((raw.jacobian, raw.meat), framed, least, strict=True):
        sizes = left**2 @ np.abs(before.diagonal())
        if not (sizes <= MAX_CANCELLATION * (np.abs(after.diagonal()) + floor)).all():
            return None
    return raw._replace(jacobian=framed[0], meat=framed[1])


def inflation(right: np.ndarray, inverse: np.ndarray) -> float:
    """The largest variance inflation factor of a Hessian that the frame `right` makes white."""
    return (np.vecdot(right, right) * np.einsum("ij,ij->j", inverse, inverse)).max()


def _upper_bands(tile: Tile, theta: jax.Array) -> tuple[kernels.FirstOrder, list[jax.Array]]:
    """Bands of rows of the Hessian and the meat, each from the diagonal on."""

    def factors(*row: jax.Array) -> tuple[jax.Array, ...]:
        first, second = linear_predictors.outer_derivatives(tile, theta, *row)
        slopes = jax.grad(lambda t: linear_predictors.etas(tile, t, *row)[0])(theta)
        return slopes, first[0], second[0, 0]

    slopes, first, second = tile.each_row(factors, axis=0)
    weights = jnp.stack([second, first**2 * tile.unit_weight]) * tile.weight
    across, size, bands = jax.lax.optimization_barrier(slopes.T), len(theta), []
    count = min(max(-(-size // _BAND_ROWS), 2), _MAX_BANDS)
    for begin, end in pairwise(size * k // count for k in range(count + 1)):
        weighted = jax.lax.optimization_barrier(jnp.vstack(across[begin:end] * weights[:, None]))
        bands.append((weighted @ slopes[:, begin:]).reshape(2, end - begin, -1))
    return kernels.first_order(tile, theta), bands
