"""Which replicates a job already has, once its checkpoint and its processes agree on the job."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from mest_jax.errors import InputError
from mest_jax.resample.distribution import LiveJob
from mest_jax.resample.records import JobPlan, Replicates, Subject
from mest_jax.resample.resume import recheck, schema
from mest_jax.resample.resume.identity import Identity, identify
from mest_jax.runtime import processes
from mest_jax.storage.checkpoint import Checkpoint, Contents
from mest_jax.storage.container import Entries
from mest_jax.types import Path


class Saved(NamedTuple):
    """Replicates by the size of their resamples. Those that are `unchecked` have no checksums."""

    checked: dict[int, list[Replicates]]
    unchecked: dict[int, list[Replicates]]
    damage: str


class Ledger:
    """If the job `is_joint` between processes, only the first of them touches the checkpoint."""

    def __init__(self, path: Path | None, is_joint: bool) -> None:
        self._is_joint, self._is_kept = is_joint, path is not None
        self.is_leader = not is_joint or jax.process_index() == 0
        self._checkpoint = Checkpoint(path) if path is not None and self.is_leader else None

    def scheme(self) -> str | None:
        """The key of the scheme of the job that the checkpoint has begun, if there is one."""
        header = self._found and self._found.header
        return header["identity"]["exact"]["scheme"] if header else None

    def open(self, source: LiveJob, plan: JobPlan, subject: Subject, settings: Entries) -> Saved:
        ours = _Claim(source, plan, settings)
        if self._is_joint:
            processes.require_same("reps or checkpoint", (plan.reps, self._is_kept))
        if (found := self._found) is None:
            if self._is_joint:
                leaders = processes.gather(ours.identity().stored())[0]
                for what in ours.differences(leaders).values():
                    raise InputError(f"The processes differ in their {what}; it must be the same.")
            return Saved({}, {}, "")

        contents, header = found, found.header
        if header is not None:
            ours.require_same_job(found)
        if header is None or _is_outdated(found, header, plan, subject):
            known = None if header is None or found.is_format_1 else header["identity"]
            longest = plan._replace(reps=max(plan.reps, header["plan"]["reps"] if header else 0))
            written = _header(known or ours.identity().stored(), longest, subject, source)
            contents = self._ask(Checkpoint.write_header, written) or found
            ours.require_same_job(contents)
        del self._found
        checked, unchecked = map(schema.read_blocks, (contents.blocks, contents.unchecked))
        return Saved(checked, unchecked, found.damage)

    def add(self, size: int, block: Replicates) -> None:
        if self._checkpoint is not None:
            self._checkpoint.add(size, schema.columns(block))

    @cached_property
    def _found(self) -> Contents | None:
        return self._ask(Checkpoint.read) if self._is_kept or self._is_joint else None

    def _ask(self, method: Callable[..., Contents | None], *args: Entries) -> Contents | None:
        answer = None if self._checkpoint is None else method(self._checkpoint, *args)
        return processes.gather(answer)[0] if self._is_joint else answer


class _Claim:
    """This process's job, as it compares with a stored one."""

    def __init__(self, source: LiveJob, plan: JobPlan, settings: Entries) -> None:
        self._source, self._plan, self._settings = source, plan, {**settings, "rate": plan.rate}
        self._latest: Identity | None = None

    def identity(self, points: np.ndarray | None = None) -> Identity:
        latest, solver = self._latest, self._source.solver
        if latest is None or not (points is None or np.array_equal(points, latest.points)):
            job = solver.fitted, self._source.target, solver.scheme, self._settings
            latest = self._latest = identify(*job, points)
        return latest

    def differences(self, known: Entries) -> dict[str, str]:
        return self.identity(known["points"]).differences(known)

    def require_same_job(self, found: Contents) -> None:
        assert found.header is not None
        differences = self.differences(found.header["identity"])
        # Format 1 did not count absent units, and its digest changes with the columns' types.
        is_open = found.is_format_1 and differences.keys() <= {"absent_units", "data"}
        if differences and not (is_open and self._reproduces(found)):
            what, doubt = next(iter(differences.values())), ", or else its header is damaged"
            raise InputError(
                f"The checkpoint is of another job, which differs in its {what}"
                f"{doubt * found.is_format_1}. It was left as it is; choose another path, or "
                "delete it."
            )

    def _reproduces(self, found: Contents) -> bool:
        if not (parts := schema.read_blocks(found.unchecked).get(self._plan.size)):
            return True
        stored, settings = Replicates.join(parts, self._plan.reps), self._settings
        return recheck.come_again(self._source, stored, settings["tol"], settings["dtype"])


def _header(identity: Entries, plan: JobPlan, subject: Subject, source: LiveJob) -> Entries:
    target, (plan, subject) = source.target, source.completed(plan, subject)
    return schema.header(identity, plan, subject, target.range() if target.range else None)


def _is_outdated(found: Contents, header: Entries, plan: JobPlan, subject: Subject) -> bool:
    is_renamed = header["subject"]["names"] != list(subject.layout.names)
    is_longer = plan.reps > header["plan"]["reps"]
    return found.is_format_1 or bool(found.damage) or is_renamed or is_longer
