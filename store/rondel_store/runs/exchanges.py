"""The record of the calls that a step's own code has made, from which they are replayed."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from rondel_core.address import Address
from rondel_store.db.transaction import Transaction
from rondel_store.runs import bill_notes, transcript
from rondel_store.runs.transcript import TurnRow

_INHERITED = 0


class Slot(NamedTuple):
    digest: str
    occurrence: int

    def __str__(self) -> str:
        return f"{self.digest}.{self.occurrence}"


@dataclass(frozen=True)
class Exchange:
    address: Address
    """The step's."""
    digest: str
    occurrence: int
    n: int
    """Its place in the pass that made it."""
    made_in: int
    used_in: int
    """These two count the passes of the step's code, from 1."""
    reply_key: str = ""
    turn: str | None = None
    """Its row of the transcript, as JSON. The call of a function has none."""

    @property
    def slot(self) -> Slot:
        return Slot(self.digest, self.occurrence)


_COLUMNS = ", ".join(each.name for each in fields(Exchange))


def add(tx: Transaction, run_id: str, exchange: Exchange) -> bool:
    """The first write wins. False for a later one."""
    return tx.insert("exchanges", run_id=run_id, **vars(exchange))


def of_run(tx: Transaction, run_id: str) -> list[Exchange]:
    return tx.rows(Exchange, f"SELECT {_COLUMNS} FROM exchanges WHERE run_id = ?", run_id)


def of_step(tx: Transaction, run_id: str, address: Address) -> tuple[list[Exchange], set[str]]:
    """Its records, and the slot of every request that it has sent."""
    recorded = tx.rows(
        Exchange, f"SELECT {_COLUMNS} FROM exchanges WHERE run_id = ? AND address = ?", run_id, address
    )
    sql = "SELECT address FROM calls WHERE run_id = ? AND path = ? AND state <> 'answered'"
    sent = tx.column(sql, run_id, address.path) if recorded else []
    return recorded, {each.rpartition("call.")[2] for each in sent}


def was_replayed(tx: Transaction, run_id: str, turn: TurnRow) -> bool:
    step_part, is_a_programs, slot = turn.address.part.rpartition("call.")
    if not is_a_programs:
        return False
    digest, _, occurrence = slot.partition(".")
    sql = "SELECT used_in > made_in FROM exchanges WHERE run_id = ? AND address = ? AND digest = ? AND occurrence = ?"
    step = turn.address.path.with_part(step_part.rstrip("."))
    return bool(tx.value(sql, run_id, step, digest, int(occurrence)))


def note_use(tx: Transaction, run_id: str, exchange: Exchange, this_pass: int) -> None:
    sql = (
        "UPDATE exchanges SET used_in = ? WHERE run_id = ? AND address = ? AND digest = ? AND occurrence = ?"
    )
    tx.run(sql, this_pass, run_id, exchange.address, *exchange.slot)
    if exchange.turn:
        turn = TurnRow(**json.loads(exchange.turn))
        bill_notes.note_reuse(tx, run_id, turn.model, turn.usd)
        if exchange.used_in <= _INHERITED:
            transcript.add(tx, run_id, replace(turn, usd=0, reused=1))


def inherit(tx: Transaction, original: str, fork: str, wanted: Callable[[Address], bool]) -> None:
    recorded = [each for each in of_run(tx, original) if wanted(each.address)]
    paying = {each.address: each.made_in for each in sorted(recorded, key=lambda each: each.made_in)}
    for each in recorded:
        is_current = each.used_in >= paying[each.address]
        add(tx, fork, replace(each, made_in=_INHERITED, used_in=_INHERITED if is_current else _INHERITED - 1))
