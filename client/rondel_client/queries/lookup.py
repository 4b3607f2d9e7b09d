"""Loading a run, its submission and its error, with a clear message if the run is missing or deleted."""

from __future__ import annotations

from rondel_client.models import RunError
from rondel_core.errors import InputError, Remedy, RunNotFoundError
from rondel_core.messages.codec import decode, from_data
from rondel_core.messages.endings import Failure
from rondel_core.messages.submission import Submission
from rondel_core.text import excerpt
from rondel_store import Store, Transaction
from rondel_store.runs import runs
from rondel_store.runs.runs import RunRow
from rondel_store.runs.values import Values


def require_run(tx: Transaction, run_id: str, *, lock: bool = False) -> RunRow:
    if not run_id.isprintable() or (run := runs.get(tx, run_id, lock=lock)) is None:
        raise RunNotFoundError(
            f"There is no run `{excerpt(run_id)}` in {tx.driver.place}.",
            remedy=Remedy("{} lists the runs.", "list"),
        )
    return run


def require_text(run: RunRow) -> RunRow:
    if run.deleted:
        raise InputError(
            f"The text of the run `{run.id}` was deleted. Start a new run, with another id.",
            code="RUN_DELETED",
        )
    return run


def submission_of(store: Store, run: RunRow) -> Submission:
    with store.read() as tx:
        return from_data(Submission, Values(tx, run.id).resolve(require_text(run).submission_key))


def error_of(values: Values | None, stored: str | None) -> RunError | None:
    if stored is None:
        return None
    failure = decode(Failure, stored)
    return RunError(
        code=failure.code,
        message=values.resolve(failure.message) if values else "(deleted)",
        step=failure.step,
        path=failure.path,
    )
