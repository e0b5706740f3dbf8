"""A job's replicates on disk, in an SQLite file. docs/jobs.md defines the format.

SQLite's transactions are what make it safe from a kill, a full disk and a second job.
"""

import json
import os
import sqlite3
from collections import defaultdict, namedtuple
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mest_jax.errors import InputError
from mest_jax.problem.parameters import Layout
from mest_jax.problem.tree import flatten
from mest_jax.resample.records import Plan, Replicates, Subject

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"mest")
_BLOBS = "numbers BLOB, outcomes BLOB, parameters BLOB, estimates BLOB, errors BLOB"
_TYPES = ("<i8", "i1", "<f8", "<f8", "<f8")
_SECONDS_TO_WAIT_FOR_A_LOCK = 600


class Checkpoint:
    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A checkpoint is the path of a file, not {path!r}.")
        self.path = Path(path).expanduser().resolve()
        if self.path.is_dir() or not self.path.parent.is_dir():
            raise InputError(f"The checkpoint {self.path} must be a file in a folder that exists.")

    def header(self) -> dict[str, Any] | None:
        """The job's identity, plan and subject; None if no job has begun."""
        if not self.path.exists():
            return None
        with self._open() as database:
            return self._header(database)

    def begin(self, identity: dict[str, Any], plan: Plan, subject: Subject) -> dict[str, Any]:
        """Record the job, unless another came first. Returns the header that stands."""
        with self._open() as database:
            database.execute("BEGIN IMMEDIATE")
            if self._header(database) is None:
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {VERSION}")
                database.execute("CREATE TABLE job (name TEXT PRIMARY KEY, json TEXT)")
                database.execute(f"CREATE TABLE blocks (size INTEGER, {_BLOBS})")
                parts = {"identity": identity, "plan": plan._asdict(), "subject": subject._asdict()}
                entries = [(k, json.dumps(part, default=_encoded)) for k, part in parts.items()]
                database.executemany("INSERT INTO job VALUES (?, ?)", entries)
            return self._header(database)

    def extend(self, reps: int) -> None:
        with self._open() as database:
            update = "UPDATE job SET json = json_set(json, '$.reps', ?) WHERE name = 'plan'"
            database.execute(update, (reps,))

    def add(self, size: int, block: Replicates) -> None:
        """Append replicates whose resamples have `size` units."""
        blobs: list[Any] = [a.astype(t).tobytes() for a, t in zip(block, _TYPES, strict=True)]
        blobs[3] = None if blobs[3] == blobs[2] else blobs[3]
        with self._open() as database:
            database.execute("INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?)", (size, *blobs))

    def blocks(self) -> dict[int, list[Replicates]]:
        """By the size of their resamples, in the order written."""
        found = defaultdict(list)
        with self._open() as database:
            for size, *blobs in database.execute("SELECT * FROM blocks ORDER BY rowid"):
                blobs[3] = blobs[2] if blobs[3] is None else blobs[3]
                numbers, outcomes, *tables = map(np.frombuffer, blobs, _TYPES)
                tables = [table.reshape(len(numbers), -1) for table in tables]
                found[size].append(Replicates(numbers, outcomes, *tables))
        return found

    def _header(self, database: sqlite3.Connection) -> Any:
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not tables and not application:
            return None
        if application != _APPLICATION_ID:
            raise InputError(f"{self.path} is not a checkpoint of mest_jax. It was left as it is.")
        if version > VERSION:
            raise InputError(f"{self.path} has format {version}; upgrade mest_jax to read it.")
        parts = {name: json.loads(text) for name, text in database.execute("SELECT * FROM job")}
        return {**parts, "plan": Plan(**parts["plan"])}

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            database = sqlite3.connect(self.path, timeout=_SECONDS_TO_WAIT_FOR_A_LOCK)
            with closing(database), database:
                yield database
        except sqlite3.OperationalError as error:
            raise OSError(
                f"The checkpoint {self.path} could not be used: {error}. What it holds is "
                "intact, and the same call will resume from there."
            ) from error
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self.path} is damaged or is not a checkpoint: {error}. It was left as it is."
            ) from error


def _encoded(value: Any) -> Any:
    if isinstance(value, Layout):
        return {"names": value.names, "tree": _outline(value.unflatten(np.zeros(value.size)))}
    return value.tolist()


def _outline(node: Any) -> dict[str, Any]:
    if hasattr(node, "shape"):
        return {"shape": node.shape}
    if isinstance(node, dict):
        return {"dict": [(k if type(k) is int else str(k), _outline(v)) for k, v in node.items()]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [*map(_outline, node)]}
    children = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)[0]
    if not all(hasattr(key, "name") for (key,), _ in children):
        return _outline([child for _, child in children])
    return {"fields": [(key.name, _outline(child)) for (key,), child in children]}


def _zeros(outline: dict[str, Any]) -> Any:
    ((kind, parts),) = outline.items()
    if kind == "shape":
        return np.zeros(parts)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_zeros, parts))
    entries = {key: _zeros(part) for key, part in parts}
    return (
        entries if kind == "dict" else namedtuple("Params", entries, rename=True)(*entries.values())
    )


def read_subject(layout: dict[str, Any], notes: list[str], **arrays: Any) -> Subject:
    """From the entries of a header's subject."""
    tree = flatten(_zeros(layout["tree"]), "theta")
    arrays = {name: None if values is None else np.array(values) for name, values in arrays.items()}
    shapes = [leaf.shape for leaf in tree.leaves]
    return Subject(Layout(tree, shapes, layout["names"]), notes=notes, **arrays)
