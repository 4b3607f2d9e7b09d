"""From a provider's answer to a step's value, a request for repair, or a failure."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any

from rondel_activities.failures import Fault, failed
from rondel_activities.protocols.completion import Completion, joined
from rondel_activities.protocols.origins import opaque_of
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.request import ModelRequest, Question
from rondel_activities.turns.compacting import (
    after_overflow,
    filled_context,
    read_summary,
    rescue_advice,
    shared_head,
)
from rondel_activities.turns.cut_prompts import CutPrompt, cut_prompt, tokens_sent
from rondel_activities.turns.judging import read_verdict, read_yes_or_no
from rondel_core import limits
from rondel_core.billing.budgets import BUDGET
from rondel_core.errors import StepError
from rondel_core.languages.schemas import misfit
from rondel_core.logs import log
from rondel_core.messages import refs
from rondel_core.messages.conversation import Entry, ToolCall, append_entry
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import CheckResult, NoResult, TurnResult
from rondel_core.messages.tasks import TurnTask
from rondel_core.replies.parsing import UnreadableError, is_json_object, read_json, split_reasoning
from rondel_core.text import excerpt
from rondel_store.runs.transcript import TurnRow


@dataclass(frozen=True)
class ParsedReply:
    text_key: str
    reasoning_key: str | None
    tool_calls_key: str | None
    result: TurnResult | NoResult
    values: NewValues
    note: str | None
    """What is odd about the turn: `truncated`, `unreadable`, `filtered`, `refusal`, `unread`, or one of `NO_ANSWER`."""
    warning: str | None = None
    """For the run's events, where the turn goes on with less than was asked for."""

    def row(self, task: TurnTask, request: ModelRequest, usd: int | None = None) -> TurnRow:
        return TurnRow(
            *(task.address, request.question.label, task.path, task.iteration, self.text_key),
            party=task.party,
            speaker=request.question.speaker,
            model=request.route.name,
            reasoning_key=self.reasoning_key,
            request_key=request.key,
            tool_calls_key=self.tool_calls_key,
            usd=usd,
            note=self.note,
        )


def read_reply(
    task: TurnTask, request: ModelRequest, completion: Completion, capped_by: str | None
) -> ParsedReply | None:
    """Turn a reply into a result, a request for repair or a failure. None if the reply is empty.

    `capped_by` is the owner of the budget that set the request's `max_tokens`, if a budget did.
    """
    text, thoughts = split_reasoning(joined(completion.content))
    reasoning, refusal = joined([*completion.reasoning, thoughts]), joined(completion.refusal)
    new, ending = NewValues(), completion.ending
    cut = ending in ("length", "window")
    note = "truncated" if cut else None
    calls, opaque = _with_own_ids(completion.tool_calls, task, request), opaque_of(completion, request)
    result: TurnResult | NoResult
    warning = None
    try:
        if ending == "length" and capped_by is not None and not (request.fit and filled_context(completion)):
            raise Fault(
                "The reply was cut at the length that the budget could pay for.", BUDGET, "never", capped_by
            )
        if lost := cut_prompt(request, completion):
            note = "overflow"
            result = _after_cut_prompt(task, request, lost, new)
        elif request.fit and (context := filled_context(completion)):
            note = "overflow"
            result = after_overflow(task, request, context, new)
        elif task.compaction:
            note = "bad_summary"
            result, note = read_summary(task, request, completion, text, new)
        elif unusable := _why_unusable(task, request, completion, text):
            note, fault = unusable
            raise fault
        elif not text.strip() and not calls:
            return None
        else:
            counted = None
            if request.fit and (usage := completion.usage) and usage.input_tokens:
                counted = [request.fit.size, tokens_sent(request, usage.input_tokens)]
            try:
                said = Entry("assistant", text, tool_calls=calls, opaque=opaque, counted=counted)
                if cut:
                    _require_whole_json(request.question, text)
                result = _tool_round(request, said, new) if calls else _value_of(task, request, said, new)
                if cut and request.question.reads_as == "text":
                    warning = (
                        f"A reply of `{request.question.label}` was cut at its `max_tokens` of {request.max_tokens}, "
                        "and the cut text is the step's value. Raise `max_tokens` to get a whole reply."
                    )
            except UnreadableError as error:
                note = "unreadable"
                if _counts_as_a_no(task, request):
                    warning = (
                        f"The verdict of the judge `{request.route.name}` could not be read in {limits.REPAIRS + 1} tries, "
                        "so the condition did not hold. Give the judge another `model`, or a higher `max_tokens`."
                    )
                result = _repair(
                    task, request, text, f"{error}{', and it was cut at `max_tokens`' if cut else ''}", new
                )
    except StepError as error:
        result = failed(task, request.question.label, error, new)
    keys = (new.add(part) if part else None for part in (reasoning, calls))
    return ParsedReply(new.add(text or refusal), next(keys), next(keys), result, new, note, warning)


def _require_whole_json(question: Question, text: str) -> None:
    """Reject a cut reply that should be JSON, unless its whole text is one JSON object.

    JSON that is found inside a cut reply may be an example or a first try, and a number may lack digits.
    """
    if question.reads_as in ("json", "verdict") and not is_json_object(text):
        raise UnreadableError("it is not whole JSON")


def _after_cut_prompt(task: TurnTask, request: ModelRequest, cut: CutPrompt, new: NewValues) -> TurnResult:
    if request.fit is None:
        raise Fault(cut.message + rescue_advice(task, request), "CONTEXT_OVERFLOW", "never")
    try:
        return after_overflow(task, request, cut.context, new)
    except Fault as fault:
        raise Fault(f"{cut.message} {fault.message}", fault.code, "never") from None


def _why_unusable(
    task: TurnTask, request: ModelRequest, completion: Completion, text: str
) -> tuple[str, Fault] | None:
    """Give the turn's note and its failure if the reply was refused, filtered or unusably cut. Otherwise
    None.
    """
    ending, refusal = completion.ending, joined(completion.refusal)
    if refusal or ending == "refused":
        return "refusal", Fault(
            f"The model refused: {excerpt(refusal, 300) or 'it gave no reason.'}", "REPLY_REFUSED"
        )
    if ending == "filtered":
        reason = excerpt(str(completion.finish_reason), 60)
        return "filtered", Fault(
            f"The provider's content filter stopped the reply ({reason}).", "REPLY_FILTERED"
        )
    if ending == "window":
        message = "The reply was cut when the model's context was full. Send less, or use a model with a larger one."
    elif ending == "length" and (completion.tool_calls or not (request.max_tokens and text.strip())):
        message = "The reply was cut at a length limit, so it is not a whole draft. Set or raise `max_tokens`, or ask for less."
    else:
        return None
    is_full = ending == "window" or filled_context(completion)
    return "truncated", Fault(message + (rescue_advice(task, request) if is_full else ""), "REPLY_CUT")


def _with_own_ids(calls: list[ToolCall], task: TurnTask, request: ModelRequest) -> list[ToolCall]:
    """Give each tool call an id that no other call in the request has.

    Some servers give no id, or the same id to every call. Others number the calls, and start again after a
    summary.
    """
    named: dict[str, ToolCall] = {}
    taken = {"", *(message.tool_call_id for message in request.messages)} if calls else set()
    for number, call in enumerate(calls):
        spares = (f"call_{rounds}_{number}" for rounds in count(task.rounds))
        call_id = next(each for each in chain([call["id"] or ""], spares) if each not in taken)
        taken.add(call_id)
        named[call_id] = {key: part for key, part in call.items() if key != "index"} | {"id": call_id}
    return list(named.values())


def _tool_round(request: ModelRequest, said: Entry, new: NewValues) -> TurnResult:
    if not request.may_call_tools:
        why = (
            "after its last allowed round. Raise `max_tool_rounds`"
            if request.tools
            else "but this step has none"
        )
        raise Fault(f"The model asked for a tool {why}.", "TOOL_ROUNDS_EXCEEDED")
    return TurnResult(tool_calls=len(said.tool_calls), thread=append_entry(new, request.thread, said))


def _value_of(task: TurnTask, request: ModelRequest, said: Entry, new: NewValues) -> TurnResult:
    question, text = request.question, said.text
    if question.reads_as in ("verdict", "yes_no"):
        passed, reason = (read_verdict if question.reads_as == "verdict" else read_yes_or_no)(text)
        return TurnResult(verdict=CheckResult(passed, feedback=new.add(reason)))
    value: Any = text
    if question.reads_as == "json":
        value = read_json(text, partial(misfit, question.schema)) if question.schema else read_json(text)
        try:
            value = question.parse(value) if question.parse else value
        except Exception as error:
            raise UnreadableError(str(error)) from None
    result = TurnResult(value=new.add_typed(value, "The reply"), asked=request.asked)
    if task.party is not None:
        # The others hear the answer, not the tool calls that led to it.
        heard = Entry("assistant", text, task.party, question.speaker, counted=said.counted)
        result.thread = append_entry(new, shared_head(task, request, new), heard)
    if request.thread_variable:
        head = append_entry(new, request.thread, said)
        result.variables[request.thread_variable] = [refs.THREAD, head]
    return result


def _counts_as_a_no(task: TurnTask, request: ModelRequest) -> bool:
    """Whether an unreadable reply is the last from the judge of a loop, which can go round again."""
    return task.role == "judge" and task.repairs >= limits.REPAIRS and not request.question.is_a_step


def _repair(task: TurnTask, request: ModelRequest, text: str, fault: str, new: NewValues) -> TurnResult:
    if _counts_as_a_no(task, request):
        return TurnResult(verdict=CheckResult(passed=False, feedback=new.add("")))
    if task.repairs >= limits.REPAIRS:
        raise Fault(
            f"The reply was still unreadable after {limits.REPAIRS} repairs: {fault}. "
            + (
                "Use a stronger model."
                if task.role == "judge"
                else "Simplify the schema or use a stronger model."
            ),
            "UNREADABLE_REPLY",
        )
    wanted = (
        "Start your answer with yes or no."
        if request.question.reads_as == "yes_no"
        else "Send the corrected JSON and nothing else."
    )
    thread = append_entry(new, request.thread, Entry("assistant", text))
    asked = Entry("user", f"That reply could not be read: {fault}. {wanted}")
    return TurnResult(thread=append_entry(new, thread, asked), unreadable=True)


def unread_reply(
    task: TurnTask, request: ModelRequest, completion: Completion, capped_by: str | None, fault: Fault
) -> ParsedReply:
    """Make the failure for a reply whose reading raised, and keep the raw reply for `read_again`.

    The reply is not parsed here, since that could raise again.
    """
    new = NewValues()
    result = failed(task, request.question.label, fault, new)
    raw = json.dumps(vars(completion) | {"usage": None})  # As text, since it may hold a NaN.
    result.unread = new.add(
        {
            "request": request.key,
            "protocol": request.route.protocol,
            "capped_by": capped_by,
            "completion": raw,
        }
    )
    calls = [json.dumps(completion.tool_calls)] if completion.tool_calls else []
    text = "\n".join(filter(None, [joined(completion.content), *calls, *completion.unparsed]))
    return ParsedReply(new.add(text), None, None, result, new, "unread")


def read_again(task: TurnTask, request: ModelRequest, unread: dict[str, Any]) -> ParsedReply | None:
    """Parse a reply that `unread_reply` kept. None if it is still of no use, so that the model must be asked
    again.
    """
    completion = PROTOCOLS[unread["protocol"]].completion(**json.loads(unread["completion"]))
    if unread["request"] != request.key or unread["protocol"] != request.route.protocol:
        return None
    try:
        completion.parse_the_rest()
        return read_reply(task, request, completion, unread["capped_by"])
    except Exception:
        log.warning("the stored reply still cannot be read, so the model is asked again", exc_info=True)
        return None
