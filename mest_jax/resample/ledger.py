"""Which replicates a job already has, once its checkpoint and its processes agree on the job."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from mest_jax.engine import processes
from mest_jax.errors import InputError
from mest_jax.resample import recheck, schema
from mest_jax.resample.draws import Source
from mest_jax.resample.identity import Identity, identify
from mest_jax.resample.records import Plan, Replicates, Subject
from mest_jax.storage.checkpoint import Checkpoint, Contents


class Saved(NamedTuple):
    """Replicates by the size of their resamples. Those that are `unchecked` have no checksums."""

    checked: dict[int, list[Replicates]]
    unchecked: dict[int, list[Replicates]]
    damage: str


class Ledger:
    """If the job `is_joint` between processes, only the first of them touches the checkpoint."""

    def __init__(self, path: Any, is_joint: bool) -> None:
        self._is_joint, self._is_kept = is_joint, path is not None
        self.is_leader = not is_joint or jax.process_index() == 0
        self._checkpoint = Checkpoint(path) if self._is_kept and self.is_leader else None

    def scheme(self) -> str | None:
        """The key of the scheme of the job that the checkpoint has begun, if there is one."""
        header = self._found and self._found.header
        return header["identity"]["exact"]["scheme"] if header else None

    def open(self, source: Source, plan: Plan, subject: Subject, settings: dict[str, Any]) -> Saved:
        lanes, settings = source.lanes, {**settings, "rate": plan.rate}
        latest: Identity | None = None

        def ours(points: Any = None) -> Identity:
            nonlocal latest
            if latest is None or not (points is None or np.array_equal(points, latest.points)):
                latest = identify(lanes.fitted, source.target, lanes.scheme, settings, points)
            return latest

        def require_same_job(contents: Contents) -> None:
            assert contents.header is not None
            known = contents.header["identity"]
            differences = ours(known["points"]).differences(known)
            # The digest of format 1 also changes with the types in which columns are held.
            if contents.is_format_1 and differences.keys() == {"data"}:
                parts = schema.read_blocks(contents.unchecked).get(plan.size)
                stored = parts and Replicates.join(parts, contents.header["plan"]["reps"])
                if not stored or recheck.come_again(
                    source, stored, settings["tol"], settings["dtype"]
                ):
                    return
            for what in differences.values():
                doubt = ", or else its header is damaged" * contents.is_format_1
                raise InputError(
                    f"The checkpoint is of another job, which differs in its {what}{doubt}. It was "
                    "left as it is; choose another path, or delete it."
                )

        if self._is_joint:
            processes.require_same("reps or checkpoint", (plan.reps, self._is_kept))
        if (found := self._found) is None:
            if self._is_joint:
                known = processes.gather(ours().stored())[0]
                for what in ours(known["points"]).differences(known).values():
                    raise InputError(f"The processes differ in their {what}; it must be the same.")
            return Saved({}, {}, "")

        contents, header = found, found.header
        if header is not None:
            require_same_job(found)
        if header is None or _is_outdated(found, header, plan, subject):
            identity = header["identity"] if header and not found.is_format_1 else ours().stored()
            if "bca" not in plan.refused:
                subject = subject._replace(acceleration=source.acceleration())
            longest = plan._replace(reps=max(plan.reps, header["plan"]["reps"] if header else 0))
            written = schema.header(identity, longest, subject)
            contents = self._ask(Checkpoint.write_header, written) or found
            require_same_job(contents)
        del self._found
        checked, unchecked = map(schema.read_blocks, (contents.blocks, contents.unchecked))
        return Saved(checked, unchecked, found.damage)

    def add(self, size: int, block: Replicates) -> None:
        if self._checkpoint is not None:
            self._checkpoint.add(size, schema.columns(block))

    @cached_property
    def _found(self) -> Contents | None:
        return self._ask(Checkpoint.read) if self._is_kept or self._is_joint else None

    def _ask(self, method: Callable[..., Any], *args: Any) -> Any:
        answer = self._checkpoint and method(self._checkpoint, *args)
        return processes.gather(answer)[0] if self._is_joint else answer


def _is_outdated(found: Contents, header: dict[str, Any], plan: Plan, subject: Subject) -> bool:
    is_renamed = header["subject"]["names"] != list(subject.layout.names)
    return (
        found.is_format_1 or bool(found.damage) or is_renamed or plan.reps > header["plan"]["reps"]
    )
