"""Answers that a run may take without paying for them, and the one way to take one.

Three rules decide which offer fits a request, each in a module of its own:

- `forks.py`: the original's result at the same address, for the same request.
- `reuse.py`: any answer of another run for the same request and model.
- `exchanges.py`: an earlier call of the same step's code, with the same request.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from rondel_core.address import Address
from rondel_store.db.transaction import Json, Transaction
from rondel_store.runs import bill_notes, transcript
from rondel_store.runs.transcript import TurnRow

Rule = Literal["fork", "reuse", "replay"]
State = Literal["done", "begun", "raised", "again", "dropped"]
"""How far a recorded call of a step's own code got. A model's reply is only ever `done` or `dropped`.

- `begun`: a function was called, and was not seen to end.
- `raised`: it raised an exception, which a replay raises too.
- `again`: it raised an exception, and a replay calls it again.
- `dropped`: the record is never replayed. It stays so that no other call takes its address.
"""


@dataclass(frozen=True, kw_only=True)
class Offer:
    rule: Rule
    request_key: str
    address: Address
    """Where the answer was first given. For a replay: the step whose code made the call."""
    number: int = 0
    """Tells apart several answers to the same request."""
    source: str | None = None
    """For `reuse`: the run that holds the answer, which is copied only when it is taken."""
    model: str | None = None
    usd: int | None = None
    """What the answer cost the run that paid for it."""
    answer: str | None = None
    """For a fork: the result, as it is stored. For a replay: the key of the reply."""
    turns: Json = field(default_factory=list)
    """The answer's rows of the transcript."""
    taken_at: str | None = None
    position: int = 0
    made_in: int = 0
    used_in: int = 0
    strand: str | None = None
    gave_up_after: float | None = None
    state: State = "done"
    """The fields from `position` on are only for a replay. `Exchange` explains them."""

    @property
    def turn_rows(self) -> list[TurnRow]:
        return [TurnRow(**turn | {"address": Address(turn["address"])}) for turn in self.turns]


_COLUMNS = ", ".join(each.name for each in fields(Offer))
THIS_OFFER = "run_id = ? AND rule = ? AND request_key = ? AND address = ? AND number = ?"


def key_of(run_id: str, offer: Offer) -> tuple[Any, ...]:
    """The parameters for the SQL condition `THIS_OFFER`."""
    return run_id, offer.rule, offer.request_key, offer.address, offer.number


def add(tx: Transaction, run_id: str, offer: Offer) -> bool:
    """Store an offer. Returns False, and changes nothing, if the run has an offer with the same key."""
    return tx.insert("offers", run_id=run_id, **vars(offer) | {"turns": json.dumps(offer.turns)})


def matching(tx: Transaction, run_id: str, rule: Rule, condition: str = "TRUE", *values: Any) -> list[Offer]:
    sql = f"SELECT {_COLUMNS} FROM offers WHERE run_id = ? AND rule = ? AND {condition}"
    return tx.rows(Offer, sql, run_id, rule, *values)


def take(tx: Transaction, run_id: str, offer: Offer, address: Address, turns: Iterable[TurnRow]) -> None:
    """Mark an offer as taken at `address`, add `turns` to the transcript as free, and record the saving.

    Taking the same offer again does nothing, so the saving is counted once.
    """
    sql = f"UPDATE offers SET taken_at = ?, usd = ? WHERE {THIS_OFFER} AND taken_at IS NULL"
    if tx.run(sql, address, offer.usd, *key_of(run_id, offer)):
        for turn in turns:
            transcript.add(tx, run_id, replace(turn, usd=0 if turn.model else None, reused=1))
        bill_notes.note_reuse(tx, run_id, offer.model, offer.usd)


def taken_at(tx: Transaction, run_id: str, address: str) -> Offer | None:
    return tx.row(Offer, f"SELECT {_COLUMNS} FROM offers WHERE run_id = ? AND taken_at = ?", run_id, address)


def first_price(tx: Transaction, turn: TurnRow) -> int | None:
    """What a turn cost the run that paid for it.

    The row of a reused turn says 0, so its price is read from the offer that was taken.
    """
    offer = taken_at(tx, turn.run_id, turn.address) if turn.reused and turn.model else None
    return (offer or turn).usd


def first_prices_under(tx: Transaction, run_id: str, loop: str) -> list[tuple[Address, int | None]]:
    """For each turn that the loop reused, its path, and what that turn cost the run that paid for it."""
    starts, *bounds = tx.starting("path", f"{loop}[")
    reused = tx.rows(
        TurnRow, f"SELECT * FROM turns WHERE run_id = ? AND reused = 1 AND {starts}", run_id, *bounds
    )
    return [(Address(turn.path), first_price(tx, turn)) for turn in reused if turn.model]
