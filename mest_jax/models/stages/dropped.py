"""Missing values that depend on a response, as an outcome's do on the indicator of censoring."""

from collections.abc import Mapping

import numpy as np

from mest_jax.errors import InputError, listing, rows_named
from mest_jax.models.formulas.reader import Reader

_BY_CHANCE = 1e-6
_ADVICE = (
    "To keep them, write the stage that lacks their values with mx.formula and jnp.where, and pass "
    'missing="pass". For a mean, use mx.models.horvitz_thompson.'
)


def check_dropped(
    stages: Mapping[str, Mapping[str, Reader]], gaps: Mapping[str, np.ndarray], used: np.ndarray
) -> list[str]:
    """Refuse to drop every row with one value of a 0/1 response. In a stack, note a loss of many.

    Args:
        gaps: Which rows are missing, for each column that has some.
        used: The positions of the rows that stay.
    """
    notes, is_dropped = [], np.any([*gaps.values()], axis=0)
    for name, readers in stages.items() if gaps else ():
        forms = {field: reader.wanted.form for field, reader in readers.items()}
        if (forms.get("x"), forms.get("y")) != ("matrix", "numbers"):
            continue
        if not _is_binary((y := readers["y"].preview(len(is_dropped)))[used]).all():
            continue
        share, lost = y[used].mean(), np.flatnonzero(is_dropped & _is_binary(y))
        for value, chance in ((0, 1 - share), (1, share)):
            rows = lost[y[lost] == value]
            is_lopsided = name and len(rows) == len(lost) and chance ** len(rows) < _BY_CHANCE
            if not len(rows) or not (chance == 0 or is_lopsided):
                continue
            causes = listing([label for label, own in gaps.items() if own[rows].any()])
            account = (
                f"{readers['y'].what}{f' of stage {name!r}' * bool(name)} is {value} in "
                f'{rows_named(rows)}, which missing="drop" left out: {causes} is missing there.'
            )
            if chance == 0:
                advice = _ADVICE if name else "Fill in those values, or leave out that term."
                raise InputError(f"{account} No row with a {value} remains. {advice}")
            notes.append(f"{account} It lost no other rows, so it underrates that value. {_ADVICE}")
    return notes


def _is_binary(y: np.ndarray) -> np.ndarray:
    return np.asarray((y == 0) | (y == 1))
