"""Holds parts of the interpreter's position that are too large for Temporal, or that wait for a provider's batch."""

from __future__ import annotations

from rondel_store.db.transaction import Transaction


def save(tx: Transaction, run_id: str, number: int, piece: str) -> None:
    tx.run("DELETE FROM parked WHERE run_id = ? AND number = ?", run_id, number)
    tx.insert("parked", run_id=run_id, number=number, piece=piece)


def load(tx: Transaction, run_id: str, number: int) -> str:
    return str(tx.value("SELECT piece FROM parked WHERE run_id = ? AND number = ?", run_id, number) or "")


def remove(tx: Transaction, run_id: str) -> None:
    tx.run("DELETE FROM parked WHERE run_id = ?", run_id)
