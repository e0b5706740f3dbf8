"""Running a solver for the sake of its path, with the steps that a fit would take."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from mest_jax.engine.program import Program
from mest_jax.solvers.first_order import Setting, State, run_burst
from mest_jax.solvers.gap import PROMISED_TOLERANCE
from mest_jax.solvers.loop import Progress, Stop
from mest_jax.solvers.method import Method
from mest_jax.solvers.system import System


def bursts(
    system: System, method: Method, memory: Any, start: np.ndarray, gauge: Any, max_steps: int
) -> Iterator[Progress]:
    """Yield the iterate after each evaluation, in runs, until `max |gauge @ score| <= 1`.

    The rows must be in one chunk. A leading axis on `start` and `memory` makes a batch, whose
    progress is evaluations by members.
    """
    rows = system.rows
    burst = rows.program.compiled(run_burst if start.ndim == 1 else _burst_each, method)
    setting = Setting.of(system, gauge * PROMISED_TOLERANCE / 10)
    state = jax.tree.map(np.asarray, State.at(start, memory, max_steps))
    while True:
        state, history = burst(rows.consts, rows.chunks[0], setting, state)
        # As NumPy, the state has the same types in every call, and so compiles once.
        state, history = jax.tree.map(np.asarray, (state, history))
        has_ended = (history.stop != Stop.RUNNING).reshape(len(history.stop), -1).all(1)
        if has_ended.any():
            yield Progress(*(field[: has_ended.argmax() + 1] for field in history))
            return
        yield history


def _burst_each(
    program: Program, method: Method, consts: Any, chunk: Any, setting: Any, state: Any
) -> Any:
    return jax.vmap(partial(run_burst, program, method, consts, chunk, setting), out_axes=(0, 1))(
        state
    )
