"""The JSON sent to a provider, and adapting it to what an endpoint refuses."""

from __future__ import annotations

import re
from collections.abc import Set
from typing import Any

from rondel_activities.protocols.request import ModelRequest
from rondel_core.languages.schemas import strict_form

_REFUSAL = re.compile(
    r"unsupported|not support|n't support|unknown|unrecognized|unexpected|not allowed|not permitted|"
    r"unavailable|not available|deprecated|extra|only the default|invalid schema|input should be|must be one of",
    re.IGNORECASE,
)
_LIMIT_NAMES = ("max_completion_tokens", "max_tokens")


def build_body(request: ModelRequest, quirks: Set[str], cap: int | None) -> dict[str, Any]:
    """`quirks` are the settings that this endpoint has refused, and `cap` a budget's `max_tokens`."""
    options, schema = request.options, request.question.schema
    body: dict[str, Any] = {"model": request.route.model, "messages": request.messages, "stream": True}
    if "stream_options" not in quirks:
        body["stream_options"] = {"include_usage": True}
    if options.temperature is not None and "temperature" not in quirks:
        body["temperature"] = options.temperature
    params = {key: value for key, value in options.params.items() if cap is None or key not in _LIMIT_NAMES}
    if (most := cap or options.max_tokens) is not None:
        # Other servers may ignore the newer name without a word, and so set no limit at all.
        preferred, other = _LIMIT_NAMES[:: 1 if request.route.price_list in ("openai", "azure") else -1]
        body[other if preferred in quirks else preferred] = most
    if schema and schema.get("type") == "object" and "json_schema" not in quirks:
        strict = strict_form(schema)
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {
                "name": "reply",
                "schema": strict or schema,
                "strict": strict is not None,
            },
        }
    if request.tools:
        body |= {"tools": request.tools} | ({} if request.may_call_tools else {"tool_choice": "none"})
    return body | params


def refused_setting(message: str, body: dict[str, Any]) -> str | None:
    """The field of `body` that a 400 says the endpoint does not take."""
    if not _REFUSAL.search(message):
        return None
    names = {name: name for name in (*_LIMIT_NAMES, "temperature", "stream_options", "response_format")}
    names |= {"json_schema": "response_format", "include_usage": "stream_options"}
    mentions = [
        (message.find(word), name) for word, name in names.items() if name in body and word in message
    ]
    return min(mentions)[1] if mentions else None


def quirk_for(setting: str, request: ModelRequest, known: Set[str]) -> str | None:
    """How to avoid a refused setting, or None if Rondel cannot: `params` are never touched."""
    quirk = "json_schema" if setting == "response_format" else setting
    if setting in request.options.params or quirk in known:
        return None
    return None if setting in _LIMIT_NAMES and not known.isdisjoint(_LIMIT_NAMES) else quirk
