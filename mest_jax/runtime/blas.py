"""Keeping the threads of BLAS out of the way of XLA's on a CPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

_LARGEST_SERIAL_MATRIX = 400
_restorers: list[Callable[[], None]] = []
_lock = Lock()


@contextmanager
def serial_if_small(size: int) -> Iterator[None]:
    """Use one BLAS thread for small matrices; idle ones spin, on cores that the rows need."""
    if size > _LARGEST_SERIAL_MATRIX:
        yield
        return
    with _lock:
        _restorers.append(
            _blas("scipy.linalg" in sys.modules).limit(limits=1).restore_original_limits
        )
    try:
        yield
    finally:
        # The setting is the whole process's, so overlapping calls unwind it as a stack.
        with _lock:
            _restorers.pop()()


@cache
def _blas(has_scipy: bool) -> "ThreadpoolController":
    """The libraries loaded so far. JAX loads SciPy's copy of BLAS when it first needs it."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
