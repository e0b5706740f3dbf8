"""A design matrix from the values of a formula's factors.

A term is coded as one or more products of its factors. In each, a categorical factor has a column
for every level or is reduced to contrasts, so that no product spans an earlier one.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError, optional
from mest_jax.models.formulas.columns import Label, as_levels
from mest_jax.models.formulas.expression import Expression
from mest_jax.models.formulas.levels import Levels
from mest_jax.problem.parameters import MAX_PARAMETERS

_BLOCK_SIZE = 2**16

# The factors of one product, each with whether it is reduced.
_Scope = tuple[tuple[Expression, bool], ...]


class Term(NamedTuple):
    factors: list[Expression]
    scale: float


@dataclass(frozen=True, eq=False)
class _Coding:
    """The columns of one factor in a product.

    Attributes:
        suffixes: What each column's name adds to the factor's.
        places, values: For categories, each level's few entries that are not zero, in columns.
    """

    factor: Expression
    suffixes: list[str]
    places: np.ndarray | None = None
    values: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, factor: Expression, is_reduced: bool) -> "_Coding":
        if factor.levels is None:
            fields = [""] if factor.fields is None else [f"[{name}]" for name in factor.fields]
            return cls(factor, fields[is_reduced:])
        names = _shown(factor.levels.levels)
        if factor.levels.contrasts is None:
            places = np.arange(len(names))[None] - is_reduced
            suffixes = [f"[{'T.' * is_reduced}{name}]" for name in names[is_reduced:]]
            return cls(factor, suffixes, places.clip(0), 1.0 * (places >= 0))
        try:
            suffixes, table = _contrasted(factor.levels, names, is_reduced)
        except (TypeError, ValueError) as error:
            raise InputError(f"{factor.label} cannot be coded. {error}") from error
        order = np.argsort(table == 0, 1, kind="stable")[:, : (table != 0).sum(1).max()]
        return cls(factor, suffixes, order.T.copy(), np.take_along_axis(table, order, 1).T.copy())

    def entries(self, values: np.ndarray) -> list[tuple[int | np.ndarray, np.ndarray]]:
        """Pairs of a column and the values in it. For categories the column varies by row."""
        if self.places is not None:
            return [(p[values], v[values]) for p, v in zip(self.places, self.values, strict=True)]
        columns = values.reshape(len(values), -1).T
        return list(enumerate(columns[len(columns) - len(self.suffixes) :]))

    def traced(self, value: jax.Array) -> jax.Array:
        """One row's entries in all columns."""
        if self.places is None:
            return jnp.ravel(value)[jnp.size(value) - len(self.suffixes) :]
        is_own = value == np.arange(self.places.shape[1])
        places, values = (jnp.where(is_own, x, 0).sum(1) for x in (self.places, self.values))
        # The last term passes on the NaN of a value that is no level.
        return values @ (places[:, None] == np.arange(len(self.suffixes))) + 0 * value


class Products:
    """The columns of some terms, whose factors have learnt from the data.

    Attributes:
        names: Of the columns.
        owners: The term that each belongs to.
        reads: The columns of the data that each is made from.
    """

    def __init__(self, terms: Sequence[Term]) -> None:
        coded = cache(_Coding.of)
        self._products = [
            (term, [coded(*pair) for pair in scope])
            for term, scope in _scopes(terms)
            if all(coded(*pair).suffixes for pair in scope)
        ]
        widths = [math.prod(len(c.suffixes) for c in codings) for _, codings in self._products]
        if (width := sum(widths)) > MAX_PARAMETERS:
            raise InputError(f"The terms have {width:,} columns; the limit is {MAX_PARAMETERS:,}.")
        reads = [[n for c in own for n in c.factor.columns] for _, own in self._products]
        self.reads = [own for own, count in zip(reads, widths, strict=True) for _ in range(count)]
        self.names, self.owners = self._named(set())
        if len(self.owners) < width:
            # A column may be called "Intercept", "a:b" or "log(x)". Backticks tell it apart.
            repeated = {name for name in self.names if self.names.count(name) > 1}
            self.names, self.owners = self._named(repeated)

    def encode(self, values: Mapping[Expression, np.ndarray], n_rows: int) -> np.ndarray:
        width = len(self.names)
        matrix, step = np.zeros((n_rows, width)), max(_BLOCK_SIZE // max(width, 1), 2048)
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, n_rows, step):
                own = {factor: array[start : start + step] for factor, array in values.items()}
                self._fill(matrix[start : start + step], own)
        return matrix

    def traced(self, values: Mapping[Expression, jax.Array]) -> jax.Array:
        """The same for one row."""
        vectors = []
        for term, codings in self._products:
            vector = jnp.full(1, term.scale, float)
            for coding in codings:
                vector = jnp.outer(coding.traced(values[coding.factor]), vector).ravel()
            vectors.append(vector)
        return jnp.concatenate(vectors)

    def _fill(self, block: np.ndarray, values: Mapping[Expression, np.ndarray]) -> None:
        starts, first = np.arange(len(block)) * block.shape[1], 0
        entries = cache(lambda coding: coding.entries(values[coding.factor]))
        for term, codings in self._products:
            found: list[tuple[int | np.ndarray, float | np.ndarray]] = [(first, term.scale)]
            stride = 1
            for coding in codings:
                found = [
                    (place + (own if stride == 1 else own * stride), _times(product, value))
                    for own, value in entries(coding)
                    for place, product in found
                ]
                stride *= len(coding.suffixes)
            for place, product in found:
                if isinstance(place, int):
                    block[:, place] = product
                else:
                    block.ravel()[starts + place] = product
            first += stride

    def _named(self, repeated: set[str]) -> tuple[list[str], dict[str, str]]:
        names, owners = [], {}
        for term, codings in self._products:
            for suffixes in itertools.product(*(coding.suffixes for coding in codings[::-1])):
                pairs = list(zip((c.factor for c in codings), suffixes[::-1], strict=True))
                name = ":".join(factor.label + suffix for factor, suffix in pairs) or "Intercept"
                if name in repeated and pairs:
                    name = ":".join(_in_backticks(factor) + suffix for factor, suffix in pairs)
                names.append(name)
                owners[name] = ":".join(factor.label for factor in term.factors) or "1"
        return names, owners


def _times(first: float | np.ndarray, second: np.ndarray) -> np.ndarray:
    return second if isinstance(first, float) and first == 1 else first * second


def _in_backticks(factor: Expression) -> str:
    is_odd = factor.name == "Intercept" or not (factor.name or "x").isidentifier()
    return f"`{factor.name}`" if is_odd else factor.label


def _scopes(terms: Sequence[Term]) -> Iterator[tuple[Term, _Scope]]:
    """Each term's products. A categorical factor in full spans itself reduced and a constant."""
    spanned: set[frozenset[tuple[Expression, bool]]] = set()
    for term in terms:
        choices = [
            [((f, True),), ()] if f.spans_intercept else [((f, False),)] for f in term.factors
        ]
        scopes: list[_Scope] = [sum(chosen, ()) for chosen in itertools.product(*choices)]
        new = [scope for scope in scopes if frozenset(scope) not in spanned]
        spanned.update(map(frozenset, new))
        yield from ((term, scope) for scope in _merged(new))


def _merged(scopes: list[_Scope]) -> list[_Scope]:
    """Join two products into one wherever they differ only by a reduced factor."""
    result: list[_Scope] = []
    for scope in sorted(scopes, key=len):
        for other in result:
            extra = set(scope) - set(other)
            if len(scope) == len(other) + 1 and len(extra) == 1 and next(iter(extra))[1]:
                full = tuple((pair[0], False) if pair in extra else pair for pair in scope)
                result = _merged([*(x for x in result if x != other), full])
                break
        else:
            result.append(scope)
    return result


def _shown(levels: list[Label]) -> list[str]:
    """Days are named without a time, and other levels by their text if that tells them apart."""
    if all(isinstance(level, datetime) and level.time() == time() for level in levels):
        return [str(level.date()) for level in levels]
    names = [*map(str, levels)]
    return names if len(set(names)) == len(names) else [*map(repr, levels)]


def _contrasted(own: Levels, names: list[str], is_reduced: bool) -> tuple[list[str], np.ndarray]:
    """The columns' suffixes, and a row for each level."""
    module = optional("formulaic.transforms.contrasts", "formula")
    contrasts = own.contrasts() if isinstance(own.contrasts, type) else own.contrasts
    if not isinstance(contrasts, module.Contrasts):
        contrasts = module.CustomContrasts(contrasts)
    if isinstance(contrasts, module.TreatmentContrasts) and isinstance(contrasts.base, str):
        contrasts = type(contrasts)(*as_levels([contrasts.base], own.levels))
    if len(names) == 1 and is_reduced:
        return [], np.zeros((1, 0))
    table = np.asarray(contrasts.get_coding_matrix(own.levels, is_reduced), float)
    fields = contrasts.get_coding_column_names(own.levels, is_reduced)
    shown = dict(zip(own.levels, names, strict=True)) if set(fields) <= set(own.levels) else {}
    form = contrasts.get_factor_format(own.levels, is_reduced)
    return [form.format(name="", field=shown.get(name, name)) for name in fields], table
