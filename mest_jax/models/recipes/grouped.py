"""Data whose rows are whole clusters, for a function that couples a cluster's members."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError, rows_named
from mest_jax.models.result import ModelResult
from mest_jax.models.stages.row import Joined, Key, Reading
from mest_jax.problem.definition import FitOptions
from mest_jax.problem.pytrees import Flat, flatten_values
from mest_jax.problem.sample import Sample
from mest_jax.problem.survey import Domain
from mest_jax.results.estimate import Estimate
from mest_jax.results.result import Result
from mest_jax.runtime.scope import float64
from mest_jax.types import Dataset, Names, PyTree

PRESENT = Key("", "present")
_MAX_PADDING = 2**24
_SAME_WEIGHT = 1e-12  # Relative.


class Grouped(Joined):
    """Each column gains an axis of members. Small clusters repeat their first, as not `present`.

    Attributes:
        design: The arguments that tell `fit` how the clusters were sampled.
    """

    def __init__(self, rows: Joined, sample: Sample) -> None:
        clusters = sample.clusters
        if clusters is None or sample.more_ways or sample.counts is not None:
            raise InputError("This model takes one set of clusters, and no freq_weights.")
        sizes = np.bincount(clusters)
        if sizes.max() == 1:
            raise InputError("Every cluster has one row, so there is no correlation to estimate.")
        if len(sizes) * sizes.max() > max(_MAX_PADDING, 4 * sample.n_rows):
            raise InputError(
                f"{len(sizes):,} clusters, each padded to the largest one's {sizes.max():,} rows, "
                'would take too much memory. Use correlation="independence".'
            )
        order, starts = np.argsort(clusters, kind="stable"), np.cumsum(sizes) - sizes
        self.present = np.arange(sizes.max()) < sizes[:, None]
        members = order[starts[:, None] + np.arange(sizes.max()) * self.present]
        self._rows, self._sample = rows, sample
        self._positions, self._first = sample.positions[members], members[:, 0]
        super().__init__(rows._base, self.column, len(sizes), [*rows._keys, PRESENT], {})

    @property
    def design(self) -> FitOptions:
        sample, first = self._sample, self._first
        weights = None if sample.weights is None else self._shared(sample.weights, "weights")
        design: FitOptions = {"weights": weights}
        if (replicates := sample.replicates) is not None:
            table = self._shared(replicates.matrix, "replicate weights").T
            survey: FitOptions = {"replicate_weights": table, "replicate_scale": replicates.scales}
            return {**design, **survey, "subset": Domain(None)}
        strata = np.zeros(self.n_rows, np.int64) if sample.strata is None else sample.strata[first]
        return {
            **design,
            "cluster": np.arange(self.n_rows),
            "strata": None if sample.strata is None else strata,
            "fpc": None if sample.fractions is None else sample.fractions[strata],
            "subset": None if sample.sizes is None else Domain(sample.sizes[strata]),
        }

    def column(self, key: Hashable) -> np.ndarray:
        return self.present * 1.0 if key == PRESENT else self._rows.column(key)[self._positions]

    def member(self, reading: Reading, slot: jax.Array) -> Reading:
        return self._rows.row(lambda key: reading.read(key)[slot])

    def _shared(self, weights: np.ndarray, what: str) -> np.ndarray:
        """Each cluster's own, from those of the rows on the last axis."""
        sample, own = self._sample, weights[..., self._first]
        is_same = np.isclose(weights, own[..., sample.clusters], _SAME_WEIGHT, 0)
        if (differs := np.atleast_2d(~is_same).any(0)).any():
            raise InputError(
                f"The {what} must be the same within a cluster, but differ in "
                f'{rows_named(sample.positions[differs])}. Use correlation="independence".'
            )
        return own


class GroupedResult(ModelResult):
    """A fit whose unit is the cluster: `scores()` and `influence()` have a row for each."""

    @float64()
    def average(
        self, g: Callable[..., PyTree], *, data: Dataset = None, names: Names | None = None
    ) -> Estimate:
        """The mean of `g(params, row)` over observations: a ratio of two means over clusters."""
        grouped = Grouped(self._all_rows(data), self._sample)

        def totals(params: PyTree, reading: Reading) -> PyTree:
            def of(slot: jax.Array) -> list[jax.Array]:
                tree, _ = flatten_values(self._of_reading(g, params, grouped.member(reading, slot)))
                trees.append(tree._replace(leaves=[]))
                return tree.leaves

            # Written so that a total shows the range of g: the first member is always present.
            others = reading.read(PRESENT)[1:] > 0
            leaves = jax.vmap(of)(jnp.arange(len(others) + 1))
            sums = tuple(leaf[0] + jnp.where(others, leaf[1:].T, 0).T.sum(0) for leaf in leaves)
            return sums if is_balanced else (*sums, 1 + others.sum(dtype=float))

        def ratios(means: PyTree) -> PyTree:
            *sums, size = (*means, grouped.present.shape[1]) if is_balanced else means
            return trees[-1].rebuild(total / size for total in sums)

        # A size that never varies is known, and would be an equation with no variance.
        is_balanced = grouped.present.all()
        trees: list[Flat] = []
        return Result.average(self, totals, data=grouped).transform(ratios, names=names)

    def _columns_used(self) -> list[np.ndarray]:
        columns = super()._columns_used()
        present = columns[self._read.keys.index(PRESENT)] == 1
        places = np.argsort(np.argsort(np.asarray(self._sample.clusters), kind="stable"))
        return [column[present][places] for column in columns]
