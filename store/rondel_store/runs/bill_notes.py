"""Facts that a bill shows beside its calls: savings from reuse, and calls that were not metered."""

from __future__ import annotations

from rondel_store.db.transaction import Transaction


def note_reuse(tx: Transaction, run_id: str, model: str | None, usd: int | None) -> None:
    if usd:
        tx.insert("bill_notes", run_id=run_id, at=tx.now, model=model, reused_usd=usd, unmetered=0)


def note_unmetered(tx: Transaction, run_id: str) -> None:
    """Record that the user's own code may have made calls that the ledger lacks."""
    tx.insert("bill_notes", run_id=run_id, at=tx.now, model=None, reused_usd=0, unmetered=1)


def note_reported(
    tx: Transaction, run_id: str, model: str | None, usd: float | None, read: int, written: int
) -> None:
    """Record what a coding agent with its own sign-in says that it used."""
    reported = {
        "reported_usd": None if usd is None else round(usd * 10**12),
        "reported_input": read,
        "reported_output": written,
    }
    tx.insert("bill_notes", run_id=run_id, at=tx.now, model=model, reused_usd=0, unmetered=0, **reported)
