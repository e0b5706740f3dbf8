"""Which replicates a job already has, once its checkpoint and its processes agree on the job."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from mest_jax.engine import processes
from mest_jax.errors import InputError
from mest_jax.resample.checkpoint import Checkpoint
from mest_jax.resample.draws import Source
from mest_jax.resample.identity import difference, identify
from mest_jax.resample.records import Plan, Replicates, Subject


class Ledger:
    """If the job `is_joint` between processes, only the first of them touches the checkpoint."""

    def __init__(self, path: Any, is_joint: bool) -> None:
        self._is_joint, self._is_kept = is_joint, path is not None
        self.is_leader = not is_joint or jax.process_index() == 0
        self._checkpoint = Checkpoint(path) if self._is_kept and self.is_leader else None

    def scheme(self) -> str:
        """That of the job which the checkpoint has begun, in words; empty if there is none."""
        header = self._ask(Checkpoint.header) if self._is_kept or self._is_joint else None
        return "" if header is None else header["identity"]["exact"]["scheme"]

    def open(
        self, source: Source, plan: Plan, subject: Subject, settings: dict[str, Any]
    ) -> dict[int, list[Replicates]]:
        """The saved replicates, by the size of their resamples."""
        lanes, settings = source.lanes, {**settings, "rate": plan.rate}
        ours = partial(identify, lanes.fitted, source.target, lanes.scheme, settings)
        if self._is_joint:
            processes.require_same("reps or checkpoint", (plan.reps, self._is_kept))
        if not self._is_kept:
            if self._is_joint:
                known = processes.gather(ours())[0]
                if what := difference(known, ours(known["points"])):
                    raise InputError(f"The processes differ in their {what}; it must be the same.")
            return defaultdict(list)

        header, identity = self._ask(Checkpoint.header), None
        if header is None:
            identity = ours()
            if "bca" not in plan.refused:
                subject = subject._replace(acceleration=source.acceleration())
            header = self._ask(Checkpoint.begin, identity, plan, subject)
        known = header["identity"]
        if identity is None or not np.array_equal(known["points"], identity["points"]):
            identity = ours(known["points"])
        if what := difference(known, identity):
            raise InputError(
                f"The checkpoint is of another job, which differs in its {what}. It was left as "
                "it is; choose another path, or delete it."
            )
        if plan.reps > header["plan"].reps:
            self._ask(Checkpoint.extend, plan.reps)
        return self._ask(Checkpoint.blocks)

    def add(self, size: int, block: Replicates) -> None:
        if self._checkpoint is not None:
            self._checkpoint.add(size, block)

    def _ask(self, method: Callable[..., Any], *args: Any) -> Any:
        answer = self._checkpoint and method(self._checkpoint, *args)
        return processes.gather(answer)[0] if self._is_joint else answer
