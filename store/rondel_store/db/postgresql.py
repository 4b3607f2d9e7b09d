"""The store in a PostgreSQL database."""

from __future__ import annotations

import logging
import re
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any, Final
from urllib.parse import unquote

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import SQL, Literal
from psycopg_pool import ConnectionPool, PoolTimeout

from rondel_core.errors import InputError
from rondel_core.redaction import register_secret

# A failed connection has no SQLSTATE, so a wrong setting is recognized by the error's message.
_WRONG_SETTING = re.compile(
    r'authentication failed|no password supplied|(?:role|database) "[^"]*" does not exist|no pg_hba\.conf entry|'
    r"no such (?:user|database)|Name or service not known|nodename nor servname|certificate verify failed"
)


CHANNEL: Final = "rondel"
"""PostgreSQL announces each event here, as its type and its run's id."""


_MOST_CONNECTIONS = 100
_POOL_SECONDS = 0.5
_ROWS_AT_A_TIME = 2000
_Connection = psycopg.Connection[Any]
# The pool's warnings would repeat the error that each transaction raises.
logging.getLogger("psycopg.pool").setLevel(logging.ERROR)


class PostgreSQL:
    local = False
    serial_key = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    clustered = ""
    bytewise = 'COLLATE "C"'
    row_lock = "FOR UPDATE"
    each_text = "SELECT json_array_elements_text(CAST(? AS json))"
    rounded_down = "FLOOR({})"
    _SCHEMA_LOCK = int.from_bytes(b"rondel")
    # With the system's TCP defaults, a connection that the network has cut would hang for 15 minutes.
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
        for password in re.findall(r"//[^:/]*:(.*)@", url) + re.findall(r"password=([^&]*)", url):
            register_secret(password, "RONDEL_DATABASE_URL")
            register_secret(unquote(password), "RONDEL_DATABASE_URL")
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
        # Prepared statements are off, since a pooler may give each transaction a different session.
        self._connecting: dict[str, Any] = self.options | {"autocommit": True, "prepare_threshold": None}
        self._pool: ConnectionPool[_Connection] | None = None
        self._opening = threading.Lock()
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

    def connect(self) -> _Connection:
        return psycopg.connect(**self._connecting)

    def begin(self, *, write: bool, synced: bool) -> _Connection:
        unsynced = "" if synced else "; SET LOCAL synchronous_commit = off"
        sql = self._BEGIN_WRITE + unsynced if write else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        while True:
            try:
                connection = self._open_pool().getconn()
            except PoolTimeout:
                # The pool does not say why it has no connection. Connecting directly raises the reason.
                self.connect().close()
                continue
            try:
                connection.execute(sql.encode())
                return connection
            except psycopg.Error:
                was_dead = connection.closed  # After a server restart, every idle connection is dead.
                self.release(connection)
                if not was_dead:
                    raise

    def commit(self, connection: _Connection, announcements: Collection[str]) -> None:
        """Commit, and only then notify, in the same round trip.

        A transaction that notifies holds a lock on the whole server until its commit is on disk, so all such
        commits would take turns. One that does nothing else has nothing to sync. A listener copes with a
        notification that is lost between the two.
        """
        notices = (SQL("NOTIFY {}, {}").format(SQL(CHANNEL), Literal(each)) for each in announcements)
        connection.execute(SQL("; ").join([SQL("COMMIT"), *notices]))

    def release(self, connection: _Connection) -> None:
        try:
            self._open_pool().putconn(connection)
        except ValueError:  # Its pool was closed while it was in use.
            connection.close()

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close(timeout=0)

    def _open_pool(self) -> ConnectionPool[_Connection]:
        with self._opening:
            if self._pool is None:
                self._pool = ConnectionPool(
                    kwargs=self._connecting,
                    min_size=1,
                    max_size=_MOST_CONNECTIONS,
                    timeout=_POOL_SECONDS,
                    reconnect_timeout=_POOL_SECONDS,
                    # A pooler may hand over a session that has run LISTEN. Discard its notifications, which
                    # psycopg would otherwise keep in memory.
                    configure=lambda connection: connection.add_notify_handler(lambda _: None),
                    open=True,
                )
                weakref.finalize(self, self._pool.close, timeout=0)
            return self._pool

    def lock_schema(self, connection: Any) -> None:
        connection.execute("SELECT pg_advisory_xact_lock(%s)", (self._SCHEMA_LOCK,))

    def has_table(self, connection: Any, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE tablename = %s AND schemaname = current_schema()"
        return bool(connection.execute(sql, (name,)).fetchall())

    def translate(self, sql: str) -> str:
        return _with_percent_marks(sql)

    def stream(self, connection: Any, sql: str, values: Sequence[Any]) -> Iterator[Sequence[Any]]:
        with connection.cursor(name="rows") as cursor:
            cursor.itersize = _ROWS_AT_A_TIME
            yield from cursor.execute(self.translate(sql), values)

    def now(self, connection: Any) -> float:
        return float(connection.execute("SELECT extract(epoch FROM clock_timestamp())").fetchone()[0])


@lru_cache(maxsize=512)
def _with_percent_marks(sql: str) -> str:
    return sql.replace("%", "%%").replace("?", "%s")
