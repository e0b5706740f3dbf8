"""Each replicate's own sandwich standard errors, without small-sample factors."""

from collections.abc import Callable

import jax
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows.passes import Simulated
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.segments import Segments, suits_clusters
from mest_jax.engine.structure import linear_predictors
from mest_jax.engine.tile import Kernel, Sums, Tile
from mest_jax.inference.covariances import meat
from mest_jax.inference.delta_method.estimates import Estimand
from mest_jax.inference.fitted import Fitted
from mest_jax.resample.scheme import Sandwiches, Scheme
from mest_jax.types import Array


def numbers_per_row(fitted: Fitted, scheme: Scheme) -> int:
    """How many are held for each replicate and row, if the rows' own scores are needed."""
    sample = scheme.rows.sample
    has_units = sample.clusters is not None or sample.strata is not None
    return len(fitted.theta) * (has_units and not suits_clusters(scheme.rows))


def standard_errors(
    fitted: Fitted, target: Estimand, scheme: Scheme
) -> Callable[[np.ndarray | None, np.ndarray], np.ndarray]:
    """From what `Sandwiches` take, to the estimand's standard errors."""
    sandwiches, right = scheme.sandwiches(fitted), fitted.solution.right

    def errors(numbers: np.ndarray | None, thetas: np.ndarray) -> np.ndarray:
        jacobians, meats = sandwiches(numbers, thetas)
        is_usable = np.abs(np.linalg.det(np.nan_to_num(jacobians)))[..., None, None] > 0
        inverses = np.linalg.inv(np.where(is_usable, jacobians, np.eye(right.shape[1])))
        contrasts = target.slopes(thetas, right) @ np.where(is_usable, inverses, np.nan)
        return np.sqrt(np.vecdot(contrasts @ meats, contrasts))

    return errors


def refitted_sandwiches(fitted: Fitted, scheme: Scheme) -> Sandwiches:
    left, _ = frame = fitted.solution.left, fitted.solution.right
    sample, rows, curved = scheme.rows.sample, fitted.rows, fitted.curved_rows
    is_plain = sample.clusters is None and sample.strata is None
    clusters = None if is_plain else Segments.of_clusters(rows)

    def sandwiches(numbers: np.ndarray | None, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def sums(over: Rows, kernel: Kernel) -> Sums:
            return over.resampled(counts).sum_batch(kernel, thetas, shared=frame)

        counts: Array | Simulated | None
        if not is_plain:
            drawn, is_resample = scheme.unit_counts_or_sample(numbers), numbers is not None
            counts = scheme.row_counts(drawn) if is_resample else None
            return sums(curved, linear_predictors.jacobian), unit_meats(drawn, thetas, is_resample)
        counts = None if numbers is None else scheme.counts(numbers)
        if fitted.solution.nonsmooth is None:
            return sums(rows, linear_predictors.sandwich if scheme.keeps_rows else kernels.sandwich)
        return sums(curved, kernels.sandwich)[0], sums(rows, kernels.sandwich)[1]

    def unit_meats(drawn: Array, thetas: np.ndarray, is_resample: bool) -> np.ndarray:
        if clusters is None:
            scores = rows.unit_sums(kernels.row_scores_at_each, thetas, left).transpose(1, 2, 0)
        else:
            scores = left @ clusters.sum_batch(_scores_at_each, shared=(thetas,)).transpose(1, 2, 0)
        counts = scheme.unshrunk(np.asarray(drawn, float)[:, : scores.shape[-1]])
        # A resample has one unit fewer in each stratum.
        return meat.of_units(scores, sample, counts, lost=is_resample)

    return sandwiches


def _scores_at_each(tile: Tile, thetas: jax.Array) -> jax.Array:
    return jax.vmap(tile.score)(thetas)
