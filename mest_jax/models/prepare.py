"""Showing the data to a model's stages.

The rows that the fit will use are found first, by `fit`'s own rules. Categories, knots and starts
come from those rows alone. Derived columns are NaN in the others, so `fit` leaves out the same.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from mest_jax.engine.lapack import serial_if_small
from mest_jax.engine.program import trace
from mest_jax.errors import InputError
from mest_jax.models.inputs import Input
from mest_jax.models.plan import Seen, Stage
from mest_jax.models.reader import Reader
from mest_jax.models.row import Joined, Key, Planned
from mest_jax.models.source import Source, scattered
from mest_jax.problem.function import FLOAT, RowFunction
from mest_jax.problem.model import Model
from mest_jax.problem.parameters import read_parameters
from mest_jax.problem.sample import Sample
from mest_jax.problem.selection import DESIGN, SELECTING, read_sample


@dataclass(frozen=True)
class Prepared:
    """The stages' plans, and the data that their functions read."""

    stages: dict[str, Planned]
    data: Joined
    sample: Sample


def prepare(
    stages: Mapping[str, Stage],
    data: Any,
    options: Mapping[str, Any],
    also_read: Iterable[Hashable] = (),
) -> Prepared:
    """`also_read` names further columns of `data` whose missing values cost their row."""
    source, missing = Source(data), options.get("missing", "raise")
    readers: dict[str, dict[str, Reader]] = {}
    shared: dict[Input, Reader] = {}
    for name, stage in stages.items():
        inputs = dict(stage.inputs)
        if stage.is_users and missing == "pass" and "y" in inputs:
            inputs["y"] = replace(inputs["y"], may_be_missing=True)
        for wanted in inputs.values():
            shared[wanted] = shared.get(wanted) or Reader(wanted, source)
        readers[name] = {field: shared[wanted] for field, wanted in inputs.items()}
    if (n_rows := source.n_rows) is None:
        raise InputError("There are no data. Pass them by keyword: mx.fit(model, data=...).")

    gaps = {label: rows for reader in shared.values() for label, rows in reader.gaps().items()}
    marks = Joined(
        source.data, lambda key: np.where(gaps[key.stage], np.nan, 0.0), n_rows, [], source.indexes
    )
    # Labels are slow to read, and cost a row only if it may be dropped.
    with_clusters = any(stage.reads_clusters for stage in stages.values())
    design = DESIGN if with_clusters or missing == "drop" else SELECTING
    sample, _ = read_sample(
        marks,
        dict.fromkeys([*(Key(label, "") for label in gaps), *also_read], FLOAT),
        missing="raise" if missing == "pass" else missing,
        **{name: options.get(name) for name in design},
    )

    seen: dict[str, Seen] = {}
    planned: dict[str, Planned] = {}
    columns: dict[Key, np.ndarray] = {}
    learnt = cache(lambda reader: reader.learn(sample.positions))
    for name, stage in stages.items():
        values = {field: learnt(reader) for field, reader in readers[name].items()}
        plans = {key: earlier.plan for key, earlier in planned.items()}
        seen[name] = Seen(values, readers[name], sample, dict(seen), plans)
        with serial_if_small(max((own[0].size for own in values.values()), default=0)):
            planned[name] = Planned(name, stage.plan(seen[name]), readers[name])
        columns |= {Key(name, k): v for k, v in {**values, **planned[name].plan.columns}.items()}

    # A column that is not known before the trace costs a second one.
    keys = dict.fromkeys(columns)
    for name, settings in filter(None, (own.plan.counterfactual for own in planned.values())):
        keys |= dict.fromkeys(planned[name].key(f, settings.items()) for f in readers[name])

    def derive(key: Key) -> np.ndarray:
        values = readers[key.stage][key.field].at(dict(key.settings)) if key.settings else None
        return scattered(columns[key] if values is None else values, sample.positions, n_rows)

    return Prepared(planned, Joined(source.data, derive, n_rows, [*keys], source.indexes), sample)


def prepare_fully(
    stages: Mapping[str, Stage],
    data: Any,
    options: Mapping[str, Any],
    problem: Callable[[Prepared], tuple[Model, Any]],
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
