"""What an agent's session keeps between runs: messages, todos and background tasks.

Each item has a key, so a step that runs again after a crash adds nothing twice.
"""

from __future__ import annotations

import json
from typing import Any

from rondel_core.text import compact_json
from rondel_store.db.transaction import Transaction


def put(tx: Transaction, session_id: str, kind: str, key: str, data: Any, run_id: str | None) -> None:
    """Add an item to a session, or replace its data. The item is deleted with the run that first added it."""
    tx.run(
        "INSERT INTO session_items (session_id, kind, key, data, run_id) VALUES (?, ?, ?, ?, ?) "
        "ON CONFLICT (session_id, kind, key) DO UPDATE SET data = excluded.data",
        *(session_id, kind, key, compact_json(data), run_id),
    )


def items(tx: Transaction, session_id: str, kind: str) -> dict[str, Any]:
    """The data of a session's items of one kind, by key, oldest first."""
    rows = tx.tuples(
        "SELECT key, data FROM session_items WHERE session_id = ? AND kind = ? ORDER BY position",
        session_id,
        kind,
    )
    return {key: json.loads(data) for key, data in rows}


def exists(tx: Transaction, session_id: str) -> bool:
    return bool(tx.value("SELECT 1 FROM session_items WHERE session_id = ? LIMIT 1", session_id))
