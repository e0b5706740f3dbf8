"""Kullback-Leibler and Hellinger distance between two members of a family.

With a sampler, each integral is a mean over the mixture of p and q. Its integrand is then of
second order in their difference, so the relative error stays small however close they are.
"""

from collections.abc import Callable
from typing import Self

import numpy as np

from mest_jax.errors import InputError
from mest_jax.problem.model import Model
from mest_jax.runtime.scope import float64
from mest_jax.studies.likelihood.family import DrawAt, Family
from mest_jax.types import Dataset, PyTree

DRAWS = 100_000
_MISMATCH_Z = 6  # In Monte Carlo errors.
_UNSEEN = 30  # Up to this many draws' worth of probability may lie where none fell.


class Distance(float):
    """A number, with its Monte Carlo error `se`; that is 0 for a sum over a support."""

    _se: float

    @classmethod
    def of(cls, value: float, se: float) -> Self:
        distance = cls(value)
        distance._se = float(se)
        return distance

    @property
    def se(self) -> float:
        return self._se


@float64()
def kl_divergence(
    model: Model,
    p: PyTree,
    q: PyTree,
    *,
    support: Dataset = None,
    sample: DrawAt | None = None,
    draws: int = DRAWS,
    seed: int = 0,
) -> Distance:
    """`E_p[log p - log q]`, between the model at the parameters `p` and at `q`.

    Args:
        model: An `mx.loglik` that is the whole log-density of a row.
        support: Data that list every outcome once. The result is then exact.
        sample: Or a function `(key, params, n)` that draws n rows from the model.
        draws: How many rows to draw from each distribution.
    """
    family = Family(model, p, support, sample, draws, seed)

    def integrand(ratio: np.ndarray) -> np.ndarray:
        """`(p log(p / q) - p + q) / (p + q)`, given `log(q / p)`."""
        share = 1 / (1 + np.exp(ratio))
        return np.tanh(ratio / 2) - np.where(share > 0, share * ratio, 0.0)

    return Pair(family, family.layout.flatten(q, "q")).integral(integrand)


@float64()
def hellinger(
    model: Model,
    p: PyTree,
    q: PyTree,
    *,
    support: Dataset = None,
    sample: DrawAt | None = None,
    draws: int = DRAWS,
    seed: int = 0,
) -> Distance:
    """The distance H, with `H^2 = integral (sqrt p - sqrt q)^2 / 2`. See `kl_divergence`."""
    family = Family(model, p, support, sample, draws, seed)
    squared = Pair(family, family.layout.flatten(q, "q")).squared_hellinger()
    return Distance.of(np.sqrt(squared), squared.se / (2 * np.sqrt(squared)) if squared else 0.0)


class Pair:
    """Points of the family's own p and of q, each with `log(q / p)`."""

    def __init__(self, family: Family, q: np.ndarray) -> None:
        self.points = family.own_points, family.points(q, stream=1)
        self.ratios = self.points[0].log_ratios(q), -self.points[1].log_ratios(family.theta)
        self._is_exact = family.is_exact
        # The integral of q - p is zero only if the density is normalised and matches the sampler.
        excess = self.integral(lambda ratio: np.tanh(ratio / 2))
        if abs(excess) > _MISMATCH_Z * excess.se + _UNSEEN / family.draws:
            raise InputError(
                "The draws do not follow the log-likelihood. Check that sample draws from the "
                "same model, and that no term of the density that has parameters is left out."
            )

    def integral(self, integrand: Callable[[np.ndarray], np.ndarray]) -> Distance:
        """Of `(p + q) integrand(log(q / p))`."""
        values = [integrand(ratios) for ratios in self.ratios]
        total = sum(points.weights @ own for points, own in zip(self.points, values, strict=True))
        if self._is_exact or np.isinf(total):
            return Distance.of(total, 0.0)
        return Distance.of(total, np.sqrt(sum(v.var() / len(v) for v in values)))

    def squared_hellinger(self) -> Distance:
        def integrand(ratio: np.ndarray) -> np.ndarray:
            small = np.exp(-np.abs(ratio))
            return np.expm1(-np.abs(ratio) / 2) ** 2 / (1 + small) / 2

        return self.integral(integrand)
