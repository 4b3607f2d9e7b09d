"""Questions for a person, keyed by the address that waits for the answer."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from rondel_core.address import Address
from rondel_core.text import compact_json
from rondel_store.db.transaction import Json, Transaction
from rondel_store.runs import events, notices, transcript


@dataclass(frozen=True)
class ApprovalRow:
    run_id: str
    address: Address
    id: str
    step: str
    question: Json
    """`text`, `expires_at`, any `draft` that may be changed, and references to what it is `about`.

    For a tool, it has `tool` and `arguments`.
    """
    requested_at: float
    after_turn: int
    awaited: int
    heard: int
    answer: Json
    """None until there is one. Then `approved`, `comment`, `by`, `timed_out` and, for a draft, `text`."""

    def seconds_left(self, now: float) -> float:
        return float(self.question["expires_at"] or "inf") - now


def get(tx: Transaction, run_id: str, address: str) -> ApprovalRow | None:
    return tx.row(ApprovalRow, "SELECT * FROM approvals WHERE run_id = ? AND address = ?", run_id, address)


def request(tx: Transaction, run_id: str, address: Address, step: str, question: dict[str, Any]) -> None:
    approval_id = hashlib.sha256(f"{run_id} {address}".encode()).hexdigest()[:8]
    columns = {"step": step, "question": compact_json(question), "after_turn": transcript.count(tx, run_id)}
    if tx.insert("approvals", run_id=run_id, address=address, id=approval_id, requested_at=tx.now, **columns):
        notices.add(
            tx,
            run_id,
            "approval_requested",
            approval={"id": approval_id},
        )
        events.add(
            tx,
            run_id,
            "approval_requested",
            step,
            address.path,
            id=approval_id,
            **{name: question[name] for name in ("text", "draft") if name in question},
        )


def of_run(tx: Transaction, run_id: str) -> list[ApprovalRow]:
    return tx.rows(
        ApprovalRow, "SELECT * FROM approvals WHERE run_id = ? ORDER BY requested_at, address", run_id
    )


def pending(tx: Transaction, run_id: str) -> list[ApprovalRow]:
    sql = "SELECT * FROM approvals WHERE run_id = ? AND answer IS NULL ORDER BY requested_at, address"
    return [each for each in tx.rows(ApprovalRow, sql, run_id) if each.seconds_left(tx.now) > 0]


def answer(
    tx: Transaction,
    approval: ApprovalRow,
    *,
    approved: bool,
    comment: str | None,
    by: str | None,
    timed_out: bool = False,
    text: str | None = None,
) -> None:
    given: dict[str, Any] = {"approved": approved, "comment": comment, "by": by, "timed_out": timed_out}
    if "draft" in approval.question:
        given["text"] = approval.question["draft"] if text is None else text
    run_id, address = approval.run_id, approval.address
    if tx.run(
        "UPDATE approvals SET answer = ? WHERE run_id = ? AND address = ? AND answer IS NULL",
        compact_json(given),
        run_id,
        address,
    ):
        events.add(
            tx,
            run_id,
            "approval_answered",
            approval.step,
            address.path,
            id=approval.id,
            **given,
        )


def mark_heard(tx: Transaction, run_id: str, address: Address) -> None:
    """Record that a durable function has been given the answer. An approval step's result says that itself."""
    tx.run("UPDATE approvals SET heard = 1 WHERE run_id = ? AND address = ?", run_id, address)


def withdraw(tx: Transaction, run_id: str, address: Address) -> None:
    """Close a question that no code waits for any more, so that nobody answers it in vain."""
    if approval := get(tx, run_id, address):
        answer(tx, approval, approved=False, comment="The question was withdrawn.", by="rondel")
        mark_heard(tx, run_id, address)


def mark_awaited(tx: Transaction, run_id: str, path: str) -> None:
    tx.run(
        "UPDATE approvals SET awaited = 1 WHERE run_id = ? AND substr(address, 1, ?) = ?",
        run_id,
        len(path),
        path,
    )


def is_blocked(tx: Transaction, run_id: str) -> bool:
    """Whether a step can go no further without an answer, and no answered approval is still unfinished."""
    awaited = tx.value(
        "SELECT 1 FROM approvals WHERE run_id = ? AND answer IS NULL AND awaited = 1 LIMIT 1", run_id
    )
    return bool(awaited) and not _answered_and_unfinished(tx, run_id)


def has_unheard_answer(tx: Transaction, run_id: str) -> bool:
    """Whether an approval has been answered, but its address has neither a claim nor a result yet."""
    return bool(
        _answered_and_unfinished(tx, run_id)
        - set(tx.column("SELECT address FROM claims WHERE run_id = ?", run_id))
    )


def _answered_and_unfinished(tx: Transaction, run_id: str) -> set[str]:
    sql = (
        "SELECT address FROM approvals AS a WHERE run_id = ? AND answer IS NOT NULL AND heard = 0 "
        "AND NOT EXISTS (SELECT 1 FROM results WHERE run_id = a.run_id AND address = a.address)"
    )
    return set(tx.column(sql, run_id))
