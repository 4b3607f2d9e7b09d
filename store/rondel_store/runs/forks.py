"""The rule of offers for a fork: its original's result at the same address, for the same request.

Everything is copied when the fork is made, so nothing that is done to the original can break the fork.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rondel_core.address import Address
from rondel_core.messages.codec import decode
from rondel_core.messages.endings import Failure
from rondel_core.messages.results import FunctionResult, NoResult, Recorded, decode_result
from rondel_store.db.transaction import Transaction
from rondel_store.runs import command_spans, exchanges, offers, results, steers, transcript
from rondel_store.runs.offers import Offer
from rondel_store.runs.transcript import TurnRow

_ANY_REQUEST = "any"
_START_OF_REPOSITORY = "#start"


@dataclass(frozen=True)
class ResultRow:
    address: Address
    state: Literal["done", "failed", "kept"]
    outcome: str
    request_key: str | None


def offers_from(
    tx: Transaction,
    original: str,
    wanted: Callable[[Address], bool],
    meets_again: Callable[[Address, Failure], bool],
    *,
    runs_code_again: bool,
) -> list[Offer]:
    """List the original's answers that a fork is offered. The fork's preview reads the same list.

    A failure that the original went past is offered too, if `meets_again` returns True for it. Such an offer
    fits any request at its address.

    With `runs_code_again`, only the calls of the run's own code are offered, and not that code's result.
    The files that it began with are offered too.
    """
    turns: dict[str, list[TurnRow]] = defaultdict(list)
    for turn in transcript.after(tx, original, 0):
        turns[turn.address].append(turn)
    found = exchanges.offers_to_a_fork(tx, original, wanted)
    for result in recorded(tx, original):
        if runs_code_again and result.address != _START_OF_REPOSITORY:
            continue
        key = result.request_key if result.state == "done" else _ANY_REQUEST
        failure = decode(NoResult, result.outcome).failure if result.state == "kept" else None
        is_usable = result.state == "done" or (failure and meets_again(result.address, failure))
        if not (key and is_usable and wanted(result.address)):
            continue
        steered = [turn for turn in turns[result.address] if turn.model is None]
        reply = next((turn for turn in reversed(turns[result.address]) if turn.model), None)
        offer = Offer(
            rule="fork",
            request_key=key,
            address=result.address,
            model=reply.model if reply else None,
            usd=offers.first_price(tx, reply) if reply else None,
            answer=result.outcome,
            turns=[vars(turn) for turn in (*steered, reply) if turn],
        )
        found.append(offer)
    return found


def inherit(tx: Transaction, original: str, fork: str, offered: list[Offer]) -> None:
    tx.run(
        "INSERT INTO texts (run_id, key, body) SELECT ?, key, body FROM texts WHERE run_id = ? ON CONFLICT DO NOTHING",
        *(fork, original),
    )
    command_spans.copy_to_fork(tx, original, fork)
    for offer in offered:
        offers.add(tx, fork, offer)
        for steer in (turn for turn in offer.turn_rows if turn.model is None):
            steers.add(tx, fork, steer.text_key, offer.address)


def had_effects(offer: Offer) -> bool:
    """Whether the offer is the result of a function, a tool, a command or an approval."""
    is_a_result = offer.rule == "fork" and offer.request_key != _ANY_REQUEST
    return is_a_result and not offer.turns and "compacting" not in json.loads(offer.answer or "{}")


def has(tx: Transaction, run_id: str, address: str) -> bool:
    return bool(offers.matching(tx, run_id, "fork", "address = ?", address))


def reuse(
    tx: Transaction, run_id: str, address: Address, request_key: str, kind: type[Recorded]
) -> Recorded | NoResult | None:
    """Take the original's result at this address, if it answered the same request or is an offered failure.

    The result is recorded as this run's, unbilled, and returned. Returns None if no offer fits.
    """
    condition = "request_key IN (?, ?) AND address = ?"
    for offer in offers.matching(tx, run_id, "fork", condition, request_key, _ANY_REQUEST, address):
        result = decode_result(kind, offer.answer or "")
        if not isinstance(result, NoResult):
            result.reused = True
        elif result.failure:
            result.failure.inherited = True
        results.record(tx, run_id, address, result, request_key)
        offers.take(tx, run_id, offer, address, offer.turn_rows)
        return result
    return None


def recorded(tx: Transaction, run_id: str) -> list[ResultRow]:
    return tx.rows(
        ResultRow, "SELECT address, state, outcome, request_key FROM results WHERE run_id = ?", run_id
    )


def final_rejections(tx: Transaction, run_id: str) -> set[str]:
    """The addresses of the approvals whose rejection ended the run."""
    addresses = tx.column("SELECT address FROM approvals WHERE run_id = ?", run_id)
    answers = {address: results.get(tx, run_id, address, FunctionResult) for address in addresses}
    return {address for address, each in answers.items() if isinstance(each, FunctionResult) and each.stop}
