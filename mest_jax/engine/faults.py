"""Mistakes in a function that show only when it meets the data."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.engine import jaxprs, kernels, rewrite
from mest_jax.engine.program import Traced
from mest_jax.engine.rows import Kernel, Rows
from mest_jax.engine.tile import Tile
from mest_jax.errors import InputError, rows_named

# A shorter constant may have as many entries as the data have rows by coincidence.
_LONGEST_PLAUSIBLE_CONSTANT = 256
_LOOKUPS = {"gather", "dynamic_slice"}


def check_reads_its_row(traced: Traced, columns: Sequence[np.ndarray], n_rows: int) -> None:
    """Refuse a function that takes its data from a closure: resampling would not reach them."""
    advice = (
        "Write it for one observation, f(params, row), and pass every per-row array in data; "
        "standard errors need each row's own contribution."
    )
    if not traced.dtypes and any(value.size > traced.program.size for value in traced.consts):
        raise InputError(f"The function uses arrays from its closure, and not its row. {advice}")
    jaxpr = traced.program.closed.jaxpr
    for variable, value in zip(jaxpr.invars, traced.consts, strict=False):
        uses = {eqn.primitive.name for eqn in jaxpr.eqns if any(v is variable for v in eqn.invars)}
        if value.shape[:1] != (n_rows,) or n_rows == traced.program.size or uses <= _LOOKUPS:
            continue
        if n_rows > _LONGEST_PLAUSIBLE_CONSTANT or any(np.array_equal(value, c) for c in columns):
            raise InputError(
                f"The function computes with a whole array of {n_rows} rows from its closure "
                f"or a global. {advice}"
            )


def check_indexing(rows: Rows, theta: np.ndarray) -> None:
    """Refuse a function whose value depends on a read past the end of an array."""
    if not rows.program.primitives & _LOOKUPS:
        return
    at_fault = rows.sample.positions[rows.map(_reads_out_of_range, theta)]
    if len(at_fault):
        raise InputError(
            f"The function indexes past the end of an array in {rows_named(at_fault)}; JAX "
            "would silently use the last entry. Indexes count from 0: check the length of init, "
            "and subtract 1 from labels that count from 1."
        )


def check_finite(rows: Rows, start: np.ndarray) -> None:
    """Refuse a function that is not finite at the start point, naming the rows."""
    if len(at_fault := rows_not_finite(rows, kernels.row_outputs, start)):
        raise InputError(
            f"At the start values the function is NaN or infinite in {rows_named(at_fault)}. "
            "Check those rows, or start inside the function's domain (a scale of 1, not 0)."
        )


def rows_not_finite(rows: Rows, kernel: Kernel, theta: np.ndarray) -> np.ndarray:
    """Where in the caller's data a per-row kernel is NaN or infinite."""
    finite = np.isfinite(rows.map(kernel, theta)).reshape(rows.sample.n_rows, -1)
    return rows.sample.positions[~finite.all(1)]


def _reads_out_of_range(tile: Tile, theta: jax.Array) -> jax.Array:
    # A read that `where` discards does no harm, so spoil the reads and see what changes.
    def spoiled(eqn: Any, operands: list[Any]) -> list[Any]:
        outputs = rewrite.bind_within(eqn, operands, spoiled)
        if eqn.primitive.name not in _LOOKUPS or not jnp.issubdtype(outputs[0].dtype, jnp.number):
            return outputs
        if eqn.primitive.name == "gather":
            ones = jnp.ones(operands[0].shape, bool)
            mode = jax.lax.GatherScatterMode.FILL_OR_DROP
            (inside,) = jaxprs.bind(eqn, [ones, operands[1]], mode=mode, fill_value=False)
        else:
            spans = zip(operands[1:], operands[0].shape, eqn.params["slice_sizes"], strict=True)
            inside = jnp.all(jnp.array([(k >= 0) & (k + size <= n) for k, n, size in spans]))
        is_float = jnp.issubdtype(outputs[0].dtype, jnp.floating)
        return [jnp.where(inside, outputs[0], jnp.nan if is_float else outputs[0] - 1)]

    def changes(*row: jax.Array) -> jax.Array:
        plain, strict = tile.function(theta, *row), tile.function(theta, *row, rule=spoiled)
        return ~jnp.all(jnp.isclose(plain, strict, equal_nan=True))

    return tile.each_row(changes)
