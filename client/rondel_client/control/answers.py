"""Answering an approval."""

from __future__ import annotations

from rondel_client.queries.lookup import require_run
from rondel_core.errors import InputError
from rondel_core.text import excerpt
from rondel_store.db.transaction import Transaction
from rondel_store.runs import approvals
from rondel_store.runs.approvals import ApprovalRow


def answer(
    tx: Transaction,
    run_id: str,
    approved: bool,
    request: str | None,
    comment: str | None,
    by: str | None,
    text: str | None,
) -> None:
    """Answer the approval whose id is `request`, or else the run's only pending approval.

    Repeating the same answer to the same `request` does nothing, and is not an error.
    """
    run, asked = require_run(tx, run_id, lock=True), approvals.of_run(tx, run_id)
    pending = [] if run.ended else approvals.pending(tx, run_id)
    fitting = [each for each in asked if each.id == request] if request else pending
    if not (request or pending) and asked and asked[-1].answer:
        raise InputError(
            f"The run `{run_id}` has no pending approval. {_too_late(asked[-1])}", code="NO_SUCH_APPROVAL"
        )
    if len(fitting) != 1:
        choices = "".join(f"\n  {each.id}: {excerpt(each.question['text'])}" for each in pending)
        raise InputError(
            f"Say which approval, with the option `request`. These are pending:{choices}"
            if pending
            else f"The run `{run_id}` has no pending approval.",
            code="NO_SUCH_APPROVAL",
        )
    if text is not None and "draft" not in fitting[0].question:
        raise InputError(
            f"The approval {fitting[0].id} has no text to change. Leave the text out, or give its step an `edit`.",
            code="NOT_EDITABLE",
        )
    if fitting[0] in pending:
        approvals.answer(tx, fitting[0], approved=approved, comment=comment, by=by, text=text)
    elif not _is_same_answer(fitting[0], approved, comment, text):
        raise InputError(_too_late(fitting[0]), code="ALREADY_ANSWERED")


def _is_same_answer(approval: ApprovalRow, approved: bool, comment: str | None, text: str | None) -> bool:
    if (given := approval.answer) is None or given["timed_out"]:
        return False
    text = approval.question.get("draft") if text is None else text
    return (given["approved"], given["comment"] or None, given.get("text")) == (
        approved,
        comment or None,
        text,
    )


def _too_late(approval: ApprovalRow) -> str:
    given, what = approval.answer, "is no longer pending"
    if given and not given["timed_out"]:
        what = f"was already {'approved' if given['approved'] else 'rejected'} by {given['by'] or 'someone'}"
        what += f' ("{excerpt(given["comment"])}")' if given["comment"] else ""
    return f"This answer came too late, and was not taken: the approval {approval.id} {what}."
