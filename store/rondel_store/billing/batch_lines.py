"""The requests that wait in a provider's batch, and their answers until their turns take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rondel_core.address import Address
from rondel_core.text import compact_json
from rondel_store.db.transaction import Json, Transaction, marks

_COLUMNS = "address, call_id, request_key, facts, answer, usd, is_inherited"
_THIS_LINE = "run_id = ? AND address = ? AND call_id = ?"
_OFFERED = "#offered"
ANSWERED = '{"status":200,'
"""How a stored answer begins, unless it is the provider's error."""


@dataclass(frozen=True)
class Line:
    address: Address
    call_id: int
    """Its row in the ledger."""
    request_key: str
    facts: Json
    """What is needed to read the reply and to price it."""
    answer: str | None
    usd: int | None
    is_inherited: int
    """1 if another run paid for this: a fork's original, or the one that `reuse` names."""


def add(
    tx: Transaction,
    run_id: str,
    address: str,
    batch_id: str,
    body: str,
    *,
    call_id: int,
    request_key: str,
    facts: dict[str, Any],
) -> None:
    where = {"run_id": run_id, "address": address, "batch_id": batch_id, "call_id": call_id}
    tx.insert("batch_lines", **where, request_key=request_key, facts=compact_json(facts), body=body)


def at(tx: Transaction, run_id: str, address: str) -> Line | None:
    return tx.row(
        Line, f"SELECT {_COLUMNS} FROM batch_lines WHERE run_id = ? AND address = ?", run_id, address
    )


def remove(tx: Transaction, run_id: str, address: str) -> None:
    tx.run("DELETE FROM batch_lines WHERE run_id = ? AND address = ?", run_id, address)


def bodies(tx: Transaction, batch_id: str, after: int, most: int) -> list[tuple[int, str | None]]:
    """A page of the ledger's ids and the requests. A request is None if its run has been deleted."""
    sql = "SELECT call_id, body FROM batch_lines WHERE batch_id = ? AND call_id > ? ORDER BY call_id LIMIT ?"
    return tx.tuples(sql, batch_id, after, most)


def unanswered(tx: Transaction, batch_id: str, *, among: Sequence[int] = (), most: int = 1000) -> list[Line]:
    narrower = f"AND call_id IN ({marks(among)})" if among else ""
    return tx.rows(
        Line,
        f"SELECT {_COLUMNS} FROM batch_lines WHERE batch_id = ? {narrower} LIMIT ?",
        batch_id,
        *among,
        most,
    )


def answer(tx: Transaction, run_id: str, line: Line, answer: str, usd: int | None) -> None:
    """Give a line its answer, which takes it out of its batch."""
    sql = f"UPDATE batch_lines SET answer = ?, usd = ?, body = NULL, batch_id = NULL WHERE {_THIS_LINE}"
    tx.run(sql, answer, usd, run_id, line.address, line.call_id)


def remove_unrun(tx: Transaction, run_id: str, line: Line) -> None:
    sql = f"DELETE FROM batch_lines WHERE {_THIS_LINE}"
    tx.run(sql, run_id, line.address, line.call_id)


def untaken(tx: Transaction, run_id: str, wanted: Callable[[Address], bool]) -> list[tuple[str, int | None]]:
    """The address and the price of each reply that was paid for, and that no turn has taken."""
    sql = "SELECT address, usd FROM batch_lines WHERE run_id = ? AND answer LIKE ?"
    return [
        (address, usd) for address, usd in tx.tuples(sql, run_id, f"{ANSWERED}%") if wanted(Address(address))
    ]


def inherit(tx: Transaction, original: str, fork: str, wanted: Callable[[Address], bool]) -> None:
    for address, _ in untaken(tx, original, wanted):
        _copy(tx, original, address, fork, address)


def offer(tx: Transaction, source: str, run_id: str) -> None:
    """For `reuse`: copy the source's untaken replies to no step's address, for any turn with the same request."""
    for number, (address, _) in enumerate(untaken(tx, source, lambda _: True)):
        _copy(tx, source, address, run_id, f"{_OFFERED}{number}")


def take_offered(tx: Transaction, run_id: str, address: str, request_key: str) -> Line | None:
    sql = "SELECT address FROM batch_lines WHERE run_id = ? AND request_key = ? AND is_inherited = 1 AND address LIKE ? LIMIT 1"
    if (offered := tx.value(sql, run_id, request_key, f"{_OFFERED}%")) is None:
        return None
    tx.run("UPDATE batch_lines SET address = ? WHERE run_id = ? AND address = ?", address, run_id, offered)
    return at(tx, run_id, address)


def drop_offered(tx: Transaction, run_id: str) -> None:
    tx.run("DELETE FROM batch_lines WHERE run_id = ? AND address LIKE ?", run_id, f"{_OFFERED}%")


def _copy(tx: Transaction, source: str, address: str, run_id: str, new_address: str) -> None:
    shared = "call_id, request_key, facts, answer, usd"
    tx.run(
        f"INSERT INTO batch_lines (run_id, address, {shared}, is_inherited) SELECT ?, ?, {shared}, 1 "
        "FROM batch_lines WHERE run_id = ? AND address = ?",
        *(run_id, new_address, source, address),
    )
