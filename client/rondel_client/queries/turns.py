"""Building a `Turn` from a row of the transcript, by loading the texts that the row refers to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rondel_client.models import Turn, moment
from rondel_core.compaction.view import in_view, with_previews
from rondel_core.messages.conversation import ToolCall, in_window, messages_for
from rondel_core.messages.results import FunctionResult
from rondel_core.units import from_picodollars
from rondel_store.runs import results, transcript
from rondel_store.runs.transcript import TurnRow
from rondel_store.runs.values import Values

_LATER_REQUESTS = 200
"""How far to look for the request that goes on from a turn. A program can have that many conversations at once."""


class _Outcome(NamedTuple):
    text: str | None
    failed: bool = False


def _prompt(row: TurnRow, values: Values) -> list[dict[str, Any]] | None:
    if (recipe := values.resolve(row.request_key)) is None:
        return None
    view = in_view(with_previews(values.conversation(recipe["thread"]), recipe.get("longest_result")))
    entries = in_window(view, recipe.get("window"), with_question="with_question" in recipe)
    return [
        message.as_chat() | ({"attached": [file["name"] for file in message.files]} if message.files else {})
        for message in messages_for(values.resolve(recipe["system"]), entries, recipe["party"])
    ]


def _tool_outcomes(row: TurnRow, values: Values) -> list[_Outcome]:
    calls = values.resolve(row.tool_calls_key) or ()
    if row.note == "reported":
        return [_Outcome(call.get("result"), call.get("failed", False)) for call in calls]
    if calls and row.address.call_of_code:
        return _sent_back(row, calls, values)
    return [_recorded(row, position, values) for position in range(len(calls))]


def _recorded(row: TurnRow, position: int, values: Values) -> _Outcome:
    address = row.address.path.with_part(f"{row.address.part}.tool{position}".lstrip("."))
    if not isinstance(found := results.get(values.tx, row.run_id, address, FunctionResult), FunctionResult):
        return _Outcome(None)
    return _Outcome(
        values.resolve(found.value["text"] if isinstance(found.value, dict) else found.value),
        found.tool_failed,
    )


def _sent_back(row: TurnRow, calls: Sequence[ToolCall], values: Values) -> list[_Outcome]:
    """A program runs its own tools, so their results are found in the request that goes on from this turn."""
    ids = [call["id"] for call in calls]
    for key in transcript.later_requests(values.tx, row, _LATER_REQUESTS):
        answers, head = {}, values.resolve(key)["thread"]
        while head and (link := values.resolve(head))["role"] != "assistant":
            answers[link.get("tool_call_id")], head = link["text"], link.get("before")
        if head and [call.get("id") for call in link.get("tool_calls", ())] == ids:
            return [_Outcome(values.resolve(answers.get(each))) for each in ids]
    return [_Outcome(None)] * len(ids)


def turn_of(row: TurnRow, values: Values, with_prompt: bool = False) -> Turn:
    outcomes = _tool_outcomes(row, values)
    read = {
        "at": moment(row.at),
        "text": values.resolve(row.text_key),
        "reasoning": values.resolve(row.reasoning_key),
        "usd": None if row.usd is None else from_picodollars(row.usd),
        "tool_calls": [call["function"] for call in values.resolve(row.tool_calls_key) or []],
        "tool_results": [each.text for each in outcomes],
        "tool_failures": [each.failed for each in outcomes],
        "prompt": _prompt(row, values) if with_prompt else None,
        "truncated": row.note == "truncated",
    }
    return Turn.model_validate(vars(row) | read)
