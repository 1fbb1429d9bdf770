"""The records of durable datasets and of jobs, in SQLite. Every later release must open what this writes."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from service.core.errors import Problem, StartupError, out_of_memory

# Each takes the format to the next version. None may ever change.
_MIGRATIONS = [
    """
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
    """,
    """
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        route TEXT NOT NULL,
        query TEXT NOT NULL,
        accept TEXT NOT NULL,
        root_path TEXT NOT NULL,
        idempotency_key TEXT,
        fingerprint TEXT NOT NULL,
        media_type TEXT NOT NULL,
        layout TEXT,
        input_bytes INTEGER NOT NULL,
        created_at REAL NOT NULL,
        started_at REAL,
        finished_at REAL,
        interruptions INTEGER NOT NULL,
        published_file TEXT,
        state TEXT NOT NULL,
        status INTEGER,
        headers TEXT,
        body BLOB,
        result_bytes INTEGER NOT NULL,
        input_sha256 TEXT,
        result_sha256 TEXT
    );
    """,
]
FORMAT_VERSION = len(_MIGRATIONS)
# Nothing depends on this table, so it is no part of the format, and an older release passes over it.
_FACTS = "CREATE TABLE IF NOT EXISTS dataset_facts (id TEXT PRIMARY KEY, facts TEXT NOT NULL)"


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


@dataclass
class JobRecord:
    id: str
    owner: str
    route: str  # the operation's name
    query: str
    accept: str
    root_path: str
    idempotency_key: str | None
    fingerprint: str = ""  # of the request, to tell a repeat from another with its key
    media_type: str = ""
    layout: str | None = None  # JSON of the input file's dtype, shape and value_dtype; None if there is no such file
    input_bytes: int = 0
    created_at: float = 0.0
    started_at: float | None = None
    finished_at: float | None = None
    interruptions: int = 0  # runs that were begun, and that no orderly stop ended
    published_file: str | None = None  # the identity of the file that is about to take `out_path`
    state: str = "queued"  # until it has finished
    status: int | None = None
    headers: str | None = None  # JSON
    body: bytes | None = None  # a small result; a larger one is a file
    result_bytes: int = 0
    input_sha256: str | None = None
    result_sha256: str | None = None


_TABLES = {Record: "datasets", JobRecord: "jobs"}


def _columns(kind: type[Record | JobRecord]) -> str:
    return ", ".join(field.name for field in fields(kind))


class Catalogue:
    """Every method blocks."""

    def __init__(self, path: Path, has_files: bool, read_only: bool) -> None:
        """If the folder `has_files`, a new catalogue would disown them."""
        self._lock = threading.Lock()
        lost = StartupError(f"{path} is missing or empty: restore it, or move {path.parent} away")
        if has_files and not path.exists():
            raise lost
        try:
            self._database = sqlite3.connect(":memory:" if read_only else path, check_same_thread=False)
            if read_only:  # a copy can still be migrated
                with closing(sqlite3.connect(path)) as stored:
                    stored.execute("PRAGMA user_version")  # fails if it is locked, where a backup would wait for ever
                    stored.backup(self._database)
            self._database.execute("PRAGMA synchronous = EXTRA")
            [version] = self._database.execute("PRAGMA user_version").fetchone()
            if has_files and not version:
                raise lost
            if version > FORMAT_VERSION:
                raise StartupError(f"{path} has format {version}, from a newer Sortyard: upgrade to open it")
            for done, script in enumerate(_MIGRATIONS[version:], version + 1):
                self._database.executescript(f"BEGIN; {script} PRAGMA user_version = {done}; COMMIT;")
            self.records_at_start = [Record(*row) for row in self._rows(Record)]
            self.jobs_at_start = [JobRecord(*row) for row in self._rows(JobRecord)]
            self._has_facts = any(self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'dataset_facts'"))
            self.facts_at_start = dict(self._database.execute("SELECT * FROM dataset_facts") if self._has_facts else ())
        except sqlite3.Error as error:
            raise StartupError(f"cannot open {path}: {error}") from None

    def save(self, record: Record | JobRecord) -> None:
        kind, row = type(record), astuple(record)
        with self._transaction():
            self._database.execute(
                f"REPLACE INTO {_TABLES[kind]} ({_columns(kind)}) VALUES ({', '.join('?' * len(row))})", row
            )

    def save_facts(self, id: str, facts: str) -> None:
        with self._transaction():
            self._database.execute(_FACTS)
            self._has_facts = True
            self._database.execute("REPLACE INTO dataset_facts SELECT id, ? FROM datasets WHERE id = ?", (facts, id))

    def remove(self, kind: type[Record | JobRecord], id: str) -> None:
        with self._transaction():
            self._database.execute(f"DELETE FROM {_TABLES[kind]} WHERE id = ?", (id,))
            if kind is Record and self._has_facts:
                self._database.execute("DELETE FROM dataset_facts WHERE id = ?", (id,))

    def _rows(self, kind: type[Record | JobRecord]) -> sqlite3.Cursor:
        return self._database.execute(f"SELECT {_columns(kind)} FROM {_TABLES[kind]} ORDER BY created_at")

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._lock, self._database:
                yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise out_of_memory("disk", None, None, retryable=False) from None
            raise Problem("not_ready", f"The catalogue cannot be written: {error}. Try again shortly.") from None
