"""The steps that wait: for a person's approval, or for a time.

The question, the answer and the time are in the store, so no process has to stay alive in between.
"""

from __future__ import annotations

from typing import Any

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import out_of_time
from rondel_core.flow.model import ApprovalStep, SleepStep
from rondel_core.languages.expressions import evaluate
from rondel_core.languages.templates import render
from rondel_core.messages.results import FunctionResult, NoResult
from rondel_core.messages.tasks import FunctionTask
from rondel_core.rehearsal import REHEARSAL
from rondel_core.text import as_text
from rondel_store import Transaction
from rondel_store.runs import approvals, sleeps
from rondel_store.runs.values import Values


def question_of(step: ApprovalStep, task: FunctionTask, run: StoredRun, stored: Values) -> dict[str, Any]:
    """What the approver is shown: the question, any draft to edit, and the values that it is about.

    A value is left out if it is empty, or equal to the question, the draft or a value already shown.
    """
    names = run.variables(stored, task.names)
    question: dict[str, Any] = {"text": render(step.approval, names), "about": {}}
    if step.edit is not None:
        question["draft"] = as_text(evaluate(step.edit, names))
    shown: list[Any] = [None, "", question["text"], question.get("draft")]
    # Take `previous_result` last, so that a value that also has a step's name is shown under that name.
    for name in sorted(run.node(task.node).about, key=lambda name: name == "previous_result"):
        root, _, field = name.partition(".")
        ref = task.names.get(root)
        ref = ref.get(field) if field and isinstance(ref, dict) else ref
        if (value := stored.resolve(ref)) not in shown:
            shown.append(value)
            question["about"][name] = ref
    return question


async def answer_to(
    context: WorkerContext,
    task: FunctionTask,
    step: str,
    question: dict[str, Any],
    timeout: float | None = None,
) -> dict[str, Any] | FunctionResult | NoResult:
    """Store the question, unless it is already stored, and return its answer.

    If there is no answer, return the task's result instead: pending while time is left, or a failure once the
    task's deadline has passed. When the approval's own `timeout` passes, the answer is a no.
    """

    def change(tx: Transaction) -> dict[str, Any] | FunctionResult | NoResult:
        if halt := context.admit(tx, task):
            return halt
        approvals.request(
            tx, task.run, task.address, step, question | {"expires_at": timeout and tx.now + timeout}
        )
        approval = approvals.get(tx, task.run, task.address)
        assert approval is not None
        if approval.answer is not None:
            return dict(approval.answer)
        own_left = approval.seconds_left(tx.now)
        if (left := min(own_left, context.seconds_left(task, tx))) > 0:
            return FunctionResult(pending=True, seconds_left=None if left == float("inf") else left + 0.01)
        approvals.answer(tx, approval, approved=False, comment=None, by=None, timed_out=True)
        return change(tx) if own_left <= 0 else claiming.record_failure(tx, task, step, out_of_time(task))

    return await context.writer.write(task.run, change)


async def sleep_out(
    context: WorkerContext, task: FunctionTask, step: SleepStep
) -> FunctionResult | NoResult | None:
    """Begin the sleep, unless it has begun. Returns None once it is over, and until then the task's result."""

    def change(tx: Transaction) -> FunctionResult | NoResult | None:
        if halt := context.admit(tx, task):
            return halt
        left = sleeps.begin(tx, task.run, task.address, step.label, REHEARSAL.length_of_sleep(step.sleep))
        if left <= 0:
            return None
        if (allowed := context.seconds_left(task, tx)) > 0:
            return FunctionResult(pending=True, seconds_left=min(left, allowed) + 0.01)
        sleeps.remove(tx, task.run, task.address)
        return claiming.record_failure(tx, task, step.label, out_of_time(task))

    return await context.writer.write(task.run, change)
