"""Solving replicates in batches on every device: the fast path first, then Newton for the rest."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from mest_jax.inference.delta_method.estimates import Estimand
from mest_jax.inference.fitted import Fitted
from mest_jax.resample import rates
from mest_jax.resample.records import Outcome
from mest_jax.resample.refit import studentize
from mest_jax.resample.scheme import Scheme
from mest_jax.runtime.devices import is_out_of_memory
from mest_jax.runtime.processes import failing_together
from mest_jax.runtime.scope import in_parallel, workers
from mest_jax.runtime.settings import Route
from mest_jax.solvers.strategy import multistart

# Replicates times rows in one tile's temporaries, which a CPU should keep in its cache.
_CPU_TILE_ENTRIES = 2**17

Built = TypeVar("Built")
_OfBatch = Callable[..., Sequence[np.ndarray]]


class Batch(NamedTuple):
    """`thetas` is NaN where the outcome is a failure."""

    numbers: np.ndarray
    thetas: np.ndarray
    outcomes: np.ndarray


class _Stage:
    """One function of a batch for each device, and the batch size, which shrinks if need be."""

    def __init__(self, solver: "ReplicateSolver", functions: Sequence[_OfBatch], size: int) -> None:
        self._rows, self._devices = solver.fitted.rows, solver.devices
        self._functions, self.size = functions, size

    def __call__(self, *inputs: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield the first input and the outputs, for one batch after another."""
        while len(inputs[0]):
            try:
                for outputs in self._batches(inputs, self.size):
                    yield outputs
                    inputs = tuple(values[len(outputs[0]) :] for values in inputs)
            except Exception as error:
                if self.size == 1 or not is_out_of_memory(error):
                    raise
                self.size //= 2

    def _batches(
        self, inputs: tuple[np.ndarray, ...], size: int
    ) -> Iterator[tuple[np.ndarray, ...]]:
        def run(k: int) -> tuple[np.ndarray, ...]:
            batch, turn = [values[k * size :][:size] for values in inputs], k % len(self._devices)
            filled = (np.resize(values, (size, *values.shape[1:])) for values in batch)
            with jax.default_device(self._devices[turn]), failing_together(self._rows.is_spread):
                outputs = self._functions[turn](*filled)
            return batch[0], *(values[: len(batch[0])] for values in outputs)

        batches = range(-(-len(inputs[0]) // size))
        if not self._rows.is_resident:  # The threads and devices are sharing the rows instead.
            return map(run, batches)
        return in_parallel(run, batches, *self._devices)


@dataclass(frozen=True)
class ReplicateSolver:
    """A fit and a scheme, to be repeated on each device. `routes` counts the replicates solved."""

    fitted: Fitted
    scheme: Scheme
    devices: tuple[jax.Device, ...]
    batch_size: int | None = None
    routes: Counter[str] = field(default_factory=Counter)

    def solve(
        self,
        numbers: np.ndarray,
        tolerance: float,
        dtype: DTypeLike = np.float64,
        is_urgent: Callable[[], bool] = bool,
    ) -> Iterator[Batch]:
        """Every one of the replicates, once and in no fixed order.

        Those that the fast path leaves wait until they fill several batches, unless it `is_urgent`.
        """
        if not len(numbers):
            return
        *first, (route, thorough) = self._stages(len(numbers), tolerance, np.dtype(dtype))
        shortcut, quick = first[0] if first else (route, None)
        waiting = numbers if quick is None else numbers[:0]
        for batch in map(Batch._make, quick(numbers) if quick else ()):
            solved = batch.outcomes == Outcome.SOLVED
            yield self._finished(shortcut, *(values[solved] for values in batch))
            waiting = np.append(waiting, batch.numbers[~solved])
            many = 8 * thorough.size * len(self.devices)
            while len(waiting) >= (1 if is_urgent() else many):
                yield from (self._finished(route, *batch) for batch in thorough(waiting[:many]))
                waiting = waiting[many:]
        yield from (self._finished(route, *batch) for batch in thorough(waiting))

    def studentizer(self, target: Estimand, reps: int) -> Callable[..., np.ndarray]:
        """From replicates' numbers and parameters to their standard errors."""

        def build(fitted: Fitted, scheme: Scheme) -> _OfBatch:
            errors = studentize.standard_errors(fitted, target, scheme)
            return lambda *batch: (errors(*batch),)

        size = self._size(reps, studentize.numbers_per_row(self.fitted, self.scheme))
        stage = _Stage(self, self._on_each_device(build), size)
        nothing = np.zeros((0, len(target.estimate)))
        return lambda *inputs: np.vstack([nothing, *(errors for _, errors in stage(*inputs))])

    def _stages(self, reps: int, tolerance: float, dtype: np.dtype) -> list[tuple[Route, _Stage]]:
        # On walls and jumps every replicate takes many steps, each over a few rows.
        is_brief = rates.needs_estimating(self.fitted.solution.cause) and self.scheme.has_own_rows
        size = self._size(reps)
        most = (64 if is_brief else 16) if self.devices[0].platform == "cpu" else 256
        smaller = multistart.batch_size(self.fitted.solution.system, min(size, most))
        each = self._on_each_device(lambda fitted, own: own.proposers(fitted, tolerance, dtype))
        stages = []
        for own in zip(*each, strict=True):
            stage = _Stage(self, [p.solve for p in own], smaller if own[0].holds_matrices else size)
            stages.append((own[0].route, stage))
        return stages

    def _on_each_device(self, build: Callable[[Fitted, Scheme], Built]) -> list[Built]:
        built = []
        for device in self.devices:
            with jax.default_device(device):
                is_here = device == self.fitted.rows.device
                fitted = self.fitted if is_here else self.fitted.on(device)
                built.append(build(fitted, self.scheme if is_here else self.scheme.on(device)))
        return built

    def _finished(
        self, route: Route, numbers: np.ndarray, thetas: np.ndarray, outcomes: np.ndarray
    ) -> Batch:
        """Solutions a hair inside a bound are put on it."""
        system, parameters = self.fitted.solution.system, self.fitted.parameters
        if system.bounds is not None and self.scheme.is_refit:
            thetas = np.where(parameters.free & (thetas <= system.lower), parameters.lower, thetas)
            thetas = np.where(parameters.free & (thetas >= system.upper), parameters.upper, thetas)
        solved = outcomes == Outcome.SOLVED
        self.routes[str(route)] += int(solved.sum())
        return Batch(numbers, np.where(solved[:, None], thetas, np.nan), outcomes.astype(np.int8))

    def _size(self, reps: int, per_row: int = 0) -> int:
        """The batch size, if `per_row` numbers are to be held for each replicate and row."""
        if self.batch_size:
            return self.batch_size
        rows, size = self.fitted.rows, len(self.fitted.theta)
        entries = rows.shape[1] * rows.program.width * (size if rows.program.forward_mode else 1)
        each = self.scheme.bytes_per_replicate
        each += 8 * (8 * entries + 8 * size**2 + 3 * per_row * rows.padded_rows)
        room = rows.working_bytes * (1 if rows.is_resident else workers(rows.device))
        wanted = 2 * -(-reps // len(self.devices)) - 1
        if self.devices[0].platform == "cpu":
            wanted = _CPU_TILE_ENTRIES // rows.shape[1] // (8 if per_row else 1)
        return 2 ** int(np.log2(max(min(room // each, wanted, 2**14), 1)))
