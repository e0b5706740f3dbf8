"""Design matrices from a formula's terms. formulaic expands the operators between the factors."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache

import jax
import numpy as np

from mest_jax.errors import InputError, listing, optional, rows_named
from mest_jax.models.formulas import syntax
from mest_jax.models.formulas.columns import Column, Label, Labels, Source
from mest_jax.models.formulas.expression import Expression, Take
from mest_jax.models.formulas.functions import is_numeral
from mest_jax.models.formulas.products import Products, Term
from mest_jax.models.formulas.transforms import Counts
from mest_jax.problem.parameters import MAX_PARAMETERS

_FEW_LEVELS = 10


class Terms:
    """The right side of a formula.

    Args:
        taken: The columns that "." leaves out.

    Attributes:
        columns: The names of the columns that it reads.
        removed: Those that it names but does not read, as in `. - id`.
        names, owners, reads: After `learn`, those of `Products`.
    """

    def __init__(self, text: syntax.Text, source: Source, taken: Collection[str] = ()) -> None:
        self.has_dot = False
        factors: dict[str, Expression] = {}
        places: dict[str, int] = {}

        def symbol(factor: Expression) -> str:
            factors.setdefault(name := f"f{places.setdefault(factor.key, len(places))}", factor)
            return name

        def written(factor: str) -> str:
            if factor == ".":
                self.has_dot = True
                return factor
            is_attribute = factor not in source.names and factor.partition(".")[0] in source.names
            if re.fullmatch(syntax.WORD, factor) and not is_attribute:
                return symbol(Expression.of_column(factor))
            inner = factor[1:-1].strip() if factor[0] + factor[-1] == "{}" else factor
            return symbol(Expression.of(replace(text, text=inner), source))

        operators = syntax.skeleton(text.text, written)
        named = [name for factor in factors.values() for name in factor.columns]
        if self.has_dot:
            for name in {*named} - {*source.names}:
                source.column(name)  # A misspelt `- name` would leave its column in.
        others = [name for name in source.names if name not in taken] if self.has_dot else []
        dot = tuple(symbol(Expression.of_column(name)) for name in others)
        self._terms = [
            Term([factors[name] for name in names], scale)
            for names, scale in _expanded(operators, dot, text.text)
        ]
        self._factors = list(dict.fromkeys(f for term in self._terms for f in term.factors))
        self.columns = list(dict.fromkeys(name for f in self._factors for name in f.columns))
        self.removed = [name for name in named if name not in self.columns]

    def learn(
        self, columns: Mapping[str, Column], positions: np.ndarray, counts: Counts
    ) -> np.ndarray:
        """The matrix of the rows that the fit uses, which stand at `positions` in the data."""
        values = {f: f.learn(columns, len(positions), counts) for f in self._factors}
        for factor in self._factors:
            if factor.name is not None and factor.levels is not None:
                _check_is_categorical(factor.name, columns[factor.name], factor.levels.levels)
        self._products = Products(self._terms)
        self.names, self.owners = self._products.names, self._products.owners
        self.reads = self._products.reads
        return self._matrix(values, positions)

    @property
    def baselines(self) -> list[str]:
        """After `learn`, the first level of each categorical factor."""
        return [f"{f.label} = {f.levels.levels[0]}" for f in self._factors if f.levels is not None]

    def encode(
        self, columns: Mapping[str, Column], positions: np.ndarray, changed: Collection[str]
    ) -> np.ndarray:
        """The same columns for other rows. All but the `changed` columns are the fit's own."""
        values = {f: f.encode(columns, len(positions), changed) for f in self._factors}
        return self._matrix(values, positions)

    def parts(
        self,
        columns: Mapping[str, Column],
        n_rows: int,
        changed: Collection[str],
        traced: Collection[str],
    ) -> list[np.ndarray]:
        """As `Expression.parts`."""
        each = (f.parts(columns, n_rows, changed, traced) for f in self._factors)
        return [part for own in each for part in own]

    def completed(self, take: Take, values: Mapping[str, jax.Array]) -> jax.Array:
        """As `Expression.completed`."""
        return self._products.traced({f: f.completed(take, values) for f in self._factors})

    def _matrix(self, values: Mapping[Expression, np.ndarray], positions: np.ndarray) -> np.ndarray:
        matrix = self._products.encode(values, len(positions))
        with np.errstate(invalid="ignore", over="ignore"):
            is_finite = np.isfinite(matrix.sum()) or (finite := np.isfinite(matrix)).all()
        if not is_finite:
            names = listing([self.names[j] for j in np.flatnonzero(~finite.all(0))], 3)
            raise InputError(
                f"The term {names} is NaN or infinite in {rows_named(positions[~finite.all(1)])}, "
                "where no value is missing."
            )
        return matrix


@lru_cache(256)
def _expanded(operators: str, dot: tuple[str, ...], text: str) -> list[tuple[list[str], float]]:
    """The symbols that each term multiplies, and the product of its numbers."""
    formulaic = optional("formulaic", "formula")
    try:
        context = {"__formulaic_variables_available__": list(dot)}
        formula = formulaic.Formula.from_spec(operators, context=context)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        reason = re.sub(r"\x1b\[[\d;]*m|[⧛⧚]", "", str(error).partition("\n")[0])
        reason = re.sub(r"`f\d+`", "a term", reason)
        raise InputError(f"The terms {text!r} cannot be read. {reason}") from error
    terms = [[factor.expr for factor in term.factors] for term in formula]
    return [
        ([x for x in own if x[0] == "f"], float(np.prod([float(x) for x in own if x[0] != "f"])))
        for own in terms
    ]


def _check_is_categorical(name: str, column: Column, levels: list[Label]) -> None:
    spelled = syntax.quoted(name)
    if isinstance(column, Labels) and column.are_dates:
        raise InputError(
            f"Column {name!r} holds dates or durations. Write C({spelled}) for a level for each, "
            f"or as.numeric({spelled}) for a slope in days."
        )
    if len(levels) > MAX_PARAMETERS:
        raise InputError(f"Column {name!r} has {len(levels):,} labels, too many for a term.")
    numerals = sum(isinstance(level, str) and is_numeral(level) for level in levels)
    if numerals > max(_FEW_LEVELS, len(levels) / 2):
        raise InputError(
            f"Column {name!r} holds numbers as text, so each of its {len(levels):,} values would "
            f"get a coefficient. Convert it to numbers, or write C({spelled}) if that is meant."
        )
