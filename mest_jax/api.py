"""The entry point."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Unpack, overload

from numpy.typing import ArrayLike, DTypeLike

from mest_jax.errors import InputError
from mest_jax.inference.covariances.kinds import CovarianceChoice
from mest_jax.inference.fitting import fit_problem
from mest_jax.problem.definition import AnyModel, FitOptions, Missing, Problem, Recipe
from mest_jax.problem.model import Model
from mest_jax.problem.origin import Origin
from mest_jax.results.result import Result
from mest_jax.runtime.devices import DeviceChoice, read_devices
from mest_jax.runtime.processes import failing_together
from mest_jax.runtime.scope import float64
from mest_jax.solvers.methods.first_order import Optimiser, Solver
from mest_jax.types import Bounds, Dataset, Fixed, Function, Names, PerRow, PyTree

if TYPE_CHECKING:
    from mest_jax.models.result import ModelResult


@overload
def fit(
    model: Recipe, init: PyTree = None, data: Dataset = None, **options: Unpack[FitOptions]
) -> "ModelResult": ...
@overload
def fit(
    model: Function | Model,
    init: PyTree = None,
    data: Dataset = None,
    **options: Unpack[FitOptions],
) -> Result: ...
@float64()
def fit(
    model: AnyModel,
    init: PyTree = None,
    data: Dataset = None,
    *,
    weights: PerRow = None,
    freq_weights: PerRow = None,
    cluster: PerRow = None,
    strata: PerRow = None,
    subset: PerRow = None,
    fpc: PerRow = None,
    replicate_weights: PerRow = None,
    replicate_scale: ArrayLike | None = None,
    cov: CovarianceChoice | None = None,
    bounds: Bounds | None = None,
    fixed: Fixed | None = None,
    names: Names | None = None,
    missing: Missing = "raise",
    solver: Solver | Optimiser | None = None,
    starts: int | Sequence[PyTree] | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    devices: DeviceChoice | None = None,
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
    options = FitOptions(
        weights=weights,
        freq_weights=freq_weights,
        cluster=cluster,
        strata=strata,
        subset=subset,
        fpc=fpc,
        replicate_weights=replicate_weights,
        replicate_scale=replicate_scale,
        cov=cov,
        bounds=bounds,
        fixed=fixed,
        names=names,
        missing=missing,
        solver=solver,
        starts=starts,
        seed=seed,
        dtype=dtype,
        devices=devices,
        progress=progress,
    )
    is_joint = read_devices(devices).spans_processes
    if is_joint and isinstance(model, Recipe):
        raise InputError(
            "A ready-made model or a formula would take its categories, knots and start from "
            "each process's own rows. Write the function yourself, on columns made alike."
        )
    with failing_together(is_joint):
        build = model.build if isinstance(model, Recipe) else partial(Problem.of, model)
        problem, fitted, covariance = fit_problem(
            build(init, data, options), partial(Origin.of, data, options)
        )
    result = Result.of(fitted, covariance)
    return result if problem.present is None else problem.present(result)
