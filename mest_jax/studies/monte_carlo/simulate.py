"""The sampling distribution of an estimator, by simulation."""

import inspect
from collections.abc import Mapping
from typing import Literal, Unpack

import numpy as np

from mest_jax.errors import InputError, listing
from mest_jax.inference.testing import wald
from mest_jax.problem.arguments import read_count, read_seed
from mest_jax.problem.definition import AnyModel, SolverOptions
from mest_jax.results.result import Result
from mest_jax.runtime.memory import require_room
from mest_jax.runtime.progress import Bar
from mest_jax.runtime.scope import float64
from mest_jax.studies.common import BYTES_PER_FIT, BYTES_PER_ROW
from mest_jax.studies.monte_carlo import fitting
from mest_jax.studies.monte_carlo.drawing import Draw, Sampler
from mest_jax.studies.monte_carlo.simulation import Simulation, describe
from mest_jax.types import PyTree


@float64()
def simulate(
    model: AnyModel,
    init: PyTree,
    draw: Draw,
    *,
    n: int,
    truth: PyTree = None,
    reps: int = 1000,
    seed: int = 0,
    interval: Literal["sandwich", "model", "bootstrap"] = "sandwich",
    level: float = 0.95,
    bootstrap: Mapping[str, object] | None = None,
    progress: bool | None = None,
    **options: Unpack[SolverOptions],
) -> Simulation:
    """Fit `reps` samples of size `n`, and compare the estimates and intervals with the truth.

    Samples are drawn and fitted a block at a time, so only the estimates accumulate.

    Args:
        draw: `draw(key, n)` returns one data set, from a JAX key. Written with `jax.random` it
            is batched; `np.random.default_rng(np.asarray(key))` works too.
        truth: Shaped like `init`, or flat. By default, the estimate from a large sample.
        interval: "sandwich" (or whichever `cov=` names), "model" or "bootstrap".
        bootstrap: Arguments of `Result.bootstrap`, with 499 `reps` by default, and the
            interval's `method`.
        options: Those of `fit`. Weights and clusters are given as column names.

    Example:
        >>> import jax, mest_jax as mx
        >>> draw = lambda key, n: jax.random.normal(key, (n,))
        >>> study = mx.studies.simulate(lambda m, y: (y - m) ** 2, 0.0, draw, n=100, truth=0.0)
        >>> bool(abs(study.coverage[0] - 0.95) < 3 * study.mc_error["coverage"][0])
        True
    """
    n, reps, seed = read_count(n, "n", bits=32), read_count(reps, "reps", 2), read_seed(seed)
    require_room(reps, BYTES_PER_FIT, "reps")
    require_room(n, BYTES_PER_ROW, "n")
    wald.tail(level)
    if interval not in ("sandwich", "model", "bootstrap"):
        raise InputError(f'interval must be "sandwich", "model" or "bootstrap", not {interval!r}.')
    if interval != "sandwich" and options.get("cov") is not None:
        raise InputError(f'interval="{interval}" takes no cov=.')
    label = str(options.get("cov") or interval)
    options = {**options, "cov": "model"} if interval == "model" else options
    intervals = fitting.fit_intervals(level)
    if interval == "bootstrap":
        intervals = fitting.bootstrap_intervals(level, seed, _read_bootstrap(bootstrap))
    elif bootstrap is not None:
        raise InputError('bootstrap= belongs to interval="bootstrap".')

    fitting.check_truth(truth, model, init)
    sampler = Sampler(draw, n, seed, options)
    size = fitting.large_size(sampler, n, reps) if truth is None else None
    experiment = fitting.Experiment(model, init, sampler, {**options})
    with Bar("Simulation", reps, progress) as bar:
        fits = experiment.run(reps, bar.update, level, intervals, interval == "bootstrap")
    if size is None:
        truth, truth_se = fitting.read_truth(truth, fits), np.zeros(len(fits.names))
    else:
        truth, truth_se = fitting.population_target(experiment, draw, size, seed, fits.names)
    return describe(fits, truth, truth_se, size, n, level, label)


def _read_bootstrap(options: object) -> dict[str, object]:
    known = {"method", *inspect.signature(Result.bootstrap).parameters}
    known -= {"self", "seed", "checkpoint"}
    if options is not None and not (isinstance(options, Mapping) and options.keys() <= known):
        raise InputError(f"bootstrap must be a dict with keys among {listing(sorted(known), 20)}.")
    return dict(options or {})
