"""What a coding agent's events say, whichever program wrote them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from rondel_core.replies.parsing import json_or_none

Event = dict[str, Any]
_LONGEST_RESULT = 16_000
Trouble = Literal["usage_limit", "outage", "sign_in", "model", "other"]
_TROUBLES: dict[Trouble, str] = {
    "usage_limit": r"usage limit|hit your \w* ?limit|limit reached|rate.?limit|quota|credit balance|billing|\b(?:402|429)\b",
    "sign_in": r"authenticat|unauthorized|not logged in|log ?in|api key|\b(?:401|403)\b",
    "outage": r"overloaded|server_error|high demand|connect|timed out|\b5\d\d\b",
    "model": r"model.*(?:not exist|not found|not supported)|issue with the selected model|model_not_found",
}


@dataclass
class AgentTurn:
    text: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Report:
    has_ended: bool = False
    """Whether the event that ends a run was seen. Without it, the agent has not succeeded."""
    message: str = ""
    error: str | None = None
    resets_at: float | None = None
    """When a usage limit ends, if the agent said."""
    model: str | None = None
    turns: list[AgentTurn] = field(default_factory=list)
    usd: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def trouble(self) -> Trouble:
        """The kind of `error`. That text is the program's own report of a failure, and never the model's words."""
        return next(
            (kind for kind, signs in _TROUBLES.items() if re.search(signs, self.error or "", re.I)), "other"
        )


def events_in(output: bytes) -> Iterator[Event]:
    for line in output.split(b"\n"):
        if isinstance(event := json_or_none(line.decode(errors="replace")), dict) and "type" in event:
            yield event


def tool_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(text: str, *, failed: bool) -> dict[str, Any]:
    """What is added to a `tool_call` once the agent has reported how it went."""
    cut = "[Only the end is kept.]\n" if len(text) > _LONGEST_RESULT else ""
    return {"result": cut + text[-_LONGEST_RESULT:], "failed": failed}
