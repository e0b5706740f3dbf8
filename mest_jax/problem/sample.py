"""The rows that enter a fit, with their weights and clusters."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mest_jax.problem.columns import compact


@dataclass(frozen=True)
class Sample:
    """How the rows were sampled.

    Attributes:
        positions: Where each row stands in the caller's data.
        weights: Sampling weights with mean 1 over observations, or None.
        counts: How many observations each row stands for, or None.
        clusters, strata: Codes from 0 without gaps, or None. Clusters lie within strata.
        more_ways: With multiway clusters, the codes of the second and further ways.
    """

    positions: np.ndarray
    weights: np.ndarray | None = None
    counts: np.ndarray | None = None
    clusters: np.ndarray | None = None
    strata: np.ndarray | None = None
    more_ways: tuple[np.ndarray, ...] = ()
    n_left_out: int = 0

    @property
    def n_rows(self) -> int:
        return len(self.positions)

    @property
    def n_obs(self) -> int:
        return self.n_rows if self.counts is None else int(self.counts.sum())

    @property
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
        return self.strata is not None or bool(self.more_ways)

    @property
    def unit_strata(self) -> np.ndarray | None:
        if self.strata is None or self.clusters is None:
            return self.strata
        strata = np.zeros(self.n_units, np.int64)
        strata[self.clusters] = self.strata
        return strata

    @property
    def design_df(self) -> float:
        """Units less strata, if there are clusters or strata; with several ways, the fewest."""
        if not self.ways and self.strata is None:
            return np.inf
        units = min((int(way.max()) + 1 for way in self.ways), default=self.n_obs)
        return units - (1 if self.strata is None else int(self.strata.max()) + 1)

    @property
    def unit_weights(self) -> Any:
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
        if self.clusters is not None:
            sizes = " by ".join(f"{way.max() + 1:,}" for way in self.ways)
            details.append(f"in {sizes} cluster{'s' * (sizes != '1')}")
        if self.strata is not None:
            details.append(f"within {self.strata.max() + 1:,} strata")
        if self.weights is not None:
            details.append("with sampling weights")
        if self.n_left_out:
            details.append(f"({self.n_left_out:,} left out: missing or of weight zero)")
        return " ".join(details)

    def take(self, rows: np.ndarray | slice) -> "Sample":
        """The sample of some of the rows."""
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
        return Sample(positions, weights, counts, clusters, strata, more_ways, left_out)
