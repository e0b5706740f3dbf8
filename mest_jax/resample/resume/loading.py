"""A job as its checkpoint holds it, without the model."""

from dataclasses import replace

import numpy as np

from mest_jax.errors import InputError, listing
from mest_jax.resample.distribution import Distribution
from mest_jax.resample.records import Replicates
from mest_jax.resample.resume import schema
from mest_jax.storage.checkpoint import Checkpoint
from mest_jax.types import Path

_RESUME = "The call that made it will check the rest, and solve what is lost."
_UNCHECKED = (
    "This checkpoint has format 1, in which a changed digit would not show. The call that made it "
    "checks its replicates against the model, and gives them checksums."
)
_SLOW_ONES = (
    "This unfinished job of format 1 had put off the replicates that were slow to solve. They are "
    "often the extreme ones, so its intervals may be too narrow until the job is finished."
)


def load(path: Path) -> Distribution:
    checkpoint = Checkpoint(path)
    if not checkpoint.path.exists():
        raise InputError(f"There is no file {checkpoint.path}.")
    found = checkpoint.read()

    def refusal(reason: str) -> InputError:
        is_new = f"{checkpoint.path} holds no replicates yet."
        return InputError(f"{found.damage} {reason} {_RESUME}" if found.damage else is_new)

    if found.header is None:
        raise refusal("No copy of its header is left.")
    if found.is_format_1 and found.are_suspect:
        raise refusal("It has format 1, which has no checksums to tell how far that reaches.")
    plan = schema.read_plan(found.header)
    blocks = schema.read_blocks(found.blocks + ([] if found.are_suspect else found.unchecked))
    if plan.size not in blocks:
        raise refusal("None of its replicates is intact.")
    # The header that extended the job may be lost.
    highest = max(int(block.numbers.max()) for block in blocks[plan.size])
    plan = plan._replace(reps=max(plan.reps, highest + 1))
    wanted = plan.wanted
    joined = {
        size: Replicates.join(blocks[size], wanted[size]) for size in wanted if size in blocks
    }
    for size in wanted.keys() - {plan.size}:
        if size not in joined or len(joined[size].numbers) < wanted[size]:
            raise InputError(
                f"{found.damage} {checkpoint.path} lacks some of the resamples from which its "
                f"rate is estimated. {_RESUME}".lstrip()
            )
    numbers, warnings = joined[plan.size].numbers, [found.damage]
    if found.damage and len(numbers) == plan.reps:
        warnings.append("No replicate is lost.")
    elif found.damage:
        lacks = f"It lacks replicates {_gaps(numbers, plan.reps)}; the figures are of the others."
        warnings += lacks, _RESUME
    checked = [block["numbers"] for block in found.blocks if block["size"] == plan.size]
    if found.unchecked and not np.isin(numbers, np.concatenate([[], *checked])).all():
        plan = plan._replace(note=f"{plan.note} {_UNCHECKED}".lstrip())
        warnings += [_SLOW_ONES] * int(numbers[-1] >= len(numbers))
    plan = plan._replace(warning=" ".join(filter(None, warnings)))
    loaded = Distribution.of(plan, schema.read_subject(found.header), joined, None)
    return replace(loaded, range=schema.read_range(found.header))


def _gaps(numbers: np.ndarray, reps: int) -> str:
    edges = np.r_[-1, numbers, reps]
    runs = [(edges[k] + 1, edges[k + 1] - 1) for k in np.flatnonzero(np.diff(edges) > 1)]
    return listing([f"{first}" + f" to {last}" * int(last > first) for first, last in runs], 4)
