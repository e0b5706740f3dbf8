"""Random counts for a batch of replicates.

Replicate b's come from a counter-based generator keyed by the seed and b, so they are the same
in any batch. Whole counts use integer arithmetic, and so are also the same on any device.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.graphs import threefry
from mest_jax.engine.graphs.threefry import COMPILER_OPTIONS
from mest_jax.engine.rows.store import rounded_up
from mest_jax.types import Array

Seed = int | np.integer
Draw = Callable[[np.random.Generator], np.ndarray]
# P(Poisson(1) <= k) in units of 2^-32; larger counts are rarer than one such unit.
_POISSON_LADDER = np.cumsum([2**32 / math.e / math.factorial(k) for k in range(12)]).astype("u4")


@jax.jit
def keys(seed: Seed, replicates: Array) -> jax.Array:
    root = jax.random.key(seed, impl=threefry.IMPLEMENTATION)
    return jax.vmap(lambda b: jax.random.fold_in(root, b))(replicates)


def on_host(seed: Seed, replicates: Array, draw: Draw, width: int) -> Array:
    """`draw(rng)` for each replicate, for distributions that JAX samples slowly or inexactly."""
    counts = np.zeros((len(replicates), width))
    for row, b in zip(counts, replicates, strict=True):
        drawn = draw(np.random.Generator(np.random.Philox(key=[int(seed), int(b)])))
        row[: len(drawn)] = drawn
    return jax.device_put(counts)


def digits_per_word(base: int) -> int:
    """With k digits from a word, probabilities are even to within base^k / 2^64."""
    return min(max(44 // int(base).bit_length(), 2), 4)


@partial(jax.jit, static_argnums=(6, 7, 8, 9), compiler_options=COMPILER_OPTIONS)
def with_replacement(
    seed: Seed,
    replicates: Array,
    bases: Array | int,
    offsets: Array | int,
    size: int,
    unit_of: Array | None,
    words: int,
    digits: int,
    width: int,
    dtype: str,
) -> jax.Array:
    """Counts of `size` draws `unit_of[offset + a number below base]`.

    `bases` and `offsets` are one number for all draws, or arrays of digits by words.
    """

    def one(key: jax.Array) -> jax.Array:
        drawn = _digits(key, jnp.broadcast_to(bases, (digits, words))) + offsets
        drawn = drawn if unit_of is None else unit_of[drawn]
        order = digits * jnp.arange(words) + jnp.arange(digits)[:, None]
        places = jnp.where(order < size, drawn, width).ravel()
        return _tally(places, jnp.int32(1), width).astype(dtype)

    return threefry.each(one, keys(seed, replicates))


def without_replacement(
    seed: Seed, replicates: np.ndarray, n: int, size: int, unit_of: Array | None, width: int
) -> np.ndarray:
    """The `size` of n units with the smallest random words, which NumPy finds without a sort."""
    counts = np.zeros((len(replicates), width), np.uint8 if unit_of is None else np.int32)
    raw_keys = np.asarray(jax.random.key_data(keys(seed, replicates)))
    for own, key in zip(counts, raw_keys, strict=True):
        words = np.asarray(_words(key, rounded_up(n)))[:n]
        is_drawn = words <= np.partition(words, size - 1)[size - 1]
        if unit_of is None:
            own[:n] = is_drawn
        else:
            own[:] = np.bincount(np.asarray(unit_of)[is_drawn], minlength=width)
    return counts


@partial(jax.jit, static_argnums=1, compiler_options=COMPILER_OPTIONS)
def _words(key: jax.Array, count: int) -> jax.Array:
    return threefry.words(jax.random.wrap_key_data(key, impl=threefry.IMPLEMENTATION), count)


@partial(jax.jit, static_argnums=4)
def by_halving(seed: Seed, replicates: Array, expected: Array, total: int, width: int) -> jax.Array:
    """A multinomial draw by halving: each level shares out its parents' totals binomially."""
    levels = (len(expected) - 1).bit_length()
    size = 2**levels
    cumulative = jnp.cumsum(jnp.pad(expected, (1, size - len(expected))))
    nodes = jnp.arange(max(size // 2, 1))

    def one(key: jax.Array) -> jax.Array:
        def halve(level: jax.Array, totals: jax.Array) -> jax.Array:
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

    return jax.vmap(one)(keys(seed, replicates))


@partial(jax.jit, static_argnums=3, compiler_options=COMPILER_OPTIONS)
def poisson(seed: Seed, replicates: Array, n: int, width: int) -> jax.Array:
    def one(key: jax.Array) -> jax.Array:
        uniform = _halves(key, width)
        counts = sum((uniform > edge).astype(jnp.int32) for edge in _POISSON_LADDER)
        return (counts * (jnp.arange(width) < n)).astype(jnp.uint8)

    return threefry.each(one, keys(seed, replicates))


@partial(jax.jit, static_argnums=3, compiler_options=COMPILER_OPTIONS)
def dirichlet(seed: Seed, replicates: Array, n: int, width: int) -> jax.Array:
    """Exponential weights, scaled to a mean of 1."""

    def one(key: jax.Array) -> jax.Array:
        uniform = ((_halves(key, width) >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
        weights = jax.lax.optimization_barrier(-jnp.log(uniform) * (jnp.arange(width) < n))
        return weights * (n / weights.sum()).astype(jnp.float32)

    return threefry.each(one, keys(seed, replicates))


@partial(jax.jit, static_argnums=4, compiler_options=COMPILER_OPTIONS)
def equally_likely(seed: Seed, replicates: Array, values: Array, n: int, width: int) -> jax.Array:
    """One of a few `values` for each unit."""

    def one(key: jax.Array) -> jax.Array:
        chosen = threefry.once(key, _digits(key, jnp.full((8, width // 8), len(values)))).T.ravel()
        return jax.lax.select_n(chosen, *(value * (jnp.arange(width) < n) for value in values))

    return threefry.each(one, keys(seed, replicates))


@partial(jax.jit, static_argnums=(4, 5, 6), compiler_options=COMPILER_OPTIONS)
def in_blocks(
    seed: Seed,
    replicates: Array,
    n: int,
    length: float,
    blocks: int,
    is_geometric: bool,
    width: int,
) -> jax.Array:
    """How often each of n times lies in a block. Blocks wrap around, and cover n times in all."""

    def edges(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        for_starts, for_lengths = jax.random.split(key)
        starts = _digits(for_starts, jnp.full((2, blocks // 2), n)).ravel()
        covered = length * jnp.arange(1, blocks + 1)
        if is_geometric:
            uniform = (_halves(for_lengths, blocks) + 0.5) * 2.0**-32
            lengths = 1 + jnp.floor(_log(uniform) / jnp.log1p(-1 / length))
            covered = _running_sums(lengths.astype(jnp.int64))
        covered = jnp.minimum(covered, n).at[-1].set(n).astype(jnp.int32)
        return starts, starts + jnp.diff(covered, prepend=0)

    # Running sums are slow, so eight replicates share one, each in its own byte of a word.
    shifts = 8 * np.arange(8)[:, None]

    def eight(keys: jax.Array) -> jax.Array:
        starts, ends = jax.lax.map(edges, keys)
        ones, wraps = jnp.broadcast_to(1 << shifts, starts.shape), ends >= n
        # Coverage rises where a block starts, and falls where it ends.
        steps = _tally(jnp.r_[starts, ends - n * wraps].ravel(), jnp.r_[ones, -ones].ravel(), width)
        counts = _running_sums(steps.at[0].add((ones * wraps).sum())) * (jnp.arange(width) < n)
        return (counts >> shifts).astype(jnp.uint8)

    groups = jnp.resize(replicates, (8 * -(-len(replicates) // 8),))
    counts = threefry.each(eight, keys(seed, groups).reshape(-1, 8))
    return counts.reshape(-1, width)[: len(replicates)]


def _digits(key: jax.Array, bases: jax.Array) -> jax.Array:
    """Each 64-bit word, read as a fraction, gives its first digits in the bases of one column."""
    fractions, digits = threefry.once(key, threefry.words(key, bases.shape[1])), []
    for base in bases.astype(jnp.uint64):
        high, low = fractions >> 32, fractions & 0xFFFFFFFF
        digits.append(((high * base + ((low * base) >> 32)) >> 32).astype(jnp.int32))
        fractions *= base
    return jnp.stack(digits)


def _halves(key: jax.Array, count: int) -> jax.Array:
    return jax.lax.bitcast_convert_type(threefry.words(key, count // 2), jnp.uint32).ravel()


def _log(uniform: jax.Array) -> jax.Array:
    """A CPU takes float64 logarithms one at a time. This corrects float32's to full accuracy."""
    single = jnp.log(uniform.astype(jnp.float32)).astype(float)
    gap = uniform * jnp.exp(-single) - 1
    return single + gap * (1 - gap / 2)


def _running_sums(steps: jax.Array) -> jax.Array:
    def in_turn(steps: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda total, step: (total + step,) * 2, 0 * steps[0], steps)[1]

    # On a CPU, a plain loop is several times faster than `cumsum`.
    return jax.lax.platform_dependent(steps, cpu=in_turn, default=jnp.cumsum)


def _tally(places: jax.Array, amounts: jax.Array, width: int) -> jax.Array:
    # The barrier keeps the vectorised arithmetic out of the scatter's scalar loop.
    places = jax.lax.optimization_barrier(places.astype(jnp.int32))
    zeros = jnp.zeros(width, amounts.dtype)
    return zeros.at[places].add(amounts, mode="drop", wrap_negative_indices=False)
