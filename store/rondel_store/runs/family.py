"""Runs that were started, forked or resumed inside a step of another run."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from rondel_store.db.transaction import Transaction

_DESCENDANTS = (
    "WITH RECURSIVE family (id) AS (SELECT id FROM runs WHERE parent_run = ? "
    "UNION SELECT runs.id FROM runs JOIN family ON runs.parent_run = family.id) SELECT id FROM family"
)
PARENT_TIMED_OUT = "PARENT_TIMED_OUT"
_OF_A_STEP = "((parent_run = ? AND parent_address = ?) OR (resumed_in = ? AND resumed_at_address = ?))"


@dataclass(frozen=True)
class Resumer:
    """The step of another run that last resumed a run, without having started it.

    The resumed run's new calls count against that step's budgets.
    """

    run_id: str
    address: str
    budgets: list[tuple[str, dict[str, Any]]]
    """The scope and the limits of each budget that applies to the step."""


def descendants(tx: Transaction, run_id: str) -> list[str]:
    return tx.column(_DESCENDANTS, run_id)


def working_for(tx: Transaction, run_id: str) -> list[str]:
    """The ids of the runs that are paused or cancelled along with this run.

    They are the runs that it started or resumed, and so on downwards.
    """
    found = [run_id]
    for each in found:
        below = tx.column("SELECT id FROM runs WHERE parent_run = ? OR resumed_in = ?", each, each)
        found += [run for run in below if run not in found]
    return found[1:]


def working_for_step(tx: Transaction, run_id: str, address: str) -> list[str]:
    """As `working_for`, for one step of the run."""
    own = tx.column(f"SELECT id FROM runs WHERE {_OF_A_STEP}", run_id, address, run_id, address)
    return [each for run in own for each in (run, *working_for(tx, run))]


def answered_calls_below(tx: Transaction, run_id: str, address: str) -> int:
    """How many replies the runs that work for a step have paid for."""
    sql = "SELECT COUNT(*) FROM calls WHERE run_id = ? AND state = 'answered'"
    return sum(tx.value(sql, each) for each in working_for_step(tx, run_id, address))


def resumer_of(tx: Transaction, run_id: str) -> Resumer | None:
    sql = "SELECT resumed_in, resumed_at_address, resumers_budgets FROM runs WHERE id = ? AND resumed_in IS NOT NULL"
    return next((Resumer(by, at, json.loads(budgets)) for by, at, budgets in tx.tuples(sql, run_id)), None)


def set_resumer(tx: Transaction, run_id: str, resumer: Resumer | None) -> None:
    """Record which step resumed a run, on the run and on its descendants.

    Pass None when the run is resumed from outside any step.
    """
    columns = (
        (resumer.run_id, resumer.address, json.dumps(resumer.budgets)) if resumer else (None, None, None)
    )
    for each in (run_id, *descendants(tx, run_id)):
        sql = "UPDATE runs SET resumed_in = ?, resumed_at_address = ?, resumers_budgets = ? WHERE id = ?"
        tx.run(sql, *columns, each)


def note_stopped_by(tx: Transaction, run_id: str, scope: str) -> None:
    """Record that the run was stopped by the budget of `scope`, which it shares with its parent."""
    sql = "UPDATE runs SET stopped_by = ? WHERE id = ? AND COALESCE(parent_run, resumed_in) IS NOT NULL"
    tx.run(sql, scope, run_id)


def budgets_that_stopped_children(tx: Transaction, run_id: str, address: str) -> dict[str, str]:
    """Map the scope of each shared budget that stopped a child of this step to the id of one such child.

    A child is a run that the step started or resumed.
    """
    sql = f"SELECT stopped_by, id FROM runs WHERE {_OF_A_STEP} AND stopped_by IS NOT NULL"
    return dict(tx.tuples(sql, run_id, address, run_id, address))


def children_that_fell_short(tx: Transaction, run_id: str, address: str) -> list[str]:
    sql = f"SELECT id FROM runs WHERE {_OF_A_STEP} AND verdict NOT IN ('passed', 'done')"
    return sorted(tx.column(sql, run_id, address, run_id, address))


def was_stopped_by_a_parent(tx: Transaction, run_id: str) -> bool:
    return tx.value("SELECT stopped_by FROM runs WHERE id = ?", run_id) is not None
