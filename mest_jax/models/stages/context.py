"""What a model's result remembers of its stages, to read other rows and to find terms."""

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

import cloudpickle
import jax
import numpy as np

from mest_jax.errors import NEEDS_ROWS, InputError, listing
from mest_jax.models.formulas import syntax
from mest_jax.models.formulas.columns import Source, numbers_of
from mest_jax.models.formulas.reader import Reader
from mest_jax.models.settings import choice
from mest_jax.models.stages.plan import Plan
from mest_jax.models.stages.prepare import Prepared
from mest_jax.models.stages.row import Joined, Key, ModelRow, Planned, Reading, row_for
from mest_jax.problem.data import RowLabels
from mest_jax.problem.model import Model
from mest_jax.problem.sample import Sample
from mest_jax.types import PerRow, PyTree


@dataclass(frozen=True)
class Context:
    """The stages behind a result. A model of one stage names it "".

    Attributes:
        stages: Empty if they were left behind, as they are by `save`.
        owners: The term of each column of the designs.
        sample, index: The rows used and their labels; None once the rows are left behind.
    """

    stages: Mapping[str, Planned]
    main: str | None
    owners: Mapping[str, str]
    notes: tuple[str, ...]
    sample: Sample | None = None
    index: RowLabels = None

    @classmethod
    def of(cls, prepared: Prepared, main: str | None) -> "Context":
        """`index` labels the rows used: by their pandas index, or else by their positions."""
        sample, index = prepared.sample, prepared.data.index
        index = sample.positions if index is None else index[sample.positions]
        readers = (own for stage in prepared.stages.values() for own in stage.readers.values())
        owners = {column: term for reader in readers for column, term in reader.owners.items()}
        return cls(prepared.stages, main, owners, prepared.notes, sample, index)

    def __reduce__(self) -> tuple[object, ...]:
        """Without the rows. A model's predictions are closures, which plain pickle refuses."""
        stages = {name: _without_rows(stage) for name, stage in self.stages.items()}
        n_rows = np.inf if self.sample is None else self.sample.n_rows
        try:
            _Screen(n_rows).dump(stages)
        except (pickle.PicklingError, TypeError):  # The user's function holds a lock, or data.
            stages = {}
        code = cloudpickle.dumps(stages)
        return _unpickled, (code, self.main, self.owners, self.notes)

    def concluded(self, params: PyTree) -> "Context":
        """With the plans' notes written, and without the arrays that only the fit needed."""
        params, notes, stages = self.by_stage(params), list(self.notes), {}
        for name, stage in self.stages.items():
            plan = stage.plan
            notes += plan.notes(params[name], params) if plan.notes else []
            emptied = dict.fromkeys(plan.columns, np.empty(0))
            stages[name] = replace(stage, plan=replace(plan, columns=emptied, notes=None))
        return replace(self, stages=stages, notes=tuple(dict.fromkeys(notes)))

    def by_stage(self, params: PyTree) -> PyTree:
        return {"": params} if "" in self.stages else params

    def row(self, name: str, params: PyTree, reading: Reading) -> ModelRow:
        return row_for(name, self.stages, self.by_stage(params), reading)

    def predicting(self, stage: str | None) -> Planned:
        if not self.stages:
            raise InputError(
                "Predictions need the model's code. A saved file holds none; a pickle does, unless "
                "your own function cannot be pickled, or refers to a table or a column of data."
            )
        able = [name for name, own in self.stages.items() if own.plan.quantities]
        if stage is None and self.main is None and len(able) != 1:
            raise InputError(f"Pass stage=, one of {listing(able or self.stages)}.")
        if stage is None:
            return self.stages[able[0] if self.main is None else self.main]
        return self.stages[choice(stage, "stage", self.stages)]

    def columns_of(self, given: PyTree, names: list[str]) -> PyTree:
        """A name or a list of names with each term replaced by its columns; else `given`."""
        wanted = [given] if isinstance(given, str) else given
        if not isinstance(wanted, list | tuple) or not all(isinstance(x, str) for x in wanted):
            return given
        terms = {name: _prefix_and_term(name, self.owners) for name in names}

        def columns(term: str) -> list[str]:
            own = syntax.factors(term)
            exact = [n for n in names if syntax.factors("".join(terms[n])) == own]
            # A multinomial has the term once for each label.
            shared = [n for n in names if terms[n][0][-1:] == ":" and terms[n][1] == term]
            return exact or (shared if self.main == "" else []) or [term]

        return [name for x in wanted for name in ([x] if x in terms else columns(x))]

    def new_rows(self, chosen: Planned, source: Source, given: Mapping[str, PerRow]) -> Joined:
        """Other rows, encoded as the fit's were. `given` replaces fields of the stage `chosen`."""

        def derive(key: Key) -> np.ndarray:
            array = given.get(key.field) if key.stage == chosen.name else None
            if array is not None and key.field not in chosen.readers:
                return numbers_of(source.beside(array, key.field), key.field)
            reader = self.reader(key)
            is_by_name = source.names and reader.headers
            if array is None and reader.is_array and not is_by_name:
                if key.field != "x":
                    raise InputError(
                        f"{reader.what} was an array, so pass predict {key.field}= too."
                    )
                array = source.given
            return reader.on(source, array, dict(key.settings))

        return Joined(source.data, derive, source.n_rows or 0, [], source.indexes)

    def reader(self, key: Key) -> Reader:
        readers = self.stages[key.stage].readers
        if key.field not in readers:
            raise InputError(f"This prediction needs {key.field}=.")
        return readers[key.field]


class _Screen(cloudpickle.Pickler):  # type: ignore[misc]
    """Fails on data that a user's function would carry along in its globals or its closure."""

    def __init__(self, n_rows: float, is_in_users_code: bool = False) -> None:
        super().__init__(io.BytesIO())
        self._n_rows, self._is_in_users_code = n_rows, is_in_users_code

    def persistent_id(self, item: object) -> str | None:
        from narwhals.dependencies import is_into_dataframe, is_into_series

        if self._is_in_users_code:
            size = item.size if isinstance(item, np.ndarray | jax.Array) else 0
            is_long = (len(item) if isinstance(item, list) else size) >= self._n_rows
            if is_long or is_into_dataframe(item) or is_into_series(item):
                raise pickle.PicklingError
        elif callable(item) and not str(getattr(item, "__module__", "")).startswith("mest_jax"):
            _Screen(self._n_rows, True).dump(item)
            return "screened"
        return None


def _needs_rows(*_: object) -> NoReturn:
    raise InputError(NEEDS_ROWS)


def _without_rows(stage: Planned) -> Planned:
    model = Model(_needs_rows, stage.plan.model.kind)
    plan = Plan(model, None, "", quantities=stage.plan.quantities, columns=stage.plan.columns)
    readers = {field: own.without_rows() for field, own in stage.readers.items() if field != "y"}
    return Planned(stage.name, plan, readers)


def _unpickled(
    code: bytes, main: str | None, owners: Mapping[str, str], notes: tuple[str, ...]
) -> Context:
    return Context(cloudpickle.loads(code), main, owners, notes)


def _prefix_and_term(name: str, owners: Mapping[str, str]) -> tuple[str, str]:
    """("zero:", "g") for "zero:g[T.b]", given the term of each column of the designs."""
    for start in (0, *(k + 1 for k, char in enumerate(name) if char in ":.")):
        if name[start:] in owners:
            return name[:start], owners[name[start:]]
    return "", name
