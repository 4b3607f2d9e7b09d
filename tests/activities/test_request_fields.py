"""Which requests a budget can bound."""

import pkgutil
import typing
from dataclasses import replace
from importlib import import_module

import pytest

from rondel_activities.paid_calls.request_fields import (
    BOUNDED_FIELDS,
    UNBOUNDED_FIELDS,
    hosted_tool,
    unbounded_field,
)
from rondel_core.config.providers import ModelRoute

MAKERS = ModelRoute("g", "openai", "gpt-5.4", None, None, None, "openai", None)
BODIES = [
    "anthropic.types.message_create_params:MessageCreateParamsStreaming",
    "anthropic.types.beta.message_create_params:MessageCreateParamsStreaming",
    "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming",
    "openai.types.responses.response_create_params:ResponseCreateParamsStreaming",
    "openai.types.beta.response_create_params:ResponseCreateParamsStreaming",
    "openai.types.embedding_create_params:EmbeddingCreateParams",
]


@pytest.mark.parametrize("body", BODIES)
def test_every_field_of_the_sdks_has_been_judged(body):
    fields = pkgutil.resolve_name(body).__annotations__.keys()
    assert fields - BOUNDED_FIELDS - UNBOUNDED_FIELDS == set(), "Judge these in request_fields.py."


def test_of_the_sdks_tools_only_those_that_the_client_runs_are_admitted():
    unions = (
        import_module("openai.types.responses").ToolParam,
        import_module("anthropic.types.beta").BetaToolUnionParam,
    )
    hints = (typing.get_type_hints(tool)["type"] for union in unions for tool in typing.get_args(union))
    kinds = {kind for hint in hints for kind in typing.get_args(hint) if isinstance(kind, str)}
    admitted = {kind.rstrip("0123456789_") for kind in kinds if hosted_tool([{"type": kind}]) is None}
    assert admitted == {
        *(
            "function",
            "custom",
            "namespace",
            "apply_patch",
            "shell",
            "local_shell",
            "bash",
            "memory",
            "text_editor",
        ),
        *("computer", "computer_use_preview", "computer_toolset"),
    }


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"thread": {"type": "continue", "previous_message_id": "m"}}, "`thread`"),
        ({"multi_agent": {"enabled": True}}, "`multi_agent`"),
        ({"fallbacks": "default"}, "`fallbacks`"),
        ({"web_search_options": {}}, "`web_search_options`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`context_management`"),
        ({"plugins": [{"id": "web"}]}, "`plugins`"),
        ({"next_years_field": 1}, "does not know"),
        ({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "`shell`"),
        ({"tools": [{"type": "namespace", "tools": [{"type": "web_search"}]}]}, "`web_search`"),
    ],
)
def test_what_has_no_bound_is_named(params, named):
    assert named in unbounded_field(params, MAKERS)


@pytest.mark.parametrize(
    "params",
    [
        {"thread": {"type": "create"}, "fallbacks": None, "seed": 1},
        {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}},
        {
            "tools": [
                {"type": "shell", "environment": {"type": "local"}},
                {"type": "computer"},
                {"name": "own"},
            ]
        },
    ],
)
def test_what_has_one_is_admitted(params):
    assert unbounded_field(params, MAKERS) is None


def test_another_server_may_have_sampling_settings_of_its_own():
    assert unbounded_field({"min_p": 0.1}, replace(MAKERS, price_list=None)) is None
