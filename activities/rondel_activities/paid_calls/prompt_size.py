"""The most input tokens that a request can be billed for. No tokenizer makes more than one token of a byte."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rondel_activities.paid_calls.request_fields import hidden_tool_tokens
from rondel_activities.protocols.origins import RollingDigest, origin_of
from rondel_core.config.model_traits import Traits
from rondel_core.config.providers import ModelRoute
from rondel_core.languages.schemas import Schema
from rondel_core.messages.conversation import Attachment, Message
from rondel_store import Transaction
from rondel_store.billing import ledger

_AROUND_A_MESSAGE = 16
_AROUND_A_REQUEST = 64
"""Tokens allowed for the preamble that a chat template adds to each request."""
_TOOL_PREAMBLE = 1024
"""Tokens allowed for the instructions that a provider adds to a request with tools."""


_SCANNED_PAGE = 2000
"""Tokens allowed for the text that a provider may recognise in the image of a PDF's page."""
_PAGE_PIXELS = (1700, 2200)


class PromptSize:
    def __init__(
        self,
        messages: Sequence[Message],
        route: ModelRoute,
        params: Mapping[str, Any],
        *,
        tools: Sequence[Any] = (),
        schema: Schema | None = None,
        reading: Sequence[object] = (),
    ) -> None:
        """`reading` are settings that are not sent as text, but change how the provider counts the messages."""
        self._messages, self._traits = messages, route.traits
        self._rest = f"{schema or ''}{tools or ''}{params or ''}"
        self._reader = (origin_of(route), *reading)
        has_tools = tools or "tools" in params or any(each.tool_calls for each in messages)
        has_preamble = has_tools or (schema and route.protocol == "messages")
        self._overhead = _AROUND_A_REQUEST + (_TOOL_PREAMBLE if has_preamble else 0)
        self._overhead += hidden_tool_tokens(params.get("tools"))

    def by_bytes(self) -> int:
        return self._overhead + _bytes_of(self._rest) + self._size_of(self._messages)

    def by_last_count(self, counted: int) -> int:
        """A tighter bound: the `counted` tokens of the previous request, plus a token for each byte added
        since.
        """
        return counted + self._size_of(self._messages[last_reply_at(self._messages) :])

    def last_count(self, tx: Transaction) -> tuple[int | None, str]:
        """Give the provider's token count for the conversation's previous request, and this request's digest.

        The count is None if the ledger lacks it. The next request will look up this request's count by the
        digest.
        """
        sent_before = last_reply_at(self._messages)
        digest, counted = RollingDigest(self._reader, self._rest), None
        for position, message in enumerate(self._messages):
            if position and position == sent_before:
                counted = ledger.tokens_of_prompt(tx, str(digest))
            digest.add(message)
        return counted, str(digest)

    def _size_of(self, messages: Sequence[Message]) -> int:
        size = _AROUND_A_MESSAGE * len(messages)
        for message in messages:
            for text, file, _ in message.pieces:
                size += most_tokens_of(file, self._traits) if file else _bytes_of(text)
            if message.tool_calls or message.tool_call_id:
                size += _bytes_of(f"{message.tool_calls or ''}{message.tool_call_id or ''}")
            size += message.opaque["tokens"] if message.opaque else 0
        return size


def last_reply_at(messages: Sequence[Message]) -> int:
    """The position of the last reply, or 0 if there is none. The messages before it made up the previous
    request.
    """
    return max((n for n, each in enumerate(messages) if each.role == "assistant"), default=0)


def most_tokens_of(file: Attachment, traits: Traits) -> int:
    """The most tokens that an attached file can be billed for.

    A file is billed by its pixels or pages, not by its bytes. A PDF's page is sent both as text and as an
    image.
    """
    around = _AROUND_A_REQUEST + _bytes_of(file["name"])
    if "pages" not in file:
        return around + _image_tokens(file["pixels"], traits)
    return around + file["text_bytes"] + file["pages"] * (_image_tokens(_PAGE_PIXELS, traits) + _SCANNED_PAGE)


def _image_tokens(pixels: Sequence[int], traits: Traits) -> int:
    """The most tokens that an image can cost, by its model maker's formula at the highest detail."""

    def patches(side: int) -> int:
        return math.ceil(pixels[0] / side) * math.ceil(pixels[1] / side)

    if traits.claude:
        return min(math.ceil(patches(28) * 1.1), 4784)
    if "gpt-4o-mini" in traits.name:
        return 2833 + 5667 * min(patches(512), 8)
    if traits.gpt and traits.gpt >= (5, 6):
        return min(math.ceil(patches(32) * 1.2), 36_000)
    if traits.gpt:
        return min(max(math.ceil(patches(32) * 2.46), 85 + 170 * min(patches(512), 8)), 36_000)
    # Open models cut an image as finely as this, or scale any image up to a fixed grid.
    return min(max(patches(16), 6500), 36_000)


def _bytes_of(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))
