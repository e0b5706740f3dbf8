"""Arrays that are mapped from a file. Reading one past the file's end kills the process."""

import errno
import mmap
import re

import numpy as np

from mest_jax.errors import InputError


def is_mapped(array: object) -> bool:
    return isinstance(_base(array), mmap.mmap)


def require_readable(array: object, name: str) -> None:
    """Call this just before each read of an array that the caller may have mapped."""
    base = _base(array)
    mapping = base.obj if isinstance(base, memoryview) else base
    if isinstance(mapping, mmap.mmap) and not _is_backed(mapping):
        raise InputError(
            f"The file behind {name} has changed since it was mapped: it is shorter, or closed. "
            "Map it again, and fit again."
        )


def _base(array: object) -> object:
    while isinstance(array, np.ndarray):
        array = array.base
    return array


def _is_backed(mapping: mmap.mmap) -> bool:
    if mapping.closed:
        return False
    # Only its text gives a mapping's place in the file.
    offset = re.search(r"offset=(\d+)", repr(mapping))
    try:
        return mapping.size() >= len(mapping) + (int(offset[1]) if offset else 0)
    except (OSError, ValueError) as error:  # It has no file to ask, or a server has lost it.
        return getattr(error, "errno", None) != errno.ESTALE
