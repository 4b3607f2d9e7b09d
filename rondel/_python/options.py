"""Converting Agent Framework's `options` to an agent's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rondel._python.chat_client import ChatClient
from rondel._python.foreign import check_unsupported
from rondel_core.errors import InputError

_OF_THE_CLIENT = ("model", "temperature", "max_tokens")
_SENT_AS_THEY_ARE = (
    "top_p seed stop frequency_penalty presence_penalty logit_bias user metadata service_tier verbosity"
)
OF_THE_AGENT = ("instructions", "tools", "response_format")


def with_options(client: ChatClient, options: Mapping[str, Any]) -> ChatClient:
    left = {name: value for name, value in options.items() if value is not None and name not in OF_THE_AGENT}
    own = {name: left.pop(name) for name in _OF_THE_CLIENT if name in left}
    params = {name: left.pop(name) for name in _SENT_AS_THEY_ARE.split() if name in left}
    if "allow_multiple_tool_calls" in left:
        params["parallel_tool_calls"] = left.pop("allow_multiple_tool_calls")
    reasoning = left.pop("reasoning", None)
    nested = reasoning.get("effort") if isinstance(reasoning, Mapping) else reasoning
    if effort := left.pop("reasoning_effort", nested):
        own["reasoning"] = effort
    check_unsupported("`options`", left)
    return replace(client, **own, params={**client.params, **params})


def output_type_of(response_format: Any) -> Any:
    """Convert a `response_format` to an agent's `output_type`, which is None for plain text.

    The format is a pydantic model or a JSON Schema. A schema may be wrapped in OpenAI's `json_schema` object.
    """
    if not isinstance(response_format, Mapping):
        return response_format
    if response_format.get("type") == "text":
        return None
    if response_format.get("type") == "json_object":
        return {"type": "object"}
    if response_format.get("type") != "json_schema":
        return response_format
    if (schema := response_format.get("json_schema", response_format).get("schema")) is None:
        raise InputError("A `response_format` of the type json_schema needs a `schema`.")
    return schema
