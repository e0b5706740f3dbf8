"""A saved result: one checksummed record, which replaces its file in one step."""

import os
import secrets
from pathlib import Path

from mest_jax.errors import InputError
from mest_jax.storage import container, format1
from mest_jax.storage.container import Entries
from mest_jax.types import Path as PathLike

VERSION = 1
MARK = b"\x89MESTRES"


def write(path: PathLike, entries: Entries) -> None:
    target = _resolved(path)
    if not (target.is_file() if target.exists() else target.parent.is_dir()):
        raise InputError(f"{target} must be a file in a folder that exists.")
    if (start := _start_of(target)).startswith(container.MARK) or format1.is_format_1(start):
        raise InputError(
            f"{target} is a bootstrap's checkpoint. It was left as it is; choose another path."
        )
    data = container.framed([entries], 0, MARK, VERSION)
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            container.write(file, data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: PathLike) -> Entries | None:
    """None if the file is of another kind."""
    if not _start_of(source := _resolved(path)).startswith(MARK):
        return None
    data = source.read_bytes()
    record = next(container.records(data, MARK), None)
    if record is None or (record.start, record.stop) != (0, len(data)):
        raise InputError(
            f"The saved result {source} is damaged: it is cut short or fails its checksum."
        )
    if record.version > VERSION:
        raise InputError(f"{source} has format {record.version}; upgrade mest_jax to read it.")
    return record.fields()


def _resolved(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The path of a file is needed, not {path!r}.")
    return Path(path).expanduser().resolve()


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)
