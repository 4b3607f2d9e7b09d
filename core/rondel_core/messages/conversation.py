"""Conversations, stored as a chain of entries so that each turn adds one and repeats none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple, NotRequired

from typing_extensions import TypedDict

from rondel_core.messages.refs import UnsavedValues
from rondel_core.text import excerpt

ToolCall = dict[str, Any]
"""A tool call in the Chat Completions format: `id`, and `function` with `name` and `arguments`."""


STEER_OPENING = "A note from the person running this: "


class Attachment(TypedDict):
    key: str
    """The key of the stored value that holds the file's bytes, in base64."""
    name: str
    media_type: str
    pixels: NotRequired[list[int]]
    pages: NotRequired[int]
    text_bytes: NotRequired[int]
    after_text: NotRequired[bool]
    """Whether the file is sent after the message's text.

    A file that differs between requests goes last, so that the requests share a prefix that can be cached.
    """
    run: NotRequired[str]
    """In a session, the earlier run that holds the bytes."""


class Opaque(TypedDict):
    """Data that a provider wants sent back with its reply, such as signed reasoning.

    It is never sent to a different provider.
    """

    origin: str
    parts: list[dict[str, Any]]
    tokens: int
    """An upper bound on the input tokens that the parts count for."""
    before: NotRequired[str]
    """A digest of the request that the reply answered.

    It is set if the provider accepts the parts only when the messages before them are unchanged.
    """


class Summary(TypedDict):
    """Which entries a summary replaces. Positions count from the start of the whole conversation."""

    at: int
    """The position at which the summary was meant to be stored.

    A summary found at any other position, as when two runs of a session overlap, is ignored.
    """
    end: int
    """The summary replaces the entries before this position."""
    kept: list[int]
    """The positions before `end` whose entries are still sent word for word."""
    limit: int
    """The context limit, in tokens, that the summary was made for."""
    refused_by: str | None
    """The model from whose refusal of a long request `limit` was learnt, or None if the limit was stated."""
    in_vain: int
    """How many summaries in a row have left the conversation too long."""


@dataclass(frozen=True)
class Entry:
    role: str
    text: str
    party: int | None = None
    name: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    attachments: Sequence[Attachment] = ()
    opaque: Opaque | None = None

    summary: Summary | None = None
    counted: Sequence[int] | None = None
    """With compaction: the size of the request that this entry answers, as bytes and as the provider's
    tokens.
    """

    @property
    def is_files_alone(self) -> bool:
        return bool(self.attachments) and not self.text

    @property
    def is_said(self) -> bool:
        """Whether the entry is a message to show to a reader, and not a summary or only attachments."""
        return not (self.is_files_alone or self.summary)


class Piece(NamedTuple):
    """One part of a message: text, or a file."""

    text: str = ""
    file: Attachment | None = None
    cached: bool = False
    """Whether the provider is asked to cache the request up to the end of this piece."""


class Message(NamedTuple):
    """A message to send to a model, in a form that is independent of any provider's protocol."""

    role: str
    pieces: Sequence[Piece]
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    opaque: Opaque | None = None

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces])

    @property
    def files(self) -> list[Attachment]:
        return [piece.file for piece in self.pieces if piece.file]

    def as_chat(self) -> dict[str, Any]:
        """The message in the Chat Completions format, without its files."""
        message: dict[str, Any] = {"role": self.role}
        if self.tool_calls:
            message["tool_calls"] = list(self.tool_calls)
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        message["content"] = self.text or (None if self.tool_calls else "")
        return message


def append_entry(values: UnsavedValues, head: str | None, entry: Entry) -> str:
    """Add an entry to the conversation whose key is `head`, and return the longer conversation's key."""
    link = {
        "before": head,
        **vars(entry),
        "text": values.add(entry.text),
        "tool_calls": entry.tool_calls or None,
        "attachments": entry.attachments or None,
    }
    return values.add({key: part for key, part in link.items() if part is not None})


def in_window(entries: Sequence[Entry], window: int | None, *, with_question: bool) -> Sequence[Entry]:
    """The first message and the latest `window` entries.

    `with_question` also keeps the user's messages that the current tool calls are answering, even if those
    messages have dropped out of the window.
    """
    if window is None or len(entries) <= window + 1:
        return entries
    opening = 2 if entries[0].is_files_alone else 1
    start = len(entries) - window
    while entries[start].role == "tool":  # A tool's answer means nothing without the call.
        start -= 1
    asked_to = len(entries)
    while with_question and (entries[asked_to - 1].role == "tool" or entries[asked_to - 1].tool_calls):
        asked_to -= 1
    asked_from = asked_to - 1
    while with_question and asked_from > 0 and entries[asked_from - 1].role == "user":
        asked_from -= 1
    kept = {*range(opening), *range(asked_from, asked_to), *range(start, len(entries))}
    return [entries[position] for position in sorted(kept)]


def messages_for(system: str, entries: Sequence[Entry], party: int | None) -> list[Message]:
    """The messages for one party: its own turns as `assistant`, and the others' as `user` under their names.

    Some endpoints require roles to alternate, starting and ending with `user`. So adjacent messages with the
    same role are joined.
    """
    messages = [Message("system", [Piece(system)])] if system else []
    for entry in _with_images_after_results(entries):
        if entry.party is None or entry.party == party:
            message = Message(entry.role, _pieces(entry), entry.tool_calls, entry.tool_call_id, entry.opaque)
        else:
            message = Message("user", [Piece(f"{entry.name}: {entry.text}")])
        last = messages[-1] if messages else None
        if last and last.role == message.role != "tool" and not (last.tool_calls or message.tool_calls):
            messages[-1] = Message(last.role, _joined(last.pieces, message.pieces))
        else:
            messages.append(message)
    # A party that speaks twice in a row needs a user message to answer.
    if messages[-1].role == "assistant":
        messages.append(Message("user", [Piece("Continue.")]))
    return messages


def _with_images_after_results(entries: Sequence[Entry]) -> Iterator[Entry]:
    """The entries, with the images from each round of tool results moved to a user message after the round.

    Chat Completions does not accept an image in a tool's result.
    """
    images: list[Attachment] = []
    for entry, following in zip_longest(entries, entries[1:]):
        if entry.role == "tool" and entry.attachments:
            images += entry.attachments
            entry = replace(entry, attachments=())
        yield entry
        if images and (following is None or following.role != "tool"):
            yield Entry("user", "These images are part of the tool results above.", attachments=images)
            images = []


def _pieces(entry: Entry) -> list[Piece]:
    if not entry.attachments:
        return [Piece(entry.text)]
    return [
        *(Piece(file=file) for file in entry.attachments if not file.get("after_text")),
        *([Piece(entry.text)] if entry.text else []),
        *(Piece(file=file) for file in entry.attachments if file.get("after_text")),
    ]


def _joined(first: Sequence[Piece], second: Sequence[Piece]) -> list[Piece]:
    if first[-1].file or second[0].file:
        return [*first, *second]
    return [*first[:-1], Piece(f"{first[-1].text}\n\n{second[0].text}"), *second[1:]]


def window_within(entries: Sequence[Entry], tokens: int | None) -> int | None:
    """How many of the latest entries fit in `tokens` together with the first entry, or None if all fit.

    A token is estimated as four characters.
    """
    if tokens is None:
        return None
    sizes = [len(entry.text) + len(str(entry.tool_calls or "")) for entry in entries]
    fitting = sum(size <= 4 * tokens - sizes[0] for size in accumulate(reversed(sizes[1:])))
    return None if fitting == len(entries) - 1 else max(fitting, 1)


def entry_from(message: object) -> Entry:
    """An entry from an OpenAI-style `{role, content}`. Raises `ValueError` unless the content is text."""
    fields = message if isinstance(message, Mapping) else {}
    role, content = fields.get("role"), fields.get("content", fields.get("text"))
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(part["text"] for part in content)
    if role not in ("system", "developer", "user", "assistant") or not isinstance(content, str):
        needs = "a `role` of system, user or assistant, and text as its `content`"
        raise ValueError(f"a message needs {needs}, but one is {excerpt(repr(message))}")
    return Entry("system" if role == "developer" else role, content)
