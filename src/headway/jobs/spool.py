"""A running batch's requests and results, in a database that is removed once they are in files."""

import sqlite3
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from threading import Lock
from typing import BinaryIO, NamedTuple

from pydantic import TypeAdapter

from headway.exceptions import StorageError
from headway.jobs.folder import DataFolder, connect
from headway.jobs.pace import Pacer
from headway.jobs.records import (
    Batch,
    BatchStatus,
    File,
    LinePosition,
    LineResult,
    SpooledFile,
    Tally,
    new_file_id,
)

_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA cache_size = -16384;
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE requests (
    number INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, prefix BLOB, model TEXT, body BLOB
);
CREATE INDEX sending_order ON requests (prefix);
CREATE TABLE results (number INTEGER PRIMARY KEY, failed INTEGER, text BLOB);
CREATE TABLE tally (record TEXT);
"""
_TALLY = TypeAdapter(Tally)
_PAGE_LINES, _PAGE_BYTES = 64, 2**20
_LOG_PAGES = 128
"""The write-ahead log's size, 2 MiB. SQLite reuses a log only from this size on, so a larger
one could fill the disk first, and then block every write."""


class SpooledLine(NamedTuple):
    position: LinePosition
    prefix: bytes
    """A sort key that puts lines with similar prompts together."""
    model: str
    body: bytes


class SpoolBuilder:
    """Fills a new spool. It keeps no journal, since an incomplete spool is built again."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.tally = Tally()
        self._database = database

    def add(self, line: SpooledLine) -> int | None:
        """Returns the number of an earlier line with the same id, if there is one."""
        custom_id = line.position.custom_id
        row = line.position.number, custom_id, line.prefix, line.model, line.body
        database = self._database
        if database.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?, ?)", row).rowcount:
            return None
        earlier = database.execute("SELECT number FROM requests WHERE custom_id = ?", (custom_id,))
        return int(earlier.fetchone()[0])

    def record(self, result: LineResult) -> None:
        self.tally = _record(self._database, [result], self.tally)


@contextmanager
def building(folder: DataFolder, batch_id: str) -> Iterator[SpoolBuilder]:
    """After the block, the spool is synced to disk. If the block fails, it is removed."""
    with folder.explained():
        folder.remove_spool(batch_id)
        try:
            with closing(connect(folder.spool(batch_id))) as database:
                database.executescript(_SCHEMA)
                yield (builder := SpoolBuilder(database))
                database.execute("INSERT INTO tally VALUES (?)", (_TALLY.dump_json(builder.tally),))
                database.commit()
            folder.sync(folder.spool(batch_id))
        except BaseException:
            folder.remove_spool(batch_id)
            raise


class Spool:
    """A batch's requests and results. Methods block, are thread-safe, and raise `StorageError`.

    A result survives the process's death once it is recorded. A power cut may undo the latest,
    whose lines then run again.
    """

    def __init__(self, folder: DataFolder, batch_id: str) -> None:
        self._folder = folder
        self._batch_id = batch_id
        self._lock = Lock()
        with folder.explained():
            self._database = connect(folder.spool(batch_id))
            try:
                if self._database.execute("PRAGMA journal_mode").fetchone() != ("wal",):
                    # Switching to WAL from OFF writes no journal, so it works on a full disk.
                    self._database.execute("PRAGMA journal_mode = OFF")
                self._database.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                    f" PRAGMA cache_size = -256; PRAGMA wal_autocheckpoint = {_LOG_PAGES}"
                )
                (record,) = self._database.execute("SELECT record FROM tally").fetchone()
            except BaseException:
                self._database.close()
                raise
        self.tally = _TALLY.validate_json(record)
        # A connection refers to itself, so it would hold a deleted spool's space until collected.
        weakref.finalize(self, self._database.close).atexit = False

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def unanswered(self, after: SpooledLine | None) -> list[SpooledLine]:
        """The next page of lines without a result, in sending order."""
        cursor = (after.prefix, after.position.number) if after else (b"", 0)
        page, size = list[SpooledLine](), 0
        select = (
            "SELECT number, custom_id, prefix, model, body FROM requests WHERE {}"
            " AND number NOT IN (SELECT number FROM results) ORDER BY prefix, number LIMIT {}"
        )
        with self._transaction() as database:
            # As one comparison of pairs, it would scan all lines of a prefix for every page.
            for condition in ("prefix = ? AND number > ?", "prefix > ? AND ? >= 0"):
                rows = database.execute(select.format(condition, _PAGE_LINES), cursor)
                for number, custom_id, *rest in rows:
                    page.append(SpooledLine(LinePosition(self._batch_id, number, custom_id), *rest))
                    size += len(page[-1].body)
                    if size >= _PAGE_BYTES or len(page) == _PAGE_LINES:
                        return page
        return page

    def record(self, results: Sequence[LineResult]) -> None:
        with self._transaction() as database:
            tally = _record(database, results, self.tally)
            database.execute("UPDATE tally SET record = ?", (_TALLY.dump_json(tally),))
        self.tally = tally

    def outcomes(self, ending: BatchStatus) -> Iterator[tuple[str, bytes]]:
        """In the input's order: which file a line goes in, "output" or "error", and its text."""
        reason = f"batch_{ending}", f"the batch was {ending} before this request was answered"
        number = -1
        while page := self._outcomes_after(number):
            for number, custom_id, failed, text in page:
                position = LinePosition(self._batch_id, number, custom_id)
                kind = "output" if text and not failed else "error"
                yield kind, text or position.skipped(*reason).text

    def _outcomes_after(self, number: int) -> list[tuple[int, str, bool, bytes | None]]:
        page, size = [], 0
        select = (
            "SELECT number, custom_id, failed, text FROM requests"
            " LEFT JOIN results USING (number) WHERE number > ? ORDER BY number LIMIT ?"
        )
        with self._transaction() as database:
            for row in database.execute(select, (number, _PAGE_LINES)):
                page.append(row)
                if (size := size + len(row[-1] or b"")) >= _PAGE_BYTES:
                    break
        return page

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._folder.explained(), self._database as database:
            yield database


def _record(database: sqlite3.Connection, results: Sequence[LineResult], tally: Tally) -> Tally:
    rows = [(result.number, result.tally.failed, result.text) for result in results]
    database.executemany("INSERT INTO results VALUES (?, ?, ?)", rows)
    return sum((result.tally for result in results), tally)


def make_files(
    batch: Batch, ending: BatchStatus, spool: Spool, folder: DataFolder, pacer: Pacer
) -> dict[str, File]:
    """Writes the "output" and "error" files in the input's order, and returns those with lines.

    If the disk has no room for them they stay in the spool, so that the batch can still end.
    """

    def copy_to(files: Mapping[str, BinaryIO]) -> Counter[str]:
        """Returns each file's size. With no `files`, it only measures."""
        sizes = Counter[str]()
        for kind, text in spool.outcomes(ending):
            sizes[kind] += files[kind].write(text) if files else len(text)
            pacer.yield_cpu()
        return sizes

    parts = SpooledFile(batch.id, "output", ending), SpooledFile(batch.id, "error", ending)
    ids = {part.kind: new_file_id() for part in parts}
    try:
        with folder.writing(ids["output"]) as output, folder.writing(ids["error"]) as errors:
            sizes, is_written = copy_to({"output": output, "error": errors}), True
    except StorageError:
        sizes, is_written = copy_to({}), False
    for kind, id in ids.items():
        if not (is_written and sizes[kind]):
            folder.content(id).unlink(missing_ok=True)
    return {
        part.kind: File(
            id=ids[part.kind],
            tenant=batch.tenant,
            filename=f"{batch.id}_{part.kind}.jsonl",
            purpose="batch_output",
            bytes=sizes[part.kind],
            lifetime=batch.output_lifetime,
            in_spool=None if is_written else part,
        )
        for part in parts
        if sizes[part.kind]
    }
