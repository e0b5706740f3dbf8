"""Design matrices from a formula's terms, by formulaic."""

import copy
import math
import warnings
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mest_jax.errors import InputError, listing, optional, rows_named
from mest_jax.models import syntax
from mest_jax.models.products import Products
from mest_jax.models.source import Column, Labels, Source, labels_of, numbers_of
from mest_jax.problem.columns import LARGEST_EXACT
from mest_jax.problem.parameters import MAX_PARAMETERS

_WITNESSES = 1000
_FEW_LEVELS = 10
_CACHED = 256

_tabulated: dict[Any, Products] = {}


class Terms:
    """The right side of a formula. `learn` fixes its categories, centres and knots for good.

    Attributes:
        columns: The names of the columns that it reads.
        owners: After `learn`, the term that each column of the matrix belongs to.
    """

    def __init__(self, text: syntax.Text, source: Source) -> None:
        available = source.names
        transforms = optional("formulaic.transforms", "formula").TRANSFORMS
        self._text = text.text
        others = tuple(name for name in available if name not in _response_columns(text.response))
        self._others = others if "." in text.text else ()
        self._formula, self._plain, nested = _parse(text.text, self._others)
        own = {
            name: copy.copy(value) if isinstance(value, list | dict | np.ndarray) else value
            for name, value in text.variables.items()
            # A variable with a value for each row could not follow the rows, or reach new data.
            if name not in {*transforms, *available} and _length(value) != source.n_rows
        }
        self._context = {**own, "C": _categorical}
        known = own.keys() | transforms.keys() | {"abs", "bool", "float", "int", "str"}
        wanted = [name for name in nested if name in available or name not in known]
        self.columns = list(dict.fromkeys([*self._plain, *wanted]))

    def learn(self, columns: Mapping[str, Column], positions: np.ndarray) -> np.ndarray:
        """The matrix of the rows that the fit uses, which stand at `positions` in the data."""
        if not len(positions):
            raise InputError(f"{self._text!r} is missing in every row.")
        labelled = {k: c.without_unused() for k, c in columns.items() if isinstance(c, Labels)}
        self._levels = {name: labels.levels for name, labels in labelled.items()}
        self._ordered = {name for name, labels in labelled.items() if labels.is_ordered}
        for name in self._levels.keys() & self._plain:
            _check_is_categorical(name, self._levels[name])
        arrays, n_rows = self._arrays({**columns, **labelled}), len(positions)
        self._products = self._as_products(n_rows)
        if self._products is None:
            matrix = self._materialise(self._formula, arrays, n_rows)
            self._spec = matrix.model_spec
        else:
            matrix, self._spec = self._products.encode(arrays, n_rows), self._products.spec
        self.names = list(self._spec.column_names)
        self.owners = {
            self.names[j]: ":".join(factor.expr for factor in term.factors)
            for term, places in self._spec.term_indices.items()
            for j in places
        }
        values = self._checked(matrix, positions)
        # These rows travel with new data, to expose a term that depends on other rows. It takes
        # many to notice that a median has moved.
        chosen = np.linspace(0, n_rows - 1, min(_WITNESSES, n_rows)).astype(int)
        if self._products is None:
            self._witnesses = {k: array[chosen] for k, array in arrays.items()}, values[chosen]
        return values

    def encode(self, columns: Mapping[str, Column], positions: np.ndarray) -> np.ndarray:
        """The same columns for other rows."""
        arrays = self._arrays(columns)
        if self._products is not None:
            return self._checked(self._products.encode(arrays, len(positions)), positions)
        inputs, expected = self._witnesses
        arrays = {name: np.concatenate([array, inputs[name]]) for name, array in arrays.items()}
        matrix = np.asarray(self._materialise(self._spec, arrays, len(positions) + len(expected)))
        found, scale = matrix[len(positions) :].astype(float), np.abs(expected).max(0)
        if (moved := ~(np.abs(found - expected) <= 1e-9 * scale + 1e-14).all(0)).any():
            raise InputError(
                f"{self._named(moved)} depends on other rows, so it would mean something else on "
                "new values. Use center() or scale(), or make it a column of the data."
            )
        return self._checked(matrix[: len(positions)], positions)

    def _as_products(self, n_rows: int) -> Products | None:
        """Tables for terms without expressions, if they are no longer than the data."""
        counts = {name: len(levels) for name, levels in self._levels.items()}
        wrapped = {f"C({name})": name for name in counts}
        terms: dict[Any, list[str]] = {term: [] for term in self._formula}
        for term, names in terms.items():
            for factor in term.factors:
                how = factor.eval_method.value
                if how == "python" and factor.expr not in wrapped:
                    return None
                if how != "literal":
                    names.append(wrapped[factor.expr] if how == "python" else factor.expr)
        cells = sum(math.prod(counts.get(name, 1) for name in names) for names in terms.values())
        if not 0 < cells <= n_rows or any(len({*own}) < len(own) for own in terms.values()):
            return None
        # As text, because the levels 1, 1.0 and True are equal but name their columns differently.
        labels = [(k, [*map(repr, own)], k in self._ordered) for k, own in self._levels.items()]
        key = self._text, self._others, repr(labels)
        if (products := _tabulated.get(key)) is None:
            if len(_tabulated) >= _CACHED:
                _tabulated.clear()
            materialise = partial(self._materialise, self._formula)
            products = _tabulated[key] = Products(terms, counts, materialise)
        return products

    def _arrays(self, columns: Mapping[str, Column]) -> dict[str, np.ndarray]:
        return {
            name: _codes(labels_of(column), self._levels[name], name)
            if name in self._levels
            else numbers_of(column, f"Column {name!r}")
            for name, column in columns.items()
        }

    def _materialise(self, spec: Any, arrays: Mapping[str, np.ndarray], n_rows: int) -> Any:
        pandas, errors = optional("pandas", "formula"), optional("formulaic.errors", "formula")
        columns = {
            name: pandas.Categorical.from_codes(array, self._levels[name], name in self._ordered)
            if name in self._levels
            else array
            for name, array in arrays.items()
        }
        frame = pandas.DataFrame(columns, index=range(n_rows), copy=False)
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("error", errors.DataMismatchWarning)
                return spec.get_model_matrix(
                    frame, context=self._context, na_action="ignore", output="numpy"
                )
        except errors.DataMismatchWarning as warning:
            unseen = str(warning).partition("{")[2].rpartition("}")[0]
            raise InputError(
                f"A C() term in {self._text!r} has values that are not among its levels: {unseen}."
            ) from None
        except (errors.FormulaicError, TypeError, ValueError) as error:
            reason = syntax.explained(self._text, error)
            raise InputError(f"The formula cannot be evaluated. {reason}") from error

    def _checked(self, matrix: Any, positions: np.ndarray) -> np.ndarray:
        try:
            values = np.asarray(matrix).astype(float, copy=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"A term in {self._text!r} gives labels. Wrap it in C().") from error
        if not np.isfinite(values.sum()) and not (finite := np.isfinite(values)).all():
            raise InputError(
                f"{self._named(~finite.all(0))} is NaN or infinite in "
                f"{rows_named(positions[~finite.all(1)])}, where no value is missing."
            )
        return values

    def _named(self, mask: np.ndarray) -> str:
        return f"The term {listing([self.names[j] for j in np.flatnonzero(mask)], 3)}"


@lru_cache(_CACHED)
def _parse(text: str, available: tuple[str, ...]) -> tuple[Any, list[str], list[str]]:
    """The formula, the names that stand as terms, and the names inside expressions."""
    formulaic = optional("formulaic", "formula")
    syntax.check_terms(text)
    try:
        formula = formulaic.Formula.from_spec(
            text, context={"__formulaic_variables_available__": list(available)}
        )
        factors = [(f.eval_method.value, f.expr) for term in formula for f in term.factors]
        nested = [n for how, expr in factors if how == "python" for n in syntax.names_in(expr)]
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        reason = syntax.explained(text, error)
        raise InputError(f"The terms {text!r} cannot be read. {reason}") from error
    return formula, [expr for how, expr in factors if how == "lookup"], nested


def _length(value: Any) -> int:
    is_sized = isinstance(value, list | tuple) or np.size(getattr(value, "shape", ())) > 0
    return len(value) if is_sized and hasattr(value, "__len__") and not callable(value) else -1


def _response_columns(response: str) -> list[str]:
    try:
        return [response, *syntax.names_in(response)]
    except SyntaxError:
        return [response]


def _categorical(values: Any, *args: Any, **options: Any) -> Any:
    """formulaic's C, with whole numbers named as integers however the column stored them."""
    # A gap, as pandas.cut leaves outside its bins, would pass as the reference level.
    if optional("pandas", "formula").isna(values).any():
        raise InputError("It gives NaN where no value is missing.")
    if getattr(values, "dtype", None) == np.float64 and (values % 1 == 0).all():
        if np.abs(values).max() > LARGEST_EXACT:
            raise InputError("Its numbers are too long to be told apart. Convert them to text.")
        values = values.astype(np.int64)
    return optional("formulaic.transforms", "formula").C(values, *args, **options)


def _codes(labels: Labels, levels: list[Any], name: str) -> np.ndarray:
    if labels.levels == levels:
        return labels.codes
    place = {level: k for k, level in enumerate(levels)}
    codes = np.array([place.get(level, -1) for level in labels.levels], np.int64)[labels.codes]
    if (codes < 0).any():
        unseen = [repr(labels.levels[k]) for k in np.unique(labels.codes[codes < 0])]
        raise InputError(
            f"Column {name!r} has {listing(unseen)}, which the fit did not see. "
            f"Its levels were {listing([repr(level) for level in levels])}."
        )
    return codes


def _check_is_categorical(name: str, levels: list[Any]) -> None:
    if len(levels) > MAX_PARAMETERS:
        raise InputError(f"Column {name!r} has {len(levels):,} labels, too many for a term.")
    numerals = sum(
        isinstance(level, str) and level.strip().lstrip("-").replace(".", "", 1).isdigit()
        for level in levels
    )
    if numerals > max(_FEW_LEVELS, len(levels) / 2):
        raise InputError(
            f"Column {name!r} holds numbers as text, so each of its {len(levels):,} values would "
            f"get a coefficient. Convert it to numbers, or write C({name}) if that is meant."
        )
