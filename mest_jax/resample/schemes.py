"""Resampling as counts: how often each unit is drawn in each replicate.

A unit is a cluster if there are clusters, and otherwise an observation. Replicate b's counts
come from a counter-based generator keyed by the seed and b, in integer arithmetic, so they are
the same in any batch and on any device.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.rows import Rows, rounded_up
from mest_jax.engine.runtime import OVER_ROWS
from mest_jax.errors import InputError

# Past this many observations per row, it is cheaper to split totals than to draw one by one.
_MAX_DRAWS_PER_ROW = 16


def read_seed(seed: Any) -> int:
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise InputError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
    return int(seed)


class Scheme:
    """Draw units with or without replacement: as many as there are, or `size` of them.

    Attributes:
        expected: The units in each position: 1, or the observations in a row that repeats.
        width: The length of a vector of counts, padding included.
    """

    def __init__(
        self, rows: Rows, seed: int, size: int | None = None, replace: bool = True
    ) -> None:
        sample = rows.sample
        self._seed = np.int64(seed)
        self._clusters: Any = None
        self._row_of_observation: Any = None
        if sample.clusters is not None:
            self.expected = np.ones(sample.n_units)
            self.width = rounded_up(sample.n_units)
            repeats = np.ones(sample.n_rows) if sample.counts is None else sample.counts
            padding = (0, rows.padded_rows - sample.n_rows)
            self._clusters = jax.device_put(
                (np.pad(sample.clusters, padding), np.pad(repeats, padding)), rows.device
            )
        else:
            self.expected = np.ones(sample.n_rows) if sample.counts is None else sample.counts
            self.width = rows.padded_rows
        self.population = int(self.expected.sum())
        self.size, self.replace = size or self.population, replace
        self._splits = self.population > _MAX_DRAWS_PER_ROW * len(self.expected)
        if self._splits and not replace:
            raise InputError('With frequency weights this large, use scheme="m-out-of-n".')
        if self.population > len(self.expected) and not self._splits:
            repeated = np.repeat(np.arange(sample.n_rows), self.expected.astype(np.int64))
            self._row_of_observation = jax.device_put(repeated.astype(np.int32), rows.device)

    @property
    def bytes_per_replicate(self) -> int:
        return 32 * self.width if self._splits else 12 * (self.population + self.width)

    def unit_counts(self, replicates: np.ndarray) -> jax.Array:
        """Replicates by `width`."""
        if self._splits:
            return _split(self._seed, replicates, self.expected, self.size, self.width)
        job = self._seed, replicates, self.population, self.size, self._row_of_observation
        if not self.replace:
            return _choose(*job, rounded_up(self.population), self.width)
        # With k digits from a word, probabilities are even to within n^k / 2^64.
        digits = min(max(44 // self.population.bit_length(), 2), 4)
        return _draw(*job, -(-rounded_up(self.size) // digits), digits, self.width)

    def row_counts(self, unit_counts: jax.Array) -> jax.Array:
        """Replicates by padded rows: the observations that each row stands for."""
        return unit_counts if self._clusters is None else _by_row(unit_counts, *self._clusters)


def _keys(seed: Any, replicates: Any) -> jax.Array:
    root = jax.random.key(seed, impl="threefry2x32")
    return jax.vmap(lambda b: jax.random.fold_in(root, b))(replicates)


@partial(jax.jit, static_argnums=(5, 6, 7), compiler_options=OVER_ROWS)
def _draw(
    seed: Any, replicates: Any, n: Any, size: Any, row_of: Any, words: int, digits: int, width: int
) -> jax.Array:
    """Each 64-bit word, read as a fraction, gives its first few digits in base n as draws."""
    base = jnp.uint64(n)

    def one(key: jax.Array) -> jax.Array:
        fractions = jax.random.bits(key, (words,), jnp.uint64)
        draws = []
        for digit in range(digits):
            high, low = fractions >> 32, fractions & 0xFFFFFFFF
            drawn = ((high * base + ((low * base) >> 32)) >> 32).astype(jnp.int32)
            drawn = drawn if row_of is None else row_of[drawn]
            draws.append(jnp.where(digits * jnp.arange(words) + digit < size, drawn, width))
            fractions *= base
        # The barrier keeps the vectorised arithmetic out of the scatter's scalar loop.
        drawn = jax.lax.optimization_barrier(jnp.concatenate(draws))
        counts = (
            jnp.zeros(width, jnp.int32).at[drawn].add(1, mode="drop", wrap_negative_indices=False)
        )
        # A single unit is drawn 256 times with probability below 1e-500.
        return counts.astype(jnp.uint8) if row_of is None else counts

    # A CPU does best with one replicate in its cache at a time.
    return jax.lax.platform_dependent(
        _keys(seed, replicates), cpu=partial(jax.lax.map, one), default=jax.vmap(one)
    )


@partial(jax.jit, static_argnums=(5, 6))
def _choose(
    seed: Any, replicates: Any, n: Any, size: Any, row_of: Any, words: int, width: int
) -> jax.Array:
    """The `size` units with the smallest random words."""

    def one(key: jax.Array) -> jax.Array:
        units = jnp.arange(words)
        order = jnp.argsort(
            jnp.where(units < n, jax.random.bits(key, (words,), jnp.uint64) >> 1, 2**63 - 1)
        )
        drawn = order if row_of is None else row_of[order]
        return (
            jnp.zeros(width, jnp.int32).at[drawn].add((units < size).astype(jnp.int32), mode="drop")
        )

    return jax.vmap(one)(_keys(seed, replicates))


@partial(jax.jit, static_argnums=4)
def _split(seed: Any, replicates: Any, expected: Any, total: Any, width: int) -> jax.Array:
    """A multinomial draw by halving: each level shares out its parents' totals binomially."""
    levels = (len(expected) - 1).bit_length()
    size = 2**levels
    cumulative = jnp.cumsum(jnp.pad(expected, (1, size - len(expected))))
    nodes = jnp.arange(max(size // 2, 1))

    def one(key: jax.Array) -> jax.Array:
        def halve(level: Any, totals: jax.Array) -> jax.Array:
            span = size >> level
            edges = (jnp.minimum(nodes * span + k * span // 2, size) for k in range(3))
            start, middle, end = (cumulative[edge] for edge in edges)
            share = (middle - start) / jnp.maximum(end - start, 1)
            parents = totals[: len(nodes)]
            left = jax.random.binomial(jax.random.fold_in(key, level), parents, share)
            return jnp.stack([left, parents - left], axis=1).ravel()

        totals = jnp.zeros(2 * len(nodes)).at[0].set(total)
        counts = jax.lax.fori_loop(0, levels, halve, totals)[: len(expected)]
        return jnp.pad(counts, (0, width - len(expected)))

    return jax.vmap(one)(_keys(seed, replicates))


@jax.jit
def _by_row(unit_counts: jax.Array, clusters: jax.Array, repeats: jax.Array) -> jax.Array:
    return unit_counts[:, clusters] * repeats
