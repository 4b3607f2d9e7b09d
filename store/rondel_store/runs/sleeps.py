"""When each `sleep` of a run ends, by the store's clock."""

from __future__ import annotations

from rondel_core.address import Address
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events


def begin(tx: Transaction, run_id: str, address: Address, step: str, seconds: float) -> float:
    """Begin the sleep at `address`, unless it has begun before. Returns the seconds that are left of it."""
    if tx.insert("sleeps", run_id=run_id, address=address, ends_at=tx.now + seconds):
        events.add(tx, run_id, "sleep_started", step, address.path, seconds=seconds, ends_at=tx.now + seconds)
    sql = "SELECT ends_at FROM sleeps WHERE run_id = ? AND address = ?"
    return float(tx.value(sql, run_id, address)) - tx.now


def remove(tx: Transaction, run_id: str, address: Address) -> None:
    tx.run("DELETE FROM sleeps WHERE run_id = ? AND address = ?", run_id, address)


def next_end(tx: Transaction, run_id: str) -> float | None:
    """When the first of the run's unfinished sleeps ends. None if the run is not sleeping."""
    ends: float | None = tx.value(
        "SELECT MIN(ends_at) FROM sleeps WHERE run_id = ? AND ends_at > ?", run_id, tx.now
    )
    return ends
