"""Answers that a run may take from another for the same request, wherever in either run it was made.

Each answer is taken once, so three samples of one prompt stay three samples. Only what is taken is copied, so
a document that was removed from a batch does not live on in the runs after it.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from rondel_core.messages.codec import decode
from rondel_core.messages.results import TurnResult
from rondel_store.db.transaction import Transaction
from rondel_store.runs import bill_notes, events, runs
from rondel_store.runs.transcript import TurnRow

_KEY = re.compile(r'"([0-9a-f]{24})"')
_COLUMNS = "reusable (run_id, request_key, source, n, address, model)"


@dataclass(frozen=True)
class Answer:
    result: TurnResult
    turn: TurnRow
    outcome: str


def offer(tx: Transaction, source: str, run_id: str) -> None:
    tx.run(
        f"INSERT INTO {_COLUMNS} SELECT ?, turns.request_key, turns.run_id, n, turns.address, model FROM turns "
        "JOIN results ON results.run_id = turns.run_id AND results.address = turns.address "
        "WHERE turns.run_id = ? AND state = 'done' AND results.request_key = turns.request_key "
        "AND COALESCE(note, '') NOT IN ('overflow', 'bad_summary') "
        "AND n IN (SELECT MAX(n) FROM turns WHERE run_id = ? AND model IS NOT NULL GROUP BY address)",
        *(run_id, source, source),
    )


def pass_on(tx: Transaction, original: str, fork: str) -> None:
    """Only what the original did not take, so that an item that is redone is asked anew."""
    unused = (
        "SELECT ?, request_key, source, n, address, model FROM reusable WHERE run_id = ? AND used_at IS NULL"
    )
    tx.run(f"INSERT INTO {_COLUMNS} {unused}", fork, original)


def find(tx: Transaction, run_id: str, address: str, request_key: str, model: str) -> Answer | None:
    """Of several, the one that stood at the same address."""
    offered = tx.tuples(
        "SELECT source, n, address FROM reusable WHERE run_id = ? AND request_key = ? AND model = ? "
        "AND used_at IS NULL ORDER BY address <> ?, n LIMIT 1",
        *(run_id, request_key, model, address),
    )
    if not offered:
        return None
    source, number, place = offered[0]
    # Held, so that a deletion cannot come between this and the copying.
    if runs.lock_and_see_if_deleted(tx, source):
        tx.run("DELETE FROM reusable WHERE run_id = ? AND used_at IS NULL", run_id)
        message = (
            f"The run `{source}` was deleted, so its answers can no longer be reused, and are paid for again."
        )
        events.add(tx, run_id, "warning", message=message)
        return None
    outcome = tx.value("SELECT outcome FROM results WHERE run_id = ? AND address = ?", source, place)
    turn = tx.row(TurnRow, "SELECT * FROM turns WHERE run_id = ? AND n = ?", source, number)
    return Answer(decode(TurnResult, outcome), turn, outcome) if turn else None


def take(tx: Transaction, run_id: str, address: str, answer: Answer) -> None:
    """Copy the values that it leads to, and note what it saved."""
    turn = answer.turn
    wanted = _KEY.findall(
        answer.outcome + json.dumps([turn.text_key, turn.reasoning_key, turn.tool_calls_key])
    )
    while wanted:
        for body in tx.column(
            "INSERT INTO texts (run_id, key, body) SELECT ?, key, body FROM texts WHERE run_id = ? AND key = ? "
            "ON CONFLICT DO NOTHING RETURNING body",
            *(run_id, turn.run_id, wanted.pop()),
        ):
            wanted += _KEY.findall(body)
    usd = first_price(tx, turn)
    sql = "UPDATE reusable SET used_at = ?, usd = ? WHERE run_id = ? AND request_key = ? AND n = ?"
    tx.run(sql, address, usd, run_id, turn.request_key, turn.n)
    bill_notes.note_reuse(tx, run_id, turn.model, usd)


def first_prices_under(tx: Transaction, run_id: str, loop: str) -> list[int | None]:
    """Of the turns that the loop did not pay for."""
    starts, *bounds = tx.starting("path", f"{loop}[")
    reused = tx.rows(
        TurnRow, f"SELECT * FROM turns WHERE run_id = ? AND reused = 1 AND {starts}", run_id, *bounds
    )
    return [first_price(tx, turn) for turn in reused if turn.model]


def first_price(tx: Transaction, turn: TurnRow) -> int | None:
    """What a turn cost the run that paid for it. It cost nothing to those that reused it."""
    if not (turn.reused and turn.model):
        return turn.usd
    sql = "SELECT usd FROM reusable WHERE run_id = ? AND request_key = ? AND used_at = ?"
    prices: list[int | None] = tx.column(sql, turn.run_id, turn.request_key, turn.address)
    sql = "SELECT turns FROM inherited WHERE run_id = ? AND address = ?"
    prices += [json.loads(turns)[-1]["usd"] for turns in tx.column(sql, turn.run_id, turn.address)]
    return prices[0] if prices else turn.usd
