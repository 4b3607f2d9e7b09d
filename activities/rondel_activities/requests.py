"""Building a turn's request from the stored flow and values."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rondel_activities.services import StoredRun
from rondel_core import limits
from rondel_core.conversation import Entry, Message, append_entry, messages_for
from rondel_core.errors import StepError
from rondel_core.flow import ModelOptions, PromptStep, TalkStep
from rondel_core.messages import Task
from rondel_core.providers import Route, route_for
from rondel_core.refs import NewValues
from rondel_core.schemas import Schema, full_schema
from rondel_core.settings import Settings
from rondel_core.templates import render
from rondel_store.values import Values


@dataclass(frozen=True)
class Request:
    step: PromptStep | TalkStep
    route: Route
    options: ModelOptions
    messages: list[Message]
    thread: str
    """The conversation so far, ending with what this turn answers."""
    key: str
    """The stored recipe of this request: equal keys mean equal requests."""
    values: NewValues
    speaker: str | None
    wants_json: bool
    schema: Schema | None

    @property
    def max_tokens(self) -> int | None:
        params = self.options.params
        limit = params.get("max_completion_tokens") or params.get("max_tokens") or self.options.max_tokens
        return limit if isinstance(limit, int) else None


def build_request(task: Task, run: StoredRun, stored: Values, settings: Settings) -> Request:
    step, options, new = run.step(task.node), run.speaker(task.node, task.party), NewValues()
    assert isinstance(step, PromptStep | TalkStep)
    names = run.variables(stored, task.names)
    thread, entries = task.thread, stored.conversation(task.thread)
    speaker, schema, wants_json = None, None, False
    if isinstance(step, TalkStep):
        party = step.talk.parties[task.party or 0]
        speaker = party.name
        system = _joined(render(step.talk.instructions or "", names), render(party.instructions or "", names))
    else:
        schema = None if step.schema_ is None else _schema(json.dumps(step.schema_))
        wants_json = step.json_ or schema is not None
        # Some endpoints ignore `response_format` without a word, so the prompt says it too.
        system = _joined(render(step.system or "", names), _json_instruction(schema) if wants_json else "")
        if thread is None:
            asked = Entry("user", _checked_prompt(render(step.prompt, names)))
            thread, entries = append_entry(new, None, asked), (asked,)
    assert thread is not None
    submission = run.submission
    model = submission.model or render(options.model or "", names).strip()
    route = route_for(model or submission.default_model or settings.default_model, settings)
    route.require_usable()
    recipe = {
        "model": route.name,
        "system": new.add(system),
        "thread": thread,
        "party": task.party,
        **options.model_dump(exclude={"model"}, exclude_defaults=True),
    }
    messages = messages_for(system, entries, task.party)
    return Request(step, route, options, messages, thread, new.add(recipe), new, speaker, wants_json, schema)


def _joined(*parts: str) -> str:
    return "\n\n".join(part.rstrip("\n") for part in parts if part.strip())


def _checked_prompt(prompt: str) -> str:
    if not prompt.strip():
        raise StepError(
            "The prompt rendered as nothing. Check that its variables have values.", code="EMPTY_PROMPT"
        )
    if len(prompt) > limits.VALUE_BYTES:
        raise StepError(
            f"The prompt is over the limit of {limits.VALUE_BYTES // limits.MEGABYTE} MB.",
            code="LIMIT_EXCEEDED",
        )
    return prompt


def _json_instruction(schema: Schema | None) -> str:
    if schema is None:
        return "Reply with JSON and nothing else."
    return f"Reply with JSON and nothing else. It must fit this JSON Schema: {json.dumps(schema, ensure_ascii=False)}"


@lru_cache(maxsize=512)
def _schema(written: str) -> dict[str, Any]:
    return full_schema(json.loads(written))
