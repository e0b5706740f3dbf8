"""Mistakes in a function that show only when it meets the data."""

import jax
import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.graphs import out_of_range
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tile import Kernel, Tile
from mest_jax.errors import InputError, rows_named


def check_indexing(rows: Rows, theta: np.ndarray) -> None:
    """Refuse a function whose value depends on a read past the end of an array."""
    if not rows.program.primitives & out_of_range.PRIMITIVES:
        return
    at_fault = rows.sample.positions[rows.map(row_reads_out_of_range, theta)]
    if len(at_fault):
        raise InputError(
            f"The function indexes past the end of an array in {rows_named(at_fault)}. "
            + out_of_range.ADVICE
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
    graph = tile.program.graph
    return tile.each_row(
        lambda *row: out_of_range.reads_out_of_range(graph, [*tile.consts, theta, *row], len(row))
    )
