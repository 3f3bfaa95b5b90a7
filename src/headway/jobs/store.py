"""The index of files and batches. A change is on the disk when its method returns."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import BinaryIO, Generic, NamedTuple, TypeVar

from pydantic import TypeAdapter

from headway.exceptions import StorageError
from headway.jobs.folder import FORMAT_WITH_SPOOLED_FILES, DataFolder, default_path
from headway.jobs.records import Batch, File, SpooledFile, now
from headway.jobs.spool import Spool
from headway.protocols.openai.batches import BatchesQuery, FilesQuery
from headway.protocols.openai.errors import NotFound

T = TypeVar("T")
_FILE, _BATCH = TypeAdapter(File), TypeAdapter(Batch)
_PIECE_BYTES = 2**18
_SPOOL = "json_extract(record, '$.in_spool.batch_id')"
"""SQL for the id of the batch whose spool holds a file's content, or NULL."""
_WITH_UNANSWERED = """json_insert(record, '$.tally.unanswered',
    json_extract(record, '$.tally.failed')
    * (json_extract(record, '$.status') IN ('cancelled', 'expired')))"""
"""SQL for a batch's record. Where `unanswered` is absent, as version 0.1.0 leaves it, a halted
batch's failed lines count as unanswered."""


class ListPage(NamedTuple, Generic[T]):
    items: list[T]
    has_more: bool


class JobStore:
    """Methods block, are thread-safe, and raise `StorageError`. The first call opens the folder."""

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder
        self._index: sqlite3.Connection | None = None
        self._lock = RLock()
        self._spools: dict[str, Spool] = {}  # ended batches' spools, shared by readers

    @property
    def is_open(self) -> bool:
        return self._index is not None

    def open(self) -> sqlite3.Connection:
        with self._lock:
            if self._index is None:
                self._index = self.folder.open_index()
                with self._transaction() as index:
                    kept = index.execute(
                        f"SELECT coalesce({_SPOOL}, id) FROM files WHERE record IS NOT NULL"
                    )
                    wanted = {id for (id,) in kept} | self._inputs_in_use()
                    self.folder.sweep(wanted | {batch.id for batch in self.unended()})
            return self._index

    def close(self) -> None:
        with self._lock:
            for spool in self._spools.values():
                spool.close()
            if self._index:
                self._index.close()

    def add_file(self, file: File) -> None:
        with self._transaction() as index:
            _insert(index, file)

    def file(self, id: str, tenant: str, field: str = "file_id") -> File:
        self._expire_files()
        with self._transaction() as index:
            query = "SELECT record FROM files WHERE id = ? AND tenant = ? AND record IS NOT NULL"
            for (record,) in index.execute(query, (id, tenant)):
                return _FILE.validate_json(record)
        raise NotFound(f"there is no file {id!r:.100}", field)

    def open_content(self, id: str, tenant: str) -> tuple[File, Iterator[bytes]]:
        """The content comes in pieces, and stays readable if the file is deleted meanwhile."""
        with self._transaction():
            file = self.file(id, tenant)
            if not (part := file.in_spool):
                return file, _read(self.folder.content(id).open("rb"))
            if part.batch_id not in self._spools:
                self._spools[part.batch_id] = Spool(self.folder, part.batch_id)
            return file, _read_spooled(self._spools[part.batch_id], part)

    def files(self, tenant: str, query: FilesQuery) -> ListPage[File]:
        self._expire_files()
        condition = "record IS NOT NULL AND (:purpose IS NULL OR purpose = :purpose)"
        return self._list("files", _FILE, tenant, query, query.order, condition)

    def delete_file(self, id: str, tenant: str) -> None:
        with self._lock:
            self._delete(self.file(id, tenant).id)

    def release_input(self, file_id: str) -> None:
        """Removes a deleted file's content, unless a batch has yet to read it."""
        with self._transaction() as index:
            gone = index.execute("SELECT 1 FROM files WHERE id = ? AND record IS NULL", (file_id,))
            if gone.fetchone() and file_id not in self._inputs_in_use():
                self.folder.content(file_id).unlink(missing_ok=True)

    def release_spool(self, batch_id: str) -> None:
        """Removes an ended batch's spool, unless a file is read from it."""
        with self._transaction() as index:
            query = f"SELECT 1 FROM files WHERE purpose = 'batch_output' AND {_SPOOL} = ?"
            if not index.execute(query, (batch_id,)).fetchone():
                self._spools.pop(batch_id, None)  # it closes once its last reader has let go
                self.folder.remove_spool(batch_id)

    def add_batch(self, batch: Batch) -> None:
        with self._transaction() as index:
            self.file(batch.input_file_id, batch.tenant, "input_file_id")
            _save(index, batch, ())

    def save_batch(self, batch: Batch, outputs: Sequence[File] = ()) -> None:
        self._commit_with_reserve(lambda index: _save(index, batch, outputs))

    def batch(self, id: str, tenant: str) -> Batch:
        with self._transaction() as index:
            query = "SELECT record FROM batches WHERE id = ? AND tenant = ?"
            for (record,) in index.execute(query, (id, tenant)):
                return _BATCH.validate_json(record)
        raise NotFound(f"there is no batch {id!r:.100}", "batch_id")

    def batches(self, tenant: str, query: BatchesQuery) -> ListPage[Batch]:
        return self._list("batches", _BATCH, tenant, query, "desc")

    def unended(self) -> list[Batch]:
        with self._transaction() as index:
            rows = index.execute("SELECT record FROM batches WHERE NOT has_ended ORDER BY serial")
            return [_BATCH.validate_json(record) for (record,) in rows]

    def ended(self, limit: int) -> tuple[list[Batch], int]:
        """The newest batches that have ended, of all tenants, and how many have."""
        with self._transaction() as index:
            query = f"SELECT {_WITH_UNANSWERED} FROM batches WHERE has_ended ORDER BY serial DESC"
            rows = index.execute(f"{query} LIMIT ?", (limit,))
            batches = [_BATCH.validate_json(record) for (record,) in rows]
            (count,) = index.execute(
                "SELECT (SELECT count(*) FROM batches) - count(*) FROM batches WHERE NOT has_ended"
            ).fetchone()
            return batches, count

    def _list(
        self,
        table: str,
        record_type: TypeAdapter[T],
        tenant: str,
        query: FilesQuery | BatchesQuery,
        order: str,
        condition: str = "TRUE",
    ) -> ListPage[T]:
        """One page of a tenant's records. The SQL `condition` may name the query's fields."""
        after, sign = query.after, "<" if order == "desc" else ">"
        with self._transaction() as index:
            find = f"SELECT serial FROM {table} WHERE id = ? AND tenant = ?"
            (serial,) = index.execute(find, (after, tenant)).fetchone() or (None,)
            if after and serial is None:
                raise NotFound(f"after must be an id from this list; got {after!r:.100}", "after")
            rows = index.execute(
                f"SELECT record FROM {table} WHERE tenant = :tenant AND {condition}"
                f" AND (:serial IS NULL OR serial {sign} :serial)"
                f" ORDER BY serial {order} LIMIT :limit + 1",
                {**vars(query), "tenant": tenant, "serial": serial},
            )
            items = [record_type.validate_json(record) for (record,) in rows]
        return ListPage(items[: query.limit], len(items) > query.limit)

    def _inputs_in_use(self) -> set[str]:
        return {batch.input_file_id for batch in self.unended() if batch.in_progress_at is None}

    def _expire_files(self) -> None:
        with self._transaction() as index:
            due = index.execute("SELECT id FROM files WHERE expires_at <= ?", (now(),)).fetchall()
        for (id,) in due:
            self._delete(id)

    def _delete(self, file_id: str) -> None:
        """Keeps the row, so that a client can still page from a file that it has just deleted."""
        with self._transaction() as index:
            query = f"SELECT {_SPOOL} FROM files WHERE id = ?"
            (spool,) = index.execute(query, (file_id,)).fetchone()
        clear = "UPDATE files SET record = NULL, expires_at = NULL WHERE id = ?"
        self._commit_with_reserve(lambda index: index.execute(clear, (file_id,)))
        self.release_input(file_id)
        if spool:
            self.release_spool(spool)
        with self._lock:
            self.folder.fill_reserve()

    def _commit_with_reserve(self, change: Callable[[sqlite3.Connection], object]) -> None:
        """On a full disk, frees the reserve file and retries. Only for changes that free space."""
        with self._lock:
            try:
                with self._transaction() as index:
                    change(index)
            except StorageError:
                with self.folder.using_reserve(), self._transaction() as index:
                    change(index)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self.folder.explained(), self.open() as index:
            yield index


def store_for(data_dir: Path | None, port: int) -> JobStore:
    """Locks the folder at once, except a default folder that does not exist yet."""
    path = data_dir.expanduser().absolute() if data_dir else default_path(port)
    store = JobStore(DataFolder(path))
    if data_dir or os.path.exists(path):  # noqa: PTH110 - the home may be unreadable
        store.open()
    return store


def _insert(index: sqlite3.Connection, file: File) -> None:
    row = file.id, file.tenant, file.purpose, file.expires_at, _FILE.dump_json(file).decode()
    index.execute("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?)", row)
    if file.in_spool:
        index.execute(f"PRAGMA user_version = {FORMAT_WITH_SPOOLED_FILES}")


def _save(index: sqlite3.Connection, batch: Batch, outputs: Sequence[File]) -> None:
    for file in outputs:
        _insert(index, file)
    index.execute(
        "INSERT INTO batches VALUES (NULL, ?, ?, ?, ?) ON CONFLICT (id)"
        " DO UPDATE SET has_ended = excluded.has_ended, record = excluded.record",
        (batch.id, batch.tenant, batch.has_ended, _BATCH.dump_json(batch).decode()),
    )


def _read(content: BinaryIO) -> Iterator[bytes]:
    with content:
        while piece := content.read(_PIECE_BYTES):
            yield piece


def _read_spooled(spool: Spool, part: SpooledFile) -> Iterator[bytes]:
    piece = bytearray()
    for kind, text in spool.outcomes(part.ending):
        if kind == part.kind:
            piece += text
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)
