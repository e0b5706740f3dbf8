"""Whether autodiff's derivatives can be trusted on one data set, as a sum over its rows.

`kinks.find_surfaces` answers that for one fit. This form of it runs in a batch and under `jit`.
"""

import jax
import jax.numpy as jnp

from mest_jax.engine.nonsmooth.kinks import SURVEY_OFFSET, Break, row_arguments, row_verdicts
from mest_jax.engine.tile import Sums, Tile
from mest_jax.runtime.perturb import perturbed


def census(tile: Tile, theta: jax.Array) -> jax.Array:
    """For each switch, the rows that find each `Break` there, and then the rows on each side."""
    verdicts = row_verdicts(tile, perturbed(theta, SURVEY_OFFSET))[:, 0]
    u = row_arguments(tile, theta)
    found = jnp.stack([*(verdicts == int(kind) for kind in Break), u >= 0, u <= 0])
    return found.astype(float) @ tile.count


def is_smooth(counts: Sums) -> Sums:
    """From the sum of `census`: whether each switch is seamless, or has all rows on one side."""
    seen = counts > 0
    breaks = seen[..., Break.KINK : len(Break), :].any(-2)
    is_seamless = seen[..., Break.NONE, :] & ~breaks
    is_doubtful = seen[..., Break.JUMP, :] | (seen[..., Break.UNDEFINED, :] & ~breaks)
    is_untouched = ~seen[..., -2:, :].all(-2)
    return (is_seamless | (is_untouched & ~is_doubtful)).all(-1)
