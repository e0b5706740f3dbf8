"""The text of a formula: its sides, its factors, and the caller's variables among its words."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from types import FrameType

from mest_jax.errors import InputError

QUOTED = re.compile(r"""`[^`]*`|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
# Anything but spaces and ASCII's operators, so that names in every script are single words.
WORD = r"[^\s!-\-/:-@\[-^`{-~]+"
NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE]\d*)?", re.ASCII)

_INNERMOST = re.compile(r"\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]")
_START_OF_FACTOR = re.compile(rf"%in%|`[^`]*`|{WORD}|\{{")
_CONTINUATION = re.compile(rf"\s*(?=\()|(?=\[)|\.{WORD}")
_OFFSET = re.compile(r"(?:^|\+)\s*offset\s*(#+)\s*(?=$|[+-])")


@dataclass(frozen=True, eq=False)
class Text:
    """A column's name, an expression or the terms of a formula.

    Attributes:
        variables: The caller's own that the text may refer to, such as knots or a function.
        module: The name of the caller's module.
    """

    text: str
    variables: Mapping[str, object] = field(default_factory=dict)
    module: str = ""


def as_text(text: str) -> Text:
    """`text` with the variables that it names, as they are where the model is being made."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith("mest_jax.models"):
        frame = frame.f_back
    visible = {**frame.f_globals, **frame.f_locals} if frame else {}
    variables = {word: visible[word] for word in re.findall(r"\w+", text) if word in visible}
    return Text(text.strip(), variables, str(visible.get("__name__")))


def split(text: str, separator: str) -> list[str]:
    """The parts of `text` between separators that no bracket or quote encloses."""
    cuts = [-1, *(k for k, char in enumerate(_masked(text)) if char == separator), len(text)]
    return [text[start + 1 : end].strip() for start, end in pairwise(cuts)]


def is_formula(spec: object) -> bool:
    return isinstance(spec, str) and len(split(spec, "~")) > 1


def factors(term: str) -> list[str]:
    """A term in a form that ignores an interaction's order, and spacing and quotes in a call."""

    def plain(factor: str) -> str:
        if re.fullmatch("`[^`]*`", factor):
            return factor[1:-1]
        if "(" not in factor:
            return factor
        return re.sub(rf"{QUOTED.pattern}|\s", lambda m: m[0].strip().replace('"', "'"), factor)

    return sorted(map(plain, split(term, ":")))


def quoted(name: str) -> str:
    """A column's name as a formula spells it."""
    return name if name.isidentifier() else f"Q({name!r})" if "`" in name else f"`{name}`"


def without_offsets(terms: str) -> tuple[str, list[str]]:
    """The terms other than `offset(...)`, and the bracketed expressions of those."""
    found = list(_OFFSET.finditer(_masked(terms)))
    offsets = [terms[slice(*match.span(1))] for match in found]
    for match in found[::-1]:
        terms = terms[: match.start()] + terms[match.end() :]
    return terms.strip() or "1" if found else terms, offsets


def skeleton(terms: str, symbol: Callable[[str], str]) -> str:
    """`terms` with `symbol(factor)` for each column or expression, and for ".".

    What is left holds only operators and numbers, so no name can confuse the parser of terms.
    """
    parts, end = [], 0
    while start := _START_OF_FACTOR.search(terms, end):
        parts.append(terms[end : start.start()])
        if start[0] == "%in%" or NUMBER.fullmatch(start[0]):
            parts.append(start[0])
            end = start.end()
            continue
        end = _after_brackets(terms, start.start()) if start[0] == "{" else start.end()
        while more := _CONTINUATION.match(terms, end):
            end = more.end() if more[0].strip() else _after_brackets(terms, more.end())
        factor = terms[start.start() : end]
        _check_power(factor, terms[end:])
        parts.append(f" {symbol(factor)} ")
    result = "".join([*parts, terms[end:]])
    _check_operators(result, terms)
    return result


def _check_power(factor: str, rest: str) -> None:
    if factor != "." and (power := re.match(r"\s*(?:\*\*|\^)\s*([\d.]+)", rest)):
        raise InputError(
            f"In a formula, {factor}{power[0]} means the interactions of {factor} with itself, "
            f"which is {factor}. For a power, write I({factor} ** {power[1]})."
        )


def _check_operators(operators: str, terms: str) -> None:
    """Refuse what would be read in a way that the writer surely did not mean."""
    if "|" in operators:
        raise InputError(
            f"This model takes no `|` in {terms!r}, and has no random effects. For grouped rows, "
            "pass cluster= to fit, or add C(group) as a term. Only two_stage_least_squares reads "
            "instruments after `|`, and zero_inflated takes its second terms as zero=."
        )
    if "~" in operators:
        raise InputError(f"The terms {terms!r} have a `~` too many.")
    subtracts_number = re.search(r"-\s*(?![01](?![\d.]))[\d.]", operators)
    if subtracts_number or re.search(r"\(\s*\w+\s*([+-]\s*[01]\s*)?\)\s*(\*\*|\^)", operators):
        raise InputError(
            f"In {terms!r}, the operators combine terms and do no arithmetic. Put arithmetic "
            "inside I(), as in I((x - 1) ** 2)."
        )


def _after_brackets(text: str, start: int) -> int:
    depth = 0
    for k, char in enumerate(QUOTED.sub(_blank, text[start:]), start + 1):
        depth += (char in "([{") - (char in ")]}")
        if not depth:
            return k
    raise InputError(f"The terms {text!r} cannot be read. A bracket is not closed.")


def _blank(match: re.Match[str]) -> str:
    return "#" * len(match[0])


def _masked(text: str) -> str:
    """`text` with whatever is quoted or bracketed blanked out."""
    text = QUOTED.sub(_blank, text)
    while _INNERMOST.search(text):
        text = _INNERMOST.sub(_blank, text)
    return text
