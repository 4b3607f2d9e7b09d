"""Everything that differs between SQLite and PostgreSQL."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

from rondel_core.errors import InputError
from rondel_core.home_paths import expand_home
from rondel_store.db.sqlite import SQLite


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
    bytewise: str
    """SQL to put after a text column to sort it by bytes, so that texts with one prefix form one range."""
    row_lock: str
    each_text: str
    """A subquery that selects the members of a JSON list, which is passed as one parameter.

    A parameter for each member could exceed the database's limit on parameters.
    """
    rounded_down: str

    def is_outage(self, error: BaseException) -> bool:
        """Whether the error is an outage, after which the same statement may work, and not a bad
        statement.
        """

    def is_wrong_setting(self, error: BaseException) -> bool:
        """Whether the server said that the user, password or database is wrong, or there is no such host."""

    def lacks_room(self) -> bool:
        """Whether the store's disk is full. False if this process cannot tell."""

    def connect(self) -> Any: ...
    def begin(self, *, write: bool, synced: bool) -> Any:
        """Begin a transaction, and return its connection.

        The caller hands the connection back with `release`, and closes it first if its state is in doubt.
        """

    def commit(self, connection: Any, announcements: Collection[str]) -> None:
        """Commit, and tell listeners of the announcements if the database can."""

    def stream(self, connection: Any, sql: str, values: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """A query's rows, fetched a few at a time."""

    def release(self, connection: Any) -> None: ...
    def close(self) -> None:
        """Close the idle connections. The driver can still be used, and then opens new ones."""

    def lock_schema(self, connection: Any) -> None: ...
    def has_table(self, connection: Any, name: str) -> bool: ...
    def translate(self, sql: str) -> str: ...
    def now(self, connection: Any) -> float: ...


def driver_for(url: str) -> Driver:
    if url.startswith("sqlite:///") and url != "sqlite:///:memory:":
        return SQLite(expand_home(url.removeprefix("sqlite:///")).absolute())
    if scheme := re.match(r"postgres(?:ql)?(?:\+\w+)?://", url):
        from rondel_store.db.postgresql import PostgreSQL  # psycopg is slow to load.

        return PostgreSQL("postgresql://" + url[scheme.end() :])
    raise InputError(
        "RONDEL_DATABASE_URL must look like sqlite:////path/to/rondel.db or postgresql://user@host/database.",
        code="BAD_SETTING",
    )
