"""Fitting every replicate of a study, and finding the value that they estimate."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from mest_jax.api import fit
from mest_jax.batch.many import fit_members
from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.problem.definition import AnyModel, FitOptions, Recipe, only
from mest_jax.problem.parameters import read_parameters
from mest_jax.results.many import SOLVED, MemberTable
from mest_jax.results.result import Result
from mest_jax.studies.monte_carlo.drawing import Draw, Sampler, key_for
from mest_jax.types import PyTree

# The large sample's rows, as a multiple of n, and its bytes.
_LARGE, _LEAST_LARGE, _LARGE_BYTES = 100, 20, 2**29

# A replicate's number and fit give its standard errors and intervals.
_Figures: TypeAlias = tuple[np.ndarray, np.ndarray]
Intervals: TypeAlias = Callable[[int, Result], _Figures]


class Repetitions(NamedTuple):
    """Replicates by parameters, NaN where unknown. `reasons` has the first message by status."""

    names: tuple[str, ...]
    template: PyTree
    estimates: np.ndarray
    se: np.ndarray
    intervals: np.ndarray
    status: np.ndarray
    reasons: dict[str, str]

    @property
    def failures(self) -> dict[str, int]:
        return dict(Counter(self.status[~np.isin(self.status, SOLVED)].tolist()))


@dataclass(frozen=True)
class Experiment:
    """A model, a start and a sampler at one n."""

    model: AnyModel
    init: PyTree
    sampler: Sampler
    options: FitOptions

    def run(
        self,
        reps: int,
        report: Callable[[int], object],
        level: float = 0.95,
        intervals: Intervals | None = None,
        singly: bool = False,
    ) -> Repetitions:
        """`intervals` serves the replicates that are fitted singly; the others get Wald's."""
        parts: list[tuple[np.ndarray, ...]] = []
        reasons: dict[str, str] = {}
        like: MemberTable | None = None
        for members in self.sampler.blocks(reps):
            own: dict[int, _Figures] = {}
            done = sum(len(part[0]) for part in parts)

            def visit(
                m: int, result: Result, own: dict[int, _Figures] = own, done: int = done
            ) -> None:
                if intervals is not None:
                    own[m] = intervals(done + m, result)

            fits = fit_members(self.model, self.init, members, self.options, report, visit, singly)
            like = like or fits.unless_all_invalid()._record
            if fits._record.names != like.names:
                raise InputError("The model's parameters differ between the replicates.")
            se, ends = fits._flat_se, fits.conf_int(level)
            for m, (own_se, own_ends) in own.items():
                if fits.status[m] != "invalid":
                    se[m], ends[m] = own_se, own_ends
            for m in np.flatnonzero(fits.messages != "")[::-1]:
                reasons[str(fits.status[m])] = fits.messages[m]
            parts.append((fits.estimate, se, ends, fits.status))
        assert like is not None
        estimates, se, ends, status = map(np.concatenate, zip(*parts, strict=True))
        if np.isnan(estimates).all():
            reason = next(iter(reasons.values()))
            raise EstimationError(f"No replicate gave an estimate. In one of them: {reason}")
        return Repetitions(like.names, like.template, estimates, se, ends, status, reasons)


def read_truth(truth: PyTree, replicates: Repetitions) -> np.ndarray:
    layout = read_parameters(replicates.template).layout
    return layout.flatten(truth, "truth")


def check_truth(truth: PyTree, model: AnyModel, init: PyTree) -> None:
    """Before the long part of a study, if the parameters are known by then."""
    if truth is not None and not isinstance(model, Recipe):
        read_parameters(init).layout.flatten(truth, "truth")


def large_size(sampler: Sampler, n: int, reps: int) -> int:
    """A size whose error is small beside a replicate's and, if that is cheap, their mean's."""
    affordable = int(n * _LARGE_BYTES / sampler.n_bytes)
    if affordable < _LEAST_LARGE * n:
        raise InputError(
            f"A sample much larger than n = {n:,} would not fit in memory. Pass truth=."
        )
    return min(max(_LARGE * n, min(4 * reps * n, 10**6)), affordable)


def population_target(
    experiment: Experiment, draw: Draw, size: int, seed: int, names: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The estimate from one sample of `size`, and its standard errors."""
    # The large sample stands for the population, and may well be larger than fpc says that is.
    options = only(experiment.options, experiment.options.keys() - {"cov", "fpc"})
    result = fit(experiment.model, experiment.init, draw(key_for(seed, size), size), **options)
    if len(result.rows) + result._fitted.sample.n_left_out < 10 * experiment.sampler.n_rows:
        raise InputError("draw gives few more rows for a large n, so it has no limit. Pass truth=.")
    if tuple(result.names) != names:
        raise InputError(
            f"A large sample has other parameters: {listing(result.names)}. Pass truth=."
        )
    estimate = np.where(result._target.unidentified, np.nan, result.estimate)
    return estimate, np.sqrt(np.diag(result.cov))


def fit_intervals(level: float) -> Intervals:
    """Those that a user would read from the fit: on a boundary, profile intervals."""
    return lambda _, result: (np.sqrt(np.diag(result.cov)), result.conf_int(level))


def bootstrap_intervals(level: float, seed: int, options: dict[str, PyTree]) -> Intervals:
    options = {"reps": 499, "progress": False, **options}
    method = options.pop("method", None)

    def intervals(r: int, result: Result) -> tuple[np.ndarray, np.ndarray]:
        own_seed = int(np.random.default_rng([seed, r]).integers(2**63))
        with warnings.catch_warnings():
            # Failures that matter refuse the interval, which the study counts.
            warnings.simplefilter("ignore", RuntimeWarning)
            boot = result.bootstrap(seed=own_seed, **options)
        try:
            ends = boot.conf_int(level, method)
        except EstimationError:
            ends = np.full((len(result.names), 2), np.nan)
        return np.sqrt(np.diag(boot.cov)), ends

    return intervals
