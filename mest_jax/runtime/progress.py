"""Progress bars, which by default appear only in long runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

_SECONDS_BEFORE_A_BAR = 3.0
# A fit's first seconds go to compiling, which is not worth a bar.
_SECONDS_BEFORE_A_COUNT = 15.0

_on_pass: ContextVar[Callable[[], None] | None] = ContextVar("on_pass", default=None)


class Bar:
    """A tqdm bar that is made when it is first due, so that short runs need not import it."""

    def __init__(
        self,
        title: str,
        total: int | None,
        progress: bool | None,
        unit: str = "rep",
        patience: float = _SECONDS_BEFORE_A_BAR,
    ) -> None:
        self._options = {"desc": title, "total": total, "unit": unit}
        self._due = monotonic() + (patience if progress is None else 0 if progress else math.inf)
        self._done, self._bar = 0, None

    def update(self, count: int = 1) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif monotonic() >= self._due:
            from tqdm import tqdm

            self._bar = tqdm(initial=self._done, **self._options)

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def counting_passes(progress: bool | None) -> Iterator[None]:
    with Bar("Fit", None, progress, " passes", _SECONDS_BEFORE_A_COUNT) as bar:
        token = _on_pass.set(bar.update)
        try:
            yield
        finally:
            _on_pass.reset(token)


def count_pass() -> None:
    if (report := _on_pass.get()) is not None:
        report()
