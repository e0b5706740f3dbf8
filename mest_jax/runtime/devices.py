"""Which devices to use, and how much they hold."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from numpy.typing import DTypeLike

from mest_jax.errors import InputError
from mest_jax.runtime import settings
from mest_jax.runtime.scope import default_device, free_bytes

DeviceChoice: TypeAlias = jax.Device | Sequence[jax.Device]


class Devices(NamedTuple):
    """This process's devices, and whether the other processes of the job take part."""

    local: tuple[jax.Device, ...]
    spans_processes: bool = False


def read_devices(devices: DeviceChoice | None) -> Devices:
    """By default all local accelerators, unless `jax.default_device` has chosen one."""
    if devices is None:
        first = default_device()
        is_alone = first.platform == "cpu" or jax.config.jax_default_device is not None  # type: ignore[attr-defined]
        return Devices((first,) if is_alone else tuple(jax.local_devices()))
    chosen: list[jax.Device] = (
        list(devices) if isinstance(devices, list | tuple | np.ndarray) else [devices]
    )
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise InputError(f"devices must be JAX devices, such as jax.devices(), not {devices!r}.")
    processes = {device.process_index for device in chosen}
    if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise InputError("devices must belong to this process alone, or to all of the processes.")
    local = (d for d in dict.fromkeys(chosen) if d.process_index == jax.process_index())
    return Devices(tuple(local), len(processes) > 1)


def read_dtype(dtype: DTypeLike | None) -> np.dtype:
    if dtype is not None and dtype not in ("float32", "float64", float):
        dtype = getattr(dtype, "__name__", str(dtype))
    if dtype not in (None, "float32", "float64", float):
        raise InputError(f"dtype must be float64 or float32, not {dtype}.")
    return np.dtype(dtype)


def is_host(device: jax.Device) -> bool:
    """Whether compiled code reads NumPy's aligned arrays in place there, with no transfer."""
    return device.platform == "cpu" and device.id == 0


def capacity(device: jax.Device) -> float:
    """The bytes of data that may stay on a device, leaving as much again to work in."""
    limit = settings.current().capacity
    return limit or (np.inf if device.platform == "cpu" else free_bytes(device) / 2)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
