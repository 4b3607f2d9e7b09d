"""Providers' batches, from gathering their requests to tidying up after them.

A batch goes through these states:

- `gathering`: turns may still add lines.
- `ready`: it is to be sent.
- `sending`: it may or may not have been created. This is committed first, so that a crash cannot lead to two.
- `running`, and perhaps `cancelling`: the provider has it.
- `closing`: it will not be sent after all.
- `collected`: each line has its answer and its price. The provider's copy is still to be removed.
- `ended`.
"""

from __future__ import annotations

import json
import secrets
from dataclasses import asdict, dataclass
from typing import Any, Literal

from rondel_core.billing.economy import Economy
from rondel_store.db.transaction import Json, Transaction

State = Literal["gathering", "ready", "sending", "running", "cancelling", "closing", "collected", "ended"]
Ending = Literal["completed", "expired", "cancelled", "failed", "withdrawn", "lost", "split"]
# Within both OpenAI's limits and Anthropic's, with room for what is written around each request.
MOST_REQUESTS, MOST_BYTES = 50_000, 180_000_000
_REFUSAL_HOLDS_SECONDS = 3600


@dataclass(frozen=True)
class Destination:
    """What the requests of one batch have in common."""

    run_id: str
    model: str
    provider: str
    server: str
    protocol: str
    headers: str


@dataclass(frozen=True)
class BatchRow(Destination):
    id: str
    state: State
    requests: int
    bytes: int
    is_split: int
    """1 if it is part of a batch that was too large for the account's queue. Such parts go one at a time."""
    seconds_needed: float
    """How long the run would take from here without batches."""
    latest_at: float | None
    """When it must be cancelled for the sake of a step's own time limit, if it has one."""
    created_at: float
    changed_at: float
    """When it last gained a line, or changed its state."""
    look_at: float
    submitted_at: float | None
    remote_id: str | None
    ending: Ending | None
    worker_id: str | None
    trouble: Json
    """Why the provider could not be asked about it the last time."""


def room_for(
    tx: Transaction, to: Destination, size: int, seconds_needed: float, latest_at: float | None
) -> str:
    """Count one more request of `size` bytes into a batch that is gathering, and give that batch's id."""
    where = " AND ".join(f"{name} = ?" for name in asdict(to))
    sql = f"SELECT * FROM provider_batches WHERE state <> 'ended' AND state = 'gathering' AND {where}"
    found = tx.row(BatchRow, sql, *asdict(to).values())
    if found and (found.requests >= MOST_REQUESTS or found.bytes + size > MOST_BYTES):
        change(tx, found.id, state="ready")
    elif found:
        earliest = min(filter(None, (found.latest_at, latest_at)), default=None)
        needed = max(found.seconds_needed, seconds_needed)
        sizes = {"requests": found.requests + 1, "bytes": found.bytes + size}
        change(tx, found.id, state="gathering", **sizes, seconds_needed=needed, latest_at=earliest)
        return found.id
    return _create(
        tx, to, state="gathering", requests=1, bytes=size, seconds_needed=seconds_needed, latest_at=latest_at
    )


def _create(tx: Transaction, to: Destination, **columns: Any) -> str:
    place = {name: getattr(to, name) for name in Destination.__annotations__}
    times = dict.fromkeys(("created_at", "changed_at", "look_at"), tx.now)
    tx.insert("provider_batches", id=(batch_id := secrets.token_hex(8)), **place, **times, **columns)
    return batch_id


def change(tx: Transaction, batch_id: str, **columns: Any) -> None:
    columns |= {"changed_at": tx.now} if "state" in columns else {}
    if columns.get("trouble"):
        columns["trouble"] = json.dumps(columns["trouble"])
    tx.run(
        f"UPDATE provider_batches SET {', '.join(f'{name} = ?' for name in columns)} WHERE id = ?",
        *columns.values(),
        batch_id,
    )


def release(tx: Transaction, batch_id: str, worker_id: str) -> None:
    tx.run("UPDATE provider_batches SET worker_id = NULL WHERE id = ? AND worker_id = ?", batch_id, worker_id)


def get(tx: Transaction, batch_id: str) -> BatchRow:
    return tx.rows(BatchRow, "SELECT * FROM provider_batches WHERE id = ?", batch_id)[0]


def split(tx: Transaction, batch: BatchRow) -> None:
    """Move a batch's lines into two new ones, which are ready to be sent."""
    calls = tx.column("SELECT call_id FROM batch_lines WHERE batch_id = ? ORDER BY call_id", batch.id)
    for half in filter(None, (calls[: len(calls) // 2], calls[len(calls) // 2 :])):
        times = {"seconds_needed": batch.seconds_needed, "latest_at": batch.latest_at}
        part = _create(
            tx, batch, state="ready", requests=len(half), bytes=batch.bytes // 2, is_split=1, **times
        )
        tx.run(
            "UPDATE batch_lines SET batch_id = ? WHERE batch_id = ? AND call_id <= ?",
            part,
            batch.id,
            half[-1],
        )


def send_gathered(tx: Transaction, run_id: str) -> bool:
    """Have the run's gathering batches sent. Returns whether any of its batches has yet to be answered."""
    tx.run(
        "UPDATE provider_batches SET state = 'ready' WHERE run_id = ? AND state <> 'ended' AND state = 'gathering'",
        run_id,
    )
    return bool(unanswered(tx, run_id))


def unanswered(tx: Transaction, run_id: str) -> list[BatchRow]:
    return tx.rows(
        BatchRow,
        "SELECT * FROM provider_batches WHERE run_id = ? AND state <> 'ended' AND state <> 'collected' ORDER BY created_at, id",
        run_id,
    )


def unended(tx: Transaction) -> list[BatchRow]:
    return tx.rows(BatchRow, "SELECT * FROM provider_batches WHERE state <> 'ended' ORDER BY created_at, id")


def of_run(tx: Transaction, run_id: str) -> list[BatchRow]:
    return tx.rows(
        BatchRow, "SELECT * FROM provider_batches WHERE run_id = ? ORDER BY created_at, id", run_id
    )


def is_ours(tx: Transaction, remote_id: str) -> bool:
    return bool(
        tx.value("SELECT 1 FROM provider_batches WHERE state <> 'ended' AND remote_id = ?", remote_id)
    )


def was_refused(tx: Transaction, run_id: str, model: str) -> bool:
    """Whether the provider has lately refused a whole batch of this run for this model."""
    sql = "SELECT 1 FROM provider_batches WHERE run_id = ? AND model = ? AND ending = 'failed' AND changed_at > ?"
    return bool(tx.value(sql, run_id, model, tx.now - _REFUSAL_HOLDS_SECONDS))


def cutoff_of(economy: Economy, waiting: list[BatchRow]) -> float:
    """When to stop waiting for a run's unanswered batches. The run goes on only once all have ended."""
    return min(
        min(economy.cutoff(batch.seconds_needed), batch.latest_at or economy.until) for batch in waiting
    )
