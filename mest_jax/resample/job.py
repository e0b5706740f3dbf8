"""Checking a request for a bootstrap, and running it."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from mest_jax.engine.lapack import serial_if_small
from mest_jax.errors import InputError, listing
from mest_jax.inference.estimates import Target
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import rates
from mest_jax.resample.draws import Draws
from mest_jax.resample.replicates import solve_replicates
from mest_jax.resample.schemes import Scheme, read_seed

_SCHEMES = ("multinomial", "m-out-of-n", "subsampling")
_SECONDS_BEFORE_PROGRESS_BAR = 3.0
_REPLICATES_FOR_A_RATE = 200


def progress_bar(title: str, total: int, progress: bool | None) -> Any:
    from tqdm import tqdm

    delay = 0.0 if progress else _SECONDS_BEFORE_PROGRESS_BAR
    return tqdm(total=total, desc=title, unit="rep", delay=delay, disable=progress is False)


@dataclass(frozen=True)
class Job:
    """The arguments of `Estimate.bootstrap`."""

    reps: Any
    seed: Any
    scheme: Any
    m: Any
    rate: Any
    tol: Any
    batch_size: Any
    progress: Any

    def run(self, fitted: Fitted, target: Target, is_serial: bool) -> Draws:
        if is_serial or fitted.sample.is_complex:
            raise InputError(
                "The bootstrap resamples independent rows or one-way clusters. It would ignore "
                "this fit's strata, multiway clusters or time order; use its covariance instead."
            )
        self._check_numbers()
        roughness = fitted.solution.roughness
        cause = None if roughness is None else roughness.cause
        scheme = self._scheme(fitted, cause)
        rate, others = self.rate, []
        if rate is None and not (scheme.size < scheme.population and rates.needs_estimating(cause)):
            rate = 0.5
        if not isinstance(rate, float | int):
            sizes = {max(scheme.size // 3, 2), min(2 * scheme.size, scheme.population - 1)}
            others = sorted(sizes - {scheme.size})

        bar = progress_bar(
            "Bootstrap", self.reps + _REPLICATES_FOR_A_RATE * len(others), self.progress
        )

        def solve(scheme: Scheme, reps: int) -> tuple[np.ndarray, np.ndarray]:
            return solve_replicates(fitted, scheme, reps, self.tol, self.batch_size, bar.update)

        with bar, serial_if_small(len(fitted.theta)):
            thetas, outcomes = solve(scheme, self.reps)
            other_sizes = {
                m: solve(Scheme(fitted.rows, self.seed, m, scheme.replace), _REPLICATES_FOR_A_RATE)[
                    0
                ]
                for m in others
            }
        draws = Draws(fitted, target, scheme, self.seed, thetas, outcomes, rate, other_sizes)
        if not draws.ok.all():
            warnings.warn(draws.notes[0], RuntimeWarning, stacklevel=4)
        return draws

    def _check_numbers(self) -> None:
        read_seed(self.seed)
        for name in ("reps", "m", "batch_size"):
            value = getattr(self, name)
            is_count = isinstance(value, int | np.integer) and 1 <= value < 2**32
            if not is_count and (value is not None or name == "reps"):
                raise InputError(f"{name} must be a positive whole number, not {value!r}.")
        if not isinstance(self.tol, float) or not 1e-10 <= self.tol <= 0.1:
            raise InputError(f"tol is in standard errors, from 1e-10 to 0.1, not {self.tol!r}.")
        is_exponent = isinstance(self.rate, float | int) and 0 < self.rate < np.inf
        if not is_exponent and self.rate not in (None, "estimate"):
            raise InputError(f'rate must be a positive number or "estimate", not {self.rate!r}.')

    def _scheme(self, fitted: Fitted, cause: str | None) -> Scheme:
        sample = fitted.sample
        population = sample.n_clusters or sample.n_obs
        unit = "observation" if sample.clusters is None else "cluster"
        if population < 2:
            raise InputError(f"With 1 {unit}, every replicate would be the same sample.")
        if cause == "scale-free jump":
            raise InputError(
                "Any positive multiple of the estimate fits as well, so replicates have no common "
                "scale. Fix one coefficient, with fixed=, and bootstrap that fit."
            )
        wants_smaller = rates.needs_estimating(cause) or self.m is not None
        name = self.scheme or ("m-out-of-n" if wants_smaller else "multinomial")
        if not isinstance(name, str) or name not in _SCHEMES:
            raise InputError(f"scheme must be one of {listing(_SCHEMES)}, not {name!r}.")
        if name == "multinomial":
            if self.m is not None or self.rate is not None:
                raise InputError('m and rate belong to scheme="m-out-of-n" or "subsampling".')
            return Scheme(fitted.rows, self.seed)
        size = int(self.m or min(round(population ** (2 / 3)), population - 1))
        if size >= population:
            raise InputError(f"m must be less than the {population:,} {unit}s, not {size:,}.")
        return Scheme(fitted.rows, self.seed, size, replace=name == "m-out-of-n")
