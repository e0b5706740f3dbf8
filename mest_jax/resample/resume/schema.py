"""A job under the keys that a checkpoint has for it; docs/checkpoint_format.md lists them.

The keys belong to the format, and stay as they are when a field here is renamed. What is under
"text" is only ever shown, so its wording may change.
"""

from copy import copy

import numpy as np

from mest_jax.engine.graphs.intervals import Interval
from mest_jax.inference.linearised import Lazy
from mest_jax.resample.records import JobPlan, Replicates, Subject
from mest_jax.storage import layouts
from mest_jax.storage.container import Entries

# From each key to the field that it holds.
_PLAN = {
    "reps": "reps",
    "seed": "seed",
    "size": "size",
    "population": "population",
    "replace": "replace",
    "rate": "rate",
    "cause": "cause",
    "interval": "method",
}
_PLAN_TEXT = {"sample": "sample", "scheme": "scheme", "scheme_note": "note"}
_SUBJECT = {
    "estimate": "estimate",
    "se": "se",
    "unidentified": "unidentified",
    "irregular": "irregular",
    "constant": "constant",
    "rests_on_one_unit": "leverage_one",
    "acceleration": "acceleration",
    "studentizing_error": "error",
}
RANGE = {
    "low": "low",
    "high": "high",
    "excludes_low": "is_low_open",
    "excludes_high": "is_high_open",
    "excludes_zero": "skips_zero",
}


def header(identity: Entries, plan: JobPlan, subject: Subject, span: Interval | None) -> Entries:
    """`span` holds the values that the subject can take."""
    words = {"refusals": plan.refused, "subject_notes": subject.notes}
    return {
        "identity": identity,
        "plan": by_key(_PLAN, plan) | {"refused": list(plan.refused)},
        "subject": by_key(_SUBJECT, subject) | layouts.encode(subject.layout),
        "range": None if span is None else by_key(RANGE, span),
        "text": by_key(_PLAN_TEXT, plan) | words,
    }


def read_plan(header: Entries) -> JobPlan:
    plan, text = header["plan"], header["text"]
    refused = {method: text["refusals"][method] for method in plan["refused"]}
    return JobPlan(**by_field(_PLAN, plan), **by_field(_PLAN_TEXT, text), refused=refused)


def read_subject(header: Entries) -> Subject:
    subject, notes = header["subject"], header["text"]["subject_notes"]
    return Subject(layouts.decode(subject), notes=notes, **by_field(_SUBJECT, subject))


def read_range(header: Entries) -> Lazy[Interval] | None:
    entries = header.get("range")
    return entries and Lazy.of(Interval(**by_field(RANGE, entries)))


def columns(block: Replicates) -> dict[str, np.ndarray]:
    is_transformed = not np.array_equal(block.values, block.thetas, equal_nan=True)
    return {
        "numbers": block.numbers,
        "outcomes": block.outcomes,
        "parameters": block.thetas,
        "errors": block.errors,
        **({"estimates": block.values} if is_transformed else {}),
    }


def read_blocks(blocks: list[Entries]) -> dict[int, list[Replicates]]:
    """By the size of their resamples."""
    found: dict[int, list[Replicates]] = {}
    for block in blocks:
        thetas, own = block["parameters"], found.setdefault(block["size"], [])
        values = block["estimates" if "estimates" in block else "parameters"]
        own.append(Replicates(block["numbers"], block["outcomes"], thetas, values, block["errors"]))
    return found


def by_key(keys: dict[str, str], record: object) -> Entries:
    return {key: getattr(record, field) for key, field in keys.items()}


def by_field(keys: dict[str, str], entries: Entries) -> Entries:
    # A view of an array would keep the whole file in memory.
    return {field: copy(entries[key]) for key, field in keys.items()}
