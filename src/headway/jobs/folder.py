"""The data folder: its layout, its format and its lock."""

import os
import re
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from headway.exceptions import StorageError
from headway.jobs.records import ID_PATTERN

FORMAT = 3
"""The index's `user_version`. It covers all but `responses/`, so a change to the spools or the
records that older folders do not satisfy needs a higher number and a migration."""
FORMAT_WITH_SPOOLED_FILES = 4
"""The same schema. Version 0.1.0 would delete a spool that holds a file's only copy, so a folder
that gets such a file takes this number, which that version refuses."""

_SCHEMA = """
CREATE TABLE files (
    serial INTEGER PRIMARY KEY, id TEXT UNIQUE, tenant TEXT, purpose TEXT, expires_at INTEGER,
    record TEXT
);
CREATE TABLE batches (
    serial INTEGER PRIMARY KEY, id TEXT UNIQUE, tenant TEXT, has_ended INTEGER, record TEXT
);
CREATE INDEX unended ON batches (serial) WHERE NOT has_ended;
CREATE INDEX expiring ON files (expires_at) WHERE expires_at IS NOT NULL
"""

RESERVE_BYTES = 2**20
"""Kept free for the index, so that a file can be deleted or a batch ended on a full disk."""


def default_path(port: int) -> Path:
    return platformdirs.user_data_path("headway", appauthor=False) / f"port-{port}"


def connect(path: Path) -> sqlite3.Connection:
    """No other process can use the database until this closes, or this process dies."""
    database = sqlite3.connect(path, timeout=0, check_same_thread=False)
    # In this mode the log has no memory-mapped index, which could crash on a full disk.
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    return database


class DataFolder:
    """A file's content is written first, and exists for clients once the index lists it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reserve = path / "headway.reserve"

    def open_index(self) -> sqlite3.Connection:
        with self.explained(), ExitStack() as undo:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            index = undo.enter_context(closing(connect(self.path / "headway.sqlite")))
            self._prepare(index)
            for name in ("files", "batches"):
                (self.path / name).mkdir(0o700, exist_ok=True)
            self.fill_reserve()
            _sync(self.path)
            undo.pop_all()
        return index

    def content(self, file_id: str) -> Path:
        return self.path / "files" / file_id

    def spool(self, batch_id: str) -> Path:
        return self.path / "batches" / f"{batch_id}.sqlite"

    def responses(self, name: str) -> Path:
        """A database of stored responses. Version 0.1.0 ignores these, and leaves them alone."""
        return self.path / "responses" / f"{name}.sqlite"

    def create_private(self, path: Path) -> None:
        """Makes an empty file, unless it exists. SQLite gives a log its database's permissions."""
        path.parent.mkdir(0o700, exist_ok=True)
        path.touch(0o600)
        self.sync(path)
        _sync(self.path)

    @contextmanager
    def writing(self, file_id: str) -> Iterator[BinaryIO]:
        """After the block, the content is synced to disk. If the block fails, it is removed."""
        path = self.content(file_id)
        try:
            with self.explained():
                with path.open("wb") as content:
                    yield content
                self.sync(path)
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    @contextmanager
    def using_reserve(self) -> Iterator[None]:
        """Deletes the reserve file for the block, and refills it afterwards."""
        with self.explained():
            self._reserve.unlink(missing_ok=True)
        try:
            yield
        finally:
            self.fill_reserve()

    def fill_reserve(self) -> None:
        """Grows the reserve file towards its size, as far as the disk allows."""
        with suppress(OSError), self._reserve.open("ab", buffering=0) as reserve:
            # Random, since a file system that compresses would give zeros no room.
            reserve.write(os.urandom(max(0, RESERVE_BYTES - reserve.tell())))

    def sync(self, path: Path) -> None:
        _sync(path)
        _sync(path.parent)

    def remove_spool(self, batch_id: str) -> None:
        for suffix in (".sqlite", ".sqlite-wal"):
            self.spool(batch_id).with_suffix(suffix).unlink(missing_ok=True)

    def sweep(self, wanted: Collection[str]) -> None:
        """Removes the orphans of a crash. Files with other names are the user's, and stay."""
        for path in [*self.path.glob("files/*"), *self.path.glob("batches/*")]:
            if re.fullmatch(ID_PATTERN, path.stem) and path.stem not in wanted:
                path.unlink()

    @contextmanager
    def explained(self, file: Path | None = None) -> Iterator[None]:
        """Raises the block's errors as `StorageError`, which names `file` or else the folder."""
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            if getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY":
                raise StorageError(
                    f"another Headway is using the data folder {self.path}; stop it, or give this "
                    "one a folder of its own"
                ) from None
            cause = getattr(error, "strerror", None) or error
            where = file or f"the data folder {self.path}"
            raise StorageError(f"cannot use {where}: {cause}") from None

    def _prepare(self, index: sqlite3.Connection) -> None:
        (version,) = index.execute("PRAGMA user_version").fetchone()
        if version not in (0, FORMAT, FORMAT_WITH_SPOOLED_FILES):
            age = "a newer" if version > FORMAT else "an unreleased"
            raise StorageError(
                f"the data folder {self.path} is from {age} version of Headway: its format is "
                f"{version}, and this one reads {FORMAT}; use that version, or another folder"
            )
        # Each commit reuses the log from its start, so that a change seldom needs free space.
        index.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 1;"
            " BEGIN EXCLUSIVE; COMMIT"
        )
        if not version:
            index.executescript(f"BEGIN; {_SCHEMA}; PRAGMA user_version = {FORMAT}; COMMIT")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
