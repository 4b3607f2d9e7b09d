"""What a fork takes from its original. It is a copy, so nothing done to the original can break the fork."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from rondel_core.address import Address
from rondel_core.messages.codec import decode
from rondel_core.messages.endings import Failure
from rondel_core.messages.results import FunctionResult, NoResult, Recorded, decode_result
from rondel_store.db.transaction import Transaction
from rondel_store.runs import bill_notes, exchanges, results, steers, transcript
from rondel_store.runs.reuse import first_price
from rondel_store.runs.transcript import TurnRow

_ANY = "any"


@dataclass(frozen=True)
class ResultRow:
    address: Address
    state: Literal["done", "failed", "kept"]
    outcome: str
    request_key: str | None


def inherit(
    tx: Transaction,
    original: str,
    fork: str,
    wanted: Callable[[Address], bool],
    failures: Callable[[Address, Failure], bool],
) -> list[Address]:
    """Gives the addresses of the inherited results that were not model turns.

    The `failures` among those that the original went past are met again, whatever the request.
    """
    tx.run(
        "INSERT INTO texts (run_id, key, body) SELECT ?, key, body FROM texts WHERE run_id = ? ON CONFLICT DO NOTHING",
        *(fork, original),
    )
    exchanges.inherit(tx, original, fork, wanted)
    turns: dict[str, list[TurnRow]] = defaultdict(list)
    for turn in transcript.after(tx, original, 0):
        turns[turn.address].append(turn)
    not_turns = []
    for result in recorded(tx, original):
        key = result.request_key if result.state == "done" else _ANY
        failure = decode(NoResult, result.outcome).failure if result.state == "kept" else None
        is_usable = result.state == "done" or (failure and failures(result.address, failure))
        if not (key and is_usable and wanted(result.address)):
            continue
        own = turns[result.address]
        steered, replies = [turn for turn in own if turn.model is None], [turn for turn in own if turn.model]
        shown = json.dumps([vars(turn) | {"usd": first_price(tx, turn)} for turn in steered + replies[-1:]])
        tx.insert(
            "inherited",
            run_id=fork,
            address=result.address,
            outcome=result.outcome,
            request_key=key,
            turns=shown,
        )
        for turn in steered:
            steers.add(tx, fork, turn.text_key, result.address)
        if result.state == "done" and not own and "compacting" not in json.loads(result.outcome):
            not_turns.append(result.address)
    return not_turns


def has(tx: Transaction, run_id: str, address: str) -> bool:
    return bool(tx.value("SELECT 1 FROM inherited WHERE run_id = ? AND address = ?", run_id, address))


def reuse(
    tx: Transaction, run_id: str, address: str, request_key: str, kind: type[Recorded]
) -> Recorded | NoResult | None:
    """Record the original's result as this run's, unbilled, if it answered the same request."""
    sql = "SELECT outcome, turns FROM inherited WHERE run_id = ? AND address = ? AND request_key IN (?, ?)"
    if not (rows := tx.tuples(sql, run_id, address, request_key, _ANY)):
        return None
    stored, turns = rows[0]
    result = decode_result(kind, stored)
    if not isinstance(result, NoResult):
        result.reused = True
    elif result.failure:
        result.failure.inherited = True
    results.record(tx, run_id, address, result, request_key)
    for turn in json.loads(turns):
        transcript.add(tx, run_id, replace(TurnRow(**turn), usd=0 if turn["model"] else None, reused=1))
        bill_notes.note_reuse(tx, run_id, turn["model"], turn["usd"])
    return result


def recorded(tx: Transaction, run_id: str) -> list[ResultRow]:
    return tx.rows(
        ResultRow, "SELECT address, state, outcome, request_key FROM results WHERE run_id = ?", run_id
    )


def final_rejections(tx: Transaction, run_id: str) -> set[str]:
    """The addresses of the approvals whose no ended the run."""
    addresses = tx.column("SELECT address FROM approvals WHERE run_id = ?", run_id)
    answers = {address: results.get(tx, run_id, address, FunctionResult) for address in addresses}
    return {address for address, each in answers.items() if isinstance(each, FunctionResult) and each.stop}
