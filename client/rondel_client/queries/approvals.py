"""One approval, with what it is about and how it was answered."""

from __future__ import annotations

from typing import Any

from rondel_client.models import Approval, ReadModel
from rondel_client.queries.status import approval_of
from rondel_core.address import Address
from rondel_core.errors import InputError
from rondel_core.text import excerpt
from rondel_store.db.transaction import Transaction
from rondel_store.runs import approvals, progress
from rondel_store.runs.values import Values

_STEPS_SHOWN = 3


class StepValue(ReadModel):
    step: str
    value: Any


class ApprovalDetail(Approval):
    path: str
    about: list[StepValue]
    """While it is pending: what the steps just before it gave, in its own iteration or item."""
    answer: dict[str, Any] | None


def approval_detail(tx: Transaction, run_id: str, request: str) -> ApprovalDetail:
    asked = approvals.of_run(tx, run_id)
    if (row := next((each for each in asked if each.id == request), None)) is None:
        raise InputError(f"The run has no approval `{excerpt(request)}`.", code="NO_SUCH_APPROVAL")
    is_about_a_draft = row.answer is None and "tool" not in row.question
    others = {each.address.path for each in asked}
    about = _just_before(tx, run_id, row.address, others) if is_about_a_draft else []
    return ApprovalDetail(**dict(approval_of(row)), path=row.address.path, about=about, answer=row.answer)


def _just_before(tx: Transaction, run_id: str, address: Address, left_out: set[Address]) -> list[StepValue]:
    """If it is the first step of an iteration, those before the loop."""
    values = Values(tx, run_id)
    for scope in reversed(["", *(f"{loop.iteration(number)}/" for loop, number in address.loops())]):
        steps = progress.completed_in(tx, run_id, scope)
        if given := [step for step in steps if step.value_ref is not None and step.path not in left_out]:
            return [
                StepValue(step=step.name, value=values.resolve(step.value_ref))
                for step in given[-_STEPS_SHOWN:]
            ]
    return []
