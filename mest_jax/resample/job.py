"""Checking a request for a bootstrap, and running it: across processes, and from a checkpoint."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from time import monotonic

import jax
import numpy as np
from numpy.typing import DTypeLike

from mest_jax.engine.rows.store import power_of_two
from mest_jax.errors import InputError
from mest_jax.inference.covariances.covariance import covariance as covariance_of
from mest_jax.inference.covariances.kinds import Covariance, read_kind
from mest_jax.inference.delta_method.estimates import Estimand
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.arguments import read_count, read_seed
from mest_jax.resample import rates
from mest_jax.resample.batches import Batch, ReplicateSolver
from mest_jax.resample.distribution import Distribution, LiveJob
from mest_jax.resample.records import JobPlan, Replicates
from mest_jax.resample.resume import recheck
from mest_jax.resample.resume.ledger import Ledger
from mest_jax.resample.scheme import Scheme
from mest_jax.resample.schemes import wild
from mest_jax.resample.schemes.choice import Request, choose, choose_wild
from mest_jax.resample.schemes.counts import Multinomial
from mest_jax.runtime import processes
from mest_jax.runtime.blas import serial_if_small
from mest_jax.runtime.devices import DeviceChoice, Devices, read_devices, read_dtype
from mest_jax.runtime.memory import memory_limit, require_room
from mest_jax.runtime.progress import Bar
from mest_jax.runtime.scope import workers
from mest_jax.runtime.settings import current
from mest_jax.types import Path, Restriction

# With eight ways of clusters, the numbers of a replicate's draws must still fit in 32 bits.
_COUNT_BITS = 29
_TOLERANCES = {"float64": 1e-5, "float32": 1e-3}
_LEAST_TOL, _MOST_TOL = 1e-10, 0.1
_DEFAULT_REPS = 2000


@dataclass(frozen=True)
class Options:
    """The arguments of `Estimate.bootstrap` that say how to run it."""

    reps: int | None
    studentize: bool
    tol: float | None
    dtype: DTypeLike | None
    checkpoint: Path | None
    devices: DeviceChoice | None
    batch_size: int | None
    progress: bool | None


def run(
    fitted: Fitted, target: Estimand, covariance: Covariance, request: Request, options: Options
) -> Distribution:
    rows = fitted.rows
    devices = Devices(rows.devices) if options.devices is None else read_devices(options.devices)
    if not rows.is_resident:
        # The fit's devices, and perhaps its processes, are sharing the rows instead.
        devices = Devices((rows.device,), devices.spans_processes and not rows.is_spread)
    with (
        jax.default_device(rows.device),
        processes.failing_together(devices.spans_processes or rows.is_spread),
        serial_if_small(len(fitted.theta)),
    ):
        job = _Job(fitted, target, covariance, request, options, devices)
        if damage := job.saved.damage:
            warnings.warn(f"{damage} What is lost is solved again.", RuntimeWarning, stacklevel=4)
        found = job.run()
    if not found.ok.all():
        warnings.warn(found.notes[0], RuntimeWarning, stacklevel=4)
    return found


def wild_test(
    fitted: Fitted, covariance: Covariance, fixed: Restriction, reps: int, request: Request
) -> wild.WildTest:
    reps = read_count(reps, "reps", bits=_COUNT_BITS)
    read_seed(request.seed)
    scheme = choose_wild(fitted, covariance, request)
    # If there are no more sets of multipliers than `reps`, all of them are listed.
    sets = len(scheme.values) ** min(scheme.population, _COUNT_BITS + 1)
    is_listed = sets <= reps and not scheme.has_repeats
    require_room(reps, (64 + 48 * scheme.population) * sets / reps if is_listed else 18, "reps")
    return wild.test(fitted, covariance, fixed, scheme, reps)


class _Job:
    def __init__(
        self,
        fitted: Fitted,
        target: Estimand,
        covariance: Covariance,
        request: Request,
        options: Options,
        devices: Devices,
    ) -> None:
        read_seed(request.seed)
        reps, batch_size = _count(options.reps, "reps"), _count(options.batch_size, "batch_size")
        m, block_length = _count(request.m, "m"), _count(request.block_length, "block_length")
        request = request._replace(m=m, block_length=block_length)
        self._dtype = read_dtype(fitted.dtype if options.dtype is None else options.dtype)
        self._tol = _TOLERANCES[self._dtype.name] if options.tol is None else options.tol
        if not isinstance(self._tol, float) or not _LEAST_TOL <= self._tol <= _MOST_TOL:
            span = f"from {_LEAST_TOL} to {_MOST_TOL}"
            raise InputError(f"tol is in standard errors, {span}, not {self._tol!r}.")
        self._is_due = False
        self._options, self._shares_replicates = options, devices.spans_processes
        self._ledger = Ledger(options.checkpoint, devices.spans_processes or fitted.rows.is_spread)

        usual = read_kind(None, fitted.kind, fitted.sample.facts)
        is_usual = covariance.is_serial or covariance.kind == usual
        sandwich = covariance if is_usual else covariance_of(fitted, usual)
        scheme = choose(fitted, sandwich, request)
        # A stored job may have had the multinomial default for a fit whose default is wild.
        is_wild_by_default = request.scheme is None and not scheme.is_refit
        if is_wild_by_default and self._ledger.scheme() == Multinomial.key:
            scheme = choose(fitted, sandwich, request._replace(scheme="multinomial"))
        self._plan = _plan(fitted, scheme, reps, request.rate)
        self._studentize = bool(options.studentize) or self._plan.method == "studentized"
        if self._studentize and (reason := self._plan.refused.get("studentized")):
            raise InputError(f"There are no studentized intervals, because {reason}.")
        # The replicates are held in blocks, joined, and then sorted.
        width = 2 * len(fitted.theta) + (3 + 2 * self._studentize) * len(target.estimate)
        require_room(self._plan.reps, 48 + 8 * width, "reps")
        batch_size = batch_size and _fitting(batch_size, scheme, self._plan.reps)
        solver = ReplicateSolver(fitted, scheme, devices.local, batch_size)
        self._source = LiveJob(solver, target, covariance, sandwich)
        self._wanted, self._subject = self._plan.wanted, self._source.subject()
        if self._studentize:
            self._subject = self._subject._replace(error=self._source.own_error())
        settings = {"tol": self._tol, "dtype": self._dtype.name, "studentize": self._studentize}
        self.saved = self._ledger.open(self._source, self._plan, self._subject, settings)

    def run(self) -> Distribution:
        plan, solver, wanted, joined = self._plan, self._source.solver, self._wanted, {}
        progress = self._options.progress if self._ledger.is_leader else False
        with Bar("Bootstrap", sum(wanted.values()), progress) as bar:
            for size, reps in wanted.items():
                own = solver
                if size != plan.size:
                    scheme = Multinomial(solver.fitted.rows, plan.seed, size, plan.replace)
                    own = ReplicateSolver(solver.fitted, scheme, solver.devices, solver.batch_size)
                joined[size] = self._complete(own, reps, bar)
        return Distribution.of(plan, self._subject, joined, self._source)

    def _complete(self, solver: ReplicateSolver, reps: int, bar: Bar) -> Replicates:
        """The saved replicates, with those that they lack."""
        blocks = self.saved.checked.pop(solver.scheme.size, [])

        def missing() -> np.ndarray:
            is_missing = np.ones(reps, bool)
            for block in blocks:
                is_missing[block.numbers[block.numbers < reps]] = False
            return np.flatnonzero(is_missing)

        def own_share(numbers: np.ndarray) -> np.ndarray:
            shares = jax.process_index(), None, jax.process_count()
            return numbers[slice(*shares)] if self._shares_replicates else numbers

        numbers = missing()
        bar.update(reps - len(numbers))
        if unchecked := self.saved.unchecked.pop(solver.scheme.size, None):
            stored = Replicates.join(unchecked, reps)
            is_wanted = np.isin(stored.numbers, own_share(numbers))
            stored = Replicates(*(column[is_wanted] for column in stored))
            sound = recheck.confirmed(self._source._replace(solver=solver), stored, self._tol)
            blocks += self._saving(solver, zip(sound, repeat(True)), reps, bar)
            numbers = missing()
        batches = self._solving(solver, own_share(numbers))
        return Replicates.join([*blocks, *self._saving(solver, batches, reps, bar)], reps)

    def _solving(
        self, solver: ReplicateSolver, numbers: np.ndarray
    ) -> Iterator[tuple[Batch, bool]]:
        """Each batch, and whether all replicates before its last are then solved.

        Those that are put off are often the extreme ones. A checkpoint that lacked them would
        load with intervals that are too narrow, so they are solved before each save.
        """
        is_kept, count, highest = self._options.checkpoint is not None, 0, -1
        batches = solver.solve(numbers, self._tol, self._dtype, lambda: is_kept and self._is_due)
        for batch in batches:
            count, highest = count + len(batch.numbers), batch.numbers.max(initial=highest)
            yield batch, not is_kept or count == np.searchsorted(numbers, highest, "right")

    def _saving(
        self, solver: ReplicateSolver, batches: Iterator[tuple[Batch, bool]], reps: int, bar: Bar
    ) -> Iterator[Replicates]:
        """The batches of all processes, as blocks that are saved every few seconds."""
        target = self._source.target
        studentizer = solver.studentizer(target, reps) if self._studentize else None
        is_finished = False
        while not is_finished:
            wave, due, is_finished = [], monotonic() + current().seconds_between_saves, True
            self._is_due = False
            for batch, may_end in batches:
                wave.append(batch)
                bar.update(len(batch.numbers) * (not self._shares_replicates))
                self._is_due = monotonic() > due
                if solver.fitted.rows.is_spread:
                    self._is_due = processes.gather(self._is_due)[0]
                if self._is_due and may_end:
                    is_finished = False
                    break
            new = []
            if any(len(batch.numbers) for batch in wave):
                done = Batch(*map(np.concatenate, zip(*wave, strict=True)))
                errors = studentizer(*done[:2]) if studentizer else done.thetas[:, :0]
                values = target.at(done.thetas)
                new = [Replicates(done.numbers, done.outcomes, done.thetas, values, errors)]
            if self._shares_replicates:
                everyone = processes.gather((new, is_finished))
                new = [block for theirs, _ in everyone for block in theirs]
                is_finished = all(is_done for _, is_done in everyone)
                bar.update(sum(len(block.numbers) for block in new))
            if new:
                block = Replicates.join(new, reps)
                self._ledger.add(solver.scheme.size, block)
                yield block


def _count(value: object, name: str) -> int | None:
    return None if value is None else read_count(value, name, bits=_COUNT_BITS)


def _fitting(batch_size: int, scheme: Scheme, reps: int) -> int:
    """On a CPU, too large a batch may be killed before it can be told to shrink."""
    rows, most = scheme.rows, float(power_of_two(reps))
    if rows.device.platform == "cpu":
        entries = rows.shape[1] * rows.program.width + rows.program.size**2
        each = workers(rows.device) * (scheme.bytes_per_replicate + 64 * entries)
        most = min(most, max(memory_limit() / 2 / each, 1))
    return int(min(batch_size, most))


def _plan(fitted: Fitted, scheme: Scheme, reps: int | None, rate: float | str | None) -> JobPlan:
    available = scheme.available
    if available and (reps or 0) > available:
        raise InputError(f"weights has {available:,} replicates, fewer than reps={reps:,}.")
    is_exponent = isinstance(rate, float | int) and 0 < rate < np.inf
    if not is_exponent and rate not in (None, "estimate"):
        raise InputError(f'rate must be a positive number or "estimate", not {rate!r}.')
    cause = fitted.solution.cause
    if rate is None and not (scheme.is_smaller and rates.needs_estimating(cause)):
        rate = 0.5
    job = fitted.sample.facts.description, scheme.description, int(scheme.seed)
    sizes = int(reps or available or _DEFAULT_REPS), scheme.size, scheme.population
    intervals = scheme.default_interval, scheme.refused, scheme.note
    return JobPlan(*job, *sizes, scheme.replace, rate, cause, *intervals)
