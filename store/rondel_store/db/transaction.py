"""One transaction, the same over both databases. SQL is written with `?` and in their common dialect."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from functools import cache
from typing import Any, TypeVar, cast

from rondel_core.address import Address
from rondel_store.db.drivers import Driver

Row = TypeVar("Row")
Json = Any
"""The type of a row's field whose column holds JSON text. `Transaction.rows` parses the text."""


class Transaction:
    def __init__(self, driver: Driver, begin: Callable[[], Any]) -> None:
        self.driver = driver
        self._begin = begin
        self._now: float | None = None
        self.begun: Any = None
        """The connection, once a statement has needed one. A read that the cache answers needs none."""
        self._cursor: Any = None
        self.announcements: dict[str, None] = {}
        """What to tell listeners once this has committed, in order and with no repeats."""

    @property
    def connection(self) -> Any:
        self.begun = self.begun or self._begin()
        return self.begun

    @property
    def now(self) -> float:
        """The database's clock, so that workers on several hosts agree on whose lease has lapsed."""
        if self._now is None:
            self._now = self.driver.now(self.connection)
        return self._now

    def run(self, sql: str, *values: Any) -> int:
        """Execute a statement, and return the number of rows that it changed."""
        return int(self._execute(sql, values).rowcount)

    def insert(self, table: str, **columns: Any) -> bool:
        """Insert a row. Returns False, and changes nothing, if a row with that key exists."""
        return self.run(_insertion(table, *columns), *columns.values()) == 1

    def rows(self, kind: type[Row], sql: str, *values: Any) -> list[Row]:
        """Run a query, and return its rows as `kind`, a dataclass with a field for each column selected."""
        cursor = self._execute(sql, values)
        names = [column[0] for column in cursor.description]
        rows = [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
        for name, read in _readers(cast(type, kind)):
            for row in rows:
                if row[name] is not None:
                    row[name] = read(row[name])
        return [kind(**row) for row in rows]

    def each(self, kind: type[Row], sql: str, *values: Any) -> Iterator[Row]:
        """As `rows`, but only a few are in memory at a time. The columns must be in the order of the fields."""
        names, readers = [each.name for each in fields(cast(type, kind))], _readers(cast(type, kind))
        for found in self.driver.stream(self.connection, sql, values):
            row = dict(zip(names, found, strict=True))
            yield kind(**row | {name: read(row[name]) for name, read in readers if row[name] is not None})

    def row(self, kind: type[Row], sql: str, *values: Any) -> Row | None:
        return next(iter(self.rows(kind, sql, *values)), None)

    def tuples(self, sql: str, *values: Any) -> list[Any]:
        return list(self._execute(sql, values).fetchall())

    def column(self, sql: str, *values: Any) -> list[Any]:
        return [row[0] for row in self._execute(sql, values).fetchall()]

    def value(self, sql: str, *values: Any) -> Any:
        rows = self._execute(sql, values).fetchall()
        return rows[0][0] if rows else None

    def starting(self, column: str, prefix: str) -> tuple[str, str, str]:
        """An SQL condition that `column` starts with `prefix`, followed by the condition's two parameters.

        It is written as a range, so that an index can serve it. `prefix` must end in a printable character.
        """
        sorted_as = f"{column} {self.driver.bytewise}"
        return f"{sorted_as} >= ? AND {sorted_as} < ?", prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1)

    def _execute(self, sql: str, values: Sequence[Any]) -> Any:
        self._cursor = self._cursor or self.connection.cursor()
        return self._cursor.execute(self.driver.translate(sql), values)


def marks(values: Iterable[Any]) -> str:
    return ", ".join("?" for _ in values)


def escape_for_like(text: str) -> str:
    """Escape the wildcards in `text`, for use with `LIKE ? ESCAPE '!'`."""
    return re.sub("[!%_]", r"!\g<0>", text)


@cache
def _insertion(table: str, *columns: str) -> str:
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks(columns)}) ON CONFLICT DO NOTHING"


@cache
def _readers(kind: type) -> list[tuple[str, Callable[[Any], Any]]]:
    known: dict[object, Callable[[Any], Any]] = {"Address": Address, "Json": json.loads}
    return [(each.name, known[each.type]) for each in fields(kind) if each.type in known]
