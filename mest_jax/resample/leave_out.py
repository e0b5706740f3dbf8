"""The jackknife: refits without each observation, or each cluster, in turn."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine.lapack import serial_if_small
from mest_jax.engine.progress import Bar
from mest_jax.errors import InputError
from mest_jax.inference import leverage
from mest_jax.inference.covariance import Covariance
from mest_jax.inference.estimates import Target
from mest_jax.inference.fitted import Fitted
from mest_jax.resample.replicates import Lanes
from mest_jax.resample.schemes import Scheme

# In standard errors. The bias multiplies each refit's error by the number of units.
_TOLERANCE = 1e-9


class LeaveOut(Scheme):
    """Replicate g leaves out unit g. With strata, the rest of its stratum is weighted up."""

    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted.rows, seed=0)
        strata = fitted.sample.unit_strata
        self.strata = np.zeros(len(self.expected), np.int64) if strata is None else strata
        self.sizes = np.bincount(self.strata, self.expected)[self.strata]
        # Without strata the weights' scale is immaterial, and near 1 they predict best.
        growth = 0 * self.sizes if strata is None else 1 / (self.sizes - 1)
        self._keep(design=[*map(self.padded, (self.expected, self.strata, growth))])

    def unit_counts(self, replicates: np.ndarray) -> jax.Array:
        return _leave_out(replicates, *self._arrays["design"])


@jax.jit
@partial(jax.vmap, in_axes=(0, None, None, None))
def _leave_out(unit: Any, expected: Any, strata: Any, growth: Any) -> jax.Array:
    counts = expected - (jnp.arange(len(expected)) == unit)
    return counts * (1 + (strata == strata[unit]) * growth[unit])


@dataclass(frozen=True)
class LeftOut:
    """The target without each unit; NaN where that has no solution."""

    fitted: Fitted
    target: Target
    scheme: LeaveOut
    replicates: np.ndarray
    is_exact: bool

    @property
    def ok(self) -> np.ndarray:
        return np.asarray(np.isfinite(self.replicates[:, ~self.target.unidentified]).all(1))

    @property
    def bias(self) -> np.ndarray:
        """`(G - 1) (mean of the refits - estimate)`, summed over strata."""
        return self._weights @ (self.replicates - self.target.estimate)

    def cov(self, about_estimate: bool) -> np.ndarray:
        """`(G - 1) / G` times the sum of squares, summed over strata."""
        scheme, deviations = self.scheme, self.replicates - self.target.estimate
        if not about_estimate:
            sums = [np.bincount(scheme.strata, scheme.expected * column) for column in deviations.T]
            deviations = deviations - np.array(sums).T[scheme.strata] / scheme.sizes[:, None]
        return (deviations.T * self._weights) @ deviations

    @property
    def _weights(self) -> np.ndarray:
        return self.scheme.expected * (1 - 1 / self.scheme.sizes)


def leave_out(
    fitted: Fitted, target: Target, covariance: Covariance, exact: bool, progress: bool | None
) -> LeftOut:
    solution, sample = fitted.solution, fitted.sample
    if solution.roughness is not None or solution.on_bound.any():
        raise InputError("The jackknife is not consistent at kinks or bounds. Use the bootstrap.")
    if sample.more_ways or covariance.is_serial:
        raise InputError(
            "The jackknife needs independent rows or one-way clusters. For multiway clusters, "
            'cov="CR3" is its one-step form.'
        )
    if sample.design_df < 1 or sample.n_obs < 2 or (not exact and sample.strata is not None):
        raise InputError("The jackknife needs at least two units, and with strata exact=True.")
    scheme, count = LeaveOut(fitted), sample.n_units
    if exact:
        thetas = np.empty((count, len(fitted.theta)))
        lanes = Lanes(fitted, scheme, (fitted.rows.device,))
        with Bar("Jackknife", count, progress) as bar, serial_if_small(len(fitted.theta)):
            for batch in lanes.solve(np.arange(count), _TOLERANCE):
                thetas[batch.numbers] = batch.thetas
                bar.update(len(batch.numbers))
    else:
        steps = leverage.adjusted(fitted, sample.clusters, 1.0)
        thetas = (solution.right @ steps.totals.T).T
        thetas += fitted.theta
        thetas[steps.sole_units] = np.nan
    replicates = target.at(thetas)
    if target.unidentified.any():
        replicates = np.where(target.unidentified, np.nan, replicates)
    return LeftOut(fitted, target, scheme, replicates, exact)
