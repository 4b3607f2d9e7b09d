"""Each run's turns, in the order that they were recorded."""

from __future__ import annotations

from typing import Any

from rondel_store.db.transaction import Transaction
from rondel_store.runs import events


def count(tx: Transaction, run_id: str) -> int:
    return int(tx.value("SELECT COALESCE(MAX(n), 0) FROM turns WHERE run_id = ?", run_id))


def model_turns(tx: Transaction, run_id: str) -> int:
    return int(tx.value("SELECT COUNT(model) FROM turns WHERE run_id = ?", run_id))


def add(tx: Transaction, run_id: str, **columns: Any) -> None:
    number = count(tx, run_id) + 1
    tx.insert("turns", run_id=run_id, n=number, at=tx.now, **columns)
    events.add(tx, run_id, "turn_ended", columns["step"], columns["path"], n=number)


def amend_last(tx: Transaction, run_id: str, address: str, **columns: Any) -> None:
    tx.run(
        f"UPDATE turns SET {', '.join(f'{name} = ?' for name in columns)} "
        "WHERE run_id = ? AND n = (SELECT MAX(n) FROM turns WHERE run_id = ? AND address = ?)",
        *(*columns.values(), run_id, run_id, address),
    )


def after(tx: Transaction, run_id: str, number: int, most: int | None = None) -> list[dict[str, Any]]:
    sql = "SELECT * FROM turns WHERE run_id = ? AND n > ? ORDER BY n LIMIT ?"
    return tx.rows(sql, run_id, number, 2**62 if most is None else most)
