"""The journal: the bodies of the acknowledged requests to /events, in SQLite."""

import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from esmm.data.parsing.times import DAY
from esmm.errors import EsmmError
from esmm.serving.shared import Shared

BUSY_SECONDS = 30  # how long a worker waits for another one's lock
APPLICATION_ID, VERSION = int.from_bytes(b"esmm"), 1
_SCHEMA = f"""
    PRAGMA auto_vacuum = FULL;
    VACUUM;
    BEGIN;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE batches (number INTEGER PRIMARY KEY, last_time REAL NOT NULL, body BLOB NOT NULL);
    CREATE TABLE dropped (day INTEGER PRIMARY KEY, last_time REAL NOT NULL);
    COMMIT;
"""
_WRITE_AHEAD = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA journal_size_limit = {4 << 20};
"""
_NOTE_DROPPED = """
    INSERT INTO dropped VALUES (?, ?)
    ON CONFLICT (day) DO UPDATE SET last_time = max(last_time, excluded.last_time)
"""


class StorageError(EsmmError):
    """Events can't be stored, or stored events can't be read."""


class Journal:
    """Batches are numbered from 1, without gaps, and the oldest make room for new ones.

    Threads may share a journal. Without a `path`, it is a temporary file that has no name.
    """

    def __init__(self, path: Path | None, most_bytes: float, shared: Shared) -> None:
        self.most_bytes, self._lock, self._path = most_bytes, threading.Lock(), path
        self._name, self._counters = str(path or "The temporary journal of events"), shared.counters
        self._open(self._prepare, timeout=0)
        with self._access():
            self._counters.last_batch = self._value("SELECT coalesce(max(number), 0) FROM batches")
            self._counters.journal_bytes = self._size()

    @property
    def last(self) -> int:
        return int(self._counters.last_batch)

    @property
    def size(self) -> int:
        return int(self._counters.journal_bytes)

    def open_in_worker(self) -> None:
        """Open the closed journal beside other workers. Their read locks keep other servers out."""
        self._open(lambda: None, timeout=BUSY_SECONDS)

    def append(self, body: bytes, last_time: float, droppable: int) -> int:
        """Store a batch durably, and return its compressed size. A failure changes nothing.

        The batches up to the number `droppable` are dropped as far as the size limit needs it.
        """
        packed = zlib.compress(body, 1)
        with self._access():
            with self._database as database:  # one transaction
                entry = self.last + 1, last_time, packed
                database.execute("INSERT INTO batches VALUES (?, ?, ?)", entry)
                while (size := self._size()) > self.most_bytes and self._drop_oldest(droppable):
                    pass
            self._counters.last_batch, self._counters.journal_bytes = self.last + 1, size
        return len(packed)

    def batches_after(self, number: int) -> Iterator[tuple[int, bytes, int]]:
        """Yield each later batch's number, body and compressed size, until none is left."""
        query = "SELECT number, body FROM batches WHERE number > ? ORDER BY number LIMIT 1"
        while True:
            with self._access():
                if (entry := self._database.execute(query, [number]).fetchone()) is None:
                    return
                number, body = entry[0], zlib.decompress(entry[1])
            yield number, body, len(entry[1])

    def last_dropped(self, until: float) -> float:
        """The latest time, up to `until`, that a dropped batch had reached, or minus infinity."""
        with self._access():
            time = self._value("SELECT max(last_time) FROM dropped WHERE last_time <= ?", until)
        return float("-inf" if time is None else time)

    def close(self) -> None:
        with self._access():
            self._database.close()

    def _open(self, prepare: Callable[[], None], timeout: float) -> None:
        with self._access():
            self._database = sqlite3.connect(
                self._path or "", timeout=timeout, check_same_thread=False
            )
            try:
                prepare()
                self._database.executescript(_WRITE_AHEAD)
            except BaseException:
                self._database.close()
                raise

    def _prepare(self) -> None:
        # The lock keeps other servers out. The system releases it however this process ends.
        self._database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
        marks = self._value("PRAGMA application_id"), self._value("PRAGMA user_version")
        if marks == (0, 0) and not self._value("SELECT count(*) FROM sqlite_master"):
            self._database.executescript(_SCHEMA)
        elif marks != (APPLICATION_ID, VERSION):
            raise StorageError(
                f"{self._name} belongs to another program, or to a newer release of esmm. Give "
                "--state another folder."
            )
        elif self._value("PRAGMA quick_check(1)") != "ok":
            raise self._damaged()

    def _drop_oldest(self, droppable: int) -> bool:
        query = "SELECT number, last_time FROM batches ORDER BY number LIMIT 1"
        number, last_time = self._database.execute(query).fetchone()
        if number > droppable:
            return False
        self._database.execute("DELETE FROM batches WHERE number = ?", [number])
        self._database.execute(_NOTE_DROPPED, [int(last_time // DAY), last_time])
        return True

    def _size(self) -> int:
        pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        return int(pages * self._value("PRAGMA page_size"))

    def _value(self, query: str, *parameters: float) -> Any:
        return self._database.execute(query, parameters).fetchone()[0]

    @contextmanager
    def _access(self) -> Iterator[None]:
        """Take turns with other threads, and turn a failure into a message."""
        try:
            with self._lock:
                yield
        except zlib.error:
            raise self._damaged() from None
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self._damaged() from None
            if code == sqlite3.SQLITE_BUSY:
                problem = "is in use by another server. Give each server its own --state folder"
            else:
                problem = f"can't be used: {error}. Check its disk's free space and permissions"
            raise StorageError(f"{self._name} {problem}.") from None

    def _damaged(self) -> StorageError:
        return StorageError(
            f"{self._name} is damaged, or is not a journal of events. Restore the folder from a "
            "backup, or give --state a new folder and send the events again."
        )
