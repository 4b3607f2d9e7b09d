"""One approval, with what it is about and how it was answered."""

from __future__ import annotations

from typing import Any

from rondel_client.models import Approval
from rondel_client.queries.status import approval_of
from rondel_core.errors import InputError
from rondel_core.text import excerpt
from rondel_store.db.transaction import Transaction
from rondel_store.runs import approvals
from rondel_store.runs.values import Values


class ApprovalDetail(Approval):
    path: str
    answer: dict[str, Any] | None


def approval_detail(tx: Transaction, run_id: str, request: str) -> ApprovalDetail:
    asked = approvals.of_run(tx, run_id)
    if (row := next((each for each in asked if each.id == request), None)) is None:
        raise InputError(f"The run has no approval `{excerpt(request)}`.", code="NO_SUCH_APPROVAL")
    return ApprovalDetail(
        **dict(approval_of(Values(tx, run_id), row)), path=row.address.path, answer=row.answer
    )
