"""When each metered command last ran. That tells the files which it changed from those changed afterwards."""

from __future__ import annotations

from dataclasses import dataclass

from rondel_store.db.transaction import Transaction

_COLUMNS = "address, began_at, ended_at, lock_file, worker_id, epoch"


@dataclass(frozen=True)
class Span:
    address: str
    began_at: float
    ended_at: float | None
    """Both times are by the clock of the command's host. The end is None if the worker died."""
    lock_file: str
    """The file that the command's watchdog touches when the worker dies, which then gives the end."""
    worker_id: str
    epoch: int


def get(tx: Transaction, run_id: str, address: str) -> Span | None:
    return tx.row(
        Span, f"SELECT {_COLUMNS} FROM command_spans WHERE run_id = ? AND address = ?", run_id, address
    )


def put(tx: Transaction, run_id: str, span: Span) -> None:
    tx.run("DELETE FROM command_spans WHERE run_id = ? AND address = ?", run_id, span.address)
    tx.insert("command_spans", run_id=run_id, **vars(span))


def forget(tx: Transaction, run_id: str) -> None:
    tx.run("DELETE FROM command_spans WHERE run_id = ?", run_id)


def copy_to_fork(tx: Transaction, original: str, fork: str) -> None:
    sql = f"INSERT INTO command_spans (run_id, {_COLUMNS}) SELECT ?, {_COLUMNS} FROM command_spans WHERE run_id = ?"
    tx.run(sql, fork, original)
