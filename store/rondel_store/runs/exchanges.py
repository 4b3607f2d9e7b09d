"""The rule of offers for users' own code: each call that a step's code makes is recorded as an offer.

When that code runs again, an equal call gets the recorded reply. Each run of the code is called a pass.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from rondel_core.address import Address
from rondel_store.db.transaction import Transaction
from rondel_store.runs import offers
from rondel_store.runs.offers import Offer
from rondel_store.runs.transcript import TurnRow

_ORIGINALS_PASS = 0
"""The number of the pass in which a fork's inherited calls count as made."""


class Slot(NamedTuple):
    digest: str
    """The digest of the request."""
    occurrence: int
    """How many equal requests came before this one in the same pass."""

    def __str__(self) -> str:
        return f"{self.digest}.{self.occurrence}"


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """One call of a model, or of a marked function. A pass is one run of the step's code, counted from 1."""

    address: Address
    """The address of the step whose code made the call."""
    slot: Slot
    position: int
    """The call's place in the order of the pass that made it."""
    made_in: int
    used_in: int
    """The latest pass that made this call, or that was given its recorded reply."""
    reply_key: str = ""
    turn: TurnRow | None = None
    """None for the call of a function."""

    @property
    def call_address(self) -> Address:
        return self.address.path.with_part(f"{self.address.part}.call.{self.slot}".lstrip("."))


def _as_offer(exchange: Exchange) -> Offer:
    turn = exchange.turn
    return Offer(
        rule="replay",
        request_key=exchange.slot.digest,
        address=exchange.address,
        number=exchange.slot.occurrence,
        model=turn.model if turn else None,
        usd=turn.usd if turn else None,
        answer=exchange.reply_key,
        turns=[vars(turn)] if turn else [],
        position=exchange.position,
        made_in=exchange.made_in,
        used_in=exchange.used_in,
    )


def _as_exchange(offer: Offer) -> Exchange:
    return Exchange(
        address=offer.address,
        slot=Slot(offer.request_key, offer.number),
        position=offer.position,
        made_in=offer.made_in,
        used_in=offer.used_in,
        reply_key=offer.answer or "",
        turn=next(iter(offer.turn_rows), None),
    )


def add(tx: Transaction, run_id: str, exchange: Exchange) -> bool:
    """Record a call. Returns False, and changes nothing, if the step has a call in that slot already."""
    return offers.add(tx, run_id, _as_offer(exchange))


def of_step(tx: Transaction, run_id: str, address: Address) -> tuple[list[Exchange], set[str]]:
    """The step's recorded calls, and the slots of the requests that it sent and got no answer to."""
    recorded = [_as_exchange(each) for each in offers.matching(tx, run_id, "replay", "address = ?", address)]
    sql = "SELECT address FROM calls WHERE run_id = ? AND path = ? AND state <> 'answered'"
    sent = tx.column(sql, run_id, address.path) if recorded else []
    return recorded, {each.rpartition("call.")[2] for each in sent}


def was_replayed(tx: Transaction, run_id: str, turn: TurnRow) -> bool:
    offer = offers.taken_at(tx, run_id, turn.address)
    return offer is not None and offer.rule == "replay"


def note_use(tx: Transaction, run_id: str, exchange: Exchange, this_pass: int) -> None:
    offer = _as_offer(exchange)
    tx.run(
        f"UPDATE offers SET used_in = ? WHERE {offers.THIS_OFFER}", this_pass, *offers.key_of(run_id, offer)
    )
    if exchange.turn:
        # A call that this run made is in its transcript already.
        turns = [exchange.turn] if exchange.made_in == _ORIGINALS_PASS else []
        offers.take(tx, run_id, offer, exchange.call_address, turns)


def offers_to_a_fork(tx: Transaction, original: str, wanted: Callable[[Address], bool]) -> list[Offer]:
    """The original's recorded calls at the `wanted` addresses, as offers to a fork.

    A call that the original's code had stopped making is offered too. It gets a lower `used_in`, which says
    that the fork is not expected to make it.
    """
    recorded = [each for each in offers.matching(tx, original, "replay") if wanted(each.address)]
    last_to_pay = {each.address: each.made_in for each in sorted(recorded, key=lambda each: each.made_in)}
    return [
        replace(
            each,
            taken_at=None,
            made_in=_ORIGINALS_PASS,
            used_in=_ORIGINALS_PASS if each.used_in >= last_to_pay[each.address] else _ORIGINALS_PASS - 1,
        )
        for each in recorded
    ]


def is_expected(offer: Offer) -> bool:
    """For an offer to a fork: whether the original's code still made this call when it last ran."""
    return offer.used_in == _ORIGINALS_PASS
