"""From the caller's data to `Rows`, in one process or with each process holding its own."""

import numpy as np

from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.tracing.program import Traced
from mest_jax.errors import InputError
from mest_jax.problem.data import Data
from mest_jax.problem.read_design import choose_rows
from mest_jax.runtime import processes
from mest_jax.runtime.devices import Devices
from mest_jax.types import PerRow


def load_rows(traced: Traced, data: Data, devices: Devices, **design: PerRow) -> Rows:
    """`design` holds the arguments of `choose_rows`."""
    first, own, join = 0, None, _join if devices.spans_processes else np.asarray
    sample = choose_rows(data, traced.dtypes, join=join, **design)
    select = sample.positions
    if devices.spans_processes:
        first = processes.count_before(data.n_rows)
        own = range(*np.searchsorted(select, [first, first + data.n_rows]))
        select = select[own.start : own.stop] - first
    columns = [data.column(key) for key in traced.dtypes]
    chosen = select if sample.n_left_out else None
    rows = Rows(traced.program, traced.consts, columns, sample, devices.local, None, chosen, own)
    if devices.spans_processes and len(set(rows.digests())) == 1:
        raise InputError(
            "Every process passed the same rows, which would count each of them several times. "
            "Pass each process its own rows; or fit without devices=, and pass them to bootstrap."
        )
    return rows


def _join(values: np.ndarray) -> np.ndarray:
    parts = processes.gather(values)
    is_mixed = len({part.dtype.kind in "biuf" for part in parts}) > 1
    return np.concatenate(parts, dtype=object if is_mixed else None)
