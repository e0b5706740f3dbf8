"""A likelihood as a family of distributions, with a finite support or a sampler."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows import checks
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tracing.program import trace
from mest_jax.engine.tracing.row_function import RowFunction
from mest_jax.errors import InputError
from mest_jax.problem.arguments import read_count, read_seed
from mest_jax.problem.data import read_data
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import read_parameters
from mest_jax.problem.read_design import read_sample
from mest_jax.runtime.memory import require_room
from mest_jax.runtime.scope import default_device
from mest_jax.types import Dataset, PyTree

DrawAt: TypeAlias = Callable[[jax.Array, PyTree, int], Dataset]
_NORMALISED = 1e-9  # How far from 1 the probabilities over a support may sum.


class Points(NamedTuple):
    """Outcomes that stand for one distribution, with its weight and log-density at each."""

    rows: Rows
    weights: np.ndarray
    log_densities: np.ndarray

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return -self.rows.map(kernels.row_scores, theta)

    def log_ratios(self, other: np.ndarray) -> np.ndarray:
        """`log q - log p`, with `other` the parameters of q; 0 where p is."""
        ratios = _log_densities(self.rows, other) - self.log_densities
        ratios[self.weights == 0] = 0
        if not (ratios < np.inf).all():
            raise OutsideDomain(
                f"At {other} the log-density is NaN for some outcomes. It should be -inf where "
                "the density is 0, and the parameters must lie in the model."
            )
        return ratios


class OutsideDomain(InputError):
    """The log-likelihood is not a density at these parameters."""


class Family:
    """`support` lists every outcome as data; or `sample(key, params, n)` draws `draws` of them."""

    def __init__(
        self,
        model: Model,
        params: PyTree,
        support: Dataset,
        sample: DrawAt | None,
        draws: int,
        seed: int,
    ) -> None:
        if not isinstance(model, Model) or model.kind != "loglik":
            raise InputError("This needs a log-density. Wrap the function in mx.loglik.")
        if (support is None) == (sample is None) or not (sample is None or callable(sample)):
            raise InputError(
                "Pass either support=, the data that list every outcome, or sample=, a function "
                "(key, params, n) that draws from the model."
            )
        parameters = read_parameters(params)
        self.layout, self.theta = parameters.layout, parameters.start
        self.draws, self.seed = read_count(draws, "draws", 100), read_seed(seed)
        self._model, self._sample = model, sample
        self._support = None if support is None else self._rows(support, self.theta)

    @property
    def is_exact(self) -> bool:
        return self._support is not None

    @cached_property
    def own_points(self) -> Points:
        return self.points(self.theta)

    def points(self, theta: np.ndarray, stream: int = 0, size: int | None = None) -> Points:
        """The same `stream` gives the same random numbers at every `theta`."""
        if self._support is not None:
            weights = np.exp(logs := _log_densities(self._support, theta))
            if not abs(weights.sum() - 1) <= _NORMALISED:
                raise OutsideDomain(
                    f"At {theta} the probabilities over the support sum to {weights.sum():.10g}. "
                    "List every outcome once, and keep the log-likelihood's constants."
                )
            return Points(self._support, weights, logs)
        assert self._sample is not None
        # Each has its data, a copy, weights, a log-density and scores.
        require_room(size or self.draws, 8 * (8 + len(theta)), "sizes" if size else "draws")
        key, size = jax.random.fold_in(jax.random.PRNGKey(self.seed), stream), size or self.draws
        data = self._sample(key, self.layout.unflatten(theta), size)
        if read_data(data).n_rows != size:
            raise InputError("sample(key, params, n) must return n rows.")
        rows = self._rows(data, theta)
        if not np.isfinite(logs := _log_densities(rows, theta)).all():
            raise OutsideDomain(
                f"At {theta} the log-density of the model's own draws is not finite."
            )
        return Points(rows, np.full(size, 1 / size), logs)

    def _rows(self, data: Dataset, theta: np.ndarray) -> Rows:
        source = read_data(data)
        traced = trace(RowFunction(self._model, self.layout, source))
        sample, columns = read_sample(source, traced.dtypes, missing="pass")
        rows = Rows(traced.program, traced.consts, columns, sample, (default_device(),))
        checks.check_indexing(rows, theta)
        return rows


def _log_densities(rows: Rows, theta: np.ndarray) -> np.ndarray:
    return -rows.map(kernels.row_outputs, theta)
