"""The score (wild) bootstrap: each unit's score is multiplied by a random sign or Webb weight.

Nothing is refitted. In a frame where the Jacobian is the identity, with s_g and M_g a unit's
shares of the score and Jacobian, a replicate moves by `z = -sum v_g s_g`, and has the scores
`v_g s_g + M_g z`. For least squares this is exactly the wild bootstrap of the residuals.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.tile import outer_sum
from mest_jax.errors import InputError
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.covariances.leverage import cluster_shares
from mest_jax.inference.delta_method import estimates
from mest_jax.inference.fitted import Fitted
from mest_jax.inference.testing import hypotheses
from mest_jax.resample import random_counts
from mest_jax.resample.records import Outcome
from mest_jax.resample.refit import taylor_start
from mest_jax.resample.scheme import Proposer, Sandwiches, Scheme
from mest_jax.runtime.scope import OVER_ROWS
from mest_jax.runtime.settings import Route
from mest_jax.types import Array, Restriction

MULTIPLIERS = {
    "rademacher": np.array([-1, 1], np.int8),
    "webb": np.outer([-1, 1], np.sqrt([0.5, 1, 1.5])).ravel(),
}
# With fewer units, signs alone give too few distinct replicates.
_FEWEST_FOR_SIGNS = 12
_BATCH_ENTRIES = 2**22
_TIE = 1e-9  # A statistic within this share of the observed one is as extreme.
_product = jax.jit(taylor_start.product, compiler_options=OVER_ROWS)


class Wild(Scheme):
    """Its counts are the multipliers, summed over a row's observations; their mean is 0."""

    is_refit = False

    def __init__(self, fitted: Fitted, seed: int, multipliers: str | None) -> None:
        super().__init__(fitted.rows, seed)
        solution = fitted.solution
        if solution.on_bound.any() or solution.not_normal.any():
            raise InputError("The wild bootstrap needs an asymptotically normal estimate.")
        is_few = self.population < _FEWEST_FOR_SIGNS and not self.has_repeats
        multipliers = multipliers or ("webb" if is_few else "rademacher")
        if multipliers not in MULTIPLIERS or (multipliers == "webb" and self.has_repeats):
            raise InputError(
                f'The multipliers are "rademacher" or, without frequency weights, "webb"; '
                f"not {multipliers!r}."
            )
        self.name, self.values = f"wild ({multipliers.capitalize()})", MULTIPLIERS[multipliers]
        self.key, self.settings = "wild", {"multipliers": multipliers}
        self.refused = {"bca": "the multipliers are symmetric"}

    def unit_counts(self, replicates: np.ndarray) -> Array:
        if self.has_repeats:
            counts = self.expected.astype(np.int64)
            return self._on_host(replicates, lambda rng: 2 * rng.binomial(counts, 0.5) - counts)
        job = self.seed, replicates, self.values
        return random_counts.equally_likely(*job, self.population, self.width)

    @property
    def default_interval(self) -> str:
        return "studentized" if self.units == "clusters" else "percentile"

    def observations(self, number: int) -> np.ndarray:
        own = self.rows.sample.counts
        return super().observations(number) + (1 if own is None else own)

    def proposers(self, fitted: Fitted, tolerance: float, dtype: np.dtype) -> list[Proposer]:
        """The estimate, moved by its units' influence times the multipliers."""
        solution = fitted.solution
        totals = self.rows.unit_sums(kernels.row_projected_scores, fitted.theta, solution.left)
        table = self.rows.put(self.padded(totals))

        def solve(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            moves = np.asarray(_product(self.unit_counts(numbers), table)) @ solution.right.T
            return solution.estimate - moves, np.full(len(numbers), Outcome.SOLVED)

        return [Proposer(Route.ONE_STEP, solve, holds_matrices=False)]

    def sandwiches(self, fitted: Fitted) -> Sandwiches:
        solution, identity = fitted.solution, np.eye(len(fitted.solution.left))
        shares = Shares.of(self, fitted, fitted.theta, solution.left, solution.right)

        def of(numbers: np.ndarray | None, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            drawn = self.unit_counts_or_sample(numbers)
            return identity, np.asarray(moves_and_meats(shares, identity, drawn)[1])

        return of


class Shares(NamedTuple):
    """s and M, with units on the last axis; and the observations in each row, if rows repeat."""

    scores: Array
    jacobians: Array
    repeats: Array | None

    @staticmethod
    def of(scheme: Wild, at: Fitted, theta: np.ndarray, left: Array, right: Array) -> "Shares":
        jacobians = cluster_shares(at.curved_rows, theta, left, right)
        scores = at.rows.unit_sums(kernels.row_projected_scores, theta, left)
        inverse = np.linalg.inv(np.tensordot(scheme.expected, jacobians, 1))
        scores, jacobians = scheme.padded(scores @ inverse.T), scheme.padded(inverse @ jacobians)
        repeats = scheme.padded(scheme.expected) if scheme.has_repeats else None
        return scheme.rows.put(Shares(scores.T, jacobians.transpose(2, 1, 0), repeats))


@partial(jax.jit, compiler_options=OVER_ROWS)
def moves_and_meats(
    shares: Shares, contrasts: Array, multipliers: Array
) -> tuple[Array, Array | jax.Array]:
    """Each replicate's `contrasts @ z`, and the sum of its scores' outer products along them."""
    v, repeats = multipliers.astype(float), shares.repeats
    z = -v @ shares.scores.T
    own, jacobians = contrasts @ shares.scores, contrasts @ shares.jacobians
    moves = z @ contrasts.T
    if repeats is None:
        scores = v[:, None] * own + jnp.tensordot(z, jacobians, 1)
        return moves, outer_sum(scores)
    mean = v / jnp.maximum(repeats, 1)
    scores = mean[:, None] * own + jnp.tensordot(z, jacobians, 1)
    return moves, outer_sum(scores, repeats) + outer_sum(own, repeats - v * mean)


@dataclass(frozen=True, repr=False)
class WildTest(hypotheses.Test):
    """`replicates` counts the draws, or every set of multipliers if there are no more."""

    replicates: int = 0

    def __repr__(self) -> str:
        return (
            f"{self.name}: {self.statistic:.6g} on {self.df} df, p = {self.pvalue:.4g} "
            f"({self.replicates:,} replicates)"
        )


def test(
    fitted: Fitted, covariance: Covariance, fixed: Restriction, scheme: Wild, reps: int
) -> WildTest:
    """The Wald statistic of one Newton step from the restricted fit, among its replicates."""
    solution = fitted.solution
    tested, theta, restricted = hypotheses.restrict(fitted, fixed)
    contrasts = solution.right[tested]
    se = estimates.estimates(fit := fitted.linearised, estimates.all_parameters(fit), covariance).se
    if np.isnan(se[tested]).any():
        raise InputError("The test needs a standard error for each tested parameter.")
    if len(tested) >= scheme.population - 1:
        raise InputError(f"{scheme.population} {scheme.units} cannot test {len(tested)} values.")
    shares = Shares.of(scheme, restricted or fitted, theta, solution.left, solution.right)

    def statistics(multipliers: Array) -> np.ndarray:
        gaps, covs = map(np.asarray, moves_and_meats(shares, contrasts, multipliers))
        # A replicate without variation has an infinite statistic.
        is_usable = np.linalg.slogdet(covs).sign > 0
        covs = np.where(is_usable[:, None, None], covs, np.eye(len(tested)))
        sizes = np.vecdot(gaps, np.linalg.solve(covs, gaps[..., None])[..., 0])
        return np.where(is_usable, sizes, np.inf)

    units, size = scheme.population, max(_BATCH_ENTRIES // shares.scores.size, 1)
    is_exact = not scheme.has_repeats and units * np.log(len(scheme.values)) <= np.log(reps)
    if is_exact:
        every = scheme.padded(np.array([*product(scheme.values, repeat=units)]).T).T
        batches: Iterable[Array] = np.array_split(every, -(-len(every) // size))
    else:
        size = min(size, reps)
        batches = (scheme.unit_counts(np.arange(k, k + size)) for k in range(0, reps, size))
    drawn = np.concatenate([*map(statistics, batches)])[:reps]
    observed = float(statistics(scheme.unit_counts_or_sample(None))[0])
    if not np.isfinite(observed):
        raise InputError("The function has no finite derivatives under the hypothesis.")
    as_extreme = ~(drawn < observed * (1 - _TIE))
    pvalue = (as_extreme.sum() + 1 - is_exact) / (len(drawn) + 1 - is_exact)
    observed *= 1 - (scheme.units == "clusters") / int(fitted.sample.stratum_sizes.sum())
    name = f"Bootstrap test, {scheme.description}"
    return WildTest(name, observed, len(tested), float(pvalue), replicates=len(drawn))
