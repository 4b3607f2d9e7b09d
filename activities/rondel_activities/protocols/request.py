"""A request to a model, in no protocol in particular."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from rondel_activities.failures import Fault, for_model_of_item
from rondel_core.config.providers import ModelRoute
from rondel_core.flow.parts import ModelOptions
from rondel_core.languages.schemas import Schema
from rondel_core.messages.conversation import Message
from rondel_core.messages.refs import NewValues


@dataclass(frozen=True)
class Question:
    """What a step wants of the model, and how the reply is read."""

    label: str
    system: str
    prompt: str | None = None
    """None in a `talk`, where the conversation is the prompt."""
    reads_as: Literal["text", "json", "verdict", "yes_no"] = "text"
    schema: Schema | None = None
    parse: Callable[[Any], Any] | None = None
    speaker: str | None = None
    timeout: float | None = None
    retries: int | None = None


@dataclass(frozen=True)
class ModelRequest:
    question: Question
    route: ModelRoute
    options: ModelOptions
    messages: list[Message]
    thread: str
    """The conversation so far, ending with what this turn answers."""
    thread_variable: str | None
    asked: str
    """The key of the prompt or the topic."""
    key: str
    """The stored recipe of this request: equal keys mean equal requests."""
    values: NewValues
    tools: list[dict[str, Any]]
    may_call_tools: bool
    models: int
    """How many models take turns at it, with the fallbacks."""
    model_of_item: bool

    @property
    def max_tokens(self) -> int | None:
        """If it is set in several ways, the largest: an endpoint may read any of them."""
        params = self.options.params
        stated = (params.get("max_completion_tokens"), params.get("max_tokens") or self.options.max_tokens)
        limits = [limit for limit in stated if limit is not None]
        return max(limits) if limits and all(type(limit) is int and limit > 0 for limit in limits) else None

    def blaming(self, fault: Fault) -> Fault:
        return for_model_of_item(fault) if self.model_of_item else fault
