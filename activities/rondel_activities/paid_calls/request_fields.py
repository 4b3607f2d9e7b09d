"""Which fields and tools of a request have a cost that can be bounded before it is sent.

A bound is the prompt's bytes and the reply's limit, at known rates. Anything that adds input that Rondel cannot
see, runs another model or has a fee of its own breaks that. A test fails when an SDK gains a field or a tool that
is not judged here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rondel_activities.protocols.fields import COMPRESSION_PLUGIN
from rondel_core.config.providers import ModelRoute

_BOUNDED_FIELDS = """
    access_programs background_options betas billing_policy cache_control client_metadata diagnostics dimensions
    encoding_format fallback_credit_token frequency_penalty function_call functions image include inference_geo input
    instructions logit_bias logprobs max_completion_tokens max_output_tokens max_tokens max_tool_calls messages metadata
    modalities model moderation n output_config output_format parallel_tool_calls presence_penalty prompt_cache_key
    prompt_cache_options prompt_cache_retention reasoning reasoning_effort response_format safety_identifier seed
    server_timeout_minutes service_tier speed stop stop_sequences storage_routing store stream stream_options system
    temperature text thinking tool_choice tools top_k top_logprobs top_p truncation user user_profile_id verbosity
    workspace_id
"""
_UNBOUNDED_FIELDS = """
    audio background best_of compaction container context_management conversation fallbacks mcp_servers models
    multi_agent plugins prediction previous_response_id prompt resumption search_parameters thread web_search_options
"""
BOUNDED_FIELDS, UNBOUNDED_FIELDS = frozenset(_BOUNDED_FIELDS.split()), frozenset(_UNBOUNDED_FIELDS.split())

_DEFINED_IN_THE_REQUEST = (None, "function", "custom", "namespace")
_RUN_BY_THE_CLIENT = ("apply_patch", "bash_", "computer", "local_shell", "memory_", "text_editor_")
_TOOL_DEFINITION, _TOOLSET_DEFINITION = 1500, 8000
"""Room for the text that a provider adds to the prompt to define one of its own tools, or a set of them."""


def unbounded_field(params: Mapping[str, Any], route: ModelRoute) -> str | None:
    """The first thing in a request's fields whose cost has no bound, in words for an error message.

    At a maker's own API that includes any field that Rondel does not know. Other servers have many sampling
    settings of their own, and are billed by their tokens alone.
    """
    is_makers = route.price_list in ("openai", "anthropic", "azure")
    for name, value in params.items():
        if name in UNBOUNDED_FIELDS:
            if value not in (None, False, []) and not _is_harmless(name, value):
                return f"`{name}`"
        elif is_makers and name not in BOUNDED_FIELDS and value is not None:
            return f"`{name}`, a field that Rondel does not know"
    if route.model.endswith(":online") or "-search-" in route.model:
        return f"the model `{route.model}`, which searches the web"
    return hosted_tool(params.get("tools"))


def _is_harmless(name: str, value: Any) -> bool:
    """Whether this particular value of a field in `UNBOUNDED_FIELDS` leaves the cost bounded."""
    if name == "plugins" and isinstance(value, list):
        return all(isinstance(each, dict) and each.get("id") == COMPRESSION_PLUGIN for each in value)
    if not isinstance(value, dict):
        return False
    if (
        name == "context_management"
    ):  # Clearing old blocks only shortens the prompt. Compacting is a call of its own.
        return all(str(edit.get("type")).startswith("clear_") for edit in _objects(value.get("edits")))
    return (name, value.get("type")) in (("thread", "create"), ("resumption", "disabled"))


def hosted_tool(tools: Any) -> str | None:
    """The first of the tools that the provider would run itself, in words for an error message."""
    hosted = (tool["type"] for tool in _each_tool(tools) if not _is_run_by_the_client(tool))
    return next((f"the provider's own tool `{kind}`" for kind in hosted), None)


def hidden_tool_tokens(tools: Any) -> int:
    kinds = (tool["type"] for tool in _each_tool(tools) if tool.get("type") not in _DEFINED_IN_THE_REQUEST)
    return sum(_TOOLSET_DEFINITION if "toolset" in str(kind) else _TOOL_DEFINITION for kind in kinds)


def _is_run_by_the_client(tool: dict[str, Any]) -> bool:
    kind = tool.get("type")
    if kind == "shell":
        return all(each.get("type") == "local" for each in _objects([tool.get("environment")]))
    if kind == "tool_search":
        return tool.get("execution") == "client"
    return kind in _DEFINED_IN_THE_REQUEST or str(kind).startswith(_RUN_BY_THE_CLIENT)


def _each_tool(tools: Any) -> Iterator[dict[str, Any]]:
    for tool in _objects(tools):
        yield tool
        yield from _each_tool(tool.get("tools"))


def _objects(listed: Any) -> list[dict[str, Any]]:
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
