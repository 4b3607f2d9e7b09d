"""Which worker is working on each address, and how its earlier attempts went."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields

from rondel_core.address import Address
from rondel_core.retries.backoff import Pause
from rondel_core.text import compact_json
from rondel_store.db.transaction import Transaction


@dataclass(frozen=True)
class Claim:
    worker_id: str | None = None
    """Who is working on the address now."""
    attempts: int = 0
    failures: int = 0
    waited: float = 0.0
    waited_as_told: float = 0.0
    """The part of `waited` that a provider asked for."""
    shortest_wait: float | None = None
    """The shortest wait that any model needs, among those that failed in this round of fallbacks."""
    retry_at: float | None = None
    unread_key: str | None = None
    """The key of a stored reply that was paid for, but that raised an error when it was read."""
    deaths: int = 0
    """How many workers died while running this function."""
    deaths_alone: int = 0
    """How many of those workers were running no other function when they died."""


_CLAIM_COLUMNS = ", ".join(each.name for each in fields(Claim))


def get(tx: Transaction, run_id: str, address: str) -> Claim:
    sql = f"SELECT {_CLAIM_COLUMNS} FROM claims WHERE run_id = ? AND address = ?"
    return tx.row(Claim, sql, run_id, address) or Claim()


def take(tx: Transaction, run_id: str, address: str, worker_id: str, *, runs_code: bool = False) -> None:
    """Claim the address for a worker, and count one more attempt.

    `runs_code` says that a user's function will run there. If the worker dies, that function is suspected of
    having killed it.
    """
    tx.run(
        "INSERT INTO claims (run_id, address, worker_id, attempts, runs_code) VALUES (?, ?, ?, 1, ?) "
        "ON CONFLICT (run_id, address) DO UPDATE SET worker_id = excluded.worker_id, attempts = claims.attempts + 1, "
        "runs_code = excluded.runs_code, retry_at = NULL, unread_key = NULL, lacking = NULL, output = NULL",
        *(run_id, address, worker_id, int(runs_code)),
    )


def release(tx: Transaction, run_id: str, address: str, worker_id: str) -> None:
    tx.run(
        "UPDATE claims SET worker_id = NULL, retry_reason = NULL, runs_code = 0 "
        "WHERE run_id = ? AND address = ? AND worker_id = ?",
        *(run_id, address, worker_id),
    )


def release_to_retry(
    tx: Transaction, run_id: str, address: str, worker_id: str, reason: str, pause: Pause
) -> None:
    """Release the claim after a failed attempt, and record why and when the next attempt is due.

    No worker makes the next attempt before `pause` is over.
    """
    tx.run(
        "UPDATE claims SET worker_id = NULL, failures = failures + 1, waited = ?, waited_as_told = ?, "
        "shortest_wait = ?, retry_at = ?, retry_reason = ? WHERE run_id = ? AND address = ? AND worker_id = ?",
        *(
            pause.waited,
            pause.waited_as_told,
            pause.shortest_wait,
            tx.now + pause.seconds,
            compact_json(reason),
        ),
        *(run_id, address, worker_id),
    )


def next_retry(tx: Transaction, run_id: str) -> tuple[str, float | None] | None:
    """The reason for the run's next retry, and when it is due. The time is None once the retry has begun."""
    rows = tx.tuples(
        "SELECT retry_reason, retry_at FROM claims WHERE run_id = ? AND retry_reason IS NOT NULL "
        "ORDER BY retry_at IS NULL, retry_at LIMIT 1",
        run_id,
    )
    return next(((json.loads(reason), due) for reason, due in rows), None)


def count_death(tx: Transaction, worker_id: str) -> None:
    """Count a death against each function that a lost worker was running.

    Calling this again for the same worker counts nothing more.
    """
    running = tx.value("SELECT COUNT(*) FROM claims WHERE worker_id = ? AND runs_code = 1", worker_id)
    tx.run(
        "UPDATE claims SET runs_code = 0, deaths = deaths + 1, deaths_alone = deaths_alone + ? "
        "WHERE worker_id = ? AND runs_code = 1",
        *(int(running == 1), worker_id),
    )


def set_runs_code(tx: Transaction, run_id: str, address: str, worker_id: str, runs_code: bool) -> None:
    """Say whether a function is running, or is only waiting and so cannot be what kills its worker."""
    sql = "UPDATE claims SET runs_code = ? WHERE run_id = ? AND address = ? AND worker_id = ?"
    tx.run(sql, int(runs_code), run_id, address, worker_id)


def forget_deaths(tx: Transaction, run_id: str, address: str) -> None:
    tx.run("UPDATE claims SET deaths = 0, deaths_alone = 0 WHERE run_id = ? AND address = ?", run_id, address)


def note_output(tx: Transaction, run_id: str, address: str, worker_id: str, shown: Mapping[str, str]) -> None:
    """Keep what a running command has printed. It goes with the claim."""
    sql = "UPDATE claims SET output = ? WHERE run_id = ? AND address = ? AND worker_id = ?"
    tx.run(sql, compact_json(shown), run_id, address, worker_id)


def outputs(tx: Transaction, run_id: str, live_workers: set[str]) -> list[tuple[Address, dict[str, str]]]:
    sql = "SELECT address, worker_id, output FROM claims WHERE run_id = ? AND output IS NOT NULL ORDER BY address"
    return [
        (Address(address), json.loads(output))
        for address, worker_id, output in tx.tuples(sql, run_id)
        if worker_id in live_workers
    ]


def note_lacking(tx: Transaction, run_id: str, address: str, reason: str) -> None:
    """Record why a worker has left the address to others. The note goes when a worker takes the address."""
    tx.insert("claims", run_id=run_id, address=address, attempts=0)
    sql = "UPDATE claims SET lacking = ? WHERE run_id = ? AND address = ?"
    tx.run(sql, compact_json(reason), run_id, address)


def lacking(tx: Transaction, run_id: str) -> str | None:
    reason = tx.value("SELECT lacking FROM claims WHERE run_id = ? AND lacking IS NOT NULL LIMIT 1", run_id)
    return None if reason is None else str(json.loads(reason))


def mark_planned_stop(tx: Transaction, worker_id: str) -> None:
    """Record that the worker was told to stop, so that its end is not blamed on the functions it runs."""
    tx.run("UPDATE claims SET runs_code = 0 WHERE worker_id = ?", worker_id)


def count_attempt(tx: Transaction, run_id: str, address: str) -> None:
    """Count an attempt that no worker claimed: a request in a batch that was never run."""
    tx.insert("claims", run_id=run_id, address=address, attempts=0)
    tx.run("UPDATE claims SET attempts = attempts + 1 WHERE run_id = ? AND address = ?", run_id, address)
