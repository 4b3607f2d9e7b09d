"""The rule of offers for `--reuse`: another run's answer to the same request, wherever in either run it was made.

Each answer is taken once, so three samples of one prompt stay three samples. Only what is taken is copied, so
a document that was removed from a batch does not live on in the runs after it.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace

from rondel_core.address import Address
from rondel_core.messages.codec import decode
from rondel_core.messages.results import TurnResult
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, offers, runs
from rondel_store.runs.offers import Offer
from rondel_store.runs.transcript import TurnRow

_KEY = re.compile(r'"([0-9a-f]{24})"')
_INSERT = "INSERT INTO offers (run_id, rule, request_key, source, number, address, model)"
_UNTAKEN = "run_id = ? AND rule = 'reuse' AND taken_at IS NULL"


@dataclass(frozen=True)
class ReusableAnswer:
    offer: Offer
    result: TurnResult
    turn: TurnRow


def offer_answers_of(tx: Transaction, source: str, run_id: str) -> None:
    tx.run(
        f"{_INSERT} SELECT ?, 'reuse', turns.request_key, turns.run_id, n, turns.address, model FROM turns "
        "JOIN results ON results.run_id = turns.run_id AND results.address = turns.address "
        "WHERE turns.run_id = ? AND state = 'done' AND results.request_key = turns.request_key "
        "AND COALESCE(note, '') NOT IN ('overflow', 'bad_summary') "
        "AND n IN (SELECT MAX(n) FROM turns WHERE run_id = ? AND model IS NOT NULL GROUP BY address)",
        *(run_id, source, source),
    )


def pass_on(tx: Transaction, original: str, fork: str) -> None:
    """Copy to a fork the `--reuse` offers that its original did not take.

    Taken offers are left out, so that an item which the fork redoes gets a new answer.
    """
    untaken = f"SELECT ?, rule, request_key, source, number, address, model FROM offers WHERE {_UNTAKEN}"
    tx.run(f"{_INSERT} {untaken}", fork, original)


def count_untaken(tx: Transaction, run_id: str) -> int:
    return int(tx.value(f"SELECT COUNT(*) FROM offers WHERE {_UNTAKEN}", run_id))


def find(tx: Transaction, run_id: str, address: str, request_key: str, model: str) -> ReusableAnswer | None:
    """Find an answer to this request and model that the run has not taken yet.

    If several fit, an answer that the source run got at the same address is preferred.
    """
    condition = "request_key = ? AND model = ? AND taken_at IS NULL ORDER BY address <> ?, number LIMIT 1"
    if not (fitting := offers.matching(tx, run_id, "reuse", condition, request_key, model, address)):
        return None
    offer, source = fitting[0], str(fitting[0].source)
    # The source stays locked until the commit, so that it cannot be deleted before its answer is copied.
    if runs.lock_and_see_if_deleted(tx, source):
        tx.run(f"DELETE FROM offers WHERE {_UNTAKEN}", run_id)
        message = (
            f"The run `{source}` was deleted, so its answers can no longer be reused, and are paid for again."
        )
        events.add(tx, run_id, "warning", message=message)
        return None
    outcome = tx.value("SELECT outcome FROM results WHERE run_id = ? AND address = ?", source, offer.address)
    if (
        turn := tx.row(TurnRow, "SELECT * FROM turns WHERE run_id = ? AND n = ?", source, offer.number)
    ) is None:
        return None
    whole = replace(offer, answer=outcome, usd=offers.first_price(tx, turn))
    return ReusableAnswer(whole, decode(TurnResult, outcome), turn)


def take(tx: Transaction, run_id: str, address: Address, answer: ReusableAnswer, shown_as: TurnRow) -> None:
    """Copy every stored value that the answer refers to, however indirectly, and take its offer."""
    turn = answer.turn
    wanted = _KEY.findall(json.dumps([turn.text_key, turn.reasoning_key, turn.tool_calls_key]))
    wanted += _KEY.findall(answer.offer.answer or "")
    while wanted:
        for body in tx.column(
            "INSERT INTO texts (run_id, key, body) SELECT ?, key, body FROM texts WHERE run_id = ? AND key = ? "
            "ON CONFLICT DO NOTHING RETURNING body",
            *(run_id, turn.run_id, wanted.pop()),
        ):
            wanted += _KEY.findall(body)
    offers.take(tx, run_id, answer.offer, address, [shown_as])
