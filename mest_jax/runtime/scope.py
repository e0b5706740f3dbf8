"""The JAX settings, device and threads under which our code runs."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from threading import local
from typing import TypeVar

import jax
import numpy as np

from mest_jax.runtime.jax_options import overrides

Item = TypeVar("Item")
Output = TypeVar("Output")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Past this many, threads mostly wait for Python's interpreter lock.
_THREADS = min(CORES, 16)
_CPU_WORKING_BYTES = 2**29
_SMALL_ACCELERATOR_BYTES = 2**33

# Compiler settings. XLA leaves 512-bit vectors unused by default; and for the small algebra of a
# solver's step, optimising takes far longer than it saves.
OVER_ROWS: dict[str, int] = {"xla_cpu_prefer_vector_width": 512}
QUICK_TO_COMPILE: dict[str, int | bool] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK_TO_COMPILE["xla_cpu_use_fusion_emitters"] = False

_thread = local()
_pool = ThreadPoolExecutor(_THREADS, "mest_jax", lambda: setattr(_thread, "is_worker", True))


@contextmanager
def float64() -> Iterator[None]:
    """Run in double precision and under JAX's defaults, whatever the caller has set.

    Also a decorator. The settings are per thread, and restored on exit.
    """
    with jax.enable_x64(True), np.errstate(all="ignore"), ExitStack() as stack:
        for setting in overrides():
            stack.enter_context(setting)
        yield


def default_device() -> jax.Device:
    """The device that JAX would use now, following `jax.default_device`."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def workers(device: jax.Device) -> int:
    """How many calls to keep running on `device` at once."""
    # XLA's CPU backend hardly parallelises within one small call; an accelerator does.
    return _THREADS if device.platform == "cpu" else 1


def working_bytes(device: jax.Device) -> int:
    """The memory that one worker may use for temporaries."""
    if device.platform == "cpu":
        return _CPU_WORKING_BYTES // workers(device)
    return free_bytes(device) // 4


def free_bytes(accelerator: jax.Device) -> int:
    # Some allocators keep no statistics.
    memory = accelerator.memory_stats() or {}
    return memory.get("bytes_limit", _SMALL_ACCELERATOR_BYTES) - memory.get("bytes_in_use", 0)


def in_parallel(
    work: Callable[[Item], Output], items: Sequence[Item], *devices: jax.Device
) -> Iterator[Output]:
    """Yield `work(item)` in order, with few results waiting at any time.

    Item k runs with `devices[k]` as the default device, starting again from the first.
    """

    def placed(k: int) -> Output:
        with jax.default_device(devices[k % len(devices)]):
            return work(items[k])

    at_once = workers(devices[0]) * len(devices)
    if min(at_once, len(items)) <= 1 or getattr(_thread, "is_worker", False):
        yield from map(placed, range(len(items)))
        return
    waiting: deque[Future[Output]] = deque()
    try:
        for k in range(len(items)):
            waiting.append(_pool.submit(copy_context().run, float64()(placed), k))
            # An accelerator has memory for one item; a CPU's threads should never run dry.
            if len(waiting) >= (2 * _THREADS + 1 if devices[0].platform == "cpu" else at_once):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
