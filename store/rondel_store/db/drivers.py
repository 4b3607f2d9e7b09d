"""Everything that differs between SQLite and PostgreSQL."""

from __future__ import annotations

import re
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
    """Follows a text column, so that the texts with one prefix are one range."""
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
    def begin(self, *, write: bool, synced: bool) -> Any:
        """A connection in a new transaction. It goes back through `release`, closed if its state is in doubt."""

    def release(self, connection: Any) -> None: ...
    def close(self) -> None:
        """It can be used again afterwards."""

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
