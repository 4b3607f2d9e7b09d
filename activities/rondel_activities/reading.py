"""From a provider's answer to a step's value, a request for repair, or a failure."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from rondel_activities.completions import Completion, joined
from rondel_activities.failures import Fault, failed
from rondel_activities.requests import Request
from rondel_core.conversation import Entry, append_entry
from rondel_core.errors import StepError
from rondel_core.messages import Outcome, Task
from rondel_core.refs import NewValues
from rondel_core.replies import UnreadableError, read_json, split_reasoning
from rondel_core.schemas import misfit
from rondel_core.text import excerpt

MOST_REPAIRS = 2


@dataclass(frozen=True)
class Reading:
    text_key: str
    reasoning_key: str | None
    outcome: Outcome
    values: NewValues
    note: str | None
    """What is odd about the turn: `truncated`, `unreadable`, `filtered` or `refusal`."""


def read_reply(task: Task, request: Request, completion: Completion) -> Reading | None:
    """None for an empty reply."""
    text, thoughts = split_reasoning(joined(completion.content))
    reasoning, refusal = joined([*completion.reasoning, thoughts]), joined(completion.refusal)
    new, cut = NewValues(), completion.finish_reason == "length"
    note = "truncated" if cut else None
    try:
        if refusal:
            note = "refusal"
            raise Fault(f"The model refused: {excerpt(refusal, 300)}", "REPLY_REFUSED")
        if completion.finish_reason == "content_filter":
            note = "filtered"
            raise Fault("The provider's content filter stopped the reply (content_filter).", "REPLY_FILTERED")
        if cut and not (request.max_tokens and text.strip()):
            raise Fault(
                "The reply was cut at a length limit, so it is not a whole draft. "
                "Set or raise `max_tokens`, or ask for less.",
                "REPLY_CUT",
            )
        if not text.strip():
            return None
        try:
            outcome = _value_of(task, request, text, new)
        except UnreadableError as error:
            note = "unreadable"
            outcome = _repair(task, request, text, f"{error}{', and it was cut at `max_tokens`' * cut}", new)
    except StepError as error:
        outcome = failed(task, request.step.id, error, new)
    return Reading(new.add(text or refusal), new.add(reasoning) if reasoning else None, outcome, new, note)


def _value_of(task: Task, request: Request, text: str, new: NewValues) -> Outcome:
    if request.wants_json:
        value = read_json(text, partial(misfit, request.schema)) if request.schema else read_json(text)
        return Outcome(value=new.add_checked(value, "The reply"))
    outcome = Outcome(value=new.add_checked(text, "The reply"))
    if task.party is not None:
        outcome.thread = append_entry(
            new, request.thread, Entry("assistant", text, task.party, request.speaker)
        )
    return outcome


def _repair(task: Task, request: Request, text: str, fault: str, new: NewValues) -> Outcome:
    if task.repairs >= MOST_REPAIRS:
        raise Fault(
            f"The reply was still unreadable after {MOST_REPAIRS} repairs: {fault}. "
            "Simplify the schema or use a stronger model.",
            "UNREADABLE_REPLY",
        )
    thread = append_entry(new, request.thread, Entry("assistant", text))
    asked = Entry("user", f"That reply could not be read: {fault}. Send the corrected JSON and nothing else.")
    return Outcome(thread=append_entry(new, thread, asked), unreadable=True)
