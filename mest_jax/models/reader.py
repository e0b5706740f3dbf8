"""Finding an input in the data, and encoding it alike for the fit and for other rows."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mest_jax.errors import InputError, rows_named
from mest_jax.models import syntax
from mest_jax.models.inputs import DESIGN, ONES, RESPONSE, FromData, Input
from mest_jax.models.source import (
    Column,
    Labels,
    Source,
    copied,
    gaps_in,
    labels_of,
    numbers_of,
    one_per_row,
    same_values,
    scattered,
)
from mest_jax.models.terms import Terms


class Reader:
    """An input that has found its columns in the data, and then learns how to encode them.

    Attributes:
        columns: What it reads, by name. After `learn`, only copies of named columns remain.
        names: Of a matrix's columns, or the levels of labels.
        headers: The column names of a table that was given as a matrix.
    """

    def __init__(self, wanted: Input, source: Source) -> None:
        self.wanted, self.what = replace(wanted, spec=None), wanted.what
        self.names: list[Any] = []
        self.is_ordered = False
        self._terms: Terms | None = None
        self.headers: list[str] = []
        spec = _resolved(wanted.spec, source) if isinstance(wanted.spec, FromData) else wanted.spec
        self.is_constant, self._named = spec is ONES, self._names_in(spec, source)
        self.columns = self._read(source, spec)

    @property
    def column_name(self) -> str | None:
        """The name of the column, if the input is one as it stands."""
        return self._named[0] if self._named and self._terms is None else None

    @property
    def is_array(self) -> bool:
        return self._named is None and not self.is_constant

    @property
    def owners(self) -> dict[str, str]:
        """The term of each column of a formula's matrix."""
        return self._terms.owners if self._terms and self.wanted.form == "matrix" else {}

    def gaps(self) -> dict[str, np.ndarray]:
        """The missing rows of each column that has some and may not."""
        required = {} if self.wanted.may_be_missing else self.columns
        found = {name: gaps_in(c) for name, c in required.items() if name != self.wanted.imputed}
        return {self._describe(name): gaps for name, gaps in found.items() if gaps.any()}

    def learn(self, positions: np.ndarray) -> np.ndarray:
        """The values in the rows that the fit uses. Labels become codes from 0."""
        self._positions = positions
        is_copied = self._named is not None
        self.columns = columns = {
            name: copied(c, positions) if is_copied or len(c) > len(positions) else c
            for name, c in self.columns.items()
        }
        if (name := self.wanted.imputed) is not None and name in columns:
            columns[name] = known = numbers_of(columns[name], f"Column {name!r}")
            columns = {**columns, name: np.where(np.isnan(known), np.nanmean(known), known)}
        self.columns = self.columns if is_copied else {}
        values = self._encoded(columns, positions, is_first=True)
        if self.wanted.form == "labels":
            labels = labels_of(values).without_unused()
            self.names, self.is_ordered = labels.levels, labels.is_ordered
            return labels.codes.astype(float)
        assert isinstance(values, np.ndarray)
        if self.wanted.form == "matrix":
            self.names = self._column_names(values.shape[1])
        return values

    def check_unchanged(self, source: Source) -> None:
        """Refuse data that differ from the fit's in a column that this input was made from."""
        for name in self.columns.keys() & source.names:
            if not same_values(source.column(name)[self._positions], self.columns[name]):
                raise InputError(
                    f"Column {name!r} of data differs from the fit's. Pass the same rows in the "
                    f"same order; to set a column, use row.at({name}=...)."
                )

    def reads(self, name: str) -> bool:
        return name in (self._named or ())

    def at(self, settings: Mapping[str, Any]) -> np.ndarray:
        """The values in the fit's rows, had some columns been set to constants."""
        if self.is_array:
            raise InputError(
                f"{self.what} is an array that the fit did not keep. Pass it by keyword."
            )
        return self._again(self.columns, self._positions, settings)

    def on(self, source: Source, array: Any, settings: Mapping[str, Any]) -> np.ndarray:
        """The values in new data, or from `array` in their place."""
        if array is not None:
            columns = {self.what: source.beside(array, self.what)}
        elif self.is_array and not (self.headers and source.names):
            raise InputError(f"{self.what} was an array, so pass its new values by keyword too.")
        else:
            names = self._named or self.headers
            columns = {name: source.column(name) for name in names if name not in settings}
        positions = np.arange(source.n_rows or 0)
        values = (
            self._again(columns, positions, settings)
            if array is None
            else np.asarray(self._stacked(columns, positions))
        )
        if values.ndim == 2 and values.shape[1] != len(self.names):
            raise InputError(
                f"{self.what} had {len(self.names)} columns in the fit, and now {values.shape[1]}."
            )
        return values

    def _names_in(self, spec: Any, source: Source) -> list[str] | None:
        """The columns that `spec` names, or None if it is an array."""
        if isinstance(spec, list) and spec and all(isinstance(name, str) for name in spec):
            return spec if self.wanted.form == "matrix" else None
        if not isinstance(spec, syntax.Text):
            return None
        if self.wanted.form != "matrix":
            name = spec.text
            if self.wanted.form == "labels" and (wrapped := re.fullmatch(r"C\((\w+)\)", name)):
                name = wrapped[1]
            name = name.strip("`") if re.fullmatch("`[^`]*`", name) else name
            if name in source.names or name.isidentifier():
                self.what = f"{self.what} {name!r}"
                return [name]
            self.what = f"{self.what} {spec.text!r}"
            spec = replace(spec, text=f"0 + I({spec.text})")
        self._terms = Terms(spec, source)
        return self._terms.columns

    def _read(self, source: Source, spec: Any) -> dict[str, Column]:
        if self._named is not None:
            return {name: source.column(name) for name in self._named}
        if self.is_constant:
            return {}
        if self.wanted.form == "matrix":
            headers = getattr(spec, "column_names", getattr(spec, "columns", ()))
            self.headers = [name for name in headers if isinstance(name, str)]
        return {self.what: source.array(spec, self.what)}

    def _again(
        self, columns: Mapping[str, Column], positions: np.ndarray, settings: Mapping[str, Any]
    ) -> np.ndarray:
        zeros = np.zeros(len(positions), np.int64)
        constants = {k: Labels(zeros, [v], False) for k, v in settings.items() if self.reads(k)}
        values = self._encoded({**columns, **constants}, positions, is_first=False)
        return numbers_of(values, self.what)

    def _encoded(
        self, columns: Mapping[str, Column], positions: np.ndarray, is_first: bool
    ) -> Column:
        """NaN in the rows where a column is missing."""
        if self._terms is None:
            return self._stacked({k: columns[k] for k in self._named or columns}, positions)
        encode = self._terms.learn if is_first else self._terms.encode
        absent = np.any([*map(gaps_in, columns.values())], axis=0)
        if absent.any():
            present = np.flatnonzero(~absent)
            columns = {name: column[present] for name, column in columns.items()}
            values = scattered(encode(columns, positions[present]), present, len(positions))
        else:
            values = encode(columns, positions)
        return values if self.wanted.form == "matrix" else one_per_row(values, self.what)

    def _stacked(self, columns: Mapping[str, Column], positions: np.ndarray) -> Column:
        """Columns or an array as they stand."""
        if self.is_constant:
            return np.ones((len(positions), 1))
        if self.wanted.form == "labels":
            return one_per_row(next(iter(columns.values())), self.what)
        parts = [numbers_of(column, self._describe(name)) for name, column in columns.items()]
        values = parts[0] if len(parts) == 1 else np.column_stack(parts)
        if values.ndim > 2:
            raise InputError(f"{self.what} has the shape {values.shape}, with too many axes.")
        if not np.isfinite(values.sum()) and (infinite := np.isinf(values)).any():
            at_fault = positions[infinite.reshape(len(values), -1).any(1)]
            raise InputError(f"{self.what} is infinite in {rows_named(at_fault)}.")
        if self.wanted.form == "matrix":
            return values[:, None] if values.ndim == 1 else values
        return one_per_row(values, self.what)

    def _column_names(self, width: int) -> list[str]:
        if not width:
            raise InputError(f"{self.what} has no columns.")
        if self._terms is not None:
            return self._terms.names
        given = ["Intercept"] if self.is_constant else self._named or self.headers
        return given if len(given) == width else [f"x{j}" for j in range(width)]

    def _describe(self, name: str) -> str:
        return name if name == self.what else f"Column {name!r}"


def _resolved(spec: FromData, source: Source) -> Any:
    data = source.given
    if spec is ONES:
        return spec
    if isinstance(data, tuple | list) and len(data) == spec.count and np.ndim(data[0]):
        return data[spec.place]
    if data is not None and not source.names and not isinstance(data, tuple):
        if spec.count == 1 or (spec is RESPONSE and np.ndim(data) == 1):
            return data
        if spec is DESIGN and np.ndim(data) == 1:
            return ONES
    raise InputError(
        'Give the model a formula or column names, as in mx.models.linear("y ~ x"), or pass '
        f"data={'(X, y)' if spec in (DESIGN, RESPONSE) else 'its array or arrays'}."
    )
