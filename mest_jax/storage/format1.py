"""Reading a checkpoint of format 1, an SQLite database, into the keys of format 2."""

import json
import re
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mest_jax.storage import layouts
from mest_jax.storage.container import Entries
from mest_jax.storage.plausibility import signs_of_damage

_SIGNATURE = b"SQLite format 3\0"
_COLUMNS = {
    "numbers": "<i8",
    "outcomes": "i1",
    "parameters": "<f8",
    "estimates": "<f8",
    "errors": "<f8",
}
_DESIGN = ("weights", "frequencies", "strata")
_PROBES = {
    "function": "scores",
    "objective": "objectives",
    "estimate": "estimate",
    "transform": "transform",
    "random draws": "draws",
}
# What damaged pages, text, keys and lengths raise.
_MALFORMED = sqlite3.Error, ValueError, LookupError, TypeError, AttributeError, MemoryError


class Database(NamedTuple):
    """`size` is in bytes. Without a header, it has no blocks."""

    size: int
    header: Entries | None
    blocks: list[Entries]
    damage: list[str]


NOTHING = Database(0, None, [], [])


def is_format_1(data: bytes) -> bool:
    version, application = int.from_bytes(data[60:64]), data[68:72]
    return data.startswith(_SIGNATURE) and (version, application) == (1, b"mest")


def read(data: bytes, path: Path) -> Database:
    """`data` came from `path`. SQLite opens a private copy, so it changes and locks nothing."""
    page, journal = max(int.from_bytes(data[16:18]), 512), b""
    with suppress(FileNotFoundError):  # With it, SQLite undoes a write that a kill cut short.
        journal = Path(f"{path}-journal").read_bytes()
    size, damage = page * int.from_bytes(data[28:32]), []
    if journal:
        size = len(data)
    elif size > len(data):  # SQLite would refuse to read any of it.
        damage, pages = [f"it lacks its last {size - len(data):,} bytes"], -(-len(data) // page)
        data = (data[:28] + pages.to_bytes(4) + data[32:]).ljust(page * pages, b"\0")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "copy").write_bytes(data)
        Path(folder, "copy-journal").write_bytes(journal)
        address = Path(folder, "copy").as_uri() + "?nolock=1"
        with closing(sqlite3.connect(address, uri=True)) as database:
            try:
                entries = database.execute("SELECT name, json FROM job")
                header = _header(**{name: json.loads(text) for name, text in entries})
            except _MALFORMED:
                return Database(size, None, [], [*damage, "its header cannot be read"])
            blocks, is_whole = _blocks(database, header)
    damage += ["some of its blocks cannot be read"] * (not is_whole)
    return Database(size, header, blocks, damage or signs_of_damage(header, blocks))


def _header(identity: Entries, plan: Entries, subject: Entries) -> Entries:
    """Raises ValueError if two entries that should be the same are not."""
    exact, count = identity["exact"], len(subject["estimate"])
    names = exact["parameter names"], subject["layout"]["names"]
    if any(plan[key] != exact[key] for key in ("scheme", "seed", "rate")) or names[0] != names[1]:
        raise ValueError
    layouts.decode(subject["layout"])

    def vector(key: str, dtype: type) -> np.ndarray | None:
        values = subject.get(key, False) if key == "blind" else subject[key]
        return None if values is None else np.broadcast_to(np.array(values, dtype), count)

    scheme = _scheme(exact["scheme"])
    design = [digest or None for digest in exact["weights, clusters or strata"]]
    given = design.pop() if scheme["scheme"] == "weights" else None
    settings = {
        "rows": exact["data"][0],
        "data": exact["data"][1:],
        **dict(zip(_DESIGN, design, strict=False)),
        "clusters": design[len(_DESIGN) :] or None,
        "replicate_weights": given,
        "constraints": exact["bounds or fixed values"],
        **scheme,
        **{key: exact[key] for key in ("seed", "tol", "dtype", "studentize", "rate")},
    }
    close = {_PROBES[name]: np.array(pair[0], float) for name, pair in identity["close"].items()}
    points = np.array(identity["points"], float)
    if close["estimate"].shape != points.shape[1:] or close["transform"].shape[1:] != (count,):
        raise ValueError
    return {
        "identity": {"exact": settings, "close": close, "points": points},
        "plan": {
            **{key: int(plan[key]) for key in ("reps", "seed", "size", "population")},
            **{key: plan[key] for key in ("replace", "rate", "cause")},
            "interval": plan["method"],
            "refused": list(plan["refused"]),
        },
        "subject": {
            **subject["layout"],
            **{key: vector(key, float) for key in ("estimate", "se", "acceleration")},
            **{key: vector(key, bool) for key in ("unidentified", "irregular", "constant")},
            "studentizing_error": vector("error", float),
            "rests_on_one_unit": vector("blind", bool),
        },
        "text": {
            "sample": plan["sample"],
            "scheme": plan["scheme"],
            "scheme_note": plan.get("note", ""),
            "subject_notes": subject["notes"],
            "refusals": plan["refused"],
        },
    }


def _scheme(words: str) -> Entries:
    """Format 1 has a scheme only as one of a fixed set of phrases."""
    first, *others = re.sub("[(),]", "", words).lower().split()
    number = next((int(word) for word in others if word.isdigit()), None)
    return {
        "scheme": "weights" if first == "the" else first,
        "m": number if first in ("m-out-of-n", "subsampling") else None,
        "block_length": number if first in ("stationary", "moving-block") else None,
        "multipliers": others[0] if first == "wild" else None,
    }


def _blocks(database: sqlite3.Connection, header: Entries) -> tuple[list[Entries], bool]:
    """Those that can be read, and whether all could."""
    rows, blocks, is_whole = set(), [], False
    # A damaged page stops a scan, so there is one from each end.
    for order in ("ASC", "DESC"):
        with suppress(*_MALFORMED):
            for (row,) in database.execute(f"SELECT rowid FROM blocks ORDER BY rowid {order}"):
                rows.add(row)
    for row in sorted(rows):
        with suppress(*_MALFORMED):
            query = f"SELECT size, {', '.join(_COLUMNS)} FROM blocks WHERE rowid = ?"
            blocks.append(_block(header, *database.execute(query, (row,)).fetchone()))
    with suppress(*_MALFORMED):
        is_whole = database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    return blocks, is_whole and len(blocks) == max(rows, default=0)


def _block(header: Entries, size: int, *blobs: bytes) -> Entries:
    subject = header["subject"]
    block: Entries = {"size": int(size)}
    widths = {
        "parameters": header["identity"]["points"].shape[1],
        "estimates": len(subject["estimate"]),
        "errors": len(subject["estimate"]) * (subject["studentizing_error"] is not None),
    }
    for (key, dtype), blob in zip(_COLUMNS.items(), blobs, strict=True):
        if key != "estimates" or blob is not None:
            shape = (len(blobs[0]) // 8, *([widths[key]] if key in widths else []))
            block[key] = np.frombuffer(blob, dtype).reshape(shape)
    if "estimates" not in block and widths["estimates"] != widths["parameters"]:
        raise ValueError
    return block
