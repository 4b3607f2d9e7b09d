"""Notes from a person for the next turn. Each is bound to one address, so it is sent once and survives a retry."""

from __future__ import annotations

from rondel_core.address import Address
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, transcript
from rondel_store.runs.transcript import TurnRow


def add(
    tx: Transaction, run_id: str, text_key: str, address: str | None = None, request_id: str | None = None
) -> None:
    tx.insert("steers", run_id=run_id, text_key=text_key, address=address, request_id=request_id)
    if address is None:
        events.add(tx, run_id, "steered")


def text_of_request(tx: Transaction, run_id: str, request_id: str) -> str | None:
    """The key of the text that came with this id before, if any did."""
    return next(
        iter(
            tx.column("SELECT text_key FROM steers WHERE run_id = ? AND request_id = ?", run_id, request_id)
        ),
        None,
    )


def waiting(tx: Transaction, run_id: str) -> bool:
    return bool(tx.value("SELECT 1 FROM steers WHERE run_id = ? AND address IS NULL LIMIT 1", run_id))


def at(tx: Transaction, run_id: str, address: str | None) -> list[str]:
    """The text keys of the steers bound to `address`. For None, of the steers that no turn has taken yet."""
    sql = "SELECT text_key FROM steers WHERE run_id = ? AND COALESCE(address, '') = ? ORDER BY id"
    return tx.column(sql, run_id, address or "")


def bind(tx: Transaction, run_id: str, address: Address, step: str | None, iteration: int | None) -> None:
    for key in at(tx, run_id, None):
        transcript.add(tx, run_id, TurnRow(address, step, address.path, iteration, key, note="steer"))
    tx.run("UPDATE steers SET address = ? WHERE run_id = ? AND address IS NULL", address, run_id)


def of_run(tx: Transaction, run_id: str) -> list[tuple[str, bool]]:
    """For each steer of the run: the key of its text, and whether a request has carried it to a model."""
    rows = tx.tuples("SELECT text_key, address FROM steers WHERE run_id = ? ORDER BY id", run_id)
    # The address has no call if a fork reused its turn, or if a summary had to come first.
    sql = (
        "SELECT address FROM calls WHERE run_id = ? AND state <> 'refused' "
        "UNION SELECT address FROM results WHERE run_id = ? AND state = 'done'"
    )
    asked = set(tx.column(sql, run_id, run_id)) if rows else set()
    return [(text_key, address in asked) for text_key, address in rows]
