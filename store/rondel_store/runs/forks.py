"""What a fork takes from its original. It is a copy, so nothing done to the original can break the fork."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from rondel_core.messages.results import (
    FunctionResult,
    NoResult,
    Recorded,
    decode_result,
)
from rondel_store.db.transaction import Transaction
from rondel_store.runs import results, steers, transcript

_ANY = "any"


def inherit(
    tx: Transaction, original: str, fork: str, wanted: Callable[[str], bool], *, failures: bool
) -> list[str]:
    """Gives the addresses of the inherited results that were not model turns.

    With `failures`, those that the original went past are met again, whatever the request.
    """
    tx.run(
        "INSERT INTO texts (run_id, key, body) SELECT ?, key, body FROM texts WHERE run_id = ? ON CONFLICT DO NOTHING",
        *(fork, original),
    )
    turns: dict[str, list[dict[str, Any]]] = {}
    for turn in transcript.after(tx, original, 0):
        turns.setdefault(turn["address"], []).append(
            {key: turn[key] for key in turn.keys() - {"run_id", "n", "at"}}
        )
    sql = "SELECT address, outcome, request_key FROM results WHERE run_id = ? AND state = ?"
    done = [row for row in tx.rows(sql, original, "done") if row["request_key"] and wanted(row["address"])]
    kept = [
        row | {"request_key": _ANY}
        for row in tx.rows(sql, original, "kept")
        if failures and wanted(row["address"])
    ]
    for row in done + kept:
        *earlier, last = turns.get(row["address"]) or [{}]
        steered = [turn for turn in earlier if turn["model"] is None]
        tx.insert("inherited", run_id=fork, turns=json.dumps([*steered, last] if last else []), **row)
        for turn in steered:
            steers.add(tx, fork, turn["text_key"], row["address"])
    return [row["address"] for row in done if row["address"] not in turns]


def has(tx: Transaction, run_id: str, address: str) -> bool:
    return bool(tx.value("SELECT 1 FROM inherited WHERE run_id = ? AND address = ?", run_id, address))


def reuse(
    tx: Transaction, run_id: str, address: str, request_key: str, kind: type[Recorded]
) -> Recorded | NoResult | None:
    """Record the original's result as this run's, unbilled, if it answered the same request."""
    sql = "SELECT outcome, turns FROM inherited WHERE run_id = ? AND address = ? AND request_key IN (?, ?)"
    if (row := tx.row(sql, run_id, address, request_key, _ANY)) is None:
        return None
    result = decode_result(kind, row["outcome"])
    if not isinstance(result, NoResult):
        result.reused = True
    results.record(tx, run_id, address, result, request_key)
    for turn in json.loads(row["turns"]):
        transcript.add(tx, run_id, **turn | {"usd": 0 if turn["model"] else None, "reused": 1})
    return result


def recorded(tx: Transaction, run_id: str) -> list[dict[str, Any]]:
    """Each result's `address` and `state`, and the `usd` of its turn if it `is_turn`."""
    sql = "SELECT address, usd FROM turns WHERE run_id = ? AND model IS NOT NULL ORDER BY n"
    prices = {row["address"]: row["usd"] for row in tx.rows(sql, run_id)}
    rows = tx.rows("SELECT address, state FROM results WHERE run_id = ?", run_id)
    return [row | {"is_turn": row["address"] in prices, "usd": prices.get(row["address"])} for row in rows]


def final_rejections(tx: Transaction, run_id: str) -> set[str]:
    """The addresses of the approvals whose no ended the run."""
    addresses = tx.column("SELECT address FROM approvals WHERE run_id = ?", run_id)
    answers = {address: results.get(tx, run_id, address, FunctionResult) for address in addresses}
    return {address for address, each in answers.items() if isinstance(each, FunctionResult) and each.stop}
