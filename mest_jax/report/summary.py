"""A table that prints as text in a terminal and as HTML in a notebook."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from html import escape

_WIDTH = 88
_MAX_ROWS = 200


class Summary(str):
    """The text of a report. Notebooks show it as a table."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


class Printable(ABC):
    """Shows its summary at the prompt and in notebooks."""

    @abstractmethod
    def summary(self) -> Summary: ...

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def summary(
    title: str,
    facts: Mapping[str, str],
    table: Sequence[Sequence[str]],
    notes: Sequence[str],
    numeric: bool = True,
) -> Summary:
    """`table` starts with its header; its first column holds names."""
    if len(table) > _MAX_ROWS + 1:
        notes = [f"The first {_MAX_ROWS} of {len(table) - 1:,} rows are shown.", *notes]
        table = table[: _MAX_ROWS + 1]
    result = Summary(_text(title, facts, table, notes, numeric))
    result._html = _html(title, facts, table, notes, numeric)
    return result


def _text(
    title: str,
    facts: Mapping[str, str],
    table: Sequence[Sequence[str]],
    notes: Sequence[str],
    numeric: bool,
) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    align = str.rjust if numeric else str.ljust
    header, *body = (
        "  ".join([name.ljust(widths[0]), *map(align, cells, widths[1:])]).rstrip()
        for name, *cells in table
    )
    label_width = max(map(len, facts), default=0) + 2
    lines = [title, *(f"{label:<{label_width}}{value}" for label, value in facts.items()), ""]
    lines += [header, "-" * (sum(widths) + 2 * len(widths) - 2), *body]
    for note in notes:
        lines += ["", textwrap.fill(note, _WIDTH, break_on_hyphens=False, break_long_words=False)]
    return "\n".join(lines)


def _html(
    title: str,
    facts: Mapping[str, str],
    table: Sequence[Sequence[str]],
    notes: Sequence[str],
    numeric: bool,
) -> str:
    def row(cells: Sequence[str], tag: str, side: str) -> str:
        first = f'<th style="text-align:left">{escape(cells[0])}</th>'
        rest = "".join(f'<{tag} style="text-align:{side}">{escape(c)}</{tag}>' for c in cells[1:])
        return f"<tr>{first}{rest}</tr>"

    side = "right" if numeric else "left"
    return (
        # The classes keep MathJax from reading dollar signs in names as formulas.
        f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(title)}</strong></p>'
        f"<table>{''.join(row(fact, 'td', 'left') for fact in facts.items())}</table>"
        f"<table><thead>{row(table[0], 'th', side)}</thead>"
        f"<tbody>{''.join(row(cells, 'td', side) for cells in table[1:])}</tbody></table>"
        f"{''.join(f'<p>{escape(note)}</p>' for note in notes)}</div>"
    )
