"""Mistakes in a function that show only when it meets the data."""

from collections.abc import Sequence

import jax
import numpy as np

from mest_jax.engine import kernels, lookups
from mest_jax.engine.passes import Kernel
from mest_jax.engine.program import Traced
from mest_jax.engine.rows import Rows
from mest_jax.engine.tile import Tile
from mest_jax.errors import InputError, rows_named

# A shorter constant may have as many entries as the data have rows by coincidence.
_LONGEST_PLAUSIBLE_CONSTANT = 256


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
        if (
            value.shape[:1] != (n_rows,)
            or n_rows == traced.program.size
            or uses <= lookups.PRIMITIVES
        ):
            continue
        if n_rows > _LONGEST_PLAUSIBLE_CONSTANT or any(np.array_equal(value, c) for c in columns):
            raise InputError(
                f"The function computes with a whole array of {n_rows} rows from its closure "
                f"or a global. {advice}"
            )


def check_indexing(rows: Rows, theta: np.ndarray) -> None:
    """Refuse a function whose value depends on a read past the end of an array."""
    if not rows.program.primitives & lookups.PRIMITIVES:
        return
    at_fault = rows.sample.positions[rows.map(row_reads_out_of_range, theta)]
    if len(at_fault):
        raise InputError(
            f"The function indexes past the end of an array in {rows_named(at_fault)}. "
            + lookups.ADVICE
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


def row_reads_out_of_range(tile: Tile, theta: jax.Array) -> jax.Array:
    closed = tile.program.closed
    return tile.each_row(
        lambda *row: lookups.reads_out_of_range(closed, [*tile.consts, theta, *row], len(row))
    )
