"""Notes from a person for the next turn. Each is bound to one address, so it is sent once and survives a retry."""

from __future__ import annotations

from typing import Any

from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, transcript


def add(tx: Transaction, run_id: str, text_key: str, address: str | None = None) -> None:
    tx.insert("steers", run_id=run_id, text_key=text_key, address=address)
    if address is None:
        events.add(tx, run_id, "steered")


def waiting(tx: Transaction, run_id: str) -> bool:
    return bool(tx.value("SELECT 1 FROM steers WHERE run_id = ? AND address IS NULL LIMIT 1", run_id))


def at(tx: Transaction, run_id: str, address: str | None) -> list[str]:
    """The keys of their texts. None gives those that no turn has taken."""
    sql = "SELECT text_key FROM steers WHERE run_id = ? AND COALESCE(address, '') = ? ORDER BY id"
    return tx.column(sql, run_id, address or "")


def bind(tx: Transaction, run_id: str, address: str, **place: Any) -> None:
    for key in at(tx, run_id, None):
        transcript.add(tx, run_id, address=address, text_key=key, note="steer", **place)
    tx.run("UPDATE steers SET address = ? WHERE run_id = ? AND address IS NULL", address, run_id)


def of_run(tx: Transaction, run_id: str) -> list[tuple[str, bool]]:
    """The key of each one's text, and whether a request has carried it."""
    rows = tx.rows("SELECT text_key, address FROM steers WHERE run_id = ? ORDER BY id", run_id)
    # A fork may have reused the turn, which then has no call.
    sql = (
        "SELECT address FROM calls WHERE run_id = ? AND state <> 'refused' "
        "UNION SELECT address FROM turns WHERE run_id = ? AND reused = 1"
    )
    asked = set(tx.column(sql, run_id, run_id)) if rows else set()
    return [(row["text_key"], row["address"] in asked) for row in rows]
