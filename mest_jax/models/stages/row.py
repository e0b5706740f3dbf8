"""The `row` that a model's function receives, and the data behind it."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError, listing
from mest_jax.models.formulas.columns import Label
from mest_jax.models.formulas.reader import TRACED, Reader
from mest_jax.models.settings import choice
from mest_jax.models.stages.links import INVERSES
from mest_jax.models.stages.plan import Plan, Quantity
from mest_jax.problem.data import Data, Ready
from mest_jax.problem.pytrees import Flat
from mest_jax.types import Function, PerRow, PyTree


@dataclass(frozen=True)
class Key:
    """Names a column that a stage derived, perhaps with some of the data's columns set."""

    stage: str
    field: str
    settings: tuple[tuple[str, Label], ...] = ()

    def __repr__(self) -> str:
        return f"row.{self.field}" + f" of stage {self.stage!r}" * bool(self.stage)


class Reading(NamedTuple):
    """One row as the engine gives it: the caller's own, and a way to read derived columns."""

    own: PyTree
    read: Callable[[Hashable], jax.Array]

    def __repr__(self) -> str:
        return f"{self.own!r}; a model or formula adds the design row.x and the response row.y"


class Joined(Ready):
    """The caller's data, if any, with columns that are derived when they are first read.

    Attributes:
        void: Marks the rows that are no observations, and so leave the fit; or None.
    """

    def __init__(
        self,
        base: Data | None,
        derive: Callable[[Key], np.ndarray],
        n_rows: int,
        keys: list[Key],
        indexes: dict[str, PerRow],
        void: np.ndarray | None = None,
    ) -> None:
        self._base, self._derive, self._keys = base, cache(derive), keys
        self._n_rows, self._indexes, self.void = n_rows, indexes, void

    @property
    def n_rows(self) -> int:
        return self._n_rows

    @property
    def indexes(self) -> dict[str, PerRow]:
        return self._indexes

    @property
    def index(self) -> PerRow:
        """The pandas index of the rows, or None."""
        return next((index for index in self._indexes.values() if index is not None), None)

    def column(self, key: Hashable) -> np.ndarray:
        return self._derive(key) if isinstance(key, Key) else self._own.column(key)

    def describe(self, key: Hashable, where: np.ndarray | None = None) -> str:
        if isinstance(key, Key):
            return repr(key) if key.field else key.stage
        return self._own.describe(key, where)

    def lookup(self, name: str) -> PerRow:
        return self._own.lookup(name)

    def known_keys(self) -> list[Hashable]:
        own = [] if self._base is None else self._base.known_keys()
        return [*(key for key in own if not isinstance(key, Key)), *self._keys]

    def row(self, read: Callable[[Hashable], jax.Array]) -> Reading:
        return Reading(None if self._base is None else self._base.row(read), read)

    def outline(self) -> Flat | list[str]:
        return [] if self._base is None else self._base.outline()

    @property
    def _own(self) -> Data:
        if self._base is None:
            raise InputError("A column is named, but there are no data: mx.fit(model, data=table).")
        return self._base


@dataclass(frozen=True, eq=False)
class Planned:
    """A stage that has seen the data."""

    name: str
    plan: Plan
    readers: Mapping[str, Reader]

    @property
    def fields(self) -> list[str]:
        return list({**self.readers, **self.plan.columns})

    def reads(self, column: str) -> bool:
        return any(reader.reads(column) for reader in self.readers.values())

    def key(self, field: str, settings: Iterable[tuple[str, Label]]) -> Key:
        """A field's column, under those of the `settings` that affect it."""
        reader = self.readers.get(field)
        return Key(self.name, field, tuple(s for s in settings if reader and reader.reads(s[0])))

    def quantity(self, kind: str | Function | None, given: Mapping[str, PyTree]) -> Quantity:
        if unknown := given.keys() - set(self.fields):
            raise InputError(f"predict takes no {listing(unknown)} for this model.")
        offered = self.plan.quantities
        if callable(kind):
            return Quantity(kind, is_users=True)
        if not offered:
            raise InputError(
                "This model has no prediction of its own. Pass a function (params, row)."
            )
        return offered[next(iter(offered)) if kind is None else choice(kind, "kind", offered)]


# Static, so that a row can be handed to the user's own jitted helpers.
@jax.tree_util.register_static
@dataclass(frozen=True, eq=False, repr=False)
class ModelRow:
    """One observation: the design row `row.x`, the response `row.y`, and `row["column"]`.

    It also unpacks as `x, y = row`.
    """

    _reading: Reading
    _stage: Planned
    earlier: "Earlier"
    _settings: tuple[tuple[str, Label], ...] = ()
    _replaced: tuple[tuple[str, PyTree], ...] = ()

    def __getattr__(self, name: str) -> jax.Array:
        if name.startswith("_") or name not in self._stage.fields:
            raise AttributeError(f"The row has no {name!r}; it is {self!r}.")
        if name in (replaced := dict(self._replaced)):
            return replaced[name]
        traced = {k: v for k, v in self._settings if isinstance(v, jax.Array)}
        key = self._stage.key(name, ((k, TRACED if k in traced else v) for k, v in self._settings))
        if own := {k: traced[k] for k, _ in key.settings if k in traced}:
            return self._stage.readers[name].completed(lambda: self._reading.read(key), own)
        return self._reading.read(key)

    def __getitem__(self, key: int | str | list[str]) -> PyTree:
        if isinstance(key, int):
            return getattr(self, "xy"[key])
        settings = dict(self._settings)
        if isinstance(key, str):
            own = self._reading.own
            is_number = key.isdecimal() and key not in own and int(key) in own
            return settings[key] if key in settings else own[int(key) if is_number else key]
        return jnp.array([self[name] for name in key]) if settings else self._reading.own[key]

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.x, self.y))

    def __repr__(self) -> str:
        return f"a row with {listing([f'row.{name}' for name in self._stage.fields])}"

    def at(self, /, **values: Label | jax.Array) -> "ModelRow":
        """This row with other values in the named columns, and so in every term that reads them.

        A value is a constant, as in `row.at(treated=1)`, or is computed, as in
        `row.at(x=row["x"] + 1)`. `jax.grad` can differentiate in it.
        """
        for name, value in values.items():
            if not self._stage.reads(name):
                raise InputError(f"{name!r} cannot be set: the model names no such column.")
            if np.ndim(value):
                raise InputError(
                    f"{name!r} can be set to one value for the row, and not to an array of shape "
                    f"{np.shape(value)}. For several values, use jax.vmap."
                )
            value = value[()] if isinstance(value, np.ndarray) else value
            if value is None or (not isinstance(value, jax.Array) and value != value):
                raise InputError(f"{name!r} cannot be set to a missing value.")
            values[name] = value
        return replace(self, _settings=tuple({**dict(self._settings), **values}.items()))

    def predict(
        self, params: PyTree, kind: str | Function | None = None, **given: PyTree
    ) -> PyTree:
        """The model's prediction for this row. `kind` and `given` are as for a result's."""
        quantity = self._stage.quantity(kind, given)
        row = self.replacing(**{k: self[v] if isinstance(v, str) else v for k, v in given.items()})
        if quantity.traced is not None:
            return quantity.traced(params, row)
        return INVERSES[quantity.inverse].traced(quantity.function(params, row))

    def replacing(self, **fields: PyTree) -> "ModelRow":
        """This row with other values for some of its fields, such as `x`."""
        return replace(self, _replaced=(*self._replaced, *fields.items()))


class Earlier(Mapping[str, PyTree]):
    """The parameters of a stack's earlier stages by name, and their view of the same row."""

    def __init__(
        self, reading: Reading, stages: Mapping[str, Planned], params: Mapping[str, PyTree]
    ) -> None:
        self._reading, self._stages, self._params = reading, stages, params

    def __getitem__(self, name: str) -> PyTree:
        if name not in self._params:
            raise InputError(
                f"{name!r} is not an earlier stage. Those are: {listing(self._params) or 'none'}."
            )
        return self._params[name]

    def __contains__(self, name: object) -> bool:
        return name in self._params

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def row(self, name: str) -> ModelRow:
        """The row as the stage `name` sees it."""
        return row_for(name, self._stages, {**self._params, name: self[name]}, self._reading)

    def predict(self, name: str, kind: str | Function | None = None, /, **values: Label) -> PyTree:
        """The stage's prediction for this row, with the named columns set.

        A name that is no column of the stage's may be a keyword of `predict`, such as `time=`.
        """
        row, stage = self.row(name), self._stages[name]
        keywords = {k for k in {*stage.fields} - {"x", "y"} if not stage.reads(k)}
        given = {key: values.pop(key) for key in keywords & values.keys()}
        return row.at(**values).predict(self[name], kind, **given)


def row_for(
    name: str, stages: Mapping[str, Planned], params: Mapping[str, PyTree], reading: Reading
) -> ModelRow:
    """The row of the stage `name`, which sees the parameters of those before it."""
    before = list(stages)[: list(stages).index(name)]
    earlier = Earlier(reading, stages, {key: params[key] for key in before})
    return ModelRow(reading, stages[name], earlier)


def takes_earlier(function: Callable[..., PyTree]) -> bool:
    """Whether the caller's function requires a third argument, or has one named `earlier`."""
    signature = inspect.signature(function)
    try:
        signature.bind(None, None)
    except TypeError:
        return True
    return list(signature.parameters)[2:3] == ["earlier"]
