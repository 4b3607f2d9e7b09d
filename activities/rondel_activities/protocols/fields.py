"""What more than one protocol writes the same way."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from rondel_activities.protocols.request import ModelRequest
from rondel_core.config.providers import ModelRoute
from rondel_core.languages.schemas import Schema, strict_form
from rondel_core.messages.conversation import Piece

Body = dict[str, Any]

LIMIT_NAMES = ("max_completion_tokens", "max_tokens", "max_output_tokens")
COMPRESSION_PLUGIN = "context-compression"


def marks_cache(route: ModelRoute) -> bool:
    """Whether a request can say how far to cache. Elsewhere the provider decides, if it caches at all."""
    if route.protocol == "chat":
        return route.is_openrouter and route.traits.claude is not None
    return route.protocol == "messages" or route.traits.takes_cache_options


def limit_name(route: ModelRoute, quirks: Set[str]) -> str:
    """The name under which a Chat Completions request sends the reply's token limit.

    Only OpenAI and Azure get the newer name first. Other servers may silently ignore it, and so apply no
    limit.
    """
    preferred, other = LIMIT_NAMES[:2][:: 1 if route.price_list in ("openai", "azure") else -1]
    return other if preferred in quirks else preferred


def with_params(body: Body, request: ModelRequest, own_limit: int | None) -> Body:
    """Add the user's `params` to the body. They override every field except a limit that Rondel has set."""
    params = request.options.params
    return body | {key: value for key, value in params.items() if own_limit is None or key not in LIMIT_NAMES}


def asks_for_cutting(request: ModelRequest) -> bool:
    """Whether the user's `params` tell the provider to shorten a prompt that is too long."""
    params = request.options.params
    plugins = params["plugins"] if isinstance(params.get("plugins"), list) else []
    compresses = any(
        isinstance(each, dict) and each.get("id") == COMPRESSION_PLUGIN and each.get("enabled", True)
        for each in plugins
    )
    others = ("transforms", "context_management", "truncate_prompt_tokens")
    return compresses or params.get("truncation") == "auto" or any(map(params.get, others))


def enforced_schema(request: ModelRequest, quirks: Set[str]) -> Schema | None:
    schema = request.question.schema
    is_refused = "json_schema" in quirks or (request.tools and "json_schema_with_tools" in quirks)
    return schema if schema and schema.get("type") == "object" and not is_refused else None


def named_schema(schema: Schema) -> Body:
    strict = strict_form(schema)
    return {"name": "reply", "schema": strict or schema, "strict": strict is not None}


def effort_for(request: ModelRequest, quirks: Set[str]) -> str | None:
    if "reasoning" in quirks:
        return None
    return "low" if "reasoning_none" in quirks else request.effort


def cache_control(piece: Piece, quirks: Set[str]) -> Body:
    return {"cache_control": {"type": "ephemeral"}} if piece.cached and "cache" not in quirks else {}
