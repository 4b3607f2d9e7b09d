"""Building a `Turn` from a row of the transcript, by loading the texts that the row refers to."""

from __future__ import annotations

from typing import Any

from rondel_client.models import Turn, moment
from rondel_core.compaction.view import in_view, with_previews
from rondel_core.messages.conversation import in_window, messages_for
from rondel_core.messages.results import FunctionResult
from rondel_core.units import from_picodollars
from rondel_store.runs import results
from rondel_store.runs.transcript import TurnRow
from rondel_store.runs.values import Values


def _prompt(row: TurnRow, values: Values) -> list[dict[str, Any]] | None:
    if (recipe := values.resolve(row.request_key)) is None:
        return None
    view = in_view(with_previews(values.conversation(recipe["thread"]), recipe.get("longest_result")))
    entries = in_window(view, recipe.get("window"), with_question="with_question" in recipe)
    return [
        message.as_chat() | ({"attached": [file["name"] for file in message.files]} if message.files else {})
        for message in messages_for(values.resolve(recipe["system"]), entries, recipe["party"])
    ]


def tool_results_of(row: TurnRow, values: Values) -> list[str | None]:
    texts = []
    for position in range(len(values.resolve(row.tool_calls_key) or ())):
        address = row.address.path.with_part(f"{row.address.part}.tool{position}".lstrip("."))
        found = results.get(values.tx, row.run_id, address, FunctionResult)
        given = found.value if isinstance(found, FunctionResult) else None
        texts.append(values.resolve(given["text"] if isinstance(given, dict) else given))
    return texts


def turn_of(row: TurnRow, values: Values, with_prompt: bool = False) -> Turn:
    read = {
        "at": moment(row.at),
        "text": values.resolve(row.text_key),
        "reasoning": values.resolve(row.reasoning_key),
        "usd": None if row.usd is None else from_picodollars(row.usd),
        "tool_calls": [call["function"] for call in values.resolve(row.tool_calls_key) or []],
        "tool_results": tool_results_of(row, values),
        "prompt": _prompt(row, values) if with_prompt else None,
        "truncated": row.note == "truncated",
    }
    return Turn.model_validate(vars(row) | read)
