"""What `Result.jackknife` returns."""

from dataclasses import dataclass

import numpy as np

from mest_jax.errors import listing
from mest_jax.inference.delta_method.estimates import misjudged_note
from mest_jax.problem.parameters import read_only
from mest_jax.report import tables
from mest_jax.report.summary import Printable, Summary, summary
from mest_jax.resample.jackknife import LeftOut
from mest_jax.types import PyTree


@dataclass(frozen=True, eq=False, repr=False)
class Jackknife(Printable):
    """Leave-one-out estimates. A unit is a cluster, in sorted order, or else a row."""

    _left_out: LeftOut
    _misjudged: np.ndarray

    @property
    def estimate(self) -> np.ndarray:
        """The estimate on the whole sample."""
        return read_only(self._left_out.target.estimate)

    @property
    def names(self) -> list[str]:
        return list(self._left_out.target.layout.names)

    @property
    def replicates(self) -> np.ndarray:
        """Row g is the estimate without unit g; NaN if there is none."""
        return read_only(self._left_out.replicates)

    @property
    def ok(self) -> np.ndarray:
        """Which units can be left out. If one cannot, `bias`, `cov` and `se` are NaN."""
        return self._left_out.ok

    @property
    def bias(self) -> np.ndarray:
        """`(G - 1) (mean of the replicates - estimate)`, for G units."""
        return np.where(self._misjudged, np.nan, self._left_out.bias)

    @property
    def cov(self) -> np.ndarray:
        """`(G - 1) / G` times the replicates' sum of squares about their mean."""
        return self._cov(about_estimate=False)

    @property
    def cov_about_estimate(self) -> np.ndarray:
        """`cov`, with the squares taken about the estimate."""
        return self._cov(about_estimate=True)

    @property
    def se(self) -> PyTree:
        """Standard errors from `cov`, shaped like the parameters."""
        return self._left_out.target.layout.unflatten(np.sqrt(np.diag(self.cov)))

    def summary(self) -> Summary:
        left_out = self._left_out
        columns = {"estimate": self.estimate, "se": np.sqrt(np.diag(self.cov)), "bias": self.bias}
        notes = left_out.target.notes
        if self._misjudged.any():
            notes.append(misjudged_note(left_out.target, self._misjudged))
        if not self.ok.all():
            failed = listing(np.flatnonzero(~self.ok))
            notes.append(f"There is no unique solution without unit {failed} (counting from 0).")
        title = "Jackknife" if left_out.is_exact else "One-step jackknife"
        table = tables.coefficients(left_out.target, columns, 0.95, np.inf)
        return summary(title, {"Observations": left_out.sample}, table, notes)

    def _cov(self, about_estimate: bool) -> np.ndarray:
        """Replicates move too little to cross a kink or a jump, and so miss it as autodiff does."""
        is_unknown = self._misjudged | self._misjudged[:, None]
        return np.where(is_unknown, np.nan, self._left_out.cov(about_estimate))
