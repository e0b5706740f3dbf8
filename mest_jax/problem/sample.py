"""The rows that enter a fit, with their weights and clusters."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mest_jax.problem.columns import compact
from mest_jax.problem.replicate_weights import ReplicateWeights


class DesignFacts(NamedTuple):
    """What can be said of a sample without any of its rows.

    Attributes:
        n_reported: The observations, which are more than `n_obs` if each row is a whole cluster.
        n_drawn: The clusters of the first way, absent ones included; or else the observations.
    """

    description: str
    n_rows: int
    n_obs: int
    n_reported: int
    n_drawn: int
    n_ways: int
    has_weights: bool
    has_counts: bool
    has_strata: bool
    has_replicates: bool
    is_census: bool


@dataclass(frozen=True)
class Sample:
    """How the rows were sampled.

    Attributes:
        positions: Where each row stands in the caller's data.
        weights: Sampling weights with mean 1 over observations, or None.
        counts: How many observations each row stands for, or None.
        clusters, strata: Codes from 0 without gaps, or None. Clusters lie within strata.
        more_ways: With multiway clusters, the codes of the second and further ways.
        sizes: In a survey, the units drawn in each stratum, or in all if there are none. A unit
            whose rows have left is absent: it is still counted here, and its score is zero.
        fractions: Each stratum's sampling fraction, or None. They come with strata, if only one.
        is_subset: Whether the caller chose some of the rows.
        members: If each row is a whole cluster, the sample of the observations in them.
    """

    positions: np.ndarray
    weights: np.ndarray | None = None
    counts: np.ndarray | None = None
    clusters: np.ndarray | None = None
    strata: np.ndarray | None = None
    more_ways: tuple[np.ndarray, ...] = ()
    n_left_out: int = 0
    sizes: np.ndarray | None = None
    fractions: np.ndarray | None = None
    replicates: ReplicateWeights | None = None
    is_subset: bool = False
    members: "Sample | None" = None

    @cached_property
    def facts(self) -> DesignFacts:
        shown, drawn = self.members or self, int(self.stratum_sizes.sum())
        counts = self.n_rows, self.n_obs, shown.n_obs, drawn, len(self.ways)
        parts = self.weights, self.counts, self.strata, self.replicates
        return DesignFacts._make(
            [shown.description, *counts, *(x is not None for x in parts), self.is_census]
        )

    @property
    def n_rows(self) -> int:
        return len(self.positions)

    @property
    def n_obs(self) -> int:
        return self.n_rows if self.counts is None else int(self.counts.sum())

    @cached_property
    def n_clusters(self) -> int | None:
        return None if self.clusters is None else int(self.clusters.max()) + 1

    @property
    def n_units(self) -> int:
        """The clusters if there are any, and otherwise the rows."""
        return self.n_clusters or self.n_rows

    @property
    def ways(self) -> tuple[np.ndarray, ...]:
        return () if self.clusters is None else (self.clusters, *self.more_ways)

    @property
    def is_complex(self) -> bool:
        """Whether the units are anything other than independent draws from one population."""
        return self.strata is not None or self.replicates is not None or bool(self.more_ways)

    @cached_property
    def unit_strata(self) -> np.ndarray | None:
        if self.strata is None or self.clusters is None:
            return self.strata
        strata = np.zeros(self.n_units, np.int64)
        strata[self.clusters] = self.strata
        return strata

    @property
    def unit_repeats(self) -> np.ndarray | None:
        """The units in each row, if rows are units and have frequency weights."""
        return self.counts if self.clusters is None else None

    @property
    def stratum_sizes(self) -> np.ndarray:
        """The units drawn in each stratum, absent ones included."""
        return self._present if self.sizes is None else self.sizes

    @property
    def absent(self) -> np.ndarray:
        """The units of each stratum that were drawn, and have no row here."""
        return self.stratum_sizes - self._present

    @property
    def unsampled(self) -> np.ndarray | float:
        """The finite-population correction, 1 less the sampling fraction: by stratum, or 1."""
        return 1.0 if self.fractions is None else 1 - self.fractions

    @property
    def is_census(self) -> bool:
        return not np.any(self.unsampled)

    @cached_property
    def fewest_units(self) -> int:
        """The independent units that have rows; with several ways, the fewest."""
        return min((int(way.max()) + 1 for way in self.ways), default=self.n_obs)

    @property
    def design_df(self) -> float:
        """Units less strata, of those that have rows; or the replicate weights' rank less 1."""
        if self.replicates is not None:
            return max(self.replicates.rank - 1, 0)
        if not self.ways and self.strata is None:
            return np.inf
        return self.fewest_units - (1 if self.strata is None else int(self.strata.max()) + 1)

    @property
    def unit_weights(self) -> np.ndarray | float:
        """The weight of one observation in each row, or in all; observations sum to 1."""
        return (1.0 if self.weights is None else self.weights) / self.n_obs

    @property
    def row_weights(self) -> np.ndarray:
        """Each row's weight in a mean."""
        return self.unit_weights * (np.ones(self.n_rows) if self.counts is None else self.counts)

    @property
    def description(self) -> str:
        details = [f"{self.n_obs:,}"]
        if self.counts is not None:
            details.append(f"counted from {self.n_rows:,} rows")
        drawn = f"{self.stratum_sizes.sum():,}" if self.absent.any() else ""
        if self.clusters is not None:
            sizes = " by ".join(f"{way.max() + 1:,}" for way in self.ways)
            sizes += f" of {drawn}" * bool(drawn)
            details.append(f"in {sizes} cluster{'s' * (sizes != '1')}")
        elif drawn:
            details.append(f"of {drawn}")
        if self.strata is not None and self.strata.any():
            details.append(f"within {self.strata.max() + 1:,} strata")
        extras = ["sampling weights"] * (self.weights is not None)
        extras += ["a finite-population correction"] * (self.fractions is not None)
        extras += [] if self.replicates is None else [f"{len(self.replicates):,} replicate weights"]
        if extras:
            details.append(f"with {' and '.join(extras)}")
        if self.n_left_out:
            reasons = "outside the subset, " * self.is_subset + "missing or of weight zero"
            details.append(f"({self.n_left_out:,} left out: {reasons})")
        return " ".join(details)

    def take(self, rows: np.ndarray | slice) -> "Sample":
        """The sample of some of the rows. In a survey it is a domain, which keeps the design."""
        weights, counts = (None if a is None else a[rows] for a in (self.weights, self.counts))
        if weights is not None:
            weights = weights / weights.max()
            weights /= np.average(weights, weights=counts)
        clusters, strata = (
            None if a is None else compact(a[rows]) for a in (self.clusters, self.strata)
        )
        more_ways = tuple(compact(way[rows]) for way in self.more_ways)
        positions = self.positions[rows]
        left_out = self.n_left_out + self.n_rows - len(positions)
        sizes, fractions = self.sizes, self.fractions
        if sizes is not None and self.strata is not None:
            # A stratum without rows adds nothing to any variance.
            kept = np.flatnonzero(np.bincount(self.strata[rows]))
            sizes, fractions = sizes[kept], None if fractions is None else fractions[kept]
        replicates = None if self.replicates is None else self.replicates.take(rows)
        survey = sizes, fractions, replicates, self.is_subset
        return Sample(positions, weights, counts, clusters, strata, more_ways, left_out, *survey)

    @cached_property
    def _present(self) -> np.ndarray:
        if (strata := self.unit_strata) is None:
            return np.array([self.n_clusters or self.n_obs])
        return np.bincount(strata, self.unit_repeats).astype(np.int64)
