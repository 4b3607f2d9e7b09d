"""Everything that differs between SQLite and PostgreSQL."""

from __future__ import annotations

import os
import re
import shutil
import sqlite3
import time
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

from rondel_core.errors import InputError
from rondel_core.redaction import keep_secret

_BUSY_SECONDS = 30
_LEAST_ROOM_BYTES = 1024 * 1024
# A failed connection has no SQLSTATE, only its words.
_WRONG_SETTING = re.compile(
    r'authentication failed|no password supplied|(?:role|database) "[^"]*" does not exist|no pg_hba\.conf entry|'
    r"no such (?:user|database)|Name or service not known|nodename nor servname|certificate verify failed"
)
CHANNEL = "rondel"
"""PostgreSQL announces each event here, as its type and its run's id."""


class Driver(Protocol):
    place: str
    """Where the store is, without its password."""
    local: bool
    """Whether a read is quick enough to do on an event loop."""
    errors: tuple[type[Exception], ...]
    """All that the database's library raises."""
    refusals: tuple[type[Exception], ...]
    """What creating the tables raises if it is not allowed, or if their names are taken."""
    serial_key: str
    clustered: str
    row_lock: str
    announcing: str
    """Ends the insertion of an event."""
    each_text: str
    """Selects the members of one parameter, a JSON list. There is a limit on the number of parameters."""
    rounded_down: str

    def is_outage(self, error: BaseException) -> bool:
        """Whether the same statement may work later. One that is wrong never will."""

    def is_wrong_setting(self, error: BaseException) -> bool:
        """Whether the server said that the user, password or database is wrong, or there is no such host."""

    def lacks_room(self) -> bool:
        """Whether its disk is full, as far as a reader can see."""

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
        return PostgreSQL("postgresql://" + url[scheme.end() :])
    raise InputError(
        "RONDEL_DATABASE_URL must look like sqlite:////path/to/rondel.db or postgresql://user@host/database.",
        code="BAD_SETTING",
    )


class _SQLite:
    local = True
    serial_key = "INTEGER PRIMARY KEY AUTOINCREMENT"
    clustered = "WITHOUT ROWID"
    row_lock = ""  # A writer has the whole file.
    announcing = ""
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
        except OSError as error:
            raise sqlite3.OperationalError(str(error)) from None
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


class PostgreSQL:
    local = False
    serial_key = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    clustered = ""
    row_lock = "FOR UPDATE"
    announcing = f"RETURNING pg_notify('{CHANNEL}', type || ' ' || run_id)"
    each_text = "SELECT json_array_elements_text(CAST(? AS json))"
    rounded_down = "FLOOR({})"
    _SCHEMA_LOCK = int.from_bytes(b"rondel")
    # Left to the system, a connection that the network has cut would hang for a quarter of an hour.
    _DEFAULTS = (
        ("application_name", "rondel"),
        ("connect_timeout", 10),
        ("keepalives_idle", 10),
        ("keepalives_interval", 5),
        ("keepalives_count", 2),
        ("tcp_user_timeout", 20_000),
    )
    # A worker that is frozen or cut off in mid-transaction must not keep its run locked.
    _BEGIN_WRITE = (
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'"
    )

    def __init__(self, url: str) -> None:
        import psycopg
        from psycopg import errors
        from psycopg.conninfo import conninfo_to_dict

        for password in re.findall(r"//[^:/]*:(.*)@", url) + re.findall(r"password=([^&]*)", url):
            keep_secret(password)
            keep_secret(unquote(password))
        self.place = re.sub(r"//.*@", "//", url).partition("?")[0]
        try:
            given = conninfo_to_dict(url)
        except psycopg.ProgrammingError as error:
            given = None
            if (odd := re.search(r'query parameter: "(\w+)"', str(error))) and "@" not in url.partition("?")[
                2
            ]:
                raise InputError(
                    f"RONDEL_DATABASE_URL has `{odd[1]}`, which is no option of libpq's.", code="BAD_SETTING"
                ) from None
        # libpq's own message would quote the password, or take part of it for the host.
        if given is None or url.partition("?")[0].count("@") > 1 or re.search(r"//[^@]*/[^?]*@", url):
            raise InputError(
                "RONDEL_DATABASE_URL cannot be read. Check its options, and in the password write @ as %40, "
                "/ as %2F, % as %25 and a space as %20.",
                code="BAD_SETTING",
            )
        self.options: dict[str, Any] = {**dict(self._DEFAULTS), **given, "client_encoding": "utf8"}
        self.errors: tuple[type[Exception], ...] = (psycopg.Error,)
        self._outages = (
            psycopg.OperationalError,
            psycopg.InterfaceError,
            errors.IdleInTransactionSessionTimeout,
            errors.ReadOnlySqlTransaction,  # A standby, in the middle of a failover.
            errors.InsufficientPrivilege,
        )
        self.refusals: tuple[type[Exception], ...] = (psycopg.ProgrammingError,)

    def is_outage(self, error: BaseException) -> bool:
        # Class 54 is a statement that is over a limit, which psycopg also files under OperationalError.
        return isinstance(error, self._outages) and not (error.sqlstate or "").startswith("54")

    def is_wrong_setting(self, error: BaseException) -> bool:
        return _WRONG_SETTING.search(str(error)) is not None

    def lacks_room(self) -> bool:
        return False

    def connect(self) -> Any:
        import psycopg

        # Nothing is prepared, since a pooler may give each transaction another session.
        connection = psycopg.connect(**self.options, autocommit=True, prepare_threshold=None)
        # That session may be one that listens. With no handler, psycopg keeps every notification for ever.
        connection.add_notify_handler(lambda _: None)
        return connection

    def begin(self, connection: Any, *, write: bool, synced: bool) -> None:
        unsynced = "" if synced else "; SET LOCAL synchronous_commit = off"
        sql = self._BEGIN_WRITE + unsynced if write else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        connection.execute(sql)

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
