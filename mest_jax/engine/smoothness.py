"""Whether autodiff's derivatives can be trusted on one data set, as a sum over its rows.

`kinks.find_surfaces` answers that for one fit. This form of it runs in a batch and under `jit`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from mest_jax.engine.kinks import Break, row_arguments, row_verdicts
from mest_jax.engine.tile import Tile


def census(tile: Tile, theta: jax.Array, pattern: jax.Array) -> jax.Array:
    """For each switch, the rows that find each `Break` there, and then the rows on each side.

    The survey starts beside `theta`, along `pattern`, where nothing is equal by accident.
    """
    beside = theta + 1e-2 * jnp.where(theta == 0, 0.1, jnp.abs(theta)) * pattern
    verdicts, u = row_verdicts(tile, beside)[:, 0], row_arguments(tile, theta)
    found = jnp.stack([*(verdicts == int(kind) for kind in Break), u >= 0, u <= 0])
    return found.astype(float) @ tile.count


def is_smooth(counts: Any) -> Any:
    """From the sum of `census`: whether each switch is seamless, or has all rows on one side."""
    seen = counts > 0
    breaks = seen[..., Break.KINK : len(Break), :].any(-2)
    is_seamless = seen[..., Break.NONE, :] & ~breaks
    is_doubtful = seen[..., Break.JUMP, :] | (seen[..., Break.UNDEFINED, :] & ~breaks)
    is_untouched = ~seen[..., -2:, :].all(-2)
    return (is_seamless | (is_untouched & ~is_doubtful)).all(-1)
