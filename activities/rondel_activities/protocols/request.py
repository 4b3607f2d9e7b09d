"""A request to a model, in no protocol in particular."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rondel_core.compaction.fitting import Fit
from rondel_core.config.providers import ModelRoute
from rondel_core.flow.parts import ModelOptions
from rondel_core.languages.schemas import Schema
from rondel_core.messages.conversation import Attachment, Message
from rondel_core.messages.refs import NewValues


@dataclass(frozen=True)
class Question:
    """What a step wants of the model, and how the reply is read."""

    label: str
    system: str
    prompt: str | None = None
    """None in a `talk`, where the conversation is the prompt."""
    reads_as: Literal["text", "json", "verdict", "yes_no", "summary"] = "text"
    schema: Schema | None = None
    parse: Callable[[Any], Any] | None = None
    speaker: str | None = None
    timeout: float | None = None
    retries: int | None = None
    templates: tuple[str, str | None] = ("", None)
    """The templates of `system` and `prompt`. They show how much of the text other requests will share."""
    files: Sequence[Attachment] = ()
    """For a judge: the attachments of the step that it judges."""
    is_a_step: bool = False
    """For a judge: its verdict is a step's value, so one that cannot be read is a failure, and not a no."""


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
    """The key of the prompt, with its attachments if it has any, or of the topic."""
    key: str
    """The stored recipe of this request: equal keys mean equal requests."""
    values: NewValues
    tools: list[dict[str, Any]]
    may_call_tools: bool
    models: int
    """How many models the attempts rotate through: the step's model and its fallbacks."""
    model_of_item: bool
    files: Mapping[str, str]
    """Each attachment in base64, by its key."""
    shared_start: str | None = None
    """A digest of the start of the prompt that is marked for caching, because other requests share it."""
    room: int | None = None
    """A lower token limit for the reply, set after Rondel's earlier limit did not fit the model's context."""

    fit: Fit | None = None
    """With compaction: how the conversation fits the model's context."""
    has_history: bool = False
    """Whether the conversation holds earlier replies, which compaction could summarise."""
    piece_end: int | None = None
    """For a summary: where this piece ends in the text of the older messages. None for the last piece."""
    least_summary_bytes: int = 0
    """For a summary: the fewest bytes that the reply must have to be accepted."""

    @property
    def effort(self) -> str | None:
        wanted = self.options.reasoning
        return wanted and self.route.traits.nearest_effort(wanted)

    def data_url(self, file: Attachment) -> str:
        return f"data:{file['media_type']};base64,{self.files[file['key']]}"

    @property
    def max_tokens(self) -> int | None:
        return stated_limit(self.options.params, self.options.max_tokens)


def stated_limit(params: Mapping[str, Any], max_tokens: int | None = None) -> int | None:
    """The user's limit on a reply. If it is set under several names, the largest, since an endpoint may read any."""
    stated = (
        params.get("max_completion_tokens"),
        params.get("max_output_tokens"),
        params.get("max_tokens") or max_tokens,
    )
    limits = [limit for limit in stated if limit is not None]
    are_counts = all(type(limit) in (int, float) and limit >= 1 and limit % 1 == 0 for limit in limits)
    return int(max(limits)) if limits and are_counts else None
