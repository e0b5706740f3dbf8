"""An append-only file of self-delimiting, checksummed records; see docs/checkpoint_format.md.

No byte is ever overwritten, so a kill, a full disk or a second writer can spoil only the record
being written, and no lock is needed. A reader skips what fails its checksum, up to the next mark.
"""

import errno
import json
import math
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_128_digest

# The fields of a record: the values of JSON, or NumPy arrays.
Entries: TypeAlias = dict[str, Any]

VERSION = 2
MARK = b"\x89MEST\r\n\x1a"
_BODY_START = len(MARK) + 16
# The format's version, the record's place in the file, and the lengths of its text and arrays.
_FRAME = struct.Struct("<4Q")
_TEXT_START = _BODY_START + _FRAME.size


class Record(NamedTuple):
    """An intact record, from byte `start` to byte `stop`; its writer put it at `place`."""

    start: int
    stop: int
    place: int
    version: int
    text: memoryview
    arrays: memoryview

    def fields(self) -> Entries:
        def decoded(entry: Entries) -> Entries | np.ndarray:
            if "$array" not in entry:
                return entry
            dtype, shape, offset = entry["$array"]
            return np.frombuffer(self.arrays, dtype, math.prod(shape), offset).reshape(shape)

        return json.loads(bytes(self.text), object_hook=decoded)


def records(data: bytes, mark: bytes = MARK) -> Iterator[Record]:
    view, start = memoryview(data), data.find(mark)
    while 0 <= start <= len(data) - _TEXT_START:
        version, place, text_size, arrays_size = _FRAME.unpack_from(data, start + _BODY_START)
        middle = start + _TEXT_START + text_size
        stop, checksum = middle + arrays_size, data[start + len(MARK) : start + _BODY_START]
        if stop <= len(data) and xxh3_128_digest(view[start + _BODY_START : stop]) == checksum:
            parts = view[start + _TEXT_START : middle], view[middle:stop]
            yield Record(start, stop, place, version, *parts)
        else:
            stop = start + 1
        start = data.find(mark, stop)


def is_container(data: bytes) -> bool:
    """Whether a file that starts with `data` is one of these, perhaps empty or damaged.

    An archive that holds one has intact records too, but none in the place that it names.
    """
    return MARK.startswith(data[: len(MARK)]) or any(r.start == r.place for r in records(data))


def damaged_spans(intact: list[Record], start: int, stop: int) -> list[list[int]]:
    """The runs of bytes, from `start` to `stop`, that belong to no intact record."""
    edges = [start, *(edge for record in intact for edge in (record.start, record.stop)), stop]
    return [[low, high] for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]


def digest(fields: Entries) -> str:
    return xxh3_128_digest(b"".join(_encoded(fields))).hex()


def append(path: Path, entries: Iterable[Entries]) -> None:
    """Add a record for each entry, whose values are those of JSON, or NumPy arrays."""
    with path.open("ab") as file:
        # In one call, which the system keeps apart from another writer's.
        write(file, framed(entries, file.tell(), MARK, VERSION))


def framed(entries: Iterable[Entries], place: int, mark: bytes, version: int) -> bytes:
    parts: list[bytes] = []
    for text, arrays in map(_encoded, entries):
        body = _FRAME.pack(version, place, len(text), len(arrays)) + text + arrays
        parts += mark, xxh3_128_digest(body), body
        place += _BODY_START + len(body)
    return b"".join(parts)


def write(file: BinaryIO, data: bytes) -> None:
    """Through to the disk, where its file system can say so."""
    file.write(data)
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


def _encoded(fields: Entries) -> tuple[bytes, bytes]:
    arrays: list[bytes] = []

    def reference(value: np.ndarray | np.generic) -> object:
        if isinstance(value, np.generic):
            return value.item()
        dtype, offset = value.dtype.newbyteorder("<").str, sum(map(len, arrays))
        arrays.append(value.astype(dtype, copy=False).tobytes())
        return {"$array": [dtype, value.shape, offset]}

    text = json.dumps(fields, default=reference, allow_nan=False, separators=(",", ":"))
    return text.encode(), b"".join(arrays)
