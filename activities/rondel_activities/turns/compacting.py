"""The turns that make room in a conversation. Each decision is a recorded result, so none is taken twice."""

from __future__ import annotations

from dataclasses import replace

from rondel_activities.failures import Fault
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.request import ModelRequest
from rondel_core.compaction.checking import is_refusal
from rondel_core.compaction.fitting import MOST_IN_VAIN, Fit
from rondel_core.compaction.view import latest_summary
from rondel_core.messages.conversation import Summary, append_entry
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import Compaction, TurnResult
from rondel_core.messages.tasks import TurnTask

_MOST_FAILURES = 3
_SMALLEST_PIECE = 200
_PIECE = 0.75
"""The share of the context that a summary's request may fill, before the task and the summary so far are taken off."""


def needs_room(task: TurnTask, request: ModelRequest) -> bool:
    fit = request.fit
    if fit is None or task.compaction or not fit.is_full or fit.entries[-1].summary:
        return False
    return bool(fit.replaced_by(fit.next_summary()))


def make_room(request: ModelRequest, fit: Fit, new: NewValues) -> TurnResult:
    """Start a summary that makes room in the conversation. Raises a `Fault` if no summary would make it fit."""
    summary, earlier = fit.next_summary(), latest_summary(fit.entries)
    if fit.in_vain < MOST_IN_VAIN and fit.replaced_by(summary):
        piece_bytes = max(round(_PIECE * summary["limit"] * fit.bytes_a_token), _SMALLEST_PIECE)
        compaction = Compaction(summary, piece_bytes, so_far=new.add(earlier.text) if earlier else None)
        return TurnResult(thread=request.thread, compacting=True, compaction=compaction)
    if fit.in_vain < MOST_IN_VAIN and request.fit and fit.size < request.fit.size:
        # The lower limit alone shortens a long tool result.
        return _with_summary(request, fit, summary, earlier.text if earlier else "", new)
    tried = f" after {MOST_IN_VAIN} summaries" if fit.in_vain >= MOST_IN_VAIN else ""
    raise Fault(
        f"The conversation is still too long for a context of {summary['limit']:,} tokens{tried}. Its instructions, "
        "tools, task and latest exchange are never summarised. Shorten them, or fork the run with a larger context.",
        "CONTEXT_OVERFLOW",
        "never",
    )


def after_overflow(task: TurnTask, request: ModelRequest, stated: int | None, new: NewValues) -> TurnResult:
    assert request.fit is not None
    if (compaction := task.compaction) is None:
        return make_room(request, request.fit.after_refusal(stated), new)
    sent = sum(len(message.text.encode(errors="replace")) for message in request.messages)
    if (smaller := min(compaction.piece_bytes, sent) // 2) < _SMALLEST_PIECE:
        message = f"The context of `{request.route.name}` is too small for a summary. Give `compact` another `model`."
        raise Fault(message, "CONTEXT_OVERFLOW", "never")
    return TurnResult(
        thread=request.thread, compacting=True, compaction=replace(compaction, piece_bytes=smaller)
    )


def rescue_advice(task: TurnTask, request: ModelRequest) -> str:
    if request.has_history and request.fit is None and task.role == "step":
        return f" To summarise the older messages and go on: `rondel resume {task.run} --compact`."
    return ""


def filled_context(completion: Completion) -> int | None:
    """The context's size, if that is what cut the reply. llama.cpp reports it as any other length limit."""
    usage = completion.usage
    if usage is None or completion.ending not in ("length", "window"):
        return None
    is_short = usage.output_tokens < (completion.limit or usage.input_tokens)
    return usage.input_tokens + usage.output_tokens if completion.ending == "window" or is_short else None


def read_summary(
    task: TurnTask, request: ModelRequest, completion: Completion, text: str, new: NewValues
) -> tuple[TurnResult, str]:
    """Read the reply to a request for a summary, and give the turn's result and its note.

    No message leaves the conversation until every piece is summarised.
    """
    assert task.compaction is not None and request.fit is not None
    compaction = task.compaction
    faults = {
        "was refused": completion.refusal or completion.ending in ("refused", "filtered") or is_refusal(text),
        "was cut short": completion.ending != "whole",
        "was a tool call": completion.tool_calls,
        "was empty": not text.strip(),
        "was too short for what it replaces": len(text.strip().encode()) < request.least_summary_bytes,
    }
    if fault := next((words for words, holds in faults.items() if holds), None):
        if compaction.failures + 1 >= _MOST_FAILURES:
            raise Fault(
                f"No summary came in {_MOST_FAILURES} tries: the last {fault}. The conversation is whole. "
                "Resume to try again, or give `compact` another `model`.",
                "COMPACTION_FAILED",
                "outer",
            )
        again = replace(compaction, failures=compaction.failures + 1)
        return TurnResult(thread=request.thread, compacting=True, compaction=again), "bad_summary"
    if request.piece_end is None:
        return _with_summary(request, request.fit, compaction.summary, text.strip(), new), "summary"
    rest = replace(compaction, done=request.piece_end, so_far=new.add(text.strip()), failures=0)
    return TurnResult(thread=request.thread, compacting=True, compaction=rest), "summary"


def shared_head(task: TurnTask, request: ModelRequest, new: NewValues) -> str | None:
    """A talk's conversation, with any new summary that covers nothing private to this party."""
    entries = request.fit.entries if request.fit else ()
    length = max(
        (position + 1 for position, entry in enumerate(entries) if entry.party is not None), default=1
    )
    for entry in reversed(entries[length:]):
        if entry.summary and entry.summary["end"] <= length:
            return append_entry(new, task.base, replace(entry, summary=entry.summary | {"at": length}))
    return task.base


def _with_summary(request: ModelRequest, fit: Fit, summary: Summary, text: str, new: NewValues) -> TurnResult:
    return TurnResult(thread=append_entry(new, request.thread, fit.entry_for(summary, text)), compacting=True)
