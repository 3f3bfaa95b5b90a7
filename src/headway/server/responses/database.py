"""One SQLite file of stored responses.

A response points at the last item of its conversation, and each item at the one before it. An
item's key is a hash of its tenant and its conversation so far, so conversations that start alike
share their items, whether a client chains its requests or sends each of them whole.
"""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from hashlib import sha256
from itertools import accumulate
from typing import NamedTuple

from pydantic_core import from_json, to_json

from headway.exceptions import StorageError
from headway.jobs.folder import connect
from headway.jobs.records import now
from headway.jobs.store import JobStore
from headway.protocols.parsing import MAX_BODY_BYTES_WITH_IMAGES
from headway.validation.values import Json

LIFETIME_DAYS = 30
MAX_TENANT_BYTES = 4 * 2**30
FORMAT = 1
"""The database's `user_version`. A change to the schema, or to what a row means, needs a higher
number and a migration."""

_PAGE_BYTES = 1024
_PADDING = f"padding BLOB DEFAULT (zeroblob({_PAGE_BYTES}))"
"""Pushes a row's body onto overflow pages, which `secure_delete` erases whole. When SQLite moves
a row's start to another page, it may leave a copy behind that no deletion erases."""
_SETTINGS = "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA synchronous = FULL"
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE items (
    serial INTEGER PRIMARY KEY,
    key BLOB UNIQUE,  -- the SHA-256 of parent and body
    parent BLOB,  -- the key of the item before, or else the SHA-256 of the tenant
    tenant TEXT,
    id TEXT,
    {_PADDING},
    body BLOB  -- JSON, as the API has it
);
CREATE TABLE responses (
    id TEXT UNIQUE,
    tenant TEXT,
    expires_at INTEGER,  -- Unix seconds
    last_item BLOB,  -- a key
    num_outputs INTEGER,  -- how many of the last items are its output
    {_PADDING},
    body BLOB
);
CREATE TABLE usage (tenant TEXT PRIMARY KEY, bytes INTEGER);  -- of its rows' paddings and bodies
CREATE INDEX items_by_parent ON items (parent);
CREATE INDEX items_by_id ON items (tenant, id);
CREATE INDEX responses_by_last_item ON responses (last_item);
CREATE INDEX responses_by_expiry ON responses (expires_at);
PRAGMA user_version = {FORMAT};
COMMIT
"""
_CONVERSATION = """
WITH RECURSIVE chain AS (
    SELECT 0 AS age, parent, id, body FROM items WHERE key = ?
    UNION ALL
    SELECT age + 1, items.parent, items.id, items.body FROM chain JOIN items ON key = chain.parent
)
SELECT id, body FROM chain ORDER BY age DESC
"""
_UNUSED_ITEM = """
SELECT parent, length(body) FROM items WHERE key = :key
AND NOT EXISTS (SELECT 1 FROM items WHERE parent = :key)
AND NOT EXISTS (SELECT 1 FROM responses WHERE last_item = :key)
"""


class StoredConversation(NamedTuple):
    """All that a response's model read, but for the instructions, and then what it wrote."""

    items: list[Json]
    ids: list[str]
    """An output item's own id, or one made for an input item."""
    num_outputs: int


class ResponseDatabase:
    """Its methods block, are for one thread at a time, and raise `StorageError`.

    A change is on the disk when its method returns. Only `check_room` and `add` create the file.
    """

    def __init__(self, jobs: JobStore, name: str) -> None:
        """`jobs` holds the data folder's lock."""
        self._jobs = jobs
        self._folder = jobs.folder
        self._path = jobs.folder.responses(name)
        self._connection: sqlite3.Connection | None = None

    def exists(self) -> bool:
        return self._connection is not None or os.path.exists(self._path)  # noqa: PTH110 - the home may be unreadable

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def check_room(self, tenant: str) -> None:
        with self._transaction() as database:
            query = "SELECT 1 FROM usage WHERE tenant = ? AND bytes >= ?"
            if database.execute(query, (tenant, MAX_TENANT_BYTES)).fetchone():
                raise StorageError(
                    f"your tenant's stored responses have reached the limit of "
                    f"{MAX_TENANT_BYTES >> 30} GiB; delete some, or send store: false"
                )

    def add(self, tenant: str, inputs: Sequence[Json], response: Json) -> None:
        """`inputs` are all the conversation's items before the response's output."""
        items = [*inputs, *response["output"]]
        bodies = [to_json(item, inf_nan_mode="null") for item in items]
        keys = list(accumulate(bodies, _next_key, initial=sha256(tenant.encode()).digest()))
        with self._transaction() as database:
            for n in reversed(range(len(items))):
                parent, key, id = keys[n], keys[n + 1], items[n].get("id")
                if n < len(inputs) or not isinstance(id, str):
                    id = f"item_{key[:12].hex()}"
                if not database.execute(
                    "INSERT OR IGNORE INTO items (key, parent, tenant, id, body)"
                    " VALUES (?, ?, ?, ?, ?)",
                    (key, parent, tenant, id, bodies[n]),
                ).rowcount:
                    break  # it is stored, and so is every item before it
                _add_usage(database, tenant, _PAGE_BYTES + len(bodies[n]))
            body, expires_at = to_json(response), now() + LIFETIME_DAYS * 86_400
            database.execute(
                "INSERT INTO responses (id, tenant, expires_at, last_item, num_outputs, body)"
                " VALUES (?, ?, ?, ?, ?, ?)",
                (response["id"], tenant, expires_at, keys[-1], len(response["output"]), body),
            )
            _add_usage(database, tenant, _PAGE_BYTES + len(body))

    def response(self, tenant: str, id: str) -> bytes | None:
        """The response as JSON."""
        row = self._response_row("body", tenant, id)
        return row[0] if row else None

    def conversation(self, tenant: str, id: str) -> StoredConversation | None:
        if not (row := self._response_row("last_item, num_outputs", tenant, id)):
            return None
        last_item, num_outputs = row
        with self._transaction() as database:
            rows = database.execute(_CONVERSATION, (last_item,)).fetchall()
        try:
            items = [from_json(body) for _, body in rows]
        except ValueError:  # SQLite checks its own structures, but not what a row holds
            raise StorageError(f"cannot use {self._path}: a stored item is damaged") from None
        return StoredConversation(items, [id for id, _ in rows], num_outputs)

    def items(self, tenant: str, ids: Sequence[str]) -> dict[str, bytes]:
        """Those that exist, as JSON. It stops once they are more than a request may hold."""
        # An upstream engine may use an id twice, and then the newer item counts.
        query = "SELECT body FROM items WHERE tenant = ? AND id = ? ORDER BY serial DESC LIMIT 1"
        found, size = {}, 0
        with self._transaction() as database:
            for id in ids:
                if row := database.execute(query, (tenant, id)).fetchone():
                    found[id], size = row[0], size + len(row[0])
                if size > MAX_BODY_BYTES_WITH_IMAGES:
                    break
        return found

    def delete(self, tenant: str, id: str) -> bool:
        """Returns whether there was such a response."""
        if is_stored := bool(self._response_row("1", tenant, id)):
            self._erase([id])
        return is_stored

    def delete_expired(self, limit: int) -> int:
        """Returns how many it deleted."""
        with self._transaction() as database:
            query = "SELECT id FROM responses WHERE expires_at <= ? LIMIT ?"
            ids = [id for (id,) in database.execute(query, (now(), limit))]
        self._erase(ids)  # even with none, since a crash may have cut the last erasure short
        return len(ids)

    def _response_row(self, columns: str, tenant: str, id: str) -> sqlite3.Row | None:
        with self._transaction() as database:
            query = (
                f"SELECT {columns} FROM responses WHERE id = ? AND tenant = ? AND expires_at > ?"
            )
            row: sqlite3.Row | None = database.execute(query, (id, tenant, now())).fetchone()
        return row

    def _erase(self, ids: Sequence[str]) -> None:
        """On a full disk, frees the folder's reserve file and tries again."""

        def erase() -> None:
            with self._transaction() as database:
                for id in ids:
                    _delete(database, id)
                database.commit()
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the log has the old pages

        try:
            erase()
        except StorageError:
            with self._folder.using_reserve():
                erase()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._folder.explained(self._path), self._connection or self._open() as database:
            yield database

    def _open(self) -> sqlite3.Connection:
        if not self._jobs.is_open:  # or this would wait for whatever a job is writing
            self._jobs.open()
        self._folder.create_private(self._path)
        with ExitStack() as undo:
            connection = undo.enter_context(closing(connect(self._path)))
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise StorageError(
                    f"{self._path} is from a newer version of Headway: its format is {version}, "
                    f"and this one reads {FORMAT}; use that version, or another data folder"
                )
            connection.executescript(_SETTINGS)
            if not version:
                connection.executescript(_SCHEMA)
            undo.pop_all()
        self._connection = connection
        return connection


def _next_key(parent: bytes, body: bytes) -> bytes:
    return sha256(parent + body).digest()


def _add_usage(database: sqlite3.Connection, tenant: str, size: int) -> None:
    database.execute(
        "INSERT INTO usage VALUES (:tenant, :size)"
        " ON CONFLICT (tenant) DO UPDATE SET bytes = bytes + :size",
        {"tenant": tenant, "size": size},
    )


def _delete(database: sqlite3.Connection, id: str) -> None:
    """Deletes a response, and those of its items that no other response's conversation has."""
    query = "SELECT tenant, last_item, length(body) FROM responses WHERE id = ?"
    for tenant, key, size in database.execute(query, (id,)).fetchall():
        database.execute("DELETE FROM responses WHERE id = ?", (id,))
        _add_usage(database, tenant, -(_PAGE_BYTES + size))
        while unused := database.execute(_UNUSED_ITEM, {"key": key}).fetchone():
            database.execute("DELETE FROM items WHERE key = ?", (key,))
            key, size = unused
            _add_usage(database, tenant, -(_PAGE_BYTES + size))
