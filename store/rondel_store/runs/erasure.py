"""Removing a run's text. Its costs, scores and counts stay."""

from __future__ import annotations

from rondel_store.db.transaction import Transaction
from rondel_store.runs import runs

_TEXT_TABLES = (
    "texts",
    "results",
    "offers",
    "variables",
    "steers",
    "approvals",
    "events",
    "session_items",
    "sleeps",
    "command_spans",
)


def erase(tx: Transaction, run_id: str) -> None:
    """Erase the text of a run, and of its background tasks and child runs.

    A task or a child that is still running is cancelled first.
    """
    if tx.driver.local:
        tx.run("PRAGMA secure_delete = ON")
    tasks = tx.column("SELECT key FROM session_items WHERE run_id = ? AND kind = 'task'", run_id)
    tasks = list({*tasks, *tx.column("SELECT id FROM runs WHERE parent_run = ?", run_id)})
    for table in _TEXT_TABLES:
        tx.run(f"DELETE FROM {table} WHERE run_id = ?", run_id)
    # A line that is still in a provider's batch stays, without its text, until it has been billed.
    tx.run("DELETE FROM batch_lines WHERE run_id = ? AND batch_id IS NULL", run_id)
    tx.run("UPDATE batch_lines SET body = NULL WHERE run_id = ?", run_id)
    tx.run("DELETE FROM notices WHERE run_id = ? AND event <> 'ended'", run_id)
    tx.run("UPDATE calls SET note = NULL, prompt_digest = NULL WHERE run_id = ?", run_id)
    tx.run("UPDATE steps SET value_ref = 'null' WHERE run_id = ?", run_id)
    tx.run("UPDATE iterations SET value_ref = 'null' WHERE run_id = ?", run_id)
    tx.run("UPDATE runs SET deleted = 1, output_ref = NULL WHERE id = ?", run_id)
    for task in tasks:
        if runs.get(tx, task, lock=True):
            runs.end(tx, task, "cancelled", early=True)
            erase(tx, task)


def ended_before(tx: Transaction, moment: float) -> list[str]:
    """The ids of the runs that ended before `moment` and that `prune` may erase.

    A child run is kept as long as its parent, which needs the child for a resume or a fork.
    """
    sql = (
        "SELECT run.id, CASE WHEN parent.deleted = 0 THEN parent.id END FROM runs AS run "
        "LEFT JOIN runs AS parent ON parent.id = run.parent_run "
        "WHERE run.ended_at < ? AND run.deleted = 0 ORDER BY run.ended_at"
    )
    parent_of: dict[str, str | None] = dict(tx.tuples(sql, moment))

    def is_old(run_id: str | None) -> bool:
        return run_id is None or (run_id in parent_of and is_old(parent_of[run_id]))

    return list(filter(is_old, parent_of))
