"""The schemes that draw each unit's count, and refit."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.rows.store import rounded_up
from mest_jax.errors import InputError
from mest_jax.inference.covariances import meat
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import intervals, random_counts
from mest_jax.resample.refit import by_gradients, by_newton, by_smoothing, studentize
from mest_jax.resample.scheme import Proposer, Sandwiches, Scheme, by_row
from mest_jax.types import Array

# Past this many observations per row, it is cheaper to split totals than to draw one by one.
_MAX_DRAWS_PER_ROW = 16
# Up to this many units, a domain's draws cost little however few of them it has.
_FEW_UNITS = 2**14


class Refitting(Scheme):
    """Each replicate solves the fit's own equations on its resample."""

    def proposers(self, fitted: Fitted, tolerance: float, dtype: np.dtype) -> list[Proposer]:
        if fitted.solution.nonsmooth is not None:
            return by_smoothing.proposers(fitted, self)
        quick = by_gradients.proposers(fitted, self, tolerance, dtype)
        return [*quick, by_newton.safeguarded(fitted, self)]

    def sandwiches(self, fitted: Fitted) -> Sandwiches:
        return studentize.refitted_sandwiches(fitted, self)


class Multinomial(Refitting):
    """Draw units with or without replacement: as many as there are, or `size` of them."""

    key = name = "multinomial"

    def __init__(
        self, rows: Rows, seed: int, size: int | None = None, replace: bool = True
    ) -> None:
        super().__init__(rows, seed)
        self.size, self.replace = size or self.population, replace
        if self.is_smaller:
            reason = 'resamples smaller than the sample give only "basic" intervals'
            self.refused = {method: reason for method in intervals.METHODS if method != "basic"}
            self.key, self.settings = "m-out-of-n" if replace else "subsampling", {"m": self.size}
        # A smaller resample needs rows to refit on, so it is drawn from the units that have any.
        is_domain = size is None and rows.sample.sizes is not None
        self._absent = int(rows.sample.absent.sum()) if is_domain else 0
        self._splits = self.population > _MAX_DRAWS_PER_ROW * len(self.expected)
        if self._splits and not replace:
            raise InputError('With frequency weights this large, use scheme="m-out-of-n".')
        is_repeated = self.has_repeats and not self._splits
        units = np.arange(len(self.expected) * is_repeated, dtype=np.int32)
        self._keep(unit_of=units.repeat(self.expected.astype(int)) if is_repeated else None)

    @property
    def description(self) -> str:
        if self.size == self.population:
            return super().description
        return f"{self.key}, m = {self.size:,} {self.units}"

    @property
    def bytes_per_replicate(self) -> int:
        rows, share = self.rows, self.size / self.population
        # The rows of a smaller resample are copied.
        row_size = 8 + sum(math.prod(column.shape) for column in rows.program.row_shapes)
        own = int(8 * row_size * min(share * rows.sample.n_obs, rows.padded_rows)) * (share < 1)
        if not self.has_repeats and rows.device.platform == "cpu":
            return own + rows.padded_rows + self.width
        drawing = 12 * (self.population + self._absent) * (not self._splits)
        return own + super().bytes_per_replicate + drawing

    def unit_counts(self, replicates: np.ndarray) -> Array:
        job, n, unit_of = (self.seed, replicates), self.population, self._arrays["unit_of"]
        if self._splits:
            return random_counts.by_halving(*job, self.expected, self.size, self.width)
        if not self.replace:
            return random_counts.without_replacement(*job, n, self.size, unit_of, self.width)
        # Absent clusters are numbered last, where no row looks its count up.
        n, size = n + self._absent, self.size + self._absent
        digits = random_counts.digits_per_word(n)
        shape = -(-rounded_up(size) // digits), digits, self.width
        return random_counts.with_replacement(*job, n, 0, size, unit_of, *shape, _dtype(self))


class Stratified(Refitting):
    """Rao and Wu's: draw n - 1 of a stratum's n units, and count each draw `n / (n - 1)` times.

    Drawing all n would understate the variance by `(n - 1) / n`: by half in a paired design.
    With a sampling fraction f, such a count c becomes `1 + sqrt(1 - f) (c - 1)`.
    """

    key, name = "stratified", "stratified (Rao-Wu)"

    def __init__(self, rows: Rows, seed: int) -> None:
        super().__init__(rows, seed)
        sample = rows.sample
        strata, self.sizes, self._absent = sample.unit_strata, sample.stratum_sizes, sample.absent
        assert strata is not None
        self.strata, total = strata, int(self.sizes.sum())
        self._shrinkage = np.broadcast_to(np.sqrt(sample.unsampled), len(self.sizes))
        growth = self._shrinkage * self.sizes / np.maximum(self.sizes - 1, 1)
        self._least = self.expected * (1 - self._shrinkage[strata])
        self._keep(growth=self.padded(growth[strata]))
        self._keep(least=None if sample.fractions is None else self.padded(self._least))
        order = np.argsort(strata, kind="stable").astype(np.int32)
        self._members = np.split(order, np.cumsum(np.bincount(strata))[:-1])
        is_sparse = total > _MAX_DRAWS_PER_ROW * len(self.expected)
        self._is_large = is_sparse and (self.has_repeats or total > _FEW_UNITS)
        if not self._is_large:
            self._digits = random_counts.digits_per_word(self.sizes.max())
            self._draws = total - len(self.sizes)
            words = -(-rounded_up(self._draws) // self._digits)
            bases, offsets = (
                np.resize(a.repeat(self.sizes - 1), (words, self._digits)).T.astype(np.int32)
                for a in (self.sizes, np.cumsum(self.sizes) - self.sizes)
            )
            unit_of = order.repeat(self.expected[order].astype(int))
            # Each stratum ends with its absent units, whose draws fall off the end of the counts.
            ends = np.cumsum(self.sizes - self._absent).repeat(self._absent)
            self._keep(bases=bases, offsets=offsets, unit_of=np.insert(unit_of, ends, self.width))

    @property
    def bytes_per_replicate(self) -> int:
        return super().bytes_per_replicate + 12 * int(self._absent.sum()) * (not self._is_large)

    def unit_counts(self, replicates: np.ndarray) -> Array:
        arrays = self._arrays
        if self._is_large:
            counts = self._on_host(replicates, self._share_out)
        else:
            draws = arrays["bases"], arrays["offsets"], self._draws, arrays["unit_of"]
            shape = arrays["bases"].shape[1], self._digits, self.width, _dtype(self)
            counts = random_counts.with_replacement(self.seed, replicates, *draws, *shape)
        counts = by_row(counts, None, arrays["growth"])
        return counts if arrays["least"] is None else counts + arrays["least"]

    def sandwiches(self, fitted: Fitted) -> Sandwiches:
        if ((self.sizes < 3) & (self.rows.sample.unsampled > 0)).any():
            raise InputError("Studentized intervals need at least three units in each stratum.")
        return super().sandwiches(fitted)

    def unshrunk(self, counts: np.ndarray) -> np.ndarray:
        shrinkage = self._shrinkage[self.strata]
        return (counts - self._least) / np.where(shrinkage > 0, shrinkage, 1.0)

    def powers(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        present, means, absent = meat.centred_in_strata(values.T, self.rows.sample, self.expected)
        values = np.hstack([present * self._shrinkage[self.strata], -means * self._shrinkage])
        repeats = np.r_[self.expected, absent]
        return values**2 @ repeats, values**3 @ repeats

    def _share_out(self, rng: np.random.Generator) -> np.ndarray:
        counts = np.zeros(len(self.expected))
        for members, size, absent in zip(self._members, self.sizes, self._absent, strict=True):
            shares = np.r_[self.expected[members], absent] if absent else self.expected[members]
            counts[members] = rng.multinomial(size - 1, shares / size)[: len(members)]
        return counts


class Poisson(Refitting):
    """Each unit counts a Poisson(1) number of times."""

    key, name = "poisson", "Poisson"

    def unit_counts(self, replicates: np.ndarray) -> Array:
        if self.has_repeats:
            return self._on_host(replicates, lambda rng: rng.poisson(self.expected))
        return random_counts.poisson(self.seed, replicates, self.population, self.width)


class Bayesian(Refitting):
    """Rubin's: flat Dirichlet weights, under which no unit is ever left out."""

    key, name = "bayesian", "Bayesian"

    def unit_counts(self, replicates: np.ndarray) -> Array:
        if self.has_repeats:
            return self._on_host(replicates, lambda rng: rng.dirichlet(self.expected) * self.size)
        return random_counts.dirichlet(self.seed, replicates, self.population, self.width)


class Crossed(Refitting):
    """Owen's pigeonhole bootstrap: each way is resampled alone, and a row's counts multiply."""

    drops_runs = True
    note = (
        "The multiway bootstrap is conservative. It counts the variation within cells once for "
        "each set of ways, so with two ways and weak cluster effects its variance is up to three "
        "times too large. The fit's own covariance is not."
    )

    def __init__(self, rows: Rows, seed: int, kind: type[Scheme]) -> None:
        super().__init__(rows.clustered_by(None), seed)
        ways = _outermost(rows.sample.ways)
        self._ways = [kind(rows.clustered_by(way), seed) for way in ways]
        self.key, self.name, self.note = kind.key, kind.name, self.note * (len(ways) > 1)
        self.refused = dict.fromkeys(("bca", "studentized"), "the clusters are multiway")
        counts = rows.sample.counts
        self._keep(ways=[way._arrays["clusters"] for way in self._ways])
        self._keep(repeats=None if counts is None else self._over_rows(counts))

    @property
    def description(self) -> str:
        if len(self._ways) == 1:
            return f"{self.name} over the outermost of the nested clusters"
        return f"{self.name} over the clusters of each of {len(self._ways)} ways"

    def unit_counts(self, replicates: np.ndarray) -> Array:
        count = len(self._ways)
        drawn = [way.unit_counts(count * replicates + k) for k, way in enumerate(self._ways)]
        return _crossed(drawn, self._arrays["ways"], self._arrays["repeats"])


def _outermost(ways: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The ways that lie within no other. Resampling a nested one too would count it twice."""

    def is_within(inner: np.ndarray, outer: np.ndarray) -> bool:
        owner = np.zeros(inner.max() + 1, outer.dtype)
        owner[inner] = outer
        return np.array_equal(owner[inner], outer)

    kept: list[np.ndarray] = []
    for way in ways:
        if not any(is_within(way, other) for other in kept):
            kept = [*(other for other in kept if not is_within(other, way)), way]
    return kept


@jax.jit
def _crossed(drawn: list[jax.Array], ways: list[jax.Array], repeats: jax.Array | None) -> jax.Array:
    each = (by_row(*way, None).astype("float32") for way in zip(drawn, ways, strict=True))
    return by_row(math.prod(each), None, repeats)


def _dtype(scheme: Scheme) -> str:
    # A single unit is drawn 256 times with probability below 1e-500.
    return "int32" if scheme.has_repeats else "uint8"
