"""Removing a run's text. Its costs, scores and counts stay."""

from __future__ import annotations

import json

from rondel_core.functions import idempotency_key_for
from rondel_store.db.transaction import Transaction
from rondel_store.runs import runs

_TEXT_TABLES = (
    "texts",
    "results",
    "inherited",
    "reusable",
    "exchanges",
    "variables",
    "steers",
    "approvals",
    "events",
    "session_items",
)


def erase(tx: Transaction, run_id: str) -> None:
    """Its background tasks and the runs that its steps started go with it, and one that is still live is cancelled."""
    if tx.driver.local:
        tx.run("PRAGMA secure_delete = ON")
    _find_owners_of_old_items(tx, run_id)
    tasks = tx.column("SELECT key FROM session_items WHERE run_id = ? AND kind = 'task'", run_id)
    tasks = list({*tasks, *tx.column("SELECT id FROM runs WHERE parent_run = ?", run_id)})
    for table in _TEXT_TABLES:
        tx.run(f"DELETE FROM {table} WHERE run_id = ?", run_id)
    tx.run("DELETE FROM notices WHERE run_id = ? AND event <> 'ended'", run_id)
    tx.run("UPDATE calls SET note = NULL, prompt_digest = NULL WHERE run_id = ?", run_id)
    tx.run("UPDATE steps SET value_ref = 'null' WHERE run_id = ?", run_id)
    tx.run("UPDATE iterations SET value_ref = 'null' WHERE run_id = ?", run_id)
    tx.run("UPDATE runs SET deleted = 1, output_ref = NULL WHERE id = ?", run_id)
    for task in tasks:
        if runs.get(tx, task, lock=True):
            runs.end(tx, task, "cancelled", early=True)
            erase(tx, task)


def _find_owners_of_old_items(tx: Transaction, run_id: str) -> None:
    """0.1.0 kept no run on a session's items. Their keys and data tell."""
    sql = "SELECT position, kind, key, data FROM session_items WHERE run_id IS NULL AND session_id IN (?, ?)"
    items = tx.tuples(sql, runs.tags_of(tx, run_id).get("session", ""), f"run-{run_id}")
    if not items or (run := runs.get(tx, run_id)) is None:
        return
    addresses = tx.column("SELECT address FROM results WHERE run_id = ?", run_id)
    calls = {idempotency_key_for(run_id, run.stamp, address) for address in addresses}
    for position, kind, key, data in items:
        parent = json.loads(data)["parent"] if kind == "task" else None
        if run_id in (key, parent) or key.partition(".")[0] in calls:
            tx.run("UPDATE session_items SET run_id = ? WHERE position = ?", run_id, position)


def ended_before(tx: Transaction, moment: float) -> list[str]:
    return tx.column("SELECT id FROM runs WHERE ended_at < ? AND deleted = 0 ORDER BY ended_at", moment)
