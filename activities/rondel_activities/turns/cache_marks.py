"""Marking how far a provider should cache a request. A write costs more, so each mark needs a later reader."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rondel_core.messages.conversation import Message, Piece

_LEAST_SHARED = 1024
"""The shortest start of a prompt, in characters, that gets a cache mark. No provider caches less."""
_LONGEST_LINE_GIVEN_UP = 200


@dataclass(frozen=True)
class SharedStart:
    """How much of a request is the same in others, in characters."""

    system: int
    prompt: int | None = None
    """None unless the whole system prompt is shared, with the files that come before the prompt."""


@dataclass(frozen=True)
class Sharing:
    starts: Sequence[SharedStart] = ()
    follows: bool = False
    """Whether this request repeats all of an earlier request's messages, which the provider has cached, and adds more."""
    is_followed: bool = False
    """Whether a later request is likely to begin with the whole of this request."""


def with_marks(
    messages: Sequence[Message], sharing: Sharing, tool_size: int
) -> tuple[list[Message], str | None]:
    """Give the messages with cache marks added, and the text of the first shared start that got a mark."""
    marked, shared = list(messages), None
    for start in sharing.starts:
        if (place := _place_of(start, messages)) is None:
            continue
        position, length = place
        before = "".join(message.text for message in messages[:position]) + messages[position].text[:length]
        files = [piece.file["key"] for piece in messages[position].pieces[:1] if piece.file]
        if files or tool_size + len(before) >= _LEAST_SHARED:
            marked[position] = _marked_at(marked[position], length)
            shared = shared or f"{files}{before}"
    last_reply = max((n for n, message in enumerate(marked) if message.role == "assistant"), default=0)
    for position, wanted in ((last_reply - 1, sharing.follows), (len(marked) - 1, sharing.is_followed)):
        if wanted and position >= 0:
            *first, last = marked[position].pieces
            marked[position] = marked[position]._replace(pieces=[*first, last._replace(cached=True)])
    return marked, shared


def _place_of(start: SharedStart, messages: Sequence[Message]) -> tuple[int, int] | None:
    """Where a shared start ends: the position of a message, and an offset into that message's text."""
    has_system = messages[0].role == "system"
    if start.prompt is not None:
        prompt = messages[has_system]
        if (length := _clean_cut(prompt.text, start.prompt)) or prompt.pieces[0].file:
            return has_system, length
    length = _clean_cut(messages[0].text, start.system) if has_system else 0
    return (0, length) if length else None


def _clean_cut(text: str, length: int) -> int:
    """Move a cut in `text` back to the end of a line or a word.

    Neither side of the cut may be only whitespace, since a provider would refuse such a part.
    """
    if not text[length:].strip():
        return len(text)
    line, word = (text.rfind(space, 0, length) + 1 for space in "\n ")
    cut = line if line and length - line <= _LONGEST_LINE_GIVEN_UP else word or length
    return cut if text[:cut].strip() else 0


def _marked_at(message: Message, length: int) -> Message:
    pieces, seen = list(message.pieces), 0
    for position, piece in enumerate(pieces):
        if piece.text and length == 0:
            pieces[position - 1] = pieces[position - 1]._replace(cached=True)
            break
        if piece.text and seen + len(piece.text) >= length:
            start, rest = piece.text[: length - seen], piece.text[length - seen :]
            if not rest.strip():
                pieces[position] = piece._replace(cached=True)
            elif start.strip():
                pieces[position : position + 1] = [Piece(start, cached=True), piece._replace(text=rest)]
            break
        seen += len(piece.text)
    return message._replace(pieces=pieces)
