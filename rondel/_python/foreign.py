"""Handling the arguments of PraisonAI and Agent Framework that Rondel does not support.

An argument that asks for a missing feature gets an error or a warning, with advice on what to use.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from rondel_core.errors import InputError, did_you_mean


def _each(table: Mapping[str, str]) -> dict[str, str]:
    return {name: advice for names, advice in table.items() for name in names.split()}


_CONSOLE = {"verbose", "markdown", "stream", "output", "otel_provider_name"}
_LACKING = _each(
    {
        "memory learn history history_provider file_memory_store": (
            "Keep a conversation with `agent.create_session()`, and other state in `variables`."
        ),
        "knowledge skills skills_provider skills_paths rules": (
            "Put the text in `instructions`, or give the agent a tool that looks it up."
        ),
        "web toolsets tool_search shell_executor file_access_store sandbox tools_run_on run_on backend runtime": (
            "Write it as a function, and pass that in `tools`."
        ),
        "handoffs allow_delegation then_task else_task": "Choose the next step with route() or when().",
        "planning manager_llm process autonomy": "Write the plan as steps, or have a first step make it.",
        "reflection self_reflect self_improve": "Use repeat([writer, critic]).",
        "guardrails": "Use Task(agent=..., guardrails=function).",
        "base_url api_key auth credential azure_endpoint async_client": (
            "The endpoint and the key come from OPENAI_BASE_URL and OPENAI_API_KEY, or from config.toml."
        ),
        "cache caching": "Start again with the same `run_id`, or fork the run.",
        "context compaction_strategy before_compaction_strategy after_compaction_strategy tokenizer": (
            "Bound a conversation with Agent(compact=True) or Agent(window=N)."
        ),
        "max_invocations max_invocation_exceptions": "Count in the tool itself, or set the agent's `max_tool_rounds`.",
        "execution retry max_iter tool_config": (
            "Use `max_retries` and `on_error` on a Task, or `max_tool_rounds` and `budget` on an Agent."
        ),
        "retry_delay": "Leave it out. The pause before a retry starts at half a second, and doubles.",
        "output_json output_pydantic output_config state_model": "Use Agent(output_type=Model).",
        "images": 'Use agent.run(["Read this.", Path(...)]), or `attach` in a flow file.',
        "approval human_input": 'Use @tool(approval_mode="always_require").',
        "hooks": "Use AgentFlow(hooks=...), or follow the run's events.",
        "response_format verdict_parser": "Write your own judge as a `should_continue` function.",
        "service_session_id conversation_id store": "Rondel's store holds the conversation. Use a session.",
        "tool_choice": "Ask for the tool in `instructions`.",
        "function_invocation_kwargs client_kwargs": "Give the tool those values in a closure.",
    }
)
_DEFAULTS = {"process": "sequential", "context": "full", "tool_choice": "auto"}
IDLE_ON_A_TASK = _each(
    {
        "expected_output": "To have the model told, put it in `description`.",
        "routing condition next_tasks task_type is_start when": "To branch, use route() or when().",
        "loop_over loop_var input_file": "To go over a list, use loop().",
        "context depends_on retain_full_context": "To pass on an earlier output, write {{name_output}}.",
        "callback on_task_complete": "Use AgentFlow(hooks=...).",
        "async_execution": "Use parallel().",
        "skip_on_failure": 'Use on_error="continue".',
        "variables": "Use AgentFlow(variables=...).",
        "quality_check rerun create_directory": "Leave it out.",
    }
)
"""Arguments of a `Task` that PraisonAI's own `AgentFlow` accepts but never reads, with advice for each."""


def check_unsupported(owner: str, given: Mapping[str, Any], idle: Mapping[str, str] | None = None) -> None:
    """Check the keyword arguments that `owner` was given but does not implement.

    An argument for a feature that Rondel lacks is refused, unless its value is falsy or the default. An
    unknown argument is refused too. Arguments in `idle` only cause a warning, and console options are
    ignored.
    """
    for name, value in given.items():
        if idle and name in idle:
            if value:
                message = f"`{name}` of {owner} has no effect in a flow, in PraisonAI or here. {idle[name]}"
                warnings.warn(message, stacklevel=3)
        elif name in _LACKING:
            if value and value != _DEFAULTS.get(name):
                raise InputError(f"{owner} has no `{name}` in Rondel. {_LACKING[name]}", code="NOT_SUPPORTED")
        elif name not in _CONSOLE:
            raise _UnknownArgumentError(f"{owner} takes no `{name}`.{did_you_mean(name, _LACKING, 0.8)}")


class WrongValueError(InputError, ValueError):
    """An argument has an invalid value. This is a `ValueError` too, as in PraisonAI and Agent Framework."""


class _UnknownArgumentError(InputError, TypeError):
    """A keyword argument is unknown. This is a `TypeError` too, as Python itself would raise."""
