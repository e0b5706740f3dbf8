"""A model's rows as the parametric bootstrap's sampler reads and changes them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mest_jax.errors import InputError
from mest_jax.models.stages.row import Key, ModelRow, Planned, Reading, row_for
from mest_jax.problem.data import Reader, StoredColumns
from mest_jax.problem.pytrees import Flat


@dataclass(frozen=True)
class Simulable(StoredColumns):
    """The columns in `read`, with the names under which a sampler returns them as `keys`."""

    read: StoredColumns = None  # type: ignore[assignment]
    stages: Mapping[str, Planned] = field(default_factory=dict)

    @classmethod
    def of(cls, read: StoredColumns, stages: Mapping[str, Planned]) -> "Simulable":
        names = [_name(key, read, stages) for key in read.keys]
        parts = (part for name in names for part in (name if isinstance(name, tuple) else [name]))
        return cls(
            [part for part in parts if isinstance(part, str)], names, (), 0, {}, read, stages
        )

    def column(self, key: Hashable) -> np.ndarray:
        return replace(self.read, columns=self.columns).column(key)

    def row(self, read: Reader) -> ModelRow:
        if "" not in self.stages:
            raise InputError(
                "The parametric bootstrap is not available for a stack with a formula or a "
                "ready-made model. Use another scheme."
            )
        return row_for("", self.stages, {}, Reading(self.read.row(read), read))


def _name(key: Hashable, read: StoredColumns, stages: Mapping[str, Planned]) -> Hashable:
    if not isinstance(key, Key):
        return read.form.names[key] if isinstance(read.form, Flat) else key  # type: ignore[call-overload]
    reader = stages[key.stage].readers.get(key.field)
    if reader is None or key.settings or reader.wanted.form == "matrix":
        return key
    # Labels are held as codes, which a value of the column itself would be mistaken for.
    return "position" if reader.wanted.form == "labels" else reader.column_name or key.field
