"""Each replicate's own sandwich standard errors, without small-sample factors."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mest_jax.engine import indexes, kernels
from mest_jax.engine.groups import Groups, suits_clusters
from mest_jax.engine.tile import Tile
from mest_jax.errors import InputError
from mest_jax.inference import meat
from mest_jax.inference.estimates import Target
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import wild
from mest_jax.resample.parametric import Parametric
from mest_jax.resample.schemes import Scheme, Stratified

# From replicate numbers, or None for the sample itself, and their parameters to standard errors.
Errors = Callable[[np.ndarray | None, np.ndarray], np.ndarray]


def numbers_per_row(fitted: Fitted, scheme: Scheme) -> int:
    """How many are held for each replicate and row, if the rows' own scores are needed."""
    sample = scheme.rows.sample
    has_units = sample.clusters is not None or sample.strata is not None
    return len(fitted.theta) * (has_units and not suits_clusters(scheme.rows))


def standard_errors(fitted: Fitted, target: Target, scheme: Scheme) -> Errors:
    left, right = frame = fitted.solution.left, fitted.solution.right
    sample = scheme.rows.sample
    if isinstance(scheme, Stratified) and ((scheme.sizes < 3) & (sample.unsampled > 0)).any():
        raise InputError("Studentized intervals need at least three units in each stratum.")
    if isinstance(scheme, wild.Wild):
        shares = wild.Shares.of(scheme, fitted, fitted.theta, *frame)
    rows, curved = fitted.rows, fitted.curved.system.rows
    is_plain = sample.clusters is None and not isinstance(scheme, Stratified)
    clusters = None if is_plain or isinstance(scheme, wild.Wild) else Groups.of_clusters(rows)
    sandwich = kernels.sandwich if isinstance(scheme, Parametric) else indexes.sandwich

    def parts(numbers: np.ndarray | None, thetas: np.ndarray) -> tuple[Any, Any]:
        if numbers is None:
            drawn = scheme.padded(scheme.expected)[None]
        else:
            drawn = scheme.unit_counts(numbers)
        if isinstance(scheme, wild.Wild):
            identity = np.eye(len(left))
            return identity, np.asarray(wild.moves_and_meats(shares, identity, drawn)[1])
        counts = None if numbers is None else scheme.row_counts(drawn)
        if not is_plain:
            jacobians = curved.sum_batch(indexes.jacobian, counts, thetas, shared=frame)
            return jacobians, unit_meats(drawn, thetas, numbers is not None)
        if fitted.solution.roughness is None:
            return rows.sum_batch(sandwich, counts, thetas, shared=frame)
        jacobians = curved.sum_batch(kernels.sandwich, counts, thetas, shared=frame)[0]
        return jacobians, rows.sum_batch(kernels.sandwich, counts, thetas, shared=frame)[1]

    def unit_meats(drawn: Any, thetas: np.ndarray, is_resample: bool) -> np.ndarray:
        if clusters is None:
            scores = rows.unit_sums(kernels.row_scores_at_each, thetas, left).transpose(1, 2, 0)
        else:
            scores = left @ clusters.sum(_scores_at_each, shared=(thetas,)).transpose(1, 2, 0)
        counts = np.asarray(drawn, float)[:, : scores.shape[-1]]
        if isinstance(scheme, Stratified):
            counts = scheme.unshrunk(counts)
        # A resample has one unit fewer in each stratum.
        return meat.of_units(scores, sample, counts, lost=is_resample)

    def errors(numbers: np.ndarray | None, thetas: np.ndarray) -> np.ndarray:
        jacobians, meats = parts(numbers, thetas)
        is_usable = np.abs(np.linalg.det(np.nan_to_num(jacobians)))[..., None, None] > 0
        inverses = np.linalg.inv(np.where(is_usable, jacobians, np.eye(len(left))))
        contrasts = target.slopes(thetas, right) @ np.where(is_usable, inverses, np.nan)
        return np.sqrt(np.vecdot(contrasts @ meats, contrasts))

    return errors


def _scores_at_each(tile: Tile, thetas: jax.Array) -> jax.Array:
    return jax.vmap(tile.score)(thetas)
