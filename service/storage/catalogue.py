"""The durable datasets' records, in SQLite. Every later release must open what this writes."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from service.errors import StartupError, out_of_memory

FORMAT_VERSION = 1

_CREATE = f"""
BEGIN;
CREATE TABLE datasets (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    format TEXT,
    dtype TEXT,
    shape TEXT,
    value_dtype TEXT,
    created_at REAL NOT NULL,
    expires_at REAL,
    sha256 TEXT NOT NULL
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@dataclass
class Record:
    id: str
    owner: str
    bytes: int
    format: str | None  # None: told from the content when it is used
    dtype: str | None  # types and shapes are spelled as in a query
    shape: str | None
    value_dtype: str | None
    created_at: float  # seconds since 1970
    expires_at: float | None = None
    sha256: str | None = None


_COLUMNS = [field.name for field in fields(Record)]


class Catalogue:
    """Blocks, and is for one thread at a time."""

    def __init__(self, path: Path) -> None:
        try:
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._database.execute("PRAGMA synchronous = EXTRA")
            [version] = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise StartupError(f"{path} has format {version}, from a newer Sortyard: upgrade to open it")
            if version == 0:
                self._database.executescript(_CREATE)
            rows = self._database.execute(f"SELECT {', '.join(_COLUMNS)} FROM datasets ORDER BY created_at")
            self.records_at_start = [Record(*row) for row in rows]
        except sqlite3.Error as error:
            raise StartupError(f"cannot open {path}: {error}") from None

    def add(self, record: Record) -> None:
        with self._transaction():
            marks = ", ".join("?" * len(_COLUMNS))
            self._database.execute(f"INSERT INTO datasets ({', '.join(_COLUMNS)}) VALUES ({marks})", astuple(record))

    def remove(self, id: str) -> None:
        with self._transaction():
            self._database.execute("DELETE FROM datasets WHERE id = ?", (id,))

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._database:
                yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise out_of_memory("disk", None, None, retryable=False) from None
            raise
