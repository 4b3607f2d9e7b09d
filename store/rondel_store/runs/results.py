"""Recorded results, keyed by address."""

from __future__ import annotations

import json
from collections.abc import Sequence

from rondel_core.address import Address
from rondel_core.messages.codec import Message, decode, encode
from rondel_core.messages.endings import Failure
from rondel_core.messages.results import NoResult, decode_result
from rondel_store.db.transaction import Transaction


def get(tx: Transaction, run_id: str, address: str, kind: type[Message]) -> Message | NoResult | None:
    stored = tx.value("SELECT outcome FROM results WHERE run_id = ? AND address = ?", run_id, address)
    return None if stored is None else decode_result(kind, stored)


def among(
    tx: Transaction, run_id: str, addresses: Sequence[Address], kind: type[Message]
) -> dict[Address, Message]:
    """The results at those of the addresses that have one, in the same order. Failures are left out."""
    sql = (
        "SELECT address, outcome FROM results WHERE run_id = ? AND state = 'done' "
        f"AND address IN ({tx.driver.each_text})"
    )
    stored = dict(tx.tuples(sql, run_id, json.dumps(addresses)))
    return {address: decode(kind, stored[address]) for address in addresses if address in stored}


def count(tx: Transaction, run_id: str) -> int:
    return int(tx.value("SELECT COUNT(*) FROM results WHERE run_id = ?", run_id))


def record(
    tx: Transaction, run_id: str, address: str, result: object, request_key: str | None = None
) -> bool:
    """Record the result of an address, and drop its claim.

    Returns False if the address has a result already, which is then left as it is.
    """
    tx.run("DELETE FROM claims WHERE run_id = ? AND address = ?", run_id, address)
    return tx.insert(
        "results",
        run_id=run_id,
        address=address,
        outcome=encode(result).decode(),
        state="failed" if isinstance(result, NoResult) else "done",
        request_key=request_key,
    )


def keep_failures(tx: Transaction, run_id: str, path: str) -> list[Failure]:
    """Mark the failed results under `path` as kept, so that a resume does not try them again.

    Returns the failures that this call marked.
    """
    failed = _failed_under(tx, run_id, path)
    for address in failed:
        tx.run("UPDATE results SET state = 'kept' WHERE run_id = ? AND address = ?", run_id, address)
    return [result.failure for result in failed.values() if result.failure]


def forget_failures(tx: Transaction, run_id: str, path: str) -> list[Address]:
    """Remove the failed results under `path`, so that their steps are tried again. Returns their addresses."""
    for address, result in (failed := _failed_under(tx, run_id, path)).items():
        tx.run("DELETE FROM results WHERE run_id = ? AND address = ?", run_id, address)
        # Carry the count of attempts over, so that the ledger numbers the next request after the old ones.
        attempts = tx.value(
            "SELECT MAX(attempt) FROM calls WHERE run_id = ? AND address = ?", run_id, address
        )
        if attempts:
            tx.insert("claims", run_id=run_id, address=address, attempts=attempts, unread_key=result.unread)
    return [Address(address) for address in failed]


def _failed_under(tx: Transaction, run_id: str, path: str) -> dict[str, NoResult]:
    rows = tx.tuples("SELECT address, outcome FROM results WHERE run_id = ? AND state = 'failed'", run_id)
    return {address: decode(NoResult, stored) for address, stored in rows if Address(address).is_within(path)}
