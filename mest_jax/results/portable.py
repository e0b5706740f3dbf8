"""What lets a result that holds a fit's rows be copied, pickled and saved."""

from abc import abstractmethod
from dataclasses import replace
from typing import Self

from mest_jax.report.summary import Printable
from mest_jax.runtime.scope import float64
from mest_jax.storage import saved
from mest_jax.storage.container import Entries
from mest_jax.types import Path


class Portable(Printable):
    """A frozen dataclass. A copy shares the rows, which nothing changes; a pickle leaves them."""

    @float64()
    def save(self, path: Path) -> None:
        """Write a file for `mx.load`, with no data and no code in it.

        A file at `path` is replaced in one step, so a failure leaves it as it was.
        """
        saved.write(path, self._without_rows()._entries())

    def __deepcopy__(self, memo: object = None) -> Self:
        return replace(self)  # type: ignore[type-var]

    __copy__ = __deepcopy__

    @float64()
    def __getstate__(self) -> dict[str, object]:
        return vars(self._without_rows())

    @abstractmethod
    def _without_rows(self) -> Self: ...

    @abstractmethod
    def _entries(self) -> Entries: ...
