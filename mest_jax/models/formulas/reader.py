"""Finding an input in the data, and encoding it alike for the fit and for other rows."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError, rows_named
from mest_jax.models.formulas import syntax
from mest_jax.models.formulas.columns import (
    Column,
    Label,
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
from mest_jax.models.formulas.expression import Expression
from mest_jax.models.formulas.inputs import DESIGN, ONES, RESPONSE, FromData, Input, Spec
from mest_jax.models.formulas.terms import Terms
from mest_jax.types import PerRow

# Stands among settings for a value that is computed in each row. `at` and `on` then give only what
# does not depend on it, and `completed` does the rest under the trace.
TRACED = object()


class Reader:
    """An input that has found its columns in the data, and then learns how to encode them.

    Args:
        taken: The columns that "." leaves out.

    Attributes:
        columns: What it reads, by name. After `learn`, only copies of named columns remain.
        names: Of a matrix's columns, or the levels of labels.
        headers: The column names of a table that was given as a matrix.
    """

    def __init__(self, wanted: Input, source: Source, taken: Collection[str] = ()) -> None:
        self.wanted = replace(wanted, spec=None, keeps=None, apart_from=None)
        self.what = wanted.what
        self.names: list[Label] = []
        self.is_ordered = False
        self._terms: Terms | None = None
        self._expression: Expression | None = None
        self.headers: list[str] = []
        spec = _resolved(wanted.spec, source) if isinstance(wanted.spec, FromData) else wanted.spec
        self.is_constant, self._named = spec is ONES, self._names_in(spec, source, taken)
        self.columns = self._read(source, spec)

    @property
    def column_name(self) -> str | None:
        """The name of the column, if the input is one as it stands."""
        return self._named[0] if self._named and self._encoder is None else None

    @property
    def is_array(self) -> bool:
        return self._named is None and not self.is_constant

    @property
    def owners(self) -> dict[str, str]:
        """The term of each column of a formula's matrix."""
        return self._terms.owners if self._terms else {}

    @property
    def baselines(self) -> list[str]:
        """The levels with which others may be compared."""
        if self.wanted.form == "labels":
            return [f"{self.what} = {level}" for level in self.names[:1]]
        return self._terms.baselines if self._terms else []

    @property
    def _encoder(self) -> Terms | Expression | None:
        return self._terms or self._expression

    def gaps(self) -> dict[str, np.ndarray]:
        """The missing rows of each column that has some and may not."""
        required = {} if self.wanted.may_be_missing else self.columns
        found = {name: gaps_in(c) for name, c in required.items() if name != self.wanted.imputed}
        return {self._describe(name): gaps for name, gaps in found.items() if gaps.any()}

    def preview(self, n_rows: int) -> np.ndarray:
        """Before `learn`, the numbers in all rows, unchecked. NaN where there are none."""
        if self._expression is None:
            column = one_per_row(next(iter(self.columns.values())), self.what)
            return numbers_of(column, self.what)
        columns, present = _complete(self.columns, n_rows)
        try:
            values = copy.copy(self._expression).learn(columns, len(present), None)
        except InputError:
            return np.full(n_rows, np.nan)  # Only the rows that the fit uses need have a value.
        return scattered(self._one_number(values), present, n_rows)

    def learn(self, positions: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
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
        values = self._learnt(columns, positions, counts)
        if self.wanted.form == "labels":
            labels = labels_of(values).without_unused()
            self.names, self.is_ordered = labels.levels, labels.is_ordered
            return labels.codes.astype(float)
        assert isinstance(values, np.ndarray)
        self._check_finite(values, positions)
        if self.wanted.form == "matrix":
            self.names = self._column_names(values.shape[1])
        return values

    def without_rows(self) -> "Reader":
        """What it has learnt, which is enough to encode other rows."""
        twin = copy.copy(self)
        twin.columns, twin._positions = {}, np.zeros(0, np.int64)
        return twin

    def check_unchanged(self, source: Source) -> None:
        """Refuse data that differ from the fit's in a column that this input was made from."""
        for name in self.columns.keys() & source.names:
            if not same_values(source.column(name)[self._positions], self.columns[name]):
                raise InputError(
                    f"Column {name!r} of data differs from the fit's. Pass the same rows in the "
                    "same order; to set a column, use row.at."
                )

    def reads(self, name: str) -> bool:
        return name in (self._named or ())

    def not_reading(self, name: str) -> np.ndarray:
        """The places of a matrix's columns that do not depend on the column `name`."""
        reads = self._terms.reads if self._terms else [[own] for own in self.names]
        return np.flatnonzero([name not in own for own in reads])

    def at(self, settings: Mapping[str, Label]) -> np.ndarray:
        """The values in the fit's rows, had some columns been set."""
        assert not self.is_array
        return self._again(self.columns, self._positions, settings, settings)

    def on(self, source: Source, array: PerRow, settings: Mapping[str, Label]) -> np.ndarray:
        """The values in new data, or from `array` in their place."""
        if array is not None:
            check_not_set(self.what, settings)
            columns = {self.what: source.beside(array, self.what)}
        else:
            names = self._named or self.headers
            columns = {name: source.column(name) for name in names if name not in settings}
        positions = np.arange(source.n_rows or 0)
        if array is None and not self.is_array:
            return self._again(columns, positions, settings, self._named or ())
        values = self._as_numbers(self._stacked(columns, len(positions)), positions)
        if values.ndim == 2 and values.shape[1] != len(self.names):
            raise InputError(
                f"{self.what} had {len(self.names)} columns in the fit, and now {values.shape[1]}."
            )
        return values

    def completed(
        self, parts: Callable[[], jax.Array], values: Mapping[str, jax.Array]
    ) -> jax.Array:
        """One row's value, from those of the `TRACED` columns and the `parts` that need none."""
        parts, end = cache(parts), 0

        def take(shape: tuple[int, ...]) -> jax.Array:
            nonlocal end
            start, end = end, end + math.prod(shape)
            return parts()[start:end].reshape(shape)

        if self.wanted.form == "labels":
            raise InputError(f"{self.what} holds labels, so it can be set only to a constant.")
        if self._encoder is not None:
            return self._encoder.completed(take, values)
        own = [values[name] if name in values else take(()) for name in self._named or ()]
        return jnp.array(own if self.wanted.form == "matrix" else own[0], float)

    def _names_in(self, spec: Spec, source: Source, taken: Collection[str]) -> list[str] | None:
        """The columns that `spec` names, or None if it is an array."""
        if isinstance(spec, list) and spec and all(isinstance(name, str) for name in spec):
            return spec if self.wanted.form == "matrix" else None
        if not isinstance(spec, syntax.Text):
            return None
        if self.wanted.form == "matrix":
            self._terms = Terms(spec, source, taken)
            return self._terms.columns
        expression = Expression.of_argument(spec, source)
        self.what = f"{self.what} {expression.name or spec.text!r}"
        self._expression = expression if expression.name is None else None
        return expression.columns

    def _read(self, source: Source, spec: Spec) -> dict[str, Column]:
        if self._named is not None:
            return {name: source.column(name) for name in self._named}
        if self.is_constant:
            return {}
        if self.wanted.form == "matrix":
            headers = getattr(spec, "column_names", getattr(spec, "columns", ()))
            self.headers = [name for name in headers if isinstance(name, str)]
        return {self.what: source.array(spec, self.what)}

    def _learnt(
        self, columns: Mapping[str, Column], positions: np.ndarray, counts: np.ndarray | None
    ) -> Column:
        if self._encoder is None:
            return self._stacked({k: columns[k] for k in self._named or columns}, len(positions))
        columns, present = _complete(columns, len(positions))
        if not len(present):
            raise InputError(f"{self.what} is missing in every row.")
        counts = None if counts is None else counts[present]
        if self._terms is not None:
            return self._terms.learn(columns, positions, counts)
        assert self._expression is not None
        values = self._expression.learn(columns, len(present), counts)
        return self._of_expression(values, present, positions)

    def _again(
        self,
        columns: Mapping[str, Column],
        positions: np.ndarray,
        settings: Mapping[str, Label],
        changed: Collection[str],
    ) -> np.ndarray:
        """NaN in the rows where a column is missing. Only the `changed` are not the fit's own."""
        n_rows, zeros = len(positions), np.zeros(len(positions), np.int64)
        traced = [name for name, value in settings.items() if value is TRACED]
        columns = {
            name: Labels(zeros, [settings[name]], False) if name in settings else columns[name]
            for name in self._named or ()
            if name not in traced
        }
        if self._encoder is None:
            return self._as_numbers(self._stacked(columns, n_rows), positions)
        columns, present = _complete(columns, n_rows)
        if traced:
            parts = self._encoder.parts(columns, len(present), changed, traced)
            return scattered(np.column_stack(parts).astype(float), present, n_rows)
        if self._terms is not None:
            matrix = self._terms.encode(columns, positions[present], changed)
            return scattered(matrix, present, n_rows)
        assert self._expression is not None
        values = self._expression.encode(columns, len(present), changed)
        return self._as_numbers(self._of_expression(values, present, positions), positions)

    def _of_expression(
        self, values: np.ndarray, present: np.ndarray, positions: np.ndarray
    ) -> Column:
        assert self._expression is not None
        if self.wanted.form == "labels" and (own := self._expression.levels) is not None:
            codes = np.full(len(positions), -1)
            codes[present] = values
            return Labels(codes, own.levels, own.is_ordered)
        values = self._one_number(values)
        if (undefined := np.isnan(values)).any():
            at_fault = rows_named(positions[present[undefined]])
            raise InputError(f"{self.what} is NaN in {at_fault}, where no value is missing.")
        return scattered(values, present, len(positions))

    def _one_number(self, values: np.ndarray) -> np.ndarray:
        own = self._expression and self._expression.levels
        if own and own.levels != [0, 1]:
            raise InputError(f"{self.what} must give numbers, and gives categories.")
        return numbers_of(one_per_row(values, self.what), self.what).astype(float, copy=False)

    def _stacked(self, columns: Mapping[str, Column], n_rows: int) -> Column:
        """Columns or an array as they stand."""
        if self.is_constant:
            return np.ones((n_rows, 1))
        if self.wanted.form == "labels":
            return one_per_row(next(iter(columns.values())), self.what)
        parts = [numbers_of(column, self._describe(name)) for name, column in columns.items()]
        values = parts[0] if len(parts) == 1 else np.column_stack(parts)
        if values.ndim > 2:
            raise InputError(f"{self.what} has the shape {values.shape}, with too many axes.")
        if self.wanted.form == "matrix":
            return values[:, None] if values.ndim == 1 else values
        return one_per_row(values, self.what)

    def _as_numbers(self, values: Column, positions: np.ndarray) -> np.ndarray:
        """Values after the fit. A time or an offset may then be infinite."""
        if self.wanted.form == "labels":
            labels = labels_of(values)
            codes, _ = labels.codes_among(self.names)
            return np.where((codes < 0) | (labels.codes < 0), np.nan, codes)
        assert isinstance(values, np.ndarray)
        if self.wanted.form == "matrix":
            self._check_finite(values, positions)
        return values

    def _check_finite(self, values: np.ndarray, positions: np.ndarray) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            if self._terms is not None or np.isfinite(values.sum()):
                return
        if (infinite := np.isinf(values).reshape(len(values), -1).any(1)).any():
            raise InputError(f"{self.what} is infinite in {rows_named(positions[infinite])}.")

    def _column_names(self, width: int) -> list[str]:
        if not width:
            raise InputError(f"{self.what} has no columns.")
        if self._terms is not None:
            return self._terms.names
        given = ["Intercept"] if self.is_constant else self._named or self.headers
        return given if len(given) == width else [f"x{j}" for j in range(width)]

    def _describe(self, name: str) -> str:
        return name if name == self.what else f"Column {name!r}"


def check_not_set(what: str, settings: Mapping[str, Label]) -> None:
    if settings:
        raise InputError(
            f"{what} is given by keyword, so row.at cannot set {next(iter(settings))!r} in it."
        )


def _complete(columns: Mapping[str, Column], n_rows: int) -> tuple[dict[str, Column], np.ndarray]:
    """The rows in which no column is missing, and their places."""
    absent = np.any([*map(gaps_in, columns.values())], axis=0)
    if not absent.any():
        return dict(columns), np.arange(n_rows)
    present = np.flatnonzero(~absent)
    return {name: column[present] for name, column in columns.items()}, present


def _resolved(spec: FromData, source: Source) -> Spec:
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
