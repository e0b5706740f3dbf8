"""One factor of a formula, or a model's per-row argument: a column, or an expression of columns."""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError, listing, optional
from mest_jax.models.formulas import syntax
from mest_jax.models.formulas.columns import (
    Column,
    Label,
    Labels,
    Source,
    gaps_in,
    labels_of,
    numbers_of,
)
from mest_jax.models.formulas.functions import FUNCTIONS
from mest_jax.models.formulas.levels import C, Levels, as_series, holds_labels
from mest_jax.models.formulas.parsing import (
    Code,
    call,
    column_of,
    columns_in,
    evaluate,
    with_children,
)
from mest_jax.models.formulas.traced import Operand, Traced
from mest_jax.models.formulas.transforms import Basis, Counts, Learner, Summary
from mest_jax.types import PerRow

# It takes many rows to notice that a median has moved.
_WITNESSES = 1000
_SAME_VALUE = 1e-9  # Relative to a value, and to the largest in its column.
# Rounding to float64 may move a term by these shares of its spread and of its size.
_OF_SPREAD, _OF_SIZE = 1e-6, 1e-12
_OWN_SCOPE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NOT_VALUES = (ast.List, ast.Tuple, ast.Dict, ast.Starred, ast.Slice, ast.keyword, *_OWN_SCOPE)

Take: TypeAlias = Callable[[tuple[int, ...]], jax.Array]


class Expression:
    """`learn` fixes its categories, centres and knots for good.

    Attributes:
        name: The column's, if it is one as it stands.
        columns: The names of those that it reads.
        key: Equal for expressions that differ only in spelling.
        levels: After `learn`, its categories, which its values then count from 0; or None.
        fields: After `learn`, what to call each of its columns if it has several; or None.
    """

    def __init__(self, label: str, tree: ast.expr, names: Mapping[str, Operand]) -> None:
        self.label, self._tree, self._names = label, tree, dict(names)
        self.name, self.columns, self.key = column_of(tree), columns_in(tree), ast.unparse(tree)
        self.levels: Levels | None = None
        self.fields: Sequence[Label] | None = None
        self.spans_intercept = False

    @classmethod
    def of_column(cls, name: str) -> "Expression":
        return cls(name, ast.Name(f"`{name}", ast.Load()), {})

    @classmethod
    def of(cls, text: syntax.Text, source: Source) -> "Expression":
        if re.fullmatch("`[^`]*`", text.text):
            return cls.of_column(text.text[1:-1])
        if text.text.isidentifier():
            return cls.of_column(text.text)
        code = Code(text, source.names, source.n_rows)
        expression = cls(code.label, code.tree, code.names)
        expression._check_rounding(source)
        return expression

    @classmethod
    def of_argument(cls, text: syntax.Text, source: Source) -> "Expression":
        """Outside a formula's terms, a column's name needs no backticks."""
        return cls.of_column(text.text) if text.text in source.names else cls.of(text, source)

    def learn(self, columns: Mapping[str, Column], n_rows: int, counts: Counts) -> np.ndarray:
        """The values in the rows that the fit uses, each of which stands for `counts` rows."""
        found = {name: columns[name] for name in self.columns}
        found = {k: c.without_unused() if isinstance(c, Labels) else c for k, c in found.items()}
        self._seen = {k: c[:0] for k, c in found.items() if isinstance(c, Labels)}
        if self.name is not None:
            if isinstance(column := found[self.name], Labels):
                self.levels = Levels(column.levels, column.levels, column.is_ordered)
                self.spans_intercept = True
            return column.codes if isinstance(column, Labels) else column
        with self._explained():
            values = self._as_array(self._learn(self._namespace(found), counts), n_rows)
        # These rows travel with new data, to expose a term that depends on other rows.
        self._chosen = np.linspace(0, n_rows - 1, min(_WITNESSES, n_rows)).astype(int)
        self._witnesses = {name: found[name][self._chosen] for name in self.columns}
        self._n_rows, self._expected = n_rows, values[self._chosen]
        return values

    def encode(
        self, columns: Mapping[str, Column], n_rows: int, changed: Collection[str]
    ) -> np.ndarray:
        """The values again. All but the `changed` columns are the fit's own."""
        found = self._as_in_the_fit(columns)
        if self.name is not None:
            return column.codes if isinstance(column := found[self.name], Labels) else column
        if n_rows == self._n_rows and not any(name in changed for name in self.columns):
            values = self._values(found, n_rows)
            self._check_same(values[self._chosen], self._expected)
            return values
        # The new rows must neither move the witnesses nor depend on their place among them.
        count, some = len(self._chosen), min(n_rows, _WITNESSES)
        values = self._values(_joined(found, self._witnesses), n_rows + count)
        self._check_same(values[n_rows:], self._expected)
        first = {name: column[:some] for name, column in found.items()}
        again = self._values(_joined(self._witnesses, self._witnesses, first), 2 * count + some)
        self._check_same(again[2 * count :], values[:some])
        return values[:n_rows]

    def parts(
        self,
        columns: Mapping[str, Column],
        n_rows: int,
        changed: Collection[str],
        traced: Collection[str],
    ) -> list[np.ndarray]:
        """What `completed` needs of each row, besides the values of the `traced` columns."""
        if not any(name in traced for name in self.columns):
            return [self.encode(columns, n_rows, changed)]
        if not (trees := self._split(traced)[1]):
            return []
        names = self._namespace(self._as_in_the_fit(columns))
        with self._explained():
            return [np.asarray(_untraced(tree, names), float) for tree in trees]

    def completed(self, take: Take, values: Mapping[str, jax.Array]) -> jax.Array:
        """One row's value, with some columns traced. `take(shape)` gives the next of `parts`."""
        if not any(name in values for name in self.columns):
            return take(() if self.fields is None else (len(self.fields),))
        own = {f"`{name}": Traced(jnp.asarray(x, float)[None]) for name, x in values.items()}
        if self.name is None:
            self._check_each_row_alone()
        with self._explained("cannot follow a value that row.at computes"):
            if self.name is not None:
                column = own[f"`{self.name}"]
                return (column if self.levels is None else self.levels(column)).array[0]
            tree, trees = self._split(values)
            names = self._namespace(self._witnesses)
            for k, example in enumerate(np.asarray(_untraced(part, names)) for part in trees):
                if example.dtype.kind not in "biuf":
                    raise TypeError("It combines the value with text or dates.")
                own[f"#part{k}"] = Traced(take(example.shape[1:])[None].astype(example.dtype))
            result = evaluate(tree, {**self._names, **own})
            result = result.array if isinstance(result, Traced) else jnp.asarray(result)
            return result.astype(float).reshape(self._expected.shape[1:])

    def _learn(self, names: dict[str, Operand], counts: Counts) -> Operand:
        """Replace each call that learns by what it learnt, innermost first, and evaluate."""
        learnt: dict[str, Operand] = {}

        def remember(value: Operand) -> ast.Name:
            identifier = f"#{len(learnt)}"
            learnt[identifier] = names[identifier] = value
            return ast.Name(identifier, ast.Load())

        def fixed(node: ast.expr, _: str = "") -> ast.expr:
            if isinstance(node, _OWN_SCOPE):
                return node
            node = with_children(node, fixed)
            if not isinstance(node, ast.Call) or columns_in(node.func):
                return node
            function = evaluate(node.func, names)
            if getattr(function, "__is_stateful_transform__", False):
                return ast.Call(remember(partial(function, _state={})), node.args, node.keywords)
            if not isinstance(function, Learner):
                return node
            if isinstance(function, Summary) and len(node.args) > 1 and not columns_in(node):
                node.args = [ast.List(node.args, ast.Load())]  # Python's max(a, b)
            collect = remember(lambda *args, **options: (args, options))
            args, options = evaluate(ast.Call(collect, node.args, node.keywords), names)
            own = counts if columns_in(node) else None
            result = remember(function.learn(*args, counts=own, **options))
            column = [*node.args, *(k.value for k in node.keywords if k.arg in ("x", "data"))][0]
            return result if isinstance(function, Summary) else call(result.id, column)

        tree = fixed(self._tree)
        while names.get(_called(tree)) is FUNCTIONS["I"] and len(_arguments(tree)) == 1:
            tree = _arguments(tree)[0]
        root = learnt.get(_called(tree))
        values = evaluate(tree, names)
        metadata = getattr(values, "__formulaic_metadata__", None)
        if getattr(metadata, "encoder", None) is not None:
            raise TypeError("Write C() in the formula itself, and not inside a function.")
        if not isinstance(root, Levels) and holds_labels(values):
            root = C.learn(values)
            tree, values = call(remember(root).id, tree), root(values)
        self._tree, self._names = tree, {**self._names, **learnt}
        self.columns = columns_in(tree)  # One that only gave knots or a mean is no longer read.
        self.levels = root if isinstance(root, Levels) else None
        self.spans_intercept = getattr(metadata or root, "spans_intercept", False)
        while isinstance(root, Basis) and root.fields is None:  # As in scale(bs(x)).
            root = learnt.get(_called(tree := _arguments(tree)[0]))
        self.fields = getattr(root, "fields", None) or getattr(metadata, "column_names", None)
        if isinstance(values, Mapping) or hasattr(values, "columns"):
            self.fields = list(values.keys())
        elif self.fields is None and np.ndim(values) == 2:
            self.fields = range(np.shape(values)[1])
        return values

    def _values(self, columns: Mapping[str, Column], n_rows: int) -> np.ndarray:
        with self._explained():
            return self._as_array(_untraced(self._tree, self._namespace(columns)), n_rows)

    def _as_array(self, values: Operand, n_rows: int) -> np.ndarray:
        if self.levels is not None:
            return np.asarray(values.array.codes, np.int64)
        index: Operand = getattr(values, "index", None)
        if hasattr(index, "equals") and not np.array_equal(index, np.arange(len(values))):
            raise ValueError("It reorders or leaves out rows.")
        if isinstance(values, Mapping):
            values = np.column_stack(list(values.values()))
        if np.asarray(values).dtype.kind in "mMc":
            raise TypeError("It gives no real numbers. Wrap dates in C() or as.numeric().")
        array = np.asarray(values, float)
        array = np.full(n_rows, array) if not (array.ndim or self.columns) else array
        if array.shape != (n_rows, *([] if self.fields is None else [len(self.fields)])):
            raise ValueError(f"It must give one value for each row; its shape is {array.shape}.")
        return array

    def _namespace(self, columns: Mapping[str, Column]) -> dict[str, Operand]:
        series = partial(optional("pandas", "formula").Series, copy=False)
        own = {k: as_series(c) if isinstance(c, Labels) else series(c) for k, c in columns.items()}
        return {**self._names, **{f"`{name}": column for name, column in own.items()}}

    def _as_in_the_fit(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        return {
            name: _recoded(labels_of(columns[name]), self._seen[name], name)
            if name in self._seen
            else numbers_of(columns[name], f"Column {name!r}")
            for name in self.columns
            if name in columns
        }

    def _split(self, traced: Collection[str]) -> tuple[ast.expr, list[ast.expr]]:
        """The tree with identifiers in place of the largest parts that read only other columns."""
        parts: list[ast.expr] = []

        def cut(node: ast.expr, field: str = "") -> ast.expr:
            if not (read := columns_in(node)):
                return node
            if field == "func" or isinstance(node, _NOT_VALUES) or any(k in traced for k in read):
                return with_children(node, cut)
            parts.append(node)
            return ast.Name(f"#part{len(parts) - 1}", ast.Load())

        return cut(self._tree), parts

    def _check_rounding(self, source: Source) -> None:
        """Refuse a term that exact integers would change, as they do a comparison of long ids."""
        exact = {k: own for k in self.columns if (own := source.unrounded(k)) is not None}
        if not exact:
            return
        rounded = {name: source.column(name) for name in self.columns}
        rows = ~np.any([gaps_in(column) for column in rounded.values()], axis=0)

        def values(columns: Mapping[str, Column]) -> np.ndarray:
            names = self._namespace({name: column[rows] for name, column in columns.items()})
            with self._explained():
                return np.asarray(_untraced(self._tree, names), float)

        try:
            got, want = values(rounded), values(rounded | exact)
        except InputError:
            return  # Most functions take only floats, and do not tell such neighbours apart.
        if (np.abs(got - want) > _OF_SPREAD * np.nanstd(want) + _OF_SIZE * np.abs(want)).any():
            raise InputError(
                f"{self.label} would be changed by rounding {listing(list(exact))} to float64. "
                "Work it out beforehand, and make it a column of the data."
            )

    def _check_each_row_alone(self) -> None:
        """A traced row is evaluated without any other, so try that on some of the fit's."""
        order = np.argsort(self._expected.reshape(len(self._chosen), -1)[:, 0])
        for k in order[np.linspace(0, len(order) - 1, 8).astype(int)]:
            alone = {name: column[k : k + 1] for name, column in self._witnesses.items()}
            self._check_same(self._values(alone, 1), self._expected[k : k + 1])

    def _check_same(self, found: np.ndarray, expected: np.ndarray) -> None:
        room = _SAME_VALUE * np.abs(self._expected).max(0)
        if not np.allclose(found, expected, _SAME_VALUE, room, equal_nan=True):
            raise InputError(
                f"{self.label} depends on other rows, or on a variable that has changed, so it "
                "would mean something else on new values. Use center(), scale(), mean(), sd(), "
                "median() or quantile(), which remember the fit's, or make it a column of the data."
            )

    @contextmanager
    def _explained(self, verb: str = "cannot be evaluated") -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0]
            if re.search("xor|for \\^", reason):
                reason = "Write a power as I(x ** 2)."
            elif re.search("invert|bitwise_|for [&|]:|'r?(and|or)_'", reason):
                reason = (
                    "A boolean column is read as 0 and 1: write b == 0 for ~b, and "
                    "(b == 1) & (x > 0), with each comparison in brackets."
                )
            raise InputError(f"{self.label} {verb}. {reason}") from error


def _untraced(tree: ast.expr, names: dict[str, Operand]) -> Operand:
    """A column may first be read under a trace, which must not capture a caller's use of JAX."""
    with jax.ensure_compile_time_eval():
        return evaluate(tree, names)


def _called(node: ast.AST) -> str:
    return getattr(getattr(node, "func", None), "id", "")


def _arguments(node: ast.AST) -> list[ast.expr]:
    return node.args if isinstance(node, ast.Call) else []


def _recoded(labels: Labels, seen: Labels, name: str) -> Labels:
    if seen.are_dates:
        return labels.as_dates(seen.levels, f"Column {name!r}")
    codes, unseen = labels.codes_among(seen.levels)
    if unseen:
        raise InputError(
            f"Column {name!r} has {listing(unseen)}, which the fit did not see. "
            f"Its levels were {listing([repr(level) for level in seen.levels])}."
        )
    return replace(seen, codes=codes)


def _joined(*tables: Mapping[str, Column]) -> dict[str, Column]:
    def joined(columns: list[PerRow]) -> Column:
        if not isinstance(columns[0], Labels):
            return np.concatenate(columns)
        levels = list(dict.fromkeys(level for column in columns for level in column.levels))
        codes = np.concatenate([column.codes_among(levels)[0] for column in columns])
        return replace(columns[0], codes=codes, levels=levels)

    return {name: joined([table[name] for table in tables]) for name in tables[0]}
