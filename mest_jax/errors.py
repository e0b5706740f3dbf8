"""The two errors that mest_jax raises, and wording that their messages share."""

from collections.abc import Collection
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from mest_jax.solvers.loop import Trace

# As in typeshed: a value that is None only rarely, so that callers need not check.
_MaybeNone: TypeAlias = Any

NEEDS_ROWS = (
    "This needs the rows of the data, which a result leaves behind when it is pickled or saved. "
    "Call it before that, or fit again."
)


class InputError(ValueError):
    """Something that the caller passed cannot be used."""


class EstimationError(RuntimeError):
    """No solution was verified.

    Attributes:
        estimate: The last iterate as a flat vector. It is not a solution.
        trace: The solver's path.
    """

    def __init__(
        self, message: str, estimate: np.ndarray | None = None, trace: "Trace | None" = None
    ) -> None:
        super().__init__(message)
        self.estimate: np.ndarray | _MaybeNone = estimate
        self.trace: Trace | _MaybeNone = trace


def listing(items: Collection[object], limit: int = 8) -> str:
    """Join the first few items and count the rest."""
    shown = ", ".join(str(item) for item in islice(items, limit))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def rows_named(positions: Collection[object]) -> str:
    """Name rows by position: "row 1" or "rows 1, 5"."""
    return f"row{'s' * (len(positions) > 1)} {listing(positions)} (counting from 0)"


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that only one of the extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f'This needs {package}: pip install "mest-jax[{extra}]"') from error
