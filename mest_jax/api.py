"""The entry point."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mest_jax.engine import closures
from mest_jax.engine.devices import read_devices, read_dtype
from mest_jax.engine.graph import digest
from mest_jax.engine.lapack import serial_if_small
from mest_jax.engine.loading import load_rows
from mest_jax.engine.processes import failing_together, require_same
from mest_jax.engine.program import trace
from mest_jax.engine.progress import counting_passes
from mest_jax.engine.row_function import RowFunction
from mest_jax.engine.runtime import float64
from mest_jax.errors import EstimationError, InputError
from mest_jax.inference.covariance import covariance, read_kind
from mest_jax.inference.estimates import parameters_of
from mest_jax.inference.fitted import Fitted
from mest_jax.inference.gmm import fit_moments
from mest_jax.problem.arguments import read_seed
from mest_jax.problem.data import Copied, read_data
from mest_jax.problem.model import Recipe, as_model, sign_of
from mest_jax.problem.origin import Origin
from mest_jax.problem.parameters import read_parameters
from mest_jax.problem.selection import DESIGN
from mest_jax.results.result import Result
from mest_jax.solvers.first_order import read_solver
from mest_jax.solvers.newton import Newton
from mest_jax.solvers.solve import solve
from mest_jax.solvers.starts import read_starts


@float64()
def fit(
    model: Any,
    init: Any = None,
    data: Any = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    cluster: Any = None,
    strata: Any = None,
    subset: Any = None,
    fpc: Any = None,
    replicate_weights: Any = None,
    replicate_scale: Any = None,
    cov: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    names: Any = None,
    missing: str = "raise",
    solver: Any = None,
    starts: Any = None,
    seed: int = 0,
    dtype: Any = None,
    devices: Any = None,
    progress: bool | None = None,
) -> Result:
    """Solve `sum_i w_i psi(theta, row_i) = 0`, and estimate the covariance `A^-1 B A^-T / n`.

    psi is the gradient of a loss or log-likelihood, or the estimating equations themselves;
    A is minus its mean Jacobian and B its mean outer product.

    Args:
        model: A function `(params, row)` of one observation, written with jax.numpy. A bare
            function is a loss to minimise; see also `loglik`, `equations` and `moments`.
        init: Start values: a number, a list of numbers, an array, or a pytree of them. The
            models of `mx.models` know their own.
        data: An array, a pytree of arrays with one leading length, or a pandas, Polars or
            Arrow table. A table's row is read as `row["age"]` or `row[["age", "income"]]`.
        weights: Sampling weights, or their column's name. Their scale changes nothing.
        freq_weights: Counts, or their column's name: the same as repeating rows.
        cluster: Labels of any type, or their column's name. A tuple of arrays, or a list of
            names, gives multiway clusters.
        strata: Labels of the strata within which rows or clusters were sampled.
        subset: True in the rows to use, or their column's name. The others stay in the design,
            so that this is a survey's domain; so do rows that are dropped or of weight zero.
        fpc: For each row, the clusters (or rows) in its stratum's population; or, if no value
            exceeds 1, the fraction sampled. It corrects the variance, and sets no weights.
        replicate_weights: A survey's, in place of its strata and clusters: rows by replicates,
            or the columns' names. Each replaces `weights` in one refit.
        replicate_scale: One number c, or one for each replicate: the covariance is
            `sum_r c_r (theta_r - theta) (theta_r - theta)'`.
        cov: "HC0" (the default) to "HC3"; with clusters "CR0", "CR1" (the default), "CR1S", "CR2"
            or "CR3"; `HAC()`; for a likelihood "model" or "opg"; for GMM "efficient". With
            replicate weights it is "replicates".
        bounds: `(low, high)` for all parameters, or `{name: (low, high)}`; None is open.
        fixed: `{name: value}`. For equations, those in the same positions are left out.
        names: A name for each parameter, or `{leaf: names}`.
        missing: "raise", "drop" (the row leaves every array) or "pass" (NaN reaches `model`).
        solver: `Newton()` (the default), `GradientDescent()`, `LBFGS()` or an optax optimiser.
        starts: How many start points to try, or a list of points besides `init`.
        seed: Seeds the random start points.
        dtype: float32 lets `bootstrap` solve replicates in single precision. The estimate and
            its covariance are float64 either way.
        devices: By default all local accelerators; rows are shared among them if one is too
            small. If they span the processes of a `jax.distributed` job, each passes its own rows.
        progress: Whether to count the passes over the rows on screen; by default, in long fits.

    Raises:
        InputError: If an argument cannot be used.
        EstimationError: If no solution was verified to 1e-6 standard errors.

    Example:
        >>> import mest_jax as mx
        >>> res = mx.fit(lambda mean, y: (y - mean) ** 2, 0.0, [1, 2, 4, 9])
        >>> print(f"{res.params:.3f} +- {res.se:.3f}")
        4.000 +- 1.541
    """
    options = dict(locals())
    devices, dtype = read_devices(devices), read_dtype(dtype)
    if isinstance(model, Recipe):
        if devices.spans_processes:
            raise InputError(
                "A ready-made model or a formula would take its categories, knots and start from "
                "each process's own rows. Write the function yourself, on columns made alike."
            )
        return options.pop("model").fit(**options)._from(Origin.of(data, options))
    with jax.default_device(devices.local[0]), failing_together(devices.spans_processes):
        model, solver, seed = as_model(model), read_solver(solver), read_seed(seed)
        source = read_data(data)
        parameters = read_parameters(init, names, bounds, fixed)
        starts = read_starts(starts, parameters)
        if model.weighting is not None and (starts is not None or solver != Newton()):
            raise InputError("GMM has its own solver, which takes neither solver= nor starts=.")
        traced = trace(RowFunction(model, parameters.layout, source))
        design = {k: options[k] for k in DESIGN}
        if devices.spans_processes:
            arrays = [*traced.consts, parameters.start, parameters.lower, parameters.upper]
            require_same("their function or start", (traced.outline(), digest(arrays)))
            given = [value is None for value in design.values()]
            scales = np.ravel(replicate_scale).tolist()
            require_same("their options", repr((given, scales, cov, missing, seed, starts)))
        rows = load_rows(traced, source, devices, missing=missing, **design)
        kind = read_kind(cov, model.kind, rows.sample)
        closures.check_reads_its_row(traced, [*map(source.column, traced.dtypes)], source.n_rows)
        copied = Copied(source.outline(), list(traced.dtypes))
        try:
            with serial_if_small(parameters.layout.size), counting_passes(progress):
                if model.weighting is not None:
                    fitted = fit_moments(rows, parameters, model.weighting, kind, copied)
                else:
                    solution = solve(rows, parameters, model.kind == "loss", solver, starts, seed)
                    fitted = Fitted(model.kind, parameters, solution, copied)
                fitted = replace(fitted, dtype=dtype, origin=Origin.of(data, options, copied.keys))
                return Result.of(fitted, covariance(fitted, kind), parameters_of(fitted))
        except EstimationError as error:
            error.trace = error.trace.as_written(sign_of(model.kind))
            raise
