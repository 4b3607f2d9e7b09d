"""What a scripted model is asked, and what it can answer."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rondel_core.messages.as_chat import as_chat


@dataclass(kw_only=True)
class Request:
    """One request that the server received."""

    number: int
    """The request's number, counted from 1 in order of arrival."""
    body: dict[str, Any]
    headers: dict[str, str]
    at: float = field(default_factory=time.monotonic)
    closed: threading.Event = field(default_factory=threading.Event)
    """Set if the client hung up before the answer was complete."""
    usage: Mapping[str, Any] | None = None
    """The token usage that the server reported for this request, with Chat Completions' field names."""
    protocol: str = "chat"
    """`chat`, `responses` or `messages`."""

    @property
    def model(self) -> str:
        return str(self.body.get("model"))

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The messages in Chat Completions' format, whatever the protocol, with only text as `content`."""
        return as_chat(self.protocol, self.body)

    @property
    def prompt(self) -> str:
        """The text of the last message."""
        return "".join(str(last.get("content") or "") for last in self.messages[-1:])

    @property
    def system(self) -> str:
        return "".join(message["content"] for message in self.messages if message["role"] == "system")


@dataclass(frozen=True)
class Reply:
    """A scripted answer that sets more than its text, such as tool calls, usage, a delay or an error."""

    text: str = ""
    finish_reason: str = "stop"
    usage: Mapping[str, Any] | Literal["counted"] | None = "counted"
    """The token usage to report. By default, four characters count as one token. None reports no usage."""
    delta: Mapping[str, Any] = field(default_factory=dict)
    """More fields for the message, such as `refusal` or `reasoning_content`. Each protocol gets them in its own form."""
    tool_calls: Sequence[tuple[str, Any]] = ()
    """Pairs of a tool's name and its arguments."""
    delay: float = 0
    """Seconds over which the text is streamed."""
    hold: threading.Event | None = None
    """The stream stops half-way until this is set."""
    breaks: Literal["before", "midway", "quietly"] | None = None
    """Drop the connection before or during the answer, or end the stream cleanly with no finish reason."""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    body: str | Mapping[str, Any] | None = None
    """A response body to send unchanged, in place of a completion."""
    chunks: int | None = None
    """How many chunks the text is streamed in. Real providers send one for each token. By default there are few."""

    @classmethod
    def error(
        cls,
        status: int,
        message: str = "scripted error",
        *,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> Reply:
        headers = {} if retry_after is None else {"retry-after": f"{retry_after:g}"}
        return cls(status=status, headers=headers, body={"error": {"message": message, "code": code}})


Answer = str | Reply | Mapping[str, Any] | list[Any] | Callable[[Request], Any]
"""Text, a `Reply`, data to send as JSON text, or a function of the request that returns one of those."""
