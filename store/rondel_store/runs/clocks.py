"""When the `timeout` or the `budget.time` of each step began, by the store's clock."""

from __future__ import annotations

from rondel_core.address import Address
from rondel_store.db.transaction import Transaction


def start(tx: Transaction, run_id: str, path: str, *, is_budget: bool) -> float:
    """Start a step's clock unless it is already running, and return the time at which it started."""
    tx.insert("clocks", run_id=run_id, path=path, is_budget=int(is_budget), began_at=tx.now)
    sql = "SELECT began_at FROM clocks WHERE run_id = ? AND path = ? AND is_budget = ?"
    return float(tx.value(sql, run_id, path, int(is_budget)))


def reset_for_retry(tx: Transaction, run_id: str, step: str) -> None:
    """Remove the `timeout` clocks of a step and of the steps inside it, so that a retry gets the full time.

    The clocks of time budgets keep running.
    """
    starts, *bounds = tx.starting("path", step)
    for path in tx.column(f"SELECT path FROM clocks WHERE run_id = ? AND {starts}", run_id, *bounds):
        if Address(path).is_within(step):
            tx.run("DELETE FROM clocks WHERE run_id = ? AND path = ? AND is_budget = 0", run_id, path)


def remove(tx: Transaction, run_id: str) -> None:
    tx.run("DELETE FROM clocks WHERE run_id = ?", run_id)
