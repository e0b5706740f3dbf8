"""Refusing at once what this machine could never hold. The system would kill the process later."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from mest_jax.errors import InputError
from mest_jax.runtime import settings

_CONTROL_GROUPS = Path("/sys/fs/cgroup")


def require_room(count: int, bytes_each: float, name: str) -> None:
    """`count` is the argument `name`, and each unit of it takes `bytes_each` at the least."""
    if count * bytes_each > (limit := memory_limit()):
        most = int(float(f"{0.95 * limit / bytes_each:.2g}"))
        raise InputError(
            f"{name}={count:,} needs about {count * bytes_each / 1e9:,.1f} GB of memory, and this "
            f"process may have {limit / 1e9:,.1f} GB. That holds at most about {name}={most:,}."
        )


def memory_limit() -> float:
    """The bytes that this process may have."""
    if sys.platform == "win32":
        return float("inf")  # It raises MemoryError in time.
    import resource

    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    limit = settings.current().memory or _installed()
    return min(limit, address_space) if address_space > 0 else limit


@cache
def _installed() -> int:
    """The machine's memory, or the share of it that a container or a scheduler allows."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, controller, group in groups:
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents) if name else ():
            with suppress(OSError, ValueError):
                limits.append(int((_CONTROL_GROUPS / controller / folder / str(name)).read_text()))
    return min(limits)
