"""An expression of columns as a Python syntax tree, with each of its names looked up once.

In the tree a column's identifier is its name after a backtick. No variable or function can have
that identifier, so a column may be called anything.
"""

import ast
import builtins
import copy
import keyword
import re
from collections.abc import Callable, Container, Iterator
from types import ModuleType

import numpy as np

from mest_jax.errors import InputError, listing, optional
from mest_jax.models.formulas import syntax
from mest_jax.models.formulas.functions import CONSTANTS, FUNCTIONS, NOT_OFFERED, counted
from mest_jax.models.formulas.traced import Operand

_TOKEN = re.compile(rf"{syntax.QUOTED.pattern}|{syntax.WORD}")
_ARITHMETIC = (ast.Add, ast.Sub, ast.UAdd, ast.USub)


class Code:
    """A parsed expression.

    Attributes:
        label: Its text with regular spacing, which names its coefficients.
        names: The value of each identifier in `tree` that is not a column's.
    """

    def __init__(self, text: syntax.Text, columns: Container[str], n_rows: int | None) -> None:
        self._text, self._columns, self._n_rows = text, columns, n_rows
        self.names: dict[str, Operand] = {"#counted": counted}
        try:
            tree = self._parsed(keywords_are_columns=True)
        except SyntaxError:
            try:
                tree = self._parsed(keywords_are_columns=False)
            except SyntaxError as error:
                raise InputError(
                    f"{text.text!r} cannot be read: {error.msg}. A column's name that has spaces "
                    "or symbols goes between backticks."
                ) from None
        self.label = ast.unparse(tree)
        self._bound = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)} | {
            node.id for node in _identifiers(tree) if isinstance(node.ctx, ast.Store)
        }
        self.tree = self._resolved(tree)

    def _parsed(self, keywords_are_columns: bool) -> ast.expr:
        """The tree, with words that Python would refuse or normalise put back after parsing."""
        text, words = self._text.text, dict[str, str]()

        def stand_in(match: re.Match[str]) -> str:
            word, rest = match[0], text[match.end() :].lstrip()
            is_literal = word[0] in "'\"" or word in ("True", "False", "None")
            is_keyword = keyword.iskeyword(word) and not keywords_are_columns
            if is_literal or is_keyword or syntax.NUMBER.fullmatch(word):
                return word
            is_argument = rest[:1] == "=" and rest[:2] != "=="
            is_dotted_function = "." in word and (word in FUNCTIONS or word in NOT_OFFERED)
            if word[0] == "`" or is_argument or is_dotted_function:
                head = word
            elif not (head := self._column_at_start(word, is_called=rest[:1] == "(")):
                return word
            words[placeholder := f"mest_jax_word_{len(words)}"] = head
            return placeholder + word[len(head) :]

        tree = ast.parse(_TOKEN.sub(stand_in, text).replace("\n", " ").strip(), mode="eval").body
        for node in ast.walk(tree):
            for attribute in ("id", "arg"):
                if (found := getattr(node, attribute, None)) in words:
                    setattr(node, attribute, words[found])
        return tree

    def _column_at_start(self, word: str, is_called: bool) -> str:
        """The longest part of a dotted word that names a column, as `a.b` does in `a.b.mean`."""
        parts = word.split(".")
        is_in_module = parts[0] in ("np", "contr") or isinstance(
            self._text.variables.get(parts[0]), ModuleType
        )
        heads = [".".join(parts[:k]) for k in range(len(parts) - is_called, is_in_module, -1)]
        return next((head for head in heads if head in self._columns), "")

    def _resolved(self, node: ast.expr, role: str = "value") -> ast.expr:
        if isinstance(node, ast.Name):
            return ast.Name(self._identifier(node.id, role), node.ctx)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Q":
            if len(node.args) != 1 or not isinstance(node.args[0], ast.Constant):
                raise InputError("Q() takes a column's name in quotes.")
            return ast.Name(f"`{node.args[0].value!s}", ast.Load())
        if isinstance(node, ast.arg) and node.arg in self._columns:
            node.arg = f"`{node.arg}"  # As its uses are, in `x.apply(lambda x: ...)`.
        if isinstance(node, ast.keyword) and "." in (node.arg or ""):
            node.arg = str(node.arg).replace(".", "_").lower()  # R's Boundary.knots
        own = "owner" if isinstance(node, ast.Attribute) else "value"
        node = with_children(
            node, lambda x, at: self._resolved(x, "called" if at == "func" else own)
        )
        # NumPy would read True + True as True, and pandas -True as False.
        if isinstance(node, ast.BinOp) and isinstance(node.op, _ARITHMETIC):
            node.left = call("#counted", node.left)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, _ARITHMETIC):
            node.operand = call("#counted", node.operand)
        return node

    def _identifier(self, word: str, role: str) -> str:
        if word in self._bound and word not in self._columns:
            return word
        if word[0] == "`":
            return word[:-1]
        value = self._function(word) if role == "called" else self._variable(word)
        is_module = role == "owner" and (isinstance(value, ModuleType) or word == "contr")
        if role != "called" and (value is NotImplemented or word in self._columns) > is_module:
            return f"`{word}"
        self.names[identifier := f"{word}()" if role == "called" else word] = value
        return identifier

    def _function(self, word: str) -> Operand:
        """The caller's function or ours. One that the caller merely imported may be unrelated."""
        own = self._text.variables.get(word)
        home = getattr(own, "__module__", None)
        is_unrelated = home != self._text.module and (home == "math" or word in _formulaic())
        if callable(own) and not (is_unrelated and (word in FUNCTIONS or word in _formulaic())):
            return own
        if word in NOT_OFFERED:
            raise InputError(f"{word}() cannot stand here. {NOT_OFFERED[word]}")
        for known in (FUNCTIONS, _formulaic(), vars(builtins)):
            if word in known:
                return known[word]
        raise InputError(
            f"There is no function {word}(). Define it before the model, or use one of np's or "
            f"one of these: {listing(FUNCTIONS, len(FUNCTIONS))}."
        )

    def _variable(self, word: str) -> Operand:
        """The value of a name that may not be a column's, or NotImplemented."""
        own = self._text.variables.get(word, NotImplemented)
        if word == "np" or (isinstance(own, ModuleType) and own.__name__ == "jax.numpy"):
            return np
        # A variable with a value for each row could not follow the rows, or reach new data.
        if own is not NotImplemented and word != "contr" and _length(own) != self._n_rows:
            return copy.copy(own) if isinstance(own, list | dict | np.ndarray) else own
        return {**_formulaic(), **CONSTANTS}.get(word, NotImplemented)


def columns_in(tree: ast.AST) -> list[str]:
    return list(dict.fromkeys(node.id[1:] for node in _identifiers(tree) if node.id[0] == "`"))


def column_of(tree: ast.AST) -> str | None:
    """The column's name, if the tree is nothing else."""
    return tree.id[1:] if isinstance(tree, ast.Name) and tree.id[0] == "`" else None


def call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


def evaluate(tree: ast.expr, names: dict[str, Operand]) -> Operand:
    return eval(compile(ast.fix_missing_locations(ast.Expression(tree)), "", "eval"), names)


def with_children(node: ast.expr, change: Callable[..., ast.AST]) -> ast.expr:
    """A copy of `node`, with `change(child, field)` for each of its children."""
    node = copy.copy(node)
    for field, value in ast.iter_fields(node):
        if isinstance(value, list):
            setattr(node, field, [change(x, field) if isinstance(x, ast.AST) else x for x in value])
        elif isinstance(value, ast.AST):
            setattr(node, field, change(value, field))
    return node


def _identifiers(tree: ast.AST) -> Iterator[ast.Name]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Name))


def _formulaic() -> dict[str, Operand]:
    return optional("formulaic.transforms", "formula").TRANSFORMS


def _length(value: Operand) -> int:
    is_sized = isinstance(value, list | tuple) or np.size(getattr(value, "shape", ())) > 0
    return len(value) if is_sized and hasattr(value, "__len__") and not callable(value) else -1
