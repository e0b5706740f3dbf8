"""A job's header and its blocks of replicates, as the records of one file.

Each record names its job, so whatever jobs race for a path, their replicates never mix.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mest_jax.errors import InputError, listing
from mest_jax.storage import container, format1
from mest_jax.storage.container import Entries

# Damage costs a whole block.
_REPLICATES_IN_A_BLOCK = 256
# Another program's file may be huge, so only this much is searched for a sign that it is ours.
_BYTES_TO_RECOGNISE = 2**26
_BYTES_TO_COMPARE = 64


class Contents(NamedTuple):
    """What a file holds of the job that owns it.

    Attributes:
        header: None if no job has begun, or every copy is lost.
        unchecked: Blocks of format 1, which have no checksums.
        are_suspect: Whether those show signs of damage.
        is_format_1: Whether the header is of that format too.
        damage: A sentence on what is damaged, unless a resumed job has already dealt with it.
    """

    header: Entries | None
    blocks: list[Entries]
    unchecked: list[Entries]
    are_suspect: bool
    is_format_1: bool
    damage: str


class Checkpoint:
    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A checkpoint is the path of a file, not {path!r}.")
        self.path = Path(path).expanduser().resolve()
        if not (self.path.is_file() if self.path.exists() else self.path.parent.is_dir()):
            raise InputError(f"The checkpoint {self.path} must be a file in a folder that exists.")
        self._header: Entries = {}
        self._start, self._blocks_written = b"", 0
        self._damaged: list[list[int]] = []

    def read(self) -> Contents:
        data = self._bytes(_BYTES_TO_RECOGNISE)
        is_old = format1.is_format_1(data)
        if not is_old and not container.is_container(data):
            raise InputError(
                f"{self.path} is not a checkpoint or a saved result of mest_jax, or is damaged "
                "beyond recognition. It was left as it is."
            )
        data = self._bytes() if len(data) == _BYTES_TO_RECOGNISE else data
        intact = list(container.records(data))
        if (version := max((record.version for record in intact), default=0)) > container.VERSION:
            raise InputError(f"{self.path} has format {version}; upgrade mest_jax to read it.")
        headers, blocks = self._of_the_owner([record.fields() for record in intact])

        # A job of format 1 goes on in records after the end of its database.
        first = intact[0].start if intact else len(data)
        with self._naming_the_cause("read"):
            old = format1.read(data[:first], self.path) if is_old else format1.NOTHING
        self._start = data[:_BYTES_TO_COMPARE]
        self._damaged = container.damaged_spans(intact, min(old.size, first), len(data))
        self._header = max(reversed(headers), key=lambda h: h["plan"]["reps"], default={})
        mended = [span for header in headers for span in header["mended"]]
        damage = [_in_words(span, len(data)) for span in self._damaged if span not in mended]
        damage += [] if headers else old.damage
        report = f"The checkpoint {self.path} is damaged: {listing(damage, 4)}." * bool(damage)
        header, is_format_1 = self._header or old.header, bool(old.header and not headers)
        return Contents(header, blocks, old.blocks, bool(old.damage), is_format_1, report)

    def write_header(self, header: Entries) -> Contents | None:
        """Begin a job, or renew the header of the one last read.

        A new job may have lost a race for the file, so this returns what the file then holds.
        """
        is_new, job = not self._header, container.digest(header["identity"])
        self._header = {**header, "kind": "header", "job": job, "mended": self._damaged}
        self._append([self._header])
        return self.read() if is_new else None

    def add(self, size: int, columns: Entries) -> None:
        """Append replicates whose resamples have `size` units; `columns` have a row for each."""
        entries, block = [], {"kind": "block", "job": self._header["job"], "size": size}
        for begin in range(0, len(columns["numbers"]), _REPLICATES_IN_A_BLOCK):
            rows = slice(begin, begin + _REPLICATES_IN_A_BLOCK)
            entries.append(block | {key: column[rows] for key, column in columns.items()})
            self._blocks_written += 1
            # Copies of the header lie all over the file, yet take little of it.
            if self._blocks_written.bit_count() == 1:
                entries.append(self._header)
        self._keep_hold()
        self._append(entries)

    def _keep_hold(self) -> None:
        """Begin again if the file was deleted, and never add to one that has taken its place."""
        if self._bytes(_BYTES_TO_COMPARE) == self._start:
            return
        ours = self._header
        if self.read().header is None:
            self.write_header(ours)
        if self._header.get("job") != ours["job"]:
            raise InputError(
                f"Another job has replaced the checkpoint {self.path} during this one."
            )

    def _of_the_owner(self, entries: list[Entries]) -> tuple[list[Entries], list[Entries]]:
        """The headers and blocks of the first job to save replicates, or else of the first one."""
        headers, blocks = ([e for e in entries if e["kind"] == k] for k in ("header", "block"))
        if len(headers) + len(blocks) < len(entries):
            raise InputError(f"{self.path} is not a checkpoint. It was left as it is.")
        known = {header["job"] for header in headers}
        owner = next((e["job"] for e in (*blocks, *headers) if e["job"] in known), None)
        return [e for e in headers if e["job"] == owner], [e for e in blocks if e["job"] == owner]

    def _bytes(self, count: int = -1) -> bytes:
        if not self.path.exists():
            return b""
        with self._naming_the_cause("read"), self.path.open("rb") as file:
            return file.read(min(count, os.fstat(file.fileno()).st_size))

    def _append(self, entries: list[Entries]) -> None:
        with self._naming_the_cause("written"):
            container.append(self.path, entries)

    @contextmanager
    def _naming_the_cause(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = (
                "What it holds is intact, and once there is room the same call will resume."
                if is_full
                else "It must be a file that can be read and appended to."
            )
            message = f"The checkpoint {self.path} could not be {verb}: {error.strerror}. {advice}"
            raise OSError(error.errno, message) from error


def _in_words(span: list[int], size: int) -> str:
    start, stop = span
    if stop == size:
        return f"its last {stop - start:,} bytes are cut short or fail their checksum"
    return f"bytes {start:,} to {stop - 1:,} fail their checksum"
