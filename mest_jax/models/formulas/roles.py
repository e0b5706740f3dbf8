"""What "." stands for in a formula: the columns that have no other role in the fit."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import numpy as np

from mest_jax.errors import InputError, listing
from mest_jax.models.formulas import syntax
from mest_jax.models.formulas.columns import Column, Labels, Source, read_column, same_values
from mest_jax.models.formulas.expression import Expression
from mest_jax.models.formulas.inputs import Input
from mest_jax.models.formulas.terms import Terms
from mest_jax.problem.read_design import DESIGN
from mest_jax.problem.survey import Domain
from mest_jax.types import Dataset, PerRow

# In fewer rows, two columns could have the same order by chance.
_FEWEST_ROWS = 12
_IN_PROPORTION = 1e-12  # The relative rounding allowed in a multiple of a column.

# Whether some values were made from a column.
_IsFrom: TypeAlias = Callable[[np.ndarray, np.ndarray], bool]


class Roles:
    """The responses and other per-row arguments of all stages, and the fit's sampling design.

    Attributes:
        notes: For the summary, on the columns that `taken` has kept out.
    """

    def __init__(
        self, inputs: Iterable[Input], source: Source, options: Mapping[str, object]
    ) -> None:
        self._source, self.notes = source, list[str]()
        self._specs = [wanted.spec for wanted in inputs if wanted.form != "matrix"]
        self._design = [options.get(name) for name in DESIGN]

    def taken(self, wanted: Input, response: Input | None) -> list[str]:
        """The columns that "." leaves out of a design, in the stage of this `response`."""
        if wanted.form != "matrix" or not isinstance(wanted.spec, syntax.Text):
            return []
        if "." not in wanted.spec.text or not (own := self._written(wanted.spec)).has_dot:
            return []
        taken = {name for spec in self._specs for name in self._columns_of(spec)}
        # Weights that fall with a column, as in weighted least squares, leave it a covariate.
        taken |= {name for spec in self._design for name in self._columns_of(spec, _is_multiple)}
        taken -= {*self._columns_of(wanted.keeps)}
        rival = wanted.apart_from
        rivals = self._written(rival).columns if isinstance(rival, syntax.Text) else rival
        # To subtract some of them, as in `y ~ . - z | z + w`, is to say that the rest are shared.
        if not (named := {*self._columns_of(rivals)}) & {*own.removed}:
            taken |= named
        expected = {*own.columns, *own.removed, *self._columns_of(response and response.spec)}
        if others := [name for name in self._source.names if name in taken - expected]:
            self.notes.append(
                f"In {wanted.spec.text!r}, the dot leaves out what has another role: "
                f"{listing(others)}. To include such a column, name it as well."
            )
        return [*taken]

    def _written(self, terms: syntax.Text) -> Terms:
        return Terms(terms, self._source, self._source.names)

    def _columns_of(self, spec: Dataset, is_from: _IsFrom | None = None) -> Iterator[str]:
        """Those that `spec` names, or whose values it holds, as `offset=np.log(table.t)` does."""
        holding = partial(self._holding, is_from or _is_monotone)
        spec = spec.subset if isinstance(spec, Domain) else spec
        if isinstance(spec, syntax.Text):
            yield from Expression.of_argument(spec, self._source).columns
        elif isinstance(spec, str):
            yield spec
        elif isinstance(spec, list | tuple) and len(spec) != self._source.n_rows:
            yield from (name for part in spec for name in self._columns_of(part, is_from))
        elif hasattr(spec, "columns"):
            names = getattr(spec, "column_names", spec.columns)
            yield from (name for key in names for name in holding(spec[key]))
        elif hasattr(spec, "__len__") and len(np.shape(spec)) == 2:
            yield from (name for part in np.transpose(spec) for name in holding(part))
        elif hasattr(spec, "__len__"):
            yield from holding(spec)

    def _holding(self, is_from: _IsFrom, values: PerRow) -> Iterator[str]:
        try:
            given = read_column(values, "An argument")
        except InputError:
            return  # Whatever reads it says so, under its own name.
        for name in self._source.names:
            with suppress(InputError):
                if _are_alike(given, self._source.column(name), is_from):
                    yield name


def _are_alike(first: Column, second: Column, is_from: _IsFrom) -> bool:
    """Constants are alike by chance, as weights of 1 and a column of ones are."""
    if same_values(first[:100], second[:100]) and same_values(first, second):
        return bool(np.ptp(first.codes if isinstance(first, Labels) else first) != 0)
    if isinstance(first, Labels) or isinstance(second, Labels):
        return False
    if first.shape != second.shape or first.ndim != 1:
        return False
    known = np.isfinite(first + second)
    first, second = first[known], second[known]
    return len(first) >= _FEWEST_ROWS and np.ptp(first) != 0 and bool(is_from(first, second))


def _is_multiple(values: np.ndarray, column: np.ndarray) -> bool:
    j = np.argmax(np.abs(column))
    is_alike = np.allclose(values * column[j], column * values[j], _IN_PROPORTION, 0)
    return bool(is_alike and values[j])


def _is_monotone(values: np.ndarray, column: np.ndarray) -> bool:
    """Whether they rise or fall strictly with it. Two that follow the rows' order do so anyway."""
    for rows in (slice(100), slice(None)):
        order = np.argsort(column[rows], kind="stable")
        steps, moves = (np.sign(np.diff(x[rows][order])) for x in (values, column))
        if not ((steps == moves).all() or (steps == -moves).all()):
            return False
    return len(set(np.sign(np.diff(column))) - {0}) > 1
