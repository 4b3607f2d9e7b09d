"""Runs that were started inside a step of another."""

from __future__ import annotations

from rondel_store.db.transaction import Transaction

_DESCENDANTS = (
    "WITH RECURSIVE family (id) AS (SELECT id FROM runs WHERE parent_run = ? "
    "UNION SELECT runs.id FROM runs JOIN family ON runs.parent_run = family.id) SELECT id FROM family"
)


def descendants(tx: Transaction, run_id: str) -> list[str]:
    return tx.column(_DESCENDANTS, run_id)


def note_stopped_by(tx: Transaction, run_id: str, scope: str) -> None:
    """`scope` is that of a parent's budget."""
    tx.run("UPDATE runs SET stopped_by = ? WHERE id = ?", scope, run_id)


def budgets_that_stopped_children(tx: Transaction, run_id: str, address: str) -> dict[str, str]:
    """A child's id for each scope."""
    sql = "SELECT stopped_by, id FROM runs WHERE parent_run = ? AND parent_address = ? AND stopped_by IS NOT NULL"
    return dict(tx.tuples(sql, run_id, address))


def children_that_fell_short(tx: Transaction, run_id: str, address: str) -> list[str]:
    sql = "SELECT id FROM runs WHERE parent_run = ? AND parent_address = ? AND verdict NOT IN ('passed', 'done')"
    return sorted(tx.column(sql, run_id, address))


def was_stopped_by_a_parent(tx: Transaction, run_id: str) -> bool:
    return tx.value("SELECT stopped_by FROM runs WHERE id = ?", run_id) is not None
