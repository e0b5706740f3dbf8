"""Data that a function takes from its closure, where no covariance or resampling reaches them."""

from collections.abc import Sequence

import numpy as np

from mest_jax.engine.graphs import out_of_range
from mest_jax.engine.graphs.graph import Value, Var, among
from mest_jax.engine.tracing.program import Program, Traced
from mest_jax.errors import InputError

# A shorter constant may have as many entries as the data have rows by coincidence.
_LONGEST_PLAUSIBLE_CONSTANT = 256
# A shorter one is more likely a few weights or thresholds than a sample.
_SMALLEST_SAMPLE = 16
_SYMMETRY_TOL = 1e-6  # As a share of a grid's range.
_GRID_LOG_GAP_CHANGE = 0.5
_MATCHING = {"eq", "ne", *out_of_range.PRIMITIVES}
TWO_SAMPLES = (
    "If it is a second sample, its sampling error would be left out. Put both samples in data, "
    'as "Two samples" in docs/functions.md shows for the AUC.'
)


def check_reads_its_row(traced: Traced, columns: Sequence[np.ndarray], n_rows: int) -> None:
    """Refuse a function that takes its data from a closure."""
    advice = (
        "Write it for one observation, f(params, row), and pass every per-row array in data; "
        "standard errors need each row's own contribution."
    )
    if not traced.dtypes and any(value.size > traced.program.size for value in traced.consts):
        raise InputError(f"The function uses arrays from its closure, and not its row. {advice}")
    graph = traced.program.graph
    for variable, value in zip(graph.inputs, traced.consts, strict=False):
        if value.shape[:1] != (n_rows,) or n_rows == traced.program.size:
            continue
        uses = {op.name for op in graph.ops if variable in op.inputs}
        is_data = n_rows > _LONGEST_PLAUSIBLE_CONSTANT or any(
            np.array_equal(value, column) for column in columns
        )
        if is_data and not uses <= out_of_range.PRIMITIVES:
            raise InputError(
                f"The function computes with a whole array of {n_rows} rows from its closure "
                f"or a global. {advice} {TWO_SAMPLES}"
            )
    check_has_one_sample(traced)


def check_has_one_sample(traced: Traced) -> None:
    """Refuse a sum over pairs of the row and an unordered array, before any parameter enters.

    Simulation draws and quadrature nodes meet the parameters first; grids and cuts are sorted.
    """
    for k, has_parameters in traced.program.derived(_summed_in_pairs).items():
        steps = np.diff(np.asarray(traced.consts[k], float).ravel())
        if not has_parameters and (steps > 0).any() and (steps < 0).any():
            raise InputError(
                f"The function compares each row with all {len(traced.consts[k]):,} entries of an "
                f"array from its closure or a global. {TWO_SAMPLES} If it is known exactly, work "
                "out that sum for each row beforehand, and pass it as a column."
            )


def summed_over(program: Program, consts: Sequence[Value]) -> list[int]:
    """The lengths of the constants that each row is summed over or ranked in, but for grids."""
    arrays = [np.asarray(consts[k], float) for k in program.derived(_summed_in_pairs)]
    searched = (np.ravel(consts[k]) * 1.0 for k in program.derived(_searched))
    arrays += filter(_is_sorted_sample, searched)
    return [len(x) for x in arrays if np.ptp(x + x[::-1]) > _SYMMETRY_TOL * np.ptp(x)]


def _is_sorted_sample(values: np.ndarray) -> bool:
    """The gaps of a grid change slowly; those of a sample, by a median factor of 3."""
    gaps = np.diff(np.unique(values))
    if len(gaps) < _SMALLEST_SAMPLE or (np.diff(values) < 0).any():
        return False
    return np.median(np.abs(np.diff(np.log(gaps)))) > _GRID_LOG_GAP_CHANGE


def _searched(program: Program) -> list[int]:
    """The constants that a loop or opaque call reads, as in `searchsorted` and `interp`."""
    graph, calls = program.graph, ("scan", "while", "call_hi_primitive")
    taken = {v for op in graph.ops if op.name in calls for v in op.inputs}
    return [k for k, v in enumerate(graph.inputs[: program.n_consts]) if v in taken]


def _summed_in_pairs(program: Program) -> dict[int, bool]:
    """The constants whose entries each meet the row and are then summed; and if with parameters."""
    graph, found = program.graph, dict[int, bool]()
    theta, *row = graph.inputs[program.n_consts :]
    varying, by_row = graph.dependents([theta]), graph.dependents(row)
    for k, constant in enumerate(graph.inputs[: program.n_consts]):
        length = (*constant.shape, 0)[0]
        if length < _SMALLEST_SAMPLE or constant.dtype.kind not in "iuf":
            continue
        alone, paired = {constant}, set[Var]()
        for op in graph.ops:
            name, own = op.name, among(op.inputs, by_row)
            is_long = [length in v.shape for v in op.outputs] == [True]
            if among(op.inputs, paired):
                if is_long:
                    paired.update(op.outputs)
                elif name == "reduce_sum" or (
                    name == "dot_general" and not among(op.inputs, varying - paired)
                ):
                    found[k] = found.get(k, True) and op.outputs[0] in varying
            elif among(op.inputs, alone) and is_long and name not in _MATCHING:
                if not own:
                    alone.update(op.outputs)
                elif all(v.size < length for v in own):
                    paired.update(op.outputs)
    return found
