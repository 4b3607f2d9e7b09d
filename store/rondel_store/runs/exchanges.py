"""The rule of offers for users' own code: each call that a step's code makes is recorded as an offer.

When that code runs again, an equal call gets the recorded reply. Each run of the code is called a pass.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from rondel_core.address import Address
from rondel_store.db.transaction import Transaction
from rondel_store.runs import approvals, offers, sleeps
from rondel_store.runs.offers import Offer, State
from rondel_store.runs.transcript import TurnRow

_ORIGINALS_PASS = 0
"""The number of the pass in which a fork's inherited calls count as made."""
_LAST_PLAIN_EXIT = 128
EXCUSED = -2
"""As `used_in`: the user has allowed the code to go on without making this call again."""
WAIT = "wait-"
"""The start of the digest of an approval or a sleep."""


class Slot(NamedTuple):
    digest: str
    """The digest of the request."""
    occurrence: int
    """How many equal requests came before this one in the same pass."""

    def __str__(self) -> str:
        return f"{self.digest}.{self.occurrence}"


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """One call of a model or of a marked function, or one wait.

    A pass is one run of the step's code, counted from 1.
    """

    address: Address
    """The address of the step whose code made the call."""
    slot: Slot
    position: int
    """The call's place in the order in which the step's calls ended. For one that has not ended: began."""
    made_in: int
    used_in: int
    """The latest pass that made this call, or that was given its recorded reply."""
    reply_key: str = ""
    turn: TurnRow | None = None
    """None for the call of a function, and for a wait."""
    strand: str | None = None
    """The task or thread that made the call. None for a call from another process."""
    gave_up_after: float | None = None
    """If the code stopped waiting for this call, as after a timeout: how many seconds it had waited."""
    state: State = "done"

    @property
    def is_wait(self) -> bool:
        return self.slot.digest.startswith(WAIT)

    @property
    def is_effect(self) -> bool:
        """Whether this is the call of a marked function, where a program has its side effects."""
        return self.turn is None and not self.is_wait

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
        strand=exchange.strand,
        gave_up_after=exchange.gave_up_after,
        state=exchange.state,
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
        strand=offer.strand,
        gave_up_after=offer.gave_up_after,
        state=offer.state,
    )


def add(tx: Transaction, run_id: str, exchange: Exchange) -> bool:
    """Record a call. Returns False, and changes nothing, if the step has a call in that slot already."""
    return offers.add(tx, run_id, _as_offer(exchange))


def put(tx: Transaction, run_id: str, exchange: Exchange) -> None:
    """Record how far a function's call has got. A call that is `done` stays as it is: the first result wins."""
    offer = _as_offer(exchange)
    tx.run(f"DELETE FROM offers WHERE {offers.THIS_OFFER} AND state <> 'done'", *offers.key_of(run_id, offer))
    offers.add(tx, run_id, offer)


def set_state(tx: Transaction, run_id: str, some: Iterable[Exchange], state: State) -> None:
    for each in some:
        key = offers.key_of(run_id, _as_offer(each))
        tx.run(f"UPDATE offers SET state = ? WHERE {offers.THIS_OFFER}", state, *key)
        if state == "dropped" and each.is_wait:
            approvals.withdraw(tx, run_id, each.call_address)
            sleeps.remove(tx, run_id, each.call_address)


def set_gave_up(tx: Transaction, run_id: str, exchange: Exchange) -> None:
    key = offers.key_of(run_id, _as_offer(exchange))
    tx.run(f"UPDATE offers SET gave_up_after = ? WHERE {offers.THIS_OFFER}", exchange.gave_up_after, *key)


def in_order(tx: Transaction, run_id: str, address: Address) -> list[Exchange]:
    """The step's records that can be replayed, the latest last."""
    found = offers.matching(tx, run_id, "replay", "address = ? AND state <> 'dropped'", address)
    return sorted(map(_as_exchange, found), key=lambda each: (each.used_in, each.position))


def unfinished_steps(tx: Transaction, run_id: str) -> list[Address]:
    """The addresses of the steps that have recorded calls, and whose code a resume would run again."""
    finished = "SELECT address FROM results WHERE run_id = ? AND state <> 'failed'"
    sql = f"SELECT DISTINCT address FROM offers WHERE run_id = ? AND rule = 'replay' AND address NOT IN ({finished})"
    return [Address(each) for each in tx.column(sql, run_id, run_id)]


def drop_last_replies(tx: Transaction, run_id: str, count: int) -> int:
    """Drop the last `count` replies of each unfinished step, so that they are asked for again.

    Returns how many were dropped in all.
    """
    dropped = [
        reply
        for address in unfinished_steps(tx, run_id)
        for reply in [each for each in in_order(tx, run_id, address) if each.turn][-count:]
    ]
    set_state(tx, run_id, dropped, "dropped")
    return len(dropped)


def drop_reply_that_came_last(tx: Transaction, run_id: str, address: Address) -> None:
    """Before a step is retried: drop its last reply, since that reply may be what made it fail.

    The reply stays if a side effect or a wait came after it, since that may have been built on it. It also stays
    if a signal ended the program, since no reply does that.
    """
    sql = "SELECT data FROM events WHERE run_id = ? AND type = 'program_ended' AND path = ? ORDER BY seq DESC LIMIT 1"
    if not (kept := [each for each in in_order(tx, run_id, address) if each.state != "again"]):
        return
    if (
        not 0
        <= (json.loads(tx.value(sql, run_id, address.path) or "{}").get("exit_code") or 0)
        <= _LAST_PLAIN_EXIT
    ):
        return
    set_state(tx, run_id, [each for each in kept[-1:] if each.turn], "dropped")


def excuse_functions(tx: Transaction, run_id: str) -> None:
    """Let the run's code go on although it differs from the functions' calls that are on record.

    A recorded call that the code does make again is still replayed. One that raised is made again.
    """
    sql = "UPDATE offers SET {} WHERE run_id = ? AND rule = 'replay' AND model IS NULL"
    tx.run(sql.format("used_in = ?"), EXCUSED, run_id)
    tx.run(sql.format("state = 'again'") + " AND state = 'raised'", run_id)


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

    A reply that the original's code had stopped asking for is offered too. It gets a lower `used_in`, which
    says that the fork is not expected to ask for it.
    """
    kept = offers.matching(tx, original, "replay", "state <> 'dropped'")
    recorded = [each for each in kept if wanted(each.address)]
    last_to_pay = {each.address: each.made_in for each in sorted(recorded, key=lambda each: each.made_in)}

    def used_in(offer: Offer) -> int:
        if offer.used_in == EXCUSED:
            return EXCUSED
        return _ORIGINALS_PASS if offer.used_in >= last_to_pay[offer.address] else _ORIGINALS_PASS - 1

    return [replace(each, taken_at=None, made_in=_ORIGINALS_PASS, used_in=used_in(each)) for each in recorded]


def without_last_replies(offered: list[Offer], count: int) -> list[Offer]:
    """A fork's offers without the last `count` replies that each step's own code was given."""
    replies: dict[Address, list[Offer]] = {}
    for offer in sorted(offered, key=lambda each: (each.used_in, each.position)):
        if offer.rule == "replay" and offer.model:
            replies.setdefault(offer.address, []).append(offer)
    dropped = {id(offer) for of_step in replies.values() for offer in of_step[-count:]}
    return [offer for offer in offered if id(offer) not in dropped]


def is_expected(offer: Offer) -> bool:
    """For an offer to a fork: whether the original's code still made this call when it last ran."""
    return offer.used_in == _ORIGINALS_PASS
