"""Recorded results, keyed by address, and the claims of those still being worked on."""

from __future__ import annotations

from dataclasses import dataclass

from rondel_core.messages import Failure, Outcome, decode, encode
from rondel_core.text import compact_json
from rondel_store.transaction import Transaction


@dataclass(frozen=True)
class Claim:
    worker_id: str | None = None
    """Who is working on the address now."""
    attempts: int = 0
    failures: int = 0
    waited: float = 0.0


def get(tx: Transaction, run_id: str, address: str) -> Outcome | None:
    stored = tx.value("SELECT outcome FROM results WHERE run_id = ? AND address = ?", run_id, address)
    return None if stored is None else decode(Outcome, stored)


def count(tx: Transaction, run_id: str) -> int:
    return int(tx.value("SELECT COUNT(*) FROM results WHERE run_id = ?", run_id))


def record(
    tx: Transaction, run_id: str, address: str, outcome: Outcome, request_key: str | None = None
) -> bool:
    """The first write wins. False for a later one."""
    tx.run("DELETE FROM claims WHERE run_id = ? AND address = ?", run_id, address)
    return tx.insert(
        "results",
        run_id=run_id,
        address=address,
        outcome=encode(outcome).decode(),
        state="failed" if outcome.failure else "done",
        request_key=request_key,
    )


def keep_failures(tx: Transaction, run_id: str, path: str) -> list[Failure]:
    """Gives those that were not kept already."""
    addresses = _failed_under(tx, run_id, path)
    for address in addresses:
        tx.run("UPDATE results SET state = 'kept' WHERE run_id = ? AND address = ?", run_id, address)
    return [
        outcome.failure for address in addresses if (outcome := get(tx, run_id, address)) and outcome.failure
    ]


def forget_failures(tx: Transaction, run_id: str, path: str) -> None:
    for address in _failed_under(tx, run_id, path):
        tx.run("DELETE FROM results WHERE run_id = ? AND address = ?", run_id, address)
        # Attempts go on counting, so the ledger shows the next request as a further one.
        attempts = tx.value(
            "SELECT MAX(attempt) FROM calls WHERE run_id = ? AND address = ?", run_id, address
        )
        if attempts:
            tx.insert("claims", run_id=run_id, address=address, attempts=attempts)


def claim_of(tx: Transaction, run_id: str, address: str) -> Claim:
    sql = "SELECT worker_id, attempts, failures, waited FROM claims WHERE run_id = ? AND address = ?"
    return Claim(**(tx.row(sql, run_id, address) or {}))


def claim(tx: Transaction, run_id: str, address: str, worker_id: str) -> None:
    tx.run(
        "INSERT INTO claims (run_id, address, worker_id, attempts) VALUES (?, ?, ?, 1) "
        "ON CONFLICT (run_id, address) DO UPDATE SET worker_id = excluded.worker_id, attempts = claims.attempts + 1",
        *(run_id, address, worker_id),
    )


def release(
    tx: Transaction, run_id: str, address: str, worker_id: str, reason: str | None = None, waited: float = 0.0
) -> None:
    """Let go of an address. With a `reason`, the attempt counts as a failure that will be retried."""
    tx.run(
        "UPDATE claims SET worker_id = NULL, failures = failures + ?, waited = waited + ?, retry_reason = ? "
        "WHERE run_id = ? AND address = ? AND worker_id = ?",
        *(int(reason is not None), waited, reason and compact_json(reason), run_id, address, worker_id),
    )


def _failed_under(tx: Transaction, run_id: str, path: str) -> list[str]:
    failed = tx.column("SELECT address FROM results WHERE run_id = ? AND state = 'failed'", run_id)
    inside = (f"{path}/", f"{path}[", f"{path}#") if path else ("",)
    return [address for address in failed if address == path or address.startswith(inside)]
