"""The store in a SQLite file."""

from __future__ import annotations

import os
import shutil
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rondel_core.private_files import make_private

_BUSY_SECONDS = 30


_LEAST_ROOM_BYTES = 1024 * 1024


class SQLite:
    local = True
    serial_key = "INTEGER PRIMARY KEY AUTOINCREMENT"
    clustered = "WITHOUT ROWID"
    bytewise = ""
    row_lock = ""  # Rows need no lock, since a writer locks the whole file.
    each_text = "SELECT value FROM json_each(?)"
    rounded_down = "CAST({} AS INTEGER)"
    errors: tuple[type[Exception], ...] = (sqlite3.Error,)
    refusals: tuple[type[Exception], ...] = ()
    _OUTAGES = (
        sqlite3.SQLITE_BUSY,
        sqlite3.SQLITE_LOCKED,
        sqlite3.SQLITE_PROTOCOL,
        sqlite3.SQLITE_FULL,
        sqlite3.SQLITE_IOERR,
        sqlite3.SQLITE_NOMEM,
        sqlite3.SQLITE_CANTOPEN,
        sqlite3.SQLITE_READONLY,
        sqlite3.SQLITE_PERM,
    )

    def __init__(self, path: Path) -> None:
        self._path = path
        self.place = str(path)
        self._idle: list[sqlite3.Connection] = []

    def is_outage(self, error: BaseException) -> bool:
        # The low byte is the primary code. Python's own errors, and those of `connect`, have none.
        code = getattr(error, "sqlite_errorcode", None)
        return isinstance(error, sqlite3.OperationalError) if code is None else code & 0xFF in self._OUTAGES

    def is_wrong_setting(self, error: BaseException) -> bool:
        return False

    def lacks_room(self) -> bool:
        try:
            return shutil.disk_usage(self._path.parent).free < _LEAST_ROOM_BYTES
        except OSError:
            return False

    def connect(self) -> sqlite3.Connection:
        try:
            if not self._path.exists():
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            # A file that was restored from a backup may be readable by other users.
            for ending in ("", "-wal", "-shm"):
                make_private(Path(f"{self._path}{ending}"))
        except OSError as error:
            raise sqlite3.OperationalError(str(error)) from None
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        # SQLite's built-in `lower` handles only ASCII letters.
        connection.create_function("lower", 1, lambda text: text and text.lower(), deterministic=True)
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

    def begin(self, *, write: bool, synced: bool) -> sqlite3.Connection:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.connect()
        if write:
            connection.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        return connection

    def commit(self, connection: sqlite3.Connection, announcements: Collection[str]) -> None:
        connection.commit()

    def release(self, connection: sqlite3.Connection) -> None:
        with suppress(sqlite3.ProgrammingError):  # The connection is closed, so it is not kept.
            connection.rollback()
            self._idle.append(connection)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def lock_schema(self, connection: Any) -> None:
        """Do nothing, since a write transaction already locks the whole file."""

    def has_table(self, connection: Any, name: str) -> bool:
        return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchall())

    def translate(self, sql: str) -> str:
        return sql

    def stream(self, connection: Any, sql: str, values: Sequence[Any]) -> Iterator[Sequence[Any]]:
        yield from connection.execute(sql, values)

    def now(self, connection: Any) -> float:
        return time.time()
