"""Answering a turn from the run that `reuse` names."""

from __future__ import annotations

from dataclasses import replace

from rondel_activities.protocols.request import ModelRequest
from rondel_core.messages.results import TurnResult
from rondel_core.messages.tasks import TurnTask
from rondel_store.db.transaction import Transaction
from rondel_store.runs import results, reuse, values


def reused_answer(tx: Transaction, task: TurnTask, request: ModelRequest) -> TurnResult | None:
    answer = reuse.find(tx, task.run, task.address, request.key, request.route.name)
    if answer is None or not _serves(answer.result, request):
        return None
    # The request's key does not include the name of the `thread` variable, so the reused conversation is put
    # under this step's name for it.
    name, heads = request.thread_variable, list(answer.result.variables.values())
    threads = {name: heads[0]} if name and heads else {}
    result = replace(answer.result, variables=threads, reused=True)
    values.save(tx, task.run, request.values)
    results.record(tx, task.run, task.address, result, request.key)
    here = replace(
        answer.turn,
        address=task.address,
        path=task.path,
        iteration=task.iteration,
        step=request.question.label,
        speaker=request.question.speaker,
    )
    reuse.take(tx, task.run, task.address, answer, here)
    return result


def _serves(result: TurnResult, request: ModelRequest) -> bool:
    if result.tool_calls:
        return request.may_call_tools
    return bool(result.variables or result.unreadable or result.compacting or not request.thread_variable)
