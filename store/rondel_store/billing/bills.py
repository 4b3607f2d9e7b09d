"""Reading the ledger. The database adds it up, so a bill of a million calls takes little memory."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from rondel_store.billing.ledger import CallRow, StoredState
from rondel_store.billing.spending import DAY
from rondel_store.db.transaction import Transaction
from rondel_store.runs import family
from rondel_store.runs.runs import Filter

Sort = Literal["all", "irregular", "unpriced"]
"""Which calls to list.

`irregular` calls were retried, refused or unconfirmed. `unpriced` calls have token counts but no price.
"""

_COLUMNS = {"model": "model", "flow": "runs.flow", "run": "calls.run_id"}
_CALL_COLUMNS = ", ".join(f"calls.{each.name}" for each in fields(CallRow))
GROUPINGS = (*_COLUMNS, "day")


@dataclass(frozen=True)
class Totals:
    key: Any
    state: StoredState
    worker_id: str
    calls: int
    priced: int
    usd: int | None
    bounded: int
    """How many of the calls have a reservation in dollars."""
    reserved_usd: int | None
    input_tokens: int | None
    output_tokens: int | None
    saved_usd: int | None


@dataclass(frozen=True)
class Notes:
    key: Any
    reused_usd: int
    unmetered: int
    reported_usd: int | None
    reported_input: int | None
    reported_output: int | None


@dataclass(frozen=True)
class Selection:
    run_id: str | None = None
    only: Filter = field(default_factory=Filter)
    among: Collection[str] | None = None
    """The ids of the only runs to count."""

    def clause(self, tx: Transaction, table: str = "calls") -> tuple[str, list[Any]]:
        """The `FROM ... WHERE ...` clause for the selected rows of `table`, and its parameters.

        Selecting one run also selects the runs that it started. If it resumed other runs, the calls that they
        made after that resume are selected too.
        """
        where, values = self.only.where("calls.at", _tagged_run(tx, table) if self.only.tags else "")
        if self.run_id:
            ids = [self.run_id, *family.descendants(tx, self.run_id)]
            among = f"IN ({tx.driver.each_text})" if ids[1:] else "= ?"
            wanted = json.dumps(ids) if ids[1:] else self.run_id
            # The `OR` makes the query slower, so it is added only for the few runs that need it.
            if table == "calls" and tx.value(f"SELECT 1 FROM calls WHERE billed_to {among} LIMIT 1", wanted):
                where = f"{where} AND (calls.run_id {among} OR calls.billed_to {among})"
                values = [*values, wanted, wanted]
            else:
                where, values = f"{where} AND calls.run_id {among}", [*values, wanted]
        if self.among is not None:
            where = f"{where} AND calls.run_id IN ({tx.driver.each_text})"
            values = [*values, json.dumps(list(self.among))]
        return f"FROM {table} AS calls JOIN runs ON runs.id = calls.run_id WHERE {where}", values


def totals(tx: Transaction, selection: Selection, by: str | None = None) -> list[Totals]:
    """Add up the selected calls, for each combination of grouping key, state and worker.

    Workers are kept apart so that the caller can count a lost worker's open calls as unconfirmed. `by` is one
    of `GROUPINGS`, or `tag:KEY`. The key of a day is the number of days since 1970.
    """
    (key, tag), (clause, values) = _grouping(tx, by), selection.clause(tx)
    return tx.rows(
        Totals,
        f"SELECT {key} AS key, state, worker_id, COUNT(*) AS calls, COUNT(usd) AS priced, SUM(usd) AS usd, "
        "COUNT(reserved_usd) AS bounded, SUM(CASE WHEN usd IS NULL THEN reserved_usd END) AS reserved_usd, "
        "SUM(input_tokens) AS input_tokens, SUM(output_tokens) AS output_tokens, "
        f"SUM(saved_usd) AS saved_usd {clause} "
        f"GROUP BY {'1, ' if by else ''}state, worker_id",
        *tag,
        *values,
    )


def _tagged_run(tx: Transaction, table: str) -> str:
    """SQL for the run whose tags a row has. A call that a step paid for, by resuming a run, has the step's tags."""
    any_such = table == "calls" and tx.value("SELECT 1 FROM calls WHERE billed_to IS NOT NULL LIMIT 1")
    return "COALESCE(calls.billed_to, runs.id)" if any_such else "runs.id"


def _grouping(tx: Transaction, by: str | None, table: str = "calls") -> tuple[str, list[str]]:
    if by == "day":
        return tx.driver.rounded_down.format(f"calls.at / {DAY}"), []
    if by and by.startswith("tag:"):
        return f"(SELECT value FROM tags WHERE tags.run_id = {_tagged_run(tx, table)} AND name = ?)", [
            by.removeprefix("tag:")
        ]
    return _COLUMNS.get(by or "", "NULL"), []


def notes(tx: Transaction, selection: Selection, by: str | None = None) -> list[Notes]:
    (key, tag), (clause, values) = _grouping(tx, by, "bill_notes"), selection.clause(tx, "bill_notes")
    sums = "COALESCE(SUM(reused_usd), 0) AS reused_usd, COALESCE(SUM(unmetered), 0) AS unmetered"
    sums += "".join(f", SUM(reported_{name}) AS reported_{name}" for name in ("usd", "input", "output"))
    return tx.rows(Notes, f"SELECT {key} AS key, {sums} {clause} {'GROUP BY 1' if by else ''}", *tag, *values)


def runs_billed(tx: Transaction, selection: Selection) -> int:
    clause, values = selection.clause(tx)
    return int(tx.value(f"SELECT COUNT(DISTINCT calls.run_id) {clause}", *values))


def calls(
    tx: Transaction,
    selection: Selection,
    sort: Sort,
    live_workers: Collection[str],
    after: int,
    most: int | None,
) -> Iterator[CallRow]:
    clause, values = selection.clause(tx)
    if sort == "irregular":
        clause += (
            " AND (attempt > 1 OR state IN ('refused', 'unconfirmed') "
            f"OR (state = 'in_flight' AND worker_id NOT IN ({tx.driver.each_text})))"
        )
        values.append(json.dumps(list(live_workers)))
    elif sort == "unpriced":
        clause += " AND usd IS NULL AND input_tokens IS NOT NULL"
    sql = f"SELECT {_CALL_COLUMNS} {clause} AND calls.id > ? ORDER BY calls.id LIMIT ?"
    return tx.each(CallRow, sql, *values, after, 2**62 if most is None else most)
