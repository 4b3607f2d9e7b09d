"""What a model is sent of a conversation: a summary for its older part, and only the start of a huge tool result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from rondel_core.messages.conversation import Entry

READ_RESULT = "read_result"
"""The tool that a model is given once it has been shown only part of a result."""
LONGEST_RESULT = 300_000
"""The most characters of tool results that a model is shown for one round of calls.

With compaction the limit is lower, if the model's context is small.
"""
_LONGEST_PREVIEW = 8_000
_SHORTEST_PREVIEW = 200
_SUMMARY_OPENING = "Older messages were removed to save room. This is a summary of them:\n\n"


def latest_summary(entries: Sequence[Entry]) -> Entry | None:
    for position in range(len(entries) - 1, -1, -1):
        if (summary := entries[position].summary) and summary["at"] == position:
            return entries[position]
    return None


def positions_in_view(entries: Sequence[Entry]) -> tuple[list[int], list[int]]:
    """The positions of the entries that a model is sent: those before the summary, and those after it."""
    latest = latest_summary(entries)
    kept, end = (latest.summary["kept"], latest.summary["end"]) if latest and latest.summary else ([], 0)
    return kept, [position for position in range(end, len(entries)) if not entries[position].summary]


def in_view(entries: Sequence[Entry]) -> list[Entry]:
    latest, (before, after) = latest_summary(entries), positions_in_view(entries)
    summary = [Entry("user", _SUMMARY_OPENING + latest.text)] if latest and latest.text else []
    return [*(entries[each] for each in before), *summary, *(entries[each] for each in after)]


def with_previews(entries: Sequence[Entry], longest: int | None) -> Sequence[Entry]:
    """The entries, with long tool results cut to a preview wherever one round's results exceed `longest`.

    Returns the same `entries` object if nothing is cut.
    """
    if longest is None:
        return entries
    previews: dict[int, Entry] = {}
    results = [position for position, entry in enumerate(entries) if entry.role == "tool"]
    # Group the results by round. A round's results are adjacent entries, so within a round the difference
    # between a result's position and its number is constant.
    for _, same_round in groupby(enumerate(results, 1), lambda result: result[1] - result[0]):
        numbered = list(same_round)
        if sum(len(entries[position].text) for _, position in numbered) > longest:
            share = max(longest // len(numbered), 2 * _SHORTEST_PREVIEW)
            for number, position in numbered:
                if len(entries[position].text) > share:
                    previews[position] = _preview(
                        entries[position], number, min(share // 2, _LONGEST_PREVIEW)
                    )
    return [previews.get(position, entry) for position, entry in enumerate(entries)] if previews else entries


def _preview(entry: Entry, number: int, length: int) -> Entry:
    note = (
        f"[These are the first {length} of {len(entry.text)} characters. To read on, call {READ_RESULT} with "
        f"result={number}, start={length}, length={length}. Its `find` jumps to a piece of text.]"
    )
    return replace(entry, text=f"{entry.text[:length]}\n{note}")
