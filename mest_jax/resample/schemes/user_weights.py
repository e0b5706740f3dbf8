"""The caller's own replicate weights."""

import jax
import numpy as np
from numpy.typing import ArrayLike

from mest_jax.engine.graphs.graph import digest
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.store import aligned
from mest_jax.errors import InputError, listing
from mest_jax.problem.columns import as_numbers
from mest_jax.problem.mapped import require_readable
from mest_jax.resample.schemes.counts import Refitting
from mest_jax.runtime.perturb import irregular_pattern
from mest_jax.types import Array

# Relative rounding error: in a replicate's check sum, and between weights that are equal.
_CHECK_TOL, _EQUAL_WEIGHTS = 1e-11, 1e-12


class Given(Refitting):
    """Row b of a matrix holds replicate b's weights, in place of the fit's own."""

    drops_runs = True
    key, name = "weights", "the caller's weights"
    note = (
        "The weights are taken to be a bootstrap's. For those of a jackknife, of Fay's method or "
        "of successive differences these figures do not hold: pass them to fit, as "
        "replicate_weights= with their replicate_scale=."
    )

    def __init__(self, rows: Rows, weights: ArrayLike, is_serial: bool) -> None:
        sample, matrix = rows.sample, as_numbers(weights, "weights")
        passed = sample.n_rows + sample.n_left_out
        if matrix.ndim != 2 or matrix.shape[1] not in (sample.n_rows, passed) or not len(matrix):
            hint = " Is it transposed?" if matrix.shape[:1] in ((passed,), (sample.n_rows,)) else ""
            raise InputError(
                f"weights needs a row for each replicate and a column for each of the "
                f"{sample.n_rows:,} rows of data; its shape is {matrix.shape}.{hint}"
            )
        matrix = matrix if matrix.shape[1] == sample.n_rows else matrix[:, sample.positions]
        # The matrix may be too large to copy, so a second sum of each row shows later changes.
        self._pattern = 2 + irregular_pattern(sample.n_rows)
        probes = np.stack([np.ones(sample.n_rows), self._pattern])
        self._totals, self._checks = np.vecdot(matrix[:, None], probes).T
        is_bad = ~((matrix.min(1) >= 0) & (self._totals > 0) & np.isfinite(self._totals))
        if is_bad.any():
            raise InputError(
                "weights must be finite and not negative, and not all zero in a replicate; "
                f"see replicate {listing(np.flatnonzero(is_bad))} (counting from 0)."
            )
        super().__init__(rows.clustered_by(None), 0)
        self.matrix, self._own, self.available = matrix, sample.row_weights, len(matrix)
        self._per_count = 1 / (sample.n_obs * np.broadcast_to(sample.unit_weights, sample.n_rows))
        self._check_they_replace_the_fits()
        if is_serial or sample.ways or sample.is_complex:
            self.refused = dict.fromkeys(("bca", "studentized"), "the weights hide their design")

    @property
    def description(self) -> str:
        return self.name

    def identity(self) -> dict[str, object]:
        return super().identity() | {"replicate_weights": digest(self.matrix).hex()}

    def unit_counts(self, replicates: np.ndarray) -> Array:
        counts, n_rows = aligned((len(replicates), self.width), float), self.matrix.shape[1]
        counts[:, n_rows:] = 0
        for own, b in zip(counts[:, :n_rows], replicates, strict=True):
            require_readable(self.matrix, "weights")
            if not abs(self.matrix[b] @ self._pattern / self._checks[b] - 1) < _CHECK_TOL:
                raise InputError("weights has changed since the bootstrap read it. Run it again.")
            np.multiply(self.matrix[b], self.population / self._totals[b], out=own)
            if self.rows.sample.weights is not None:
                own *= self._per_count
        return jax.device_put(counts, self.rows.device, may_alias=True)

    def _check_they_replace_the_fits(self) -> None:
        """Multipliers of the fit's weights, taken as weights, would give unweighted replicates."""
        own = self._own / self._own.mean() - 1
        if np.abs(own).max() < _EQUAL_WEIGHTS:
            return
        mean = self.matrix.mean(0)
        misfit = mean / mean.mean() - 1 - own
        if -(misfit @ own) > max(own @ own / 2, 4 * np.std(misfit + own) * np.linalg.norm(own)):
            raise InputError(
                "The replicate weights do not follow the fit's own weights, which they replace. "
                "If they are multipliers, pass them times the fit's weights."
            )
