"""Exchanges between the processes of one `jax.distributed` job, which all make the same calls."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from mest_jax.errors import InputError

Item = TypeVar("Item")


class _Failure(NamedTuple):
    error: Exception


def gather(item: Item) -> list[Item]:
    """Every process's `item`, in the order of the processes. Raises what any of them raised."""
    items = _exchange(item)
    for process, other in enumerate(items):
        if isinstance(other, _Failure):
            other.error.add_note(f"Raised in process {process}.")
            other.error.__dict__["is_shared"] = True
            raise other.error
    return items


def count_before(count: int) -> int:
    """The sum of `count` over the processes before this one."""
    return sum(gather(count)[: jax.process_index()])


def require_same(what: str, item: object) -> None:
    if any(other != item for other in gather(item)):
        raise InputError(f"The processes differ in {what}. They must all make the same call.")


@contextmanager
def failing_together(is_needed: bool) -> Iterator[None]:
    """Raise one process's error in all of them; the others would wait for it without end."""
    try:
        yield
    except Exception as error:
        if is_needed and not getattr(error, "is_shared", False):
            _exchange(_Failure(error))
            error.__dict__["is_shared"] = True
        raise
    if is_needed:
        gather(None)


def _exchange(item: Item) -> list[Item]:
    from jax.experimental.multihost_utils import process_allgather

    message = np.frombuffer(pickle.dumps(item), np.uint8)
    with jax.default_device(None):
        lengths = process_allgather(np.int64(len(message)))
        # Each new length would compile a new program.
        padded = np.pad(message, (0, 2 ** int(lengths.max()).bit_length() - len(message)))
        return [pickle.loads(row.tobytes()) for row in process_allgather(padded)]
