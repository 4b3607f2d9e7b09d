"""What a run has in providers' batches."""

from __future__ import annotations

from datetime import datetime

from rondel_client.models import ProviderBatch, moment
from rondel_core.errors import InputError
from rondel_core.text import counted
from rondel_core.units import utc_time
from rondel_store import Transaction
from rondel_store.billing import batches
from rondel_store.runs.runs import RunRow


def of(tx: Transaction, run: RunRow) -> list[ProviderBatch]:
    return [
        ProviderBatch.model_validate(
            {
                "id": batch.remote_id or batch.id,
                "provider": batch.provider,
                "state": batch.ending
                or ("unsent" if batch.state in ("gathering", "ready", "closing") else batch.state),
                "requests": batch.requests,
                "submitted_at": batch.submitted_at and moment(batch.submitted_at),
            }
        )
        for batch in (batches.of_run(tx, run.id) if run.economy else ())
        if batch.ending not in ("withdrawn", "split")
    ]


def cutoff(tx: Transaction, run: RunRow) -> datetime | None:
    if run.ended or run.economy is None or not (waiting := batches.unanswered(tx, run.id)):
        return None
    return moment(batches.cutoff_of(run.economy, waiting))


def waiting_reason(tx: Transaction, run: RunRow) -> str | None:
    if run.economy is None or not (waiting := batches.unanswered(tx, run.id)):
        return None
    if not (sent := [batch for batch in waiting if batch.submitted_at]):
        return None
    providers = " and ".join(sorted({batch.provider for batch in sent}))
    what = f"{counted(sum(batch.requests for batch in sent), 'request')} at {providers}"
    trouble = next((f" {batch.trouble}" for batch in sent if batch.trouble), "")
    if (until := batches.cutoff_of(run.economy, waiting)) <= tx.now:
        return f"Its batch of {what} is being cancelled. What has not finished will go as usual.{trouble}"
    return (
        f"It has waited for a batch of {what} since {utc_time(min(batch.submitted_at or 0 for batch in sent))}.{trouble} "
        f"What is left at {utc_time(until)} goes as usual. To stop waiting now: `rondel hurry {run.id}`."
    )


def while_no_worker(tx: Transaction, run: RunRow) -> str:
    sent = (
        [batch.submitted_at or 0 for batch in batches.unanswered(tx, run.id) if batch.remote_id]
        if run.economy
        else []
    )
    return (
        f"Its provider has had a batch since {utc_time(min(sent))}, which that will collect." if sent else ""
    )


def require_no_open_batch(tx: Transaction, run_id: str, buyer: str) -> None:
    if batches.unanswered(tx, run_id):
        raise InputError(
            f"The run `{run_id}` has requests in a provider's batch, which {buyer} would buy again. "
            "Wait for them, or cancel the run, which keeps what has finished.",
            code="BATCH_OPEN",
        )
