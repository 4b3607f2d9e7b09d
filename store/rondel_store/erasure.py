"""Removing a run's text. Its costs, scores and counts stay."""

from __future__ import annotations

from rondel_store.transaction import Transaction

_TEXT_TABLES = ("texts", "results", "inherited", "variables", "steers", "approvals", "events")


def erase(tx: Transaction, run_id: str) -> None:
    if tx.driver.local:
        tx.run("PRAGMA secure_delete = ON")
    for table in _TEXT_TABLES:
        tx.run(f"DELETE FROM {table} WHERE run_id = ?", run_id)
    tx.run("DELETE FROM notices WHERE run_id = ? AND event <> 'ended'", run_id)
    tx.run("DELETE FROM session_items WHERE kind = 'messages' AND key = ?", run_id)
    tx.run("UPDATE calls SET note = NULL WHERE run_id = ?", run_id)
    tx.run("UPDATE steps SET value_ref = 'null' WHERE run_id = ?", run_id)
    tx.run("UPDATE iterations SET value_ref = 'null' WHERE run_id = ?", run_id)
    tx.run("UPDATE runs SET deleted = 1, output_ref = NULL WHERE id = ?", run_id)


def ended_before(tx: Transaction, moment: float) -> list[str]:
    return tx.column("SELECT id FROM runs WHERE ended_at < ? AND deleted = 0 ORDER BY ended_at", moment)
