"""The values that need no model: conditions, `set`, a list to loop over, a topic, a flow's inputs."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import out_of_time
from rondel_activities.turns.questions import with_reasons
from rondel_core.flow.input_types import typed_inputs
from rondel_core.flow.model import FlowStep, ForEachStep, IfStep, OptimizeStep, RepeatStep, SetStep, TalkStep
from rondel_core.flow.parts import Marker
from rondel_core.languages.expressions import evaluate, holds, measure, passes
from rondel_core.languages.templates import render, render_value
from rondel_core.logs import log
from rondel_core.messages import refs
from rondel_core.messages.conversation import Entry, append_entry
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import CheckResult, EvaluateResult, NoResult, TurnResult
from rondel_core.messages.skeleton import ROOT, Node
from rondel_core.messages.tasks import Check, EvaluateTask, RecallTask, TurnTask
from rondel_core.planning.lists import list_from
from rondel_core.replies.markers import doubt_about, has_marker, is_bare_marker
from rondel_core.text import as_text, excerpt
from rondel_store.db.transaction import Transaction
from rondel_store.runs import results, values
from rondel_store.runs.values import Values


async def evaluate_step(context: WorkerContext, task: EvaluateTask) -> EvaluateResult | NoResult:
    """Work out one value for the workflow.

    Only a failure is recorded as a result, since a value can be worked out again.
    """
    step, new = await context.name_step(task), NewValues()
    try:
        result = await context.read(task, lambda run, stored: _work_out(task, run, stored, new))
    except Exception as error:
        return await claiming.fail_unclaimed(context, task, step, error)

    def save(tx: Transaction) -> EvaluateResult | NoResult:
        halt, is_new = context.admit_and_see_if_new(tx, task)
        if halt:
            return halt
        if earlier_failure := results.get(tx, task.run, task.address, EvaluateResult):
            return earlier_failure
        # The deadline applies only to new progress. A new epoch first repeats the evaluations that an earlier
        # epoch finished in time, and those must not fail.
        if is_new and context.seconds_left(task, tx) <= 0:
            return claiming.record_failure(tx, task, step, out_of_time(task))
        values.save(tx, task.run, new)
        return result

    return await context.writer.write(task.run, save)


async def with_verdict(context: WorkerContext, task: TurnTask | RecallTask, turn: TurnResult) -> TurnResult:
    """Evaluate a loop's check on the turn that ends its body."""
    if (check := task.check) is None or turn.unreadable or turn.tool_calls or turn.compacting:
        return turn
    # An error is dropped here. The workflow then evaluates the check in a separate activity, where the error
    # fails the loop and not the turn.
    with suppress(Exception):
        verdict = await context.read(task, lambda run, stored: _verdict(check, run, stored, turn.value))
        return replace(turn, verdict=verdict)
    return turn


def _work_out(task: EvaluateTask, run: StoredRun, stored: Values, new: NewValues) -> EvaluateResult:
    if task.check is not None:
        return EvaluateResult(verdict=_verdict(task.check, run, stored, task.check.subject))
    names = run.variables(stored, task.names)
    step = None if task.node == ROOT else run.step(task.node)
    match task.part.rpartition(".")[2], step:
        case "when", _ if step and step.when:
            return EvaluateResult(value=holds(step.when, names))
        case "if", IfStep(if_=test):
            return EvaluateResult(value=holds(test, names))
        case "set", SetStep(set=source):
            return EvaluateResult(value=_value(source, task, names, new))
        case "output", FlowStep() | None:
            flow = step.flow if isinstance(step, FlowStep) else run.flow
            return EvaluateResult(value=_value(flow.output or "", task, names, new))
        case "over", ForEachStep(for_each=each):
            key, count = run.submission.files.get(str(task.node)) or new.add_items(
                list_from(each.over or "", names)
            )
            ref = task.names.get((each.over or "").strip())
            typed = isinstance(ref, list) and ref[0] == refs.TYPED and len(ref) == 3
            limit = run.submission.limit if task.node in _outermost_batches(run.submission.plan) else None
            return EvaluateResult(
                value=key,
                items=min(count, limit or count),
                available=count,
                shape=ref[2] if ref and typed else None,
            )
        case "score", ForEachStep(for_each=each):
            return EvaluateResult(value=_score(each.score or "", names))
        case "topic", TalkStep(talk=talk):
            topic = (
                _default_topic(names)
                if talk.topic is None
                else with_reasons(render(talk.topic, names), names)
            )
            return EvaluateResult(
                thread=append_entry(new, None, Entry("user", topic if topic.strip() else "Begin."))
            )
        case "with", FlowStep(flow=flow, with_=given):
            inputs = typed_inputs(flow.types, flow.inputs | render_value(given, names))
            return EvaluateResult(
                value={name: new.add_checked(value, f"`{name}`") for name, value in inputs.items()}
            )
    raise AssertionError(f"nothing to work out for {task.address}")


def _verdict(check: Check, run: StoredRun, stored: Values, subject_ref: refs.Ref) -> CheckResult:
    step = run.step(check.node)
    assert isinstance(step, RepeatStep | TalkStep | OptimizeStep)
    subject = stored.resolve(subject_ref)
    names = run.variables(stored, check.names) | dict.fromkeys(check.subject_names, subject)
    if isinstance(step, TalkStep):
        names["text"] = subject
    text = as_text(subject) if isinstance(subject, str | dict) else ""
    until = step.conditions()
    stop_words = [each.marker for each in until if isinstance(each, Marker)]
    stop_words += [step.talk.stop_word or ""] if isinstance(step, TalkStep) else []
    own = list(takewhile(lambda each: isinstance(each, str | Marker), until[check.first :]))
    score = step.repeat.objective if isinstance(step, RepeatStep) and check.first == 0 else None
    return CheckResult(
        passed=all(
            has_marker(text, each.marker)
            if isinstance(each, Marker)
            else passes(str(each), names, check.failed)
            for each in own
        ),
        score=_score(score, names, check.failed) if score else None,
        bare=any(is_bare_marker(text, word) for word in stop_words if word),
        marker_doubt=next(
            filter(None, (doubt_about(text, each.marker) for each in own if isinstance(each, Marker))), None
        ),
    )


def _score(source: str, names: dict[str, Any], failed: Collection[str] = ()) -> float | None:
    """Evaluate a `score` expression. A value that is not a finite number gives None, never zero."""
    value = measure(source, names | dict.fromkeys(failed))
    try:
        if math.isfinite(score := float(value)):
            return score
    except (TypeError, ValueError, OverflowError):
        pass
    log.warning("the score is not a number, so this iteration has none", score=excerpt(as_text(value), 40))
    return None


def _value(source: str, task: EvaluateTask, names: dict[str, Any], new: NewValues) -> refs.Ref:
    # An expression that is only a variable's name reuses that variable's reference. The value then keeps its
    # Python type, and a list of large results is not stored again as one value.
    if source.strip() in task.names:
        return task.names[source.strip()]
    return new.add_checked(evaluate(source, names), "The value")


def _default_topic(names: dict[str, Any]) -> str:
    previous = names.get("previous_result")
    return as_text(names.get("input") if previous is None else previous)


def _outermost_batches(node: Node) -> set[int]:
    children = node.steps + node.otherwise
    return (
        {node.index}
        if node.kind == "for_each"
        else {index for child in children for index in _outermost_batches(child)}
    )
