"""Each run's numbered log of what happened."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from rondel_core.address import Address
from rondel_core.text import compact_json
from rondel_store.db.transaction import Json, Transaction, escape_for_like, marks

_WALKED_AT_ONCE = 200
IS_RARE = (
    "type NOT IN ('turn_started', 'text', 'turn_ended', 'call_ended', "
    "'step_started', 'step_ended', 'iteration_started', 'iteration_ended')"
)
"""This test lets the database use the index `rare_events`, which leaves out the events of every turn."""
# SQLite picks that index only for a query that needs no other column, so the numbers get a query of their own.
_OF_A_RARE_TYPE = (
    f"run_id = ? AND seq IN (SELECT seq FROM events WHERE run_id = ? AND type = ? AND {IS_RARE})"
)


@dataclass(frozen=True)
class EventRow:
    seq: int
    at: float
    type: str
    step: str | None
    path: str | None
    data: Json


def add(
    tx: Transaction, run_id: str, type: str, step: str | None = None, path: str | None = None, **data: Any
) -> None:
    """Append an event to the run's log.

    The caller must hold the run's lock, so that events are numbered without gaps and commit in order.
    """
    tx.run(
        "INSERT INTO events (run_id, seq, at, type, step, path, data) VALUES "
        "(?, (SELECT COALESCE(MAX(seq), 0) + 1 FROM events WHERE run_id = ?), ?, ?, ?, ?, ?)",
        *(run_id, run_id, tx.now, type, step, path, compact_json(data)),
    )
    tx.announcements[f"{type} {run_id}"] = None


def of_call(address: Address) -> dict[str, str]:
    """Data for the events of a request. A step's own code can have several in flight, all with the step's path."""
    return {"call": address.call_of_code} if address.call_of_code else {}


def warn(tx: Transaction, run_id: str, step: str | None, path: str | None, message: str) -> None:
    """Add a warning event, unless the run has one with this message. A batch may repeat it for every item."""
    if message not in warnings(tx, run_id):
        add(tx, run_id, "warning", step, path, message=message)


def warnings(tx: Transaction, run_id: str) -> list[str]:
    return [row.data["message"] for row in of_type(tx, run_id, "warning")]


def has_ended_since(tx: Transaction, run_id: str, moment: float) -> bool:
    return bool(
        tx.value("SELECT 1 FROM events WHERE run_id = ? AND type = 'run_ended' AND at >= ?", run_id, moment)
    )


def latest_types(tx: Transaction, run_id: str, most: int) -> list[str]:
    return tx.column("SELECT type FROM events WHERE run_id = ? ORDER BY seq DESC LIMIT ?", run_id, most)


def latest(tx: Transaction, run_id: str) -> int:
    return int(tx.value("SELECT COALESCE(MAX(seq), 0) FROM events WHERE run_id = ?", run_id))


def before_open_calls(tx: Transaction, run_id: str) -> int:
    """The number of the last event before the oldest call in flight, or of the latest event if none is.

    A follower who starts after that event gets all the text of the calls in flight, and little else.
    """
    since = tx.value("SELECT MIN(at) FROM calls WHERE run_id = ? AND state = 'in_flight'", run_id)
    sql = "SELECT seq FROM events WHERE run_id = ? AND at < ? ORDER BY seq DESC LIMIT 1"
    return latest(tx, run_id) if since is None else int(tx.value(sql, run_id, since) or 0)


def last_data(tx: Transaction, run_id: str, type: str) -> dict[str, Any]:
    """The data of the latest event of a rare type, or nothing."""
    sql = f"SELECT data FROM events WHERE {_OF_A_RARE_TYPE} ORDER BY seq DESC LIMIT 1"
    return dict(json.loads(tx.value(sql, run_id, run_id, type) or "{}"))


def latest_of(tx: Transaction, run_ids: Collection[str]) -> dict[str, tuple[int, str]]:
    """The number and type of each run's last event."""
    rows = tx.tuples(
        "SELECT id, seq, type FROM runs JOIN events ON run_id = id "
        f"AND seq = (SELECT MAX(seq) FROM events WHERE run_id = id) WHERE id IN ({marks(run_ids)})",
        *run_ids,
    )
    return {run_id: (seq, type) for run_id, seq, type in rows}


def after(tx: Transaction, run_id: str, seq: int, most: int) -> list[EventRow]:
    sql = (
        "SELECT seq, at, type, step, path, data FROM events WHERE run_id = ? AND seq > ? ORDER BY seq LIMIT ?"
    )
    return tx.rows(EventRow, sql, run_id, seq, most)


def of_type(tx: Transaction, run_id: str, type: str) -> list[EventRow]:
    """The events of a rare type."""
    sql = f"SELECT seq, at, type, step, path, data FROM events WHERE {_OF_A_RARE_TYPE} ORDER BY seq"
    return tx.rows(EventRow, sql, run_id, run_id, type)


@dataclass(frozen=True)
class Scope:
    """Part of a run."""

    under: str | None = None
    """The path of a step or of an iteration."""
    step: str | None = None
    """A step's id, wherever it ran. What happened inside that step counts too."""


def walk(
    tx: Transaction, run_id: str, types: Collection[str], scope: Scope, start: int, *, backwards: bool
) -> Iterator[EventRow]:
    """Yield the events of these types and this scope that come after the event `start`, the nearest first.

    With `backwards`, yield the events that come before it.
    """
    where, values = f"type IN ({marks(types)})", [*types]
    if scope.under:
        inside = [tx.starting("path", scope.under + mark) for mark in "/["]
        tests = ["path = ?", *(f"({test})" for test, _, _ in inside)]
        values += [scope.under, *(bound for _, *bounds in inside for bound in bounds)]
        # An iteration's own events have its loop's path.
        if iteration := re.fullmatch(r"(.*)\[([0-9]+)\]", scope.under):
            tests.append("(path = ? AND data LIKE ?)")
            values += [iteration[1], f'%"iteration":{iteration[2]},%']
        where += f" AND ({' OR '.join(tests)})"
    if scope.step:
        patterns = [f"%/{escape_for_like(scope.step)}{after}" for after in ("/%", "[%")]
        where += " AND ({})".format(" OR ".join(["'/' || path || '/' LIKE ? ESCAPE '!'"] * len(patterns)))
        values += patterns
    side, order = ("<", "DESC") if backwards else (">", "ASC")
    sql = (
        f"SELECT seq, at, type, step, path, data FROM events WHERE run_id = ? AND seq {side} ? AND {where} "
        f"ORDER BY seq {order} LIMIT {_WALKED_AT_ONCE}"
    )
    while True:
        yield from (rows := tx.rows(EventRow, sql, run_id, start, *values))
        if len(rows) < _WALKED_AT_ONCE:
            return
        start = rows[-1].seq
