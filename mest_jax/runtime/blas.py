"""Keeping the threads of BLAS out of the way of XLA's on a CPU."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

_LARGEST_SERIAL_MATRIX = 400
_limits: list[Any] = []
_limits_lock = Lock()


@contextmanager
def serial_if_small(size: int) -> Iterator[None]:
    """Use one BLAS thread for small matrices; idle ones spin, on cores that the rows need."""
    if size > _LARGEST_SERIAL_MATRIX:
        yield
        return
    with _limits_lock:
        _limits.append(_blas("scipy.linalg" in sys.modules).limit(limits=1))
    try:
        yield
    finally:
        # The setting is the whole process's, so overlapping calls unwind it as a stack.
        with _limits_lock:
            _limits.pop().restore_original_limits()


@cache
def _blas(has_scipy: bool) -> Any:
    """The libraries loaded so far. JAX loads SciPy's copy of BLAS when it first needs it."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
