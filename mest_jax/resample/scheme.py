"""Resampling as counts: how much each unit counts in each replicate.

A unit is a cluster if there are clusters, and otherwise an observation. A survey's absent units,
whose rows have left the fit, are drawn like any other, and a draw of one adds nothing.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import jax
import numpy as np

from mest_jax.engine.rows.passes import Simulated
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.segments import Segments
from mest_jax.engine.rows.source import RowSource
from mest_jax.engine.rows.store import rounded_up
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import random_counts
from mest_jax.runtime.settings import Route
from mest_jax.types import Array, PyTree

# Some schemes' weights are drawn in float32.
_FLOAT32_DRAWS = 1e-5

# From a batch of replicate numbers to their parameters and outcomes.
Solve: TypeAlias = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# From replicate numbers, or None for the sample, and their parameters to Jacobians and meats.
Sandwiches: TypeAlias = Callable[[np.ndarray | None, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Proposer(NamedTuple):
    """A way to solve replicates. One that `holds_matrices`, as Newton does, has small batches."""

    route: Route
    solve: Solve
    holds_matrices: bool = True


class Scheme:
    """A way of drawing replicates.

    Attributes:
        key, settings: Unlike its name, they must never change, because checkpoints hold them.
        expected: The units in each position: 1, or the observations in a row that repeats.
        width: The length of a vector of counts, padding included.
        size: How many of the `population` of units a replicate stands for.
        drops_runs: Whether a replicate can lose many units together, as it loses a block.
        refused: The interval methods that do not hold under this scheme, and why.
        keeps_rows: Whether a replicate reweights the sample's rows, and has none of its own.
        is_refit: Whether a replicate solves equations, and is not one step from the estimate.
        available: How many replicates there are, if that is limited.
        note: What a reader of the results needs to know.
    """

    key = name = note = ""
    drops_runs = False
    keeps_rows = is_refit = True
    available: int | None = None

    def __init__(self, rows: Rows, seed: int) -> None:
        sample = rows.sample
        self.rows, self.seed, self.replace = rows, np.int64(seed), True
        self.expected = np.broadcast_to(1.0, sample.n_units)
        self.width = rows.padded_rows
        self.refused: dict[str, str] = {}
        self.settings: dict[str, int | str] = {}
        self._arrays: dict[str, PyTree] = {}
        if sample.clusters is not None:
            self.width = rounded_up(sample.n_units)
            self._keep(clusters=self._over_rows(sample.clusters.astype(np.int32), self.width))
            self._keep(repeats=None if sample.counts is None else self._over_rows(sample.counts))
        elif sample.counts is not None:
            self.expected = sample.counts
        self.size = self.population = sample.n_clusters or sample.n_obs

    @property
    def units(self) -> str:
        return "observations" if self.rows.sample.clusters is None else "clusters"

    @property
    def description(self) -> str:
        return f"{self.name} over {self.units}"

    @property
    def is_smaller(self) -> bool:
        return self.size < self.population

    @property
    def has_own_rows(self) -> bool:
        """Whether a resample is summed over a copy of the few rows that it has."""
        return self.is_smaller and self.rows.is_resident

    @property
    def default_interval(self) -> str:
        return "basic" if self.is_smaller else "percentile"

    @property
    def has_repeats(self) -> bool:
        return self.population > len(self.expected)

    @property
    def bytes_per_replicate(self) -> int:
        """Of the counts, and of drawing them."""
        return 8 * self.rows.padded_rows + 24 * self.width

    def on(self, device: jax.Device) -> Self:
        twin = copy.copy(self)
        twin.rows, twin._arrays = self.rows.on(device), jax.device_put(self._arrays, device)
        return twin

    def unit_counts(self, replicates: np.ndarray) -> Array:
        """Replicates by `width`."""
        raise NotImplementedError

    def unit_counts_or_sample(self, numbers: np.ndarray | None) -> Array:
        """For None, the sample's own, as a batch of one."""
        return self.padded(self.expected)[None] if numbers is None else self.unit_counts(numbers)

    def row_counts(self, unit_counts: Array) -> Array:
        """Replicates by padded rows: the observations that each row stands for."""
        if "clusters" not in self._arrays:
            return unit_counts
        return by_row(unit_counts, self._arrays["clusters"], self._arrays["repeats"])

    def counts(self, replicates: np.ndarray) -> Array | Simulated:
        """What `Rows.resampled` takes."""
        return self.row_counts(self.unit_counts(replicates))

    def rows_of(self, replicates: np.ndarray, rows: Rows, total: float | None = None) -> RowSource:
        """A batch of resamples, under the function of `rows`. `total` is as for a `Pool`."""
        if not self.has_own_rows:
            return rows.resampled(self.counts(replicates))
        counts = np.asarray(self.counts(replicates))
        places, starts = np.flatnonzero(counts != 0), counts.shape[1] * np.arange(len(counts) + 1)
        edges = np.searchsorted(places, starts)
        order = places - np.repeat(starts[:-1], np.diff(edges))
        return Segments.of(rows, order, edges, counts.ravel()[places], total)

    def proposers(self, fitted: Fitted, tolerance: float, dtype: np.dtype) -> list[Proposer]:
        """The last solves whatever a first one leaves."""
        raise NotImplementedError

    def sandwiches(self, fitted: Fitted) -> Sandwiches:
        """In the solution's frame, without small-sample factors."""
        raise NotImplementedError

    def observations(self, number: int) -> np.ndarray:
        """How many each row stands for in one replicate."""
        return np.array(self.counts(np.array([number])), float)[0, : self.rows.n_rows]

    def identity(self) -> dict[str, object]:
        """What a checkpoint knows it by."""
        return {"scheme": self.key, **self.settings}

    def first_draws(self) -> tuple[list[Array], float]:
        """Arrays that tell its draws from others, and the share by which machines may differ."""
        return [self.unit_counts(np.arange(1))], _FLOAT32_DRAWS

    def unshrunk(self, counts: np.ndarray) -> np.ndarray:
        """The units' counts as they were before any finite-population correction."""
        return counts

    def powers(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sums of the squares and of the cubes of the units' values, as the draws vary them."""
        return self.expected @ values**2, self.expected @ values**3

    def padded(self, table: np.ndarray) -> np.ndarray:
        """A table with units on its first axis, and zeros up to `width`."""
        return np.pad(table, [(0, self.width - len(table))] + [(0, 0)] * (table.ndim - 1))

    def _keep(self, **arrays: PyTree) -> None:
        self._arrays.update(self.rows.put(arrays))

    def _over_rows(self, values: np.ndarray, filler: int = 0) -> np.ndarray:
        return np.pad(values, (0, self.rows.padded_rows - len(values)), constant_values=filler)

    def _on_host(self, replicates: np.ndarray, draw: random_counts.Draw) -> Array:
        return random_counts.on_host(self.seed, replicates, draw, self.width)


@jax.jit
def by_row(counts: jax.Array, units: jax.Array | None, factors: jax.Array | None) -> jax.Array:
    """Each row's unit's count, times a factor. Padding has a unit past the end, and gets 0."""
    counts = counts if units is None else counts.at[:, units].get(mode="fill", fill_value=0)
    return counts if factors is None else counts * factors
