"""JAX's Threefry generator, number for number.

It is written out so that neither a setting nor a version of JAX can change a seed's resamples.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.runtime.scope import OVER_ROWS
from mest_jax.types import PyTree

IMPLEMENTATION = "threefry2x32"
# XLA would share each short loop among threads, which costs more than it saves.
COMPILER_OPTIONS = {**OVER_ROWS, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_ROTATIONS = np.array([[13, 15, 26, 6], [17, 29, 16, 24]], np.uint32)
_PARITY = np.uint32(0x1BD11BDA)


def words(key: jax.Array, count: int) -> jax.Array:
    """`jax.random.bits(key, (count,), uint64)`."""
    first, second = jax.random.key_data(key)
    schedule = first, second, first ^ second ^ _PARITY
    high, low = first, jnp.arange(count, dtype=np.uint32) + second
    for k in range(1, 6):
        for turn in _ROTATIONS[(k - 1) % 2]:
            high += low
            low = (low << turn | low >> (32 - turn)) ^ high
        high, low = high + schedule[k % 3], low + schedule[(k + 1) % 3] + k
    return high.astype(np.uint64) << 32 | low.astype(np.uint64)


def once(key: jax.Array, drawn: jax.Array) -> jax.Array:
    """`drawn`, which XLA would otherwise work out again for each use, even behind a barrier."""
    always = jax.random.key_data(key)[0].astype(np.int64) + 1 > 0
    return jax.lax.cond(always, lambda x: x, jnp.zeros_like, drawn)


def each(one: Callable[[jax.Array], PyTree], keys: jax.Array) -> PyTree:
    """`vmap(one)(keys)`. A CPU does best with one key's numbers in its cache at a time."""
    return jax.lax.platform_dependent(keys, cpu=partial(jax.lax.map, one), default=jax.vmap(one))
