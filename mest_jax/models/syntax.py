"""The text of a formula: its sides, the names in it, and the caller's variables among them."""

import ast
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from types import FrameType
from typing import Any

from mest_jax.errors import InputError

_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")
_INNERMOST = re.compile(r"\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]")
_FROM_R = {
    r"\bSurv\(": 'Write "time ~ x", and pass the indicator as event=.',
    r"\bcbind\(": 'Write "successes ~ x", and pass their number as trials=.',
    r"\bfactor\(": "Write C(g) for factor(g).",
    r"\bns\(": 'For a natural spline, write cr(x, df=4, constraints="center").',
    r"\w\s*\^\s*\d": "Write a power as I(x ** 2).",
    r"\(\s*1\s*\|": "There are no random effects. Pass cluster= to fit, or use mx.models.gee.",
}


@dataclass(frozen=True, eq=False)
class Text:
    """A column's name, an expression or the terms of a formula.

    Attributes:
        variables: The caller's own that the text may refer to, such as knots or a function.
        response: The left side of the formula, whose columns "." leaves out.
    """

    text: str
    variables: Mapping[str, Any] = field(default_factory=dict)
    response: str = ""


def as_text(text: str, response: str = "") -> Text:
    """`text` with the variables that it names, as they are where the model is being made."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith("mest_jax.models"):
        frame = frame.f_back
    visible = {**frame.f_globals, **frame.f_locals} if frame else {}
    variables = {word: visible[word] for word in re.findall(r"\w+", text) if word in visible}
    return Text(text.strip(), variables, response)


def split(text: str, separator: str) -> list[str]:
    """The parts of `text` between separators that no bracket or quote encloses."""
    cuts = [-1, *(k for k, char in enumerate(_masked(text)) if char == separator), len(text)]
    return [text[start + 1 : end].strip() for start, end in pairwise(cuts)]


def factors(term: str) -> list[str]:
    """A term in a form that ignores spacing and the order of an interaction."""
    return sorted(part.replace(" ", "") for part in split(term, ":"))


def explained(text: str, error: Exception) -> str:
    """formulaic's message without its colours, or what to write in place of an idiom of R's."""
    for idiom, advice in _FROM_R.items():
        if re.search(idiom, text):
            return advice
    if re.search("ufunc 'invert'|bitwise_|for [&|]:|'r?(and|or)_'", str(error)):
        return "A boolean column is read as 0 and 1: write b == 0 for ~b, and (b == 1) & (x > 0)."
    return re.sub(r"\x1b\[[\d;]*m|[⧛⧚]", "", str(error).partition("\n")[0])


def check_terms(text: str) -> None:
    """Refuse what formulaic would read in a way that the writer surely did not mean."""
    if len(split(text, "|")) > 1 or len(split(text, "~")) > 1:
        raise InputError(
            f"This model takes no `|` or further `~` in {text!r}. For grouped rows, pass "
            "cluster= to fit, or add C(group) as a term."
        )
    if power := re.search(r"(\w+)\s*(?:\*\*|\^)\s*(\d+)", _masked(text)):
        raise InputError(
            f"In a formula, {power[0]} means the interactions of {power[1]} with itself, which "
            f"is {power[1]}. For a power, write I({power[1]} ** {power[2]})."
        )
    if re.search(r"\boffset\s*\(", text):
        raise InputError('An offset is an argument of the model, as in offset="log(time)".')


def names_in(expression: str) -> list[str]:
    """The names whose values a Python expression reads, with those in backticks or Q()."""
    quoted = re.findall(r"`([^`]*)`", expression)
    nodes = list(ast.walk(ast.parse(re.sub(r"`[^`]*`", "(0)", expression).strip(), mode="eval")))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    called = {id(call.func) for call in calls}
    quoted += [
        str(call.args[0].value)
        for call in calls
        if getattr(call.func, "id", "") == "Q" and isinstance(call.args[0], ast.Constant)
    ]
    plain = [node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in called]
    return [*quoted, *plain]


def _masked(text: str) -> str:
    """`text` with whatever is quoted or bracketed blanked out."""

    def blank(match: re.Match[str]) -> str:
        return "#" * len(match[0])

    text = _QUOTED.sub(blank, text)
    while _INNERMOST.search(text):
        text = _INNERMOST.sub(blank, text)
    return text
