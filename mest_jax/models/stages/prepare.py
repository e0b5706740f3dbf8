"""Showing the data to a model's stages.

The rows that the fit will use are found first, by `fit`'s own rules. Categories, knots and starts
come from those rows alone. Derived columns are NaN in the others, so `fit` leaves out the same.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mest_jax.engine.tracing.program import trace
from mest_jax.engine.tracing.row_function import FLOAT, RowFunction
from mest_jax.errors import InputError
from mest_jax.models.formulas.columns import Source, gaps_in, scattered
from mest_jax.models.formulas.inputs import Input
from mest_jax.models.formulas.reader import Reader
from mest_jax.models.formulas.roles import Roles
from mest_jax.models.stages.dropped import check_dropped
from mest_jax.models.stages.empty_rows import void_rows
from mest_jax.models.stages.plan import Stage, StageData
from mest_jax.models.stages.row import Joined, Key, Planned
from mest_jax.problem.definition import FitOptions
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import read_parameters
from mest_jax.problem.read_design import DESIGN, SELECTING, read_sample
from mest_jax.problem.sample import Sample
from mest_jax.runtime.blas import serial_if_small
from mest_jax.types import Dataset, PyTree


@dataclass(frozen=True)
class Prepared:
    """The stages' plans, and the data that their functions read."""

    stages: dict[str, Planned]
    data: Joined
    sample: Sample
    notes: tuple[str, ...]


def prepare(
    stages: Mapping[str, Stage],
    data: Dataset,
    options: FitOptions,
    also_read: Sequence[Hashable] = (),
) -> Prepared:
    """`also_read` names further columns of `data` whose missing values cost their row."""
    source, missing = Source(data), options.get("missing", "raise")
    readers, notes = _readers(stages, source, options)
    if (n_rows := source.n_rows) is None:
        raise InputError("There are no data. Pass them by keyword: mx.fit(model, data=...).")

    if (void := void_rows(stages, readers, n_rows)) is not None:
        notes.append(f"Rows of no trials or exposure add nothing, so {void.sum():,} are left out.")
    every = dict.fromkeys(reader for own in readers.values() for reader in own.values())
    gaps = {label: rows for reader in every for label, rows in reader.gaps().items()}

    def marked(key: Key) -> np.ndarray:
        return np.where(gaps[key.stage], np.nan, 0.0)

    marks = Joined(source.data, marked, n_rows, [], source.indexes, void)
    # Labels are slow to read, and cost a row only if it may be dropped.
    with_clusters = any(stage.reads_clusters for stage in stages.values())
    design = DESIGN if with_clusters or missing == "drop" else SELECTING
    sample, _ = read_sample(
        marks,
        dict.fromkeys([*(Key(label, "") for label in gaps), *also_read], FLOAT),
        missing="raise" if missing == "pass" else missing,
        **{name: options.get(name) for name in design},
    )

    if missing == "drop":
        gaps |= {marks.describe(key): gaps_in(marks.column(key)) for key in also_read}
        notes += check_dropped(readers, gaps, sample.positions)

    seen: dict[str, StageData] = {}
    planned: dict[str, Planned] = {}
    learnt = cache(lambda reader: reader.learn(sample.positions, sample.counts))
    for name, stage in stages.items():
        values = {field: learnt(reader) for field, reader in readers[name].items()}
        plans = {key: earlier.plan for key, earlier in planned.items()}
        seen[name] = StageData(values, readers[name], sample, dict(seen), plans)
        with serial_if_small(max((own[0].size for own in values.values()), default=0)):
            planned[name] = Planned(name, stage.plan(seen[name]), readers[name])
    columns = {
        Key(name, field): values
        for name, own in planned.items()
        for field, values in {**seen[name].values, **own.plan.columns}.items()
    }

    # A column that is not known before the trace costs a second one.
    keys = dict.fromkeys(columns)
    for name, settings in filter(None, (own.plan.counterfactual for own in planned.values())):
        keys |= dict.fromkeys(planned[name].key(f, settings.items()) for f in readers[name])

    def derive(key: Key) -> np.ndarray:
        values = readers[key.stage][key.field].at(dict(key.settings)) if key.settings else None
        return scattered(columns[key] if values is None else values, sample.positions, n_rows)

    joined = Joined(source.data, derive, n_rows, [*keys], source.indexes, void)
    return Prepared(planned, joined, sample, tuple(notes))


def _readers(
    stages: Mapping[str, Stage], source: Source, options: FitOptions
) -> tuple[dict[str, dict[str, Reader]], list[str]]:
    """Each stage's by field, and notes on what "." left out. Stages may share a reader."""
    roles = Roles((x for stage in stages.values() for x in stage.inputs.values()), source, options)
    readers: dict[str, dict[str, Reader]] = {}
    shared: dict[Input, Reader] = {}
    for name, stage in stages.items():
        inputs = dict(stage.inputs)
        if stage.is_users and options.get("missing") == "pass" and "y" in inputs:
            inputs["y"] = replace(inputs["y"], may_be_missing=True)
        for wanted in inputs.values():
            if wanted not in shared:
                shared[wanted] = Reader(wanted, source, roles.taken(wanted, inputs.get("y")))
        readers[name] = {field: shared[wanted] for field, wanted in inputs.items()}
    return readers, roles.notes


def prepare_fully(
    stages: Mapping[str, Stage],
    data: Dataset,
    options: FitOptions,
    problem: Callable[[Prepared], tuple[Model, PyTree]],
) -> Prepared:
    """`prepare`, allowing for rows that are dropped for columns that only a trace reveals."""
    prepared = prepare(stages, data, options)
    if options.get("missing") != "drop" or not any(stage.is_users for stage in stages.values()):
        return prepared
    model, start = problem(prepared)
    layout = read_parameters(start).layout
    read = trace(RowFunction(model, layout, prepared.data)).dtypes
    own = [key for key in read if not isinstance(key, Key)]
    if not any(np.isnan(prepared.data.column(key)).any() for key in own):
        return prepared
    return prepare(stages, data, options, own)
