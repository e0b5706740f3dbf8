"""The parametric bootstrap: each replicate has its own simulated data, and the fit's weights."""

from collections.abc import Callable

import jax
import numpy as np

from mest_jax.engine.rows.passes import Simulated
from mest_jax.engine.rows.simulated import RowSampler
from mest_jax.errors import InputError
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import random_counts
from mest_jax.resample.schemes.counts import Refitting
from mest_jax.types import Array, PyTree

# Two samplers of discrete data can agree on one small sample.
_COMPARED_ROWS = 2**16
_FLOAT64_DRAWS = 1e-10

# From a random key, the parameters and a row to a new row.
Sampler = Callable[[jax.Array, PyTree, PyTree], PyTree]


class Parametric(Refitting):
    key = name = "parametric"
    keeps_rows = False

    def __init__(self, fitted: Fitted, seed: int, sampler: Sampler | None) -> None:
        if not callable(sampler):
            raise InputError('scheme="parametric" needs sampler=, a function (key, params, row).')
        if fitted.n_auxiliary:
            raise InputError("The parametric bootstrap is not available for GMM or for averages.")
        super().__init__(fitted.rows, seed)
        self.refused = {"bca": "its acceleration is that of resampling the rows"}
        layout, theta = fitted.parameters.layout, fitted.solution.estimate
        self._sampler = RowSampler(sampler, layout, theta, fitted.rows, fitted.data)
        self._keep(columns=[self._sampler.order, *self._sampler.columns])

    @property
    def description(self) -> str:
        return self.name

    @property
    def bytes_per_replicate(self) -> int:
        return sum(column.nbytes for column in self._sampler.columns)

    def observations(self, number: int) -> np.ndarray:
        raise InputError("A parametric replicate has data of its own, not weights.")

    def first_draws(self) -> tuple[list[Array], float]:
        count = np.clip(_COMPARED_ROWS // self.rows.n_rows, 1, 256)
        return [*self.counts(np.arange(count)).columns.values()], _FLOAT64_DRAWS

    def counts(self, replicates: np.ndarray) -> Simulated:
        keys = random_counts.keys(self.seed, replicates)
        return self._sampler.draw(self.rows, keys, *self._arrays["columns"])
