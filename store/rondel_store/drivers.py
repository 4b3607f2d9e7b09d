"""Everything that differs between SQLite and PostgreSQL."""

from __future__ import annotations

import os
import re
import sqlite3
import time
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

from rondel_core.errors import InputError
from rondel_core.redaction import keep_secret

_BUSY_SECONDS = 30


class Driver(Protocol):
    place: str
    """Where the store is, without its password."""
    local: bool
    """Whether a read is quick enough to do on an event loop."""
    outages: tuple[type[Exception], ...]
    serial_key: str
    clustered: str
    row_lock: str

    def connect(self) -> Any: ...
    def begin(self, connection: Any, *, write: bool, synced: bool) -> None: ...
    def lock_schema(self, connection: Any) -> None: ...
    def has_table(self, connection: Any, name: str) -> bool: ...
    def translate(self, sql: str) -> str: ...
    def now(self, connection: Any) -> float: ...


def driver_for(url: str) -> Driver:
    if url.startswith("sqlite:///") and url != "sqlite:///:memory:":
        return _SQLite(Path(url.removeprefix("sqlite:///")).expanduser().absolute())
    if scheme := re.match(r"postgres(?:ql)?(?:\+\w+)?://", url):
        return _PostgreSQL("postgresql://" + url[scheme.end() :])
    raise InputError(
        "RONDEL_DATABASE_URL must look like sqlite:////path/to/rondel.db or postgresql://user@host/database.",
        code="BAD_SETTING",
    )


class _SQLite:
    local = True
    serial_key = "INTEGER PRIMARY KEY AUTOINCREMENT"
    clustered = "WITHOUT ROWID"
    row_lock = ""  # A writer has the whole file.

    def __init__(self, path: Path) -> None:
        self._path = path
        self.place = str(path)
        self.outages: tuple[type[Exception], ...] = (sqlite3.OperationalError, OSError)

    def connect(self) -> sqlite3.Connection:
        if not self._path.exists():
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        give_up = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return connection
            except sqlite3.DatabaseError as error:
                # Switching to WAL does not wait for a lock as other statements do.
                if "locked" not in str(error) or time.monotonic() > give_up:
                    connection.close()
                    raise sqlite3.OperationalError(str(error)) from None
                time.sleep(0.02)

    def begin(self, connection: Any, *, write: bool, synced: bool) -> None:
        if write:
            connection.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def lock_schema(self, connection: Any) -> None:
        """The write lock is enough."""

    def has_table(self, connection: Any, name: str) -> bool:
        return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchall())

    def translate(self, sql: str) -> str:
        return sql

    def now(self, connection: Any) -> float:
        return time.time()


class _PostgreSQL:
    local = False
    serial_key = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    clustered = ""
    row_lock = "FOR UPDATE"
    _SCHEMA_LOCK = int.from_bytes(b"rondel")

    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError:
            raise InputError(
                'A PostgreSQL store needs the `postgres` extra. In the project\'s folder: pip install ".[postgres]"',
                code="BAD_SETTING",
            ) from None
        self._url = url
        self.place = re.sub(r"//.*@", "//", url).partition("?")[0]
        self.outages: tuple[type[Exception], ...] = (psycopg.OperationalError, psycopg.InterfaceError)
        for password in re.findall(r"//[^:/]*:(.*)@", url) + re.findall(r"password=([^&]*)", url):
            keep_secret(password)
            keep_secret(unquote(password))

    def connect(self) -> Any:
        import psycopg

        return psycopg.connect(self._url, autocommit=True, connect_timeout=10, client_encoding="utf8")

    def begin(self, connection: Any, *, write: bool, synced: bool) -> None:
        connection.execute("BEGIN" if write else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if write and not synced:
            connection.execute("SET LOCAL synchronous_commit = off")

    def lock_schema(self, connection: Any) -> None:
        connection.execute("SELECT pg_advisory_xact_lock(%s)", (self._SCHEMA_LOCK,))

    def has_table(self, connection: Any, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE tablename = %s AND schemaname = current_schema()"
        return bool(connection.execute(sql, (name,)).fetchall())

    def translate(self, sql: str) -> str:
        return _with_percent_marks(sql)

    def now(self, connection: Any) -> float:
        return float(connection.execute("SELECT extract(epoch FROM clock_timestamp())").fetchone()[0])


@lru_cache(maxsize=512)
def _with_percent_marks(sql: str) -> str:
    return sql.replace("%", "%%").replace("?", "%s")
