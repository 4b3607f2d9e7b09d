"""When a conversation must be summarised, and which part of it.

Sizes are measured in bytes, and converted to tokens at the rate that the provider counted for the last
request. The decision uses only stored data, so it comes out the same after a crash.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rondel_core.compaction.view import (
    LONGEST_RESULT,
    in_view,
    latest_summary,
    positions_in_view,
    with_previews,
)
from rondel_core.messages.conversation import STEER_OPENING, Entry, Summary

MOST_IN_VAIN = 2
# Fractions of the context limit. A conversation is summarised above `_FULL`, and should then be under `_AIM`.
# Within that, the latest messages may take up to `_LATEST_MESSAGES`, and `_SUMMARY` is left for the summary.
_FULL = 0.8
_LATEST_MESSAGES = 0.2
_AIM = 0.5
_SUMMARY = 0.1

_USUAL_BYTES_A_TOKEN = 3.5
_AROUND_AN_ENTRY = 16
_A_PICTURE = 6000


def size_of(entry: Entry) -> int:
    pictures = sum(file.get("pages", 1) for file in entry.attachments)
    written = f"{entry.name or ''}{entry.text}{entry.tool_calls or ''}".encode(errors="replace")
    reasoning = 4 * entry.opaque["tokens"] if entry.opaque else 0
    return _AROUND_AN_ENTRY + len(written) + reasoning + pictures * _A_PICTURE


@dataclass(frozen=True)
class Fit:
    """A conversation measured against the context limit of the model that it is sent to."""

    entries: Sequence[Entry]
    overhead: int
    """The bytes of the instructions and the tools."""
    model: str
    stated_limit: int | None
    """The context limit in tokens that the flow sets, or else the model's limit from the price list."""
    reply_tokens: int = 0
    task: str | None = None
    """The run's input, which is always sent word for word.

    It is found by its text, because in a session it need not be the first message or the latest.
    """
    refused_at: int | None = None
    """The context limit inferred from the provider's refusal of this request as too long, if it refused."""

    @cached_property
    def summary(self) -> Summary | None:
        latest = latest_summary(self.entries)
        return latest.summary if latest else None

    @property
    def learnt_limit(self) -> int | None:
        is_ours = self.summary and self.summary["refused_by"] == self.model
        return self.refused_at or (self.summary["limit"] if self.summary and is_ours else None)

    @property
    def limit(self) -> int | None:
        return min(filter(None, (self.stated_limit, self.learnt_limit)), default=None)

    @property
    def longest_result(self) -> int:
        """The most characters of tool results to show for one round of calls.

        This is the token limit taken as a number of characters, so about a quarter of the context.
        """
        return min(self.limit or LONGEST_RESULT, LONGEST_RESULT)

    @cached_property
    def shown(self) -> Sequence[Entry]:
        return with_previews(self.entries, self.longest_result)

    @cached_property
    def size(self) -> int:
        return self.overhead + sum(map(size_of, in_view(self.shown)))

    @cached_property
    def last_count(self) -> Sequence[int] | None:
        return next((entry.counted for entry in reversed(self.entries) if entry.counted), None)

    @property
    def tokens(self) -> int:
        size, tokens = self.last_count or (0, 0)
        if self.size < size:
            return round(tokens * self.size / size)
        new_rate = min(size / tokens, _USUAL_BYTES_A_TOKEN) if tokens else _USUAL_BYTES_A_TOKEN
        return round(tokens + (self.size - size) / max(new_rate, 2))

    @property
    def bytes_a_token(self) -> float:
        return self.size / max(self.tokens, 1)

    @property
    def is_full(self) -> bool:
        limit = self.limit
        return limit is not None and self.tokens > max(
            limit * _AIM, min(limit * _FULL, limit - self.reply_tokens)
        )

    @property
    def in_vain(self) -> int:
        """How many summaries in a row have left the conversation too long.

        If the provider refused the request right after a summary, that summary counts, even if the estimate
        said that the conversation would fit.
        """
        if self.summary is None or self.summary["limit"] < (self.limit or 0):
            return 0
        was_refused = self.refused_at is not None and self.entries[-1].summary is not None
        return self.summary["in_vain"] + (was_refused and self.summary["in_vain"] < MOST_IN_VAIN)

    def after_refusal(self, stated: int | None) -> Fit:
        """This fit with a lower limit, after the provider refused the request as too long.

        `stated` is the limit that the provider named, if it named one.
        """
        accepted = self.last_count[1] if self.last_count and not self.entries[-1].summary else 0
        guess = accepted if accepted > self.tokens / 2 else self.tokens * 2 // 3
        # If the stated limit is far above the estimated size, the estimate must be too low. Later checks
        # compare the estimate with the limit, so the limit is capped a little above the estimate.
        limit = min(stated, self.tokens * 5 // 4) if stated else guess
        return replace(self, refused_at=max(1, min(limit, self.learnt_limit or limit)))

    def next_summary(self) -> Summary:
        """Choose the entries that the next summary replaces.

        As many of the latest messages are kept as leave the conversation well below the limit.
        """
        limit, (before, after) = self.limit or 0, positions_in_view(self.entries)
        pinned = self._word_for_word([*before, *after])
        fixed = self.overhead + sum(size_of(self.shown[position]) for position in pinned)
        room = min(
            _LATEST_MESSAGES * limit * self.bytes_a_token,
            (_AIM - _SUMMARY) * limit * self.bytes_a_token - fixed,
        )
        end = max(
            (position for position in after if self.entries[position].role == "assistant"), default=after[0]
        )
        for position in reversed(after):
            room -= size_of(self.shown[position])
            if position < end and room >= 0 and self.entries[position].role != "tool":
                end = position
        return Summary(
            at=len(self.entries),
            end=end,
            kept=[position for position in pinned if position < end],
            limit=limit,
            refused_by=self.model if limit == self.learnt_limit else None,
            in_vain=self.in_vain,
        )

    def replaced_by(self, summary: Summary) -> list[Entry]:
        """The entries that are currently sent to the model, and that this summary would replace."""
        before, after = positions_in_view(self.entries)
        gone = (each for each in (*before, *after) if each < summary["end"] and each not in summary["kept"])
        return [self.shown[position] for position in gone]

    def entry_for(self, summary: Summary, text: str) -> Entry:
        """The entry to store for a summary, with `in_vain` updated by whether the conversation then fits."""
        then = replace(self, entries=[*self.entries, Entry("user", text, summary=summary)], refused_at=None)
        was_refused_again = bool(self.entries[-1].summary)
        in_vain = summary["in_vain"] + 1 if then.is_full else summary["in_vain"] if was_refused_again else 0
        return Entry("user", text, summary=summary | {"in_vain": in_vain})

    def _word_for_word(self, positions: list[int]) -> list[int]:
        """The positions, among those given, of the entries that are never summarised.

        They are the first and the latest user message and the run's input, with their files, and all system
        messages and steering notes.
        """
        said = [position for position in positions if self.entries[position].role in ("user", "system")]
        asked = [position for position in said if not self.entries[position].text.startswith(STEER_OPENING)]
        texts = [
            position
            for position in asked
            if self.entries[position].role == "user" and self.entries[position].text
        ]
        tasks = [position for position in texts if self.entries[position].text == self.task]
        ends = {*texts[:1], *texts[-1:], *tasks[-1:]}
        files = {position - 1 for position in ends if position and self.entries[position - 1].is_files_alone}
        others = {each for each in said if each not in asked or self.entries[each].role == "system"}
        return sorted((ends | files | others) & set(positions))
