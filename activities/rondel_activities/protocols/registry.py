"""The three protocols, side by side."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Literal

from rondel_activities.protocols import chat, messages, responses
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.request import ModelRequest
from rondel_core.config.settings import ProtocolName


@dataclass(frozen=True)
class Protocol:
    sdk: Literal["openai", "anthropic"]
    path: str
    build_body: Callable[[ModelRequest, Set[str], int | None], Body]
    """Builds the body from the request, the endpoint's quirks and any limit that Rondel puts on the reply."""
    completion: type[Completion]
    default_limit: int | None = None
    headers_for: Callable[[Body], dict[str, str]] = lambda body: {}


PROTOCOLS: dict[ProtocolName, Protocol] = {
    "chat": Protocol("openai", "/chat/completions", chat.build_body, chat.ChatCompletion),
    "responses": Protocol("openai", "/responses", responses.build_body, responses.Response),
    "messages": Protocol(
        "anthropic",
        "/v1/messages",
        messages.build_body,
        messages.MessageReply,
        messages.DEFAULT_LIMIT,
        messages.headers_for,
    ),
}
