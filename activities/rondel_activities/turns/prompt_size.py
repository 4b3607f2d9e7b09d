"""The most input tokens that a request can be billed for. No tokenizer makes more than one of a byte."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from rondel_activities.protocols.request import ModelRequest
from rondel_core.messages.conversation import Message
from rondel_store import Transaction
from rondel_store.billing import ledger

_AROUND_A_MESSAGE = 16
_AROUND_A_REQUEST = 64
"""A chat template's own preamble."""
_TOOL_PREAMBLE = 1024
"""Providers add instructions of their own to a request that has tools."""


class PromptSize:
    def __init__(self, request: ModelRequest) -> None:
        self._messages = request.messages
        self._rest = f"{request.question.schema or ''}{request.tools or ''}{request.options.params or ''}"
        self._reader = f"{request.route.base_url} {request.route.model} {request.may_call_tools}"
        has_tools = request.tools or "tools" in request.options.params
        self._overhead = _AROUND_A_REQUEST + (_TOOL_PREAMBLE if has_tools else 0)

    def by_bytes(self) -> int:
        return self._overhead + _bytes_of(self._rest) + _size_of(self._messages)

    def by_last_count(self, tx: Transaction) -> tuple[int, str]:
        """The bound, and the digest under which the provider's count of this prompt will be found.

        A conversation's last request is all that comes before its last reply. Where the provider has
        counted that, only what is new since is taken by the byte.
        """
        roles = [message["role"] for message in self._messages]
        sent_before = max((n for n, role in enumerate(roles) if role == "assistant"), default=0)
        digest = hashlib.blake2b(ascii([self._reader, self._rest]).encode(), digest_size=16)
        counted = None
        for position, message in enumerate(self._messages):
            if position and position == sent_before:
                counted = ledger.tokens_of_prompt(tx, digest.hexdigest())
            digest.update(ascii(message).encode())
        most = self.by_bytes() if counted is None else counted + _size_of(self._messages[sent_before:])
        return most, digest.hexdigest()


def _size_of(messages: Sequence[Message]) -> int:
    texts = (
        f"{each['content'] or ''}{each.get('tool_calls', '')}{each.get('tool_call_id', '')}"
        for each in messages
    )
    return sum(_bytes_of(text) + _AROUND_A_MESSAGE for text in texts)


def _bytes_of(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))
