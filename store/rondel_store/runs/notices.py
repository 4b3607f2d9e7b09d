"""Notifications that have yet to be delivered.

Each is written in the same commit as the change that it reports, so none can be lost.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rondel_core.text import compact_json
from rondel_store.db.transaction import Json, Transaction, marks


@dataclass(frozen=True)
class NoticeRow:
    id: int
    run_id: str
    target: str
    event: str
    data: Json
    at: float
    due_at: float
    attempts: int


def add(tx: Transaction, run_id: str, event: str, **data: Any) -> None:
    for target in json.loads(tx.value("SELECT notify FROM runs WHERE id = ?", run_id) or "[]"):
        tx.insert(
            "notices",
            run_id=run_id,
            target=target,
            event=event,
            data=compact_json(data),
            at=tx.now,
            due_at=tx.now,
        )


def due(tx: Transaction, targets: Collection[str], run_id: str | None = None) -> list[NoticeRow]:
    sql = (
        f"SELECT * FROM notices WHERE due_at <= ? AND target IN ({marks(targets)}) "
        "AND COALESCE(?, run_id) = run_id ORDER BY id LIMIT 32"
    )
    return tx.rows(NoticeRow, sql, tx.now, *targets, run_id)


def take(tx: Transaction, notice: NoticeRow, seconds: float) -> bool:
    """Reserve a notice for `seconds`, so that no other worker sends it meanwhile.

    Returns False if another worker reserved it first.
    """
    sql = "UPDATE notices SET attempts = attempts + 1, due_at = ? WHERE id = ? AND attempts = ?"
    return bool(tx.run(sql, tx.now + seconds, notice.id, notice.attempts))


def postpone(tx: Transaction, notice_id: int, seconds: float) -> None:
    tx.run("UPDATE notices SET due_at = ? WHERE id = ?", tx.now + seconds, notice_id)


def hold_back(tx: Transaction, target: str, seconds: float) -> None:
    tx.run(
        "UPDATE notices SET due_at = ? WHERE target = ? AND due_at < ?",
        tx.now + seconds,
        target,
        tx.now + seconds,
    )


def mark_gone(tx: Transaction, digest: str) -> None:
    tx.insert("gone_receivers", digest=digest, at=tx.now)


def is_gone(tx: Transaction, digest: str) -> bool:
    return bool(tx.value("SELECT 1 FROM gone_receivers WHERE digest = ?", digest))


def remove(tx: Transaction, notice_id: int) -> None:
    tx.run("DELETE FROM notices WHERE id = ?", notice_id)


def owed(tx: Transaction, run_id: str | None = None) -> int:
    return int(tx.value("SELECT COUNT(*) FROM notices WHERE COALESCE(?, run_id) = run_id", run_id))
