"""The jackknife: refits without each observation, or each cluster, in turn."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.tile import outer_sum
from mest_jax.errors import InputError
from mest_jax.inference.covariances import leverage
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.delta_method.estimates import Estimand
from mest_jax.inference.fitted import Fitted
from mest_jax.resample.gmm_procedure import solver_for
from mest_jax.resample.schemes.counts import Refitting
from mest_jax.runtime.blas import serial_if_small
from mest_jax.runtime.progress import Bar
from mest_jax.types import Array

# In standard errors. The bias multiplies each refit's error by the number of units.
_TOLERANCE = 1e-9


class LeaveOut(Refitting):
    """Replicate g leaves out unit g. With strata, the rest of its stratum is weighted up.

    After the units that have rows, one replicate stands for all the absent units of a stratum.

    Attributes:
        strata, repeats: For each replicate, its stratum and the units that it stands for.
    """

    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted.rows, seed=0)
        sample, count = fitted.sample, len(self.expected)
        own = np.zeros(count, np.int64) if sample.strata is None else np.asarray(sample.unit_strata)
        partial_strata = np.flatnonzero(sample.absent)
        self.strata = np.r_[own, partial_strata]
        self.repeats = np.r_[self.expected, sample.absent[partial_strata]]
        self.sizes = sample.stratum_sizes[self.strata]
        # Without strata the weights' scale is immaterial, and near 1 they predict best.
        growth = (sample.strata is not None) / np.maximum(self.sizes - 1, 1)
        spare = 0, self.width + len(partial_strata) - len(self.strata)
        design = self.padded(self.expected), np.pad(self.strata, spare), np.pad(growth, spare)
        self._keep(design=[*design, count])

    def unit_counts(self, replicates: np.ndarray) -> Array:
        return _leave_out(replicates, *self._arrays["design"])


@jax.jit
@partial(jax.vmap, in_axes=(0, None, None, None, None))
def _leave_out(
    unit: jax.Array, expected: jax.Array, strata: jax.Array, growth: jax.Array, present: int
) -> jax.Array:
    counts = expected - ((jnp.arange(len(expected)) == unit) & (unit < present))
    return counts * (1 + (strata[: len(expected)] == strata[unit]) * growth[unit])


@dataclass(frozen=True)
class LeftOut:
    """The estimand without each unit; NaN where that has no solution.

    Attributes:
        strata, repeats, sizes: As in `LeaveOut`, of whose replicates the first `n_units` have rows.
        weights: Each one's `(1 - f) (G - 1) / G`, times the units that it stands for.
    """

    sample: str
    target: Estimand
    refits: np.ndarray
    is_exact: bool
    n_units: int
    strata: np.ndarray
    repeats: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray

    @property
    def replicates(self) -> np.ndarray:
        return self.refits[: self.n_units]

    @property
    def ok(self) -> np.ndarray:
        return np.asarray(np.isfinite(self.replicates[:, ~self.target.unidentified]).all(1))

    @property
    def bias(self) -> np.ndarray:
        """`(1 - f) (G - 1) (mean of the refits - estimate)`, summed over strata."""
        return self.weights @ self._deviations

    def cov(self, about_estimate: bool) -> np.ndarray:
        """`(1 - f) (G - 1) / G` times the sum of squares, summed over strata."""
        deviations = self._deviations
        if not about_estimate:
            sums = [np.bincount(self.strata, self.repeats * column) for column in deviations.T]
            deviations = deviations - np.array(sums).T[self.strata] / self.sizes[:, None]
        return outer_sum(deviations.T, self.weights)

    @property
    def _deviations(self) -> np.ndarray:
        """Zero in a census of a stratum, which needs no solution without any of its units."""
        return np.where(self.weights[:, None] > 0, self.refits - self.target.estimate, 0.0)


def leave_out(
    fitted: Fitted, target: Estimand, covariance: Covariance, exact: bool, progress: bool | None
) -> LeftOut:
    solution, sample = fitted.solution, fitted.sample
    if solution.nonsmooth is not None or solution.on_bound.any():
        raise InputError("The jackknife is not consistent at kinks or bounds. Use the bootstrap.")
    if sample.more_ways or covariance.is_serial:
        raise InputError(
            "The jackknife needs independent rows or one-way clusters. For multiway clusters, "
            'cov="CR3" is its one-step form.'
        )
    if sample.replicates is not None:
        raise InputError(
            "Leaving out rows would ignore the design that the replicate weights stand for. "
            "The fit's own standard errors are from refits under them."
        )
    if sample.fewest_units < 2 or (not exact and sample.strata is not None):
        raise InputError(
            "The jackknife needs at least two units, and with strata or fpc exact=True."
        )
    scheme = LeaveOut(fitted)
    count = len(scheme.strata)
    if exact:
        thetas = np.empty((count, len(fitted.theta)))
        solver = solver_for(fitted, LeaveOut)
        with Bar("Jackknife", count, progress) as bar, serial_if_small(len(fitted.theta)):
            for batch in solver.solve(np.arange(count), _TOLERANCE):
                thetas[batch.numbers] = batch.thetas
                bar.update(len(batch.numbers))
    else:
        steps = leverage.adjusted(fitted, sample.clusters, 1.0)
        thetas = (solution.right @ steps.totals.T).T
        thetas += fitted.theta
        thetas[steps.sole_units] = np.nan
        thetas = np.vstack([thetas, fitted.theta]) if len(thetas) < count else thetas
    replicates = target.at(thetas)
    if target.unidentified.any():
        replicates = np.where(target.unidentified, np.nan, replicates)
    weights = scheme.repeats * (1 - 1 / scheme.sizes)
    if sample.fractions is not None:
        weights = weights * (1 - sample.fractions[scheme.strata])
    design = len(scheme.expected), scheme.strata, scheme.repeats, scheme.sizes, weights
    return LeftOut(sample.facts.description, target, replicates, exact, *design)
