"""The estimate as a pure function, for use under `jit`, `vmap` and `grad`."""

from collections.abc import Hashable
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.api import fit
from mest_jax.engine.rows.traced import Inputs
from mest_jax.engine.tracing import closures
from mest_jax.engine.tracing.program import is_traced, trace
from mest_jax.engine.tracing.row_function import RowFunction
from mest_jax.errors import EstimationError, InputError
from mest_jax.problem.data import Data, is_column, read_data
from mest_jax.problem.definition import Recipe
from mest_jax.problem.model import Model, as_model
from mest_jax.problem.parameters import read_only, read_parameters
from mest_jax.problem.pytrees import flatten
from mest_jax.problem.read_design import read_sample
from mest_jax.runtime.scope import float64
from mest_jax.solvers import differentiate
from mest_jax.types import Dataset, Function, PerRow, PyTree


def estimate(
    model: Function | Model, init: PyTree, data: Dataset, *, weights: PerRow = None
) -> PyTree:
    """The solution of `sum_i w_i psi(theta, row_i) = 0`, shaped like `init`.

    It can be differentiated, in either mode and to any order, with respect to the data, the
    weights, and any value that the function reads from its closure:
    `d theta = -(d psi / d theta)^-1 d psi`. Under a transformation JAX must be in float64.

    The function must be smooth, and the solution isolated. Where no such solution is verified,
    a call on plain values raises an error that says why. A traced call cannot, so its result
    and derivatives are NaN.

    Example:
        >>> import jax, jax.numpy as jnp, mest_jax as mx
        >>> def shrunk(penalty):
        ...     return mx.estimate(lambda m, y: (y - m) ** 2 + penalty * m**2, 0.0, [1, 2, 4, 9])
        >>> with jax.enable_x64(True):
        ...     print(jax.grad(shrunk)(1.0).round(6))
        -1.0
    """
    if isinstance(model, Recipe) or (model := as_model(model)).weighting is not None:
        raise InputError(
            "estimate takes a loss, mx.loglik or mx.equations. For other models, use mx.fit."
        )
    in_float64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
    # Derivatives are taken later, under the caller's own settings, so the products carry theirs.
    with float64(), jax.default_matmul_precision("highest"):
        source, traced_columns = _read_data(data)
        tree = flatten(init, "theta")
        parameters = read_parameters(tree.rebuild(map(_stand_in, tree.leaves)))
        traced = trace(RowFunction(model, parameters.layout, source), under_transformation=True)
        if traced.program.switches.has_others:
            raise InputError(
                "The function may have kinks or jumps, from floor, round, sort, argmax or a "
                "loop's body, and estimate needs a smooth one. Use mx.fit."
            )
        _, columns = read_sample(source, traced.dtypes, missing="raise")
        if not any(map(is_traced, traced.consts)):
            closures.check_reads_its_row(traced, columns, source.n_rows)
        arrays = [
            jnp.asarray(traced_columns.get(key, column), dtype)
            for (key, dtype), column in zip(traced.dtypes.items(), columns, strict=True)
        ]
        inputs = Inputs(traced.consts, arrays, _read_weights(weights, source))
        start = jnp.concatenate([jnp.ravel(jnp.asarray(leaf, float)) for leaf in tree.leaves])
        is_transformed = any(map(is_traced, jax.tree.leaves((inputs, start))))
        if is_transformed and not in_float64:
            raise InputError(
                "Under jit, vmap or grad, estimate needs JAX in float64, or the transformation "
                "would round its numbers. Run it inside `with jax.enable_x64(True):`."
            )
        theta = traced.program.derived(differentiate.solver)(inputs, start)
        if is_traced(theta):
            return parameters.layout.unflatten(theta)
        theta = read_only(np.array(theta))
    if np.isnan(theta).any() and not is_transformed:
        _explain(model, init, data, weights)
    return parameters.layout.unflatten(theta)


def _read_data(data: Dataset) -> tuple[Data, dict[Hashable, jax.Array]]:
    """The data with a stand-in for each traced array, and those arrays by key."""
    tree = flatten(data, "data", is_column)
    traced: dict[Hashable, jax.Array] = {k: x for k, x in enumerate(tree.leaves) if is_traced(x)}
    return read_data(tree.rebuild(map(_stand_in, tree.leaves)) if traced else data), traced


def _stand_in(value: PyTree) -> PyTree:
    """Values that keep their type: no float passes for an index, and no integer for a truth."""
    if not is_traced(value):
        return value
    return np.broadcast_to(np.array(2.5).astype(value.dtype), value.shape)


def _read_weights(weights: PerRow, source: Data) -> jax.Array:
    """Rows of weight zero stay, because the estimate has a derivative in their weight."""
    if weights is None:
        return jnp.ones(source.n_rows)
    sample, _ = read_sample(source, {}, missing="raise", weights=_stand_in(weights))
    if is_traced(weights):
        return jnp.asarray(weights, float).ravel()
    everyone = np.zeros(source.n_rows)
    everyone[sample.positions] = sample.weights
    return jnp.asarray(everyone)


def _explain(model: Model, init: PyTree, data: Dataset, weights: PerRow) -> NoReturn:
    """Raise the error of `fit`, or say what it can do that this cannot."""
    result = fit(model, init, data, weights=weights)
    cause = {
        "singular": "Some parameters are not identified",
        "nonsmooth": "The function has kinks or jumps, which automatic derivatives miss",
    }.get(result.status, "Newton's method alone verified no solution from this start")
    message = f"{cause}, so estimate has no result. mx.fit handles this problem."
    raise EstimationError(message, result.estimate, result.trace)
