"""What surrounds Runtype's steps: a dispatch request, a prompt's model settings, and error handling."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from rondel_formats.dialects.source import At, Source, at
from rondel_formats.document import Rows, Table

_PARAMS = {
    "topP": "top_p",
    "topK": "top_k",
    "seed": "seed",
    "frequencyPenalty": "frequency_penalty",
    "presencePenalty": "presence_penalty",
}
MODEL_KEYS = ("temperature", "maxTokens", "reasoning", "tools", *_PARAMS)
_USUAL_RETRIES = 2


@dataclass
class Dispatch:
    """The inputs and options of a dispatch request, which `build()` in Runtype's SDK sends with a flow."""

    inputs: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    step_seconds: float | None = None
    flow_seconds: float | None = None


def is_dispatch(data: Any) -> bool:
    flow = data.get("flow") if isinstance(data, Table) and "steps" not in data else None
    return isinstance(flow, Table) and bool({"steps", "id"} & flow.keys())


def read_dispatch(data: Table, source: Source) -> Dispatch:
    """Read the inputs and options of a dispatch request.

    The request's keys may be in camelCase or snake_case. A key whose value is null counts as unset.
    """
    request = _camel_cased_without_nulls(data)
    options = _camel_cased_without_nulls(source.take(data, "options", Table) or Table(data.span))
    source.check_keys(request, ("flow", "inputs", "options", "messages", "record"), lenient=True)
    source.check_keys(
        options, ("modelOverride", "stepTimeoutMs", "flowTimeoutMs", "streamResponse"), lenient=True
    )
    if data["flow"].get("id") and not data["flow"].get("steps"):
        message = "This names a flow that Runtype hosts. Give the flow's `steps`."
        source.error("UNSUPPORTED_FORMAT", message, data.spans["flow"])
    inputs = dict(source.take(request, "inputs", Table) or {})
    if messages := source.take(request, "messages", Rows):
        inputs["messages"] = messages
    if record := source.take(request, "record", Table):
        inputs["_record"] = record
    milliseconds = (source.take(options, key, int) for key in ("stepTimeoutMs", "flowTimeoutMs"))
    return Dispatch(
        inputs, source.take(options, "modelOverride", str), *(each and each / 1000 for each in milliseconds)
    )


def _camel_cased_without_nulls(table: Table) -> Table:
    found = Table(table.span)
    for key, value in table.items():
        if value is not None:
            found.put(re.sub(r"_([a-z])", lambda letter: letter[1].upper(), key), value, table.spans[key])
    return found


def model_settings(config: Table, source: Source) -> dict[str, Any]:
    tools = config.get("tools")
    if isinstance(tools, Table) and any(isinstance(each, Rows | Table) and each for each in tools.values()):
        message = "Runtype's hosted `tools` are not here. Run `rondel convert` without them, and add functions under `tools`."
        source.error("NOT_SUPPORTED", message, config.spans["tools"])
    params = {name: at(config, key) for key, name in _PARAMS.items() if config.get(key) is not None}
    return {
        "temperature": at(config, "temperature"),
        "max_tokens": at(config, "maxTokens"),
        "params": params or None,
        "reasoning": _reasoning(config, source),
    }


def _reasoning(config: Table, source: Source) -> At | None:
    given = config.get("reasoning")
    if not isinstance(given, Table):
        return at(config, "reasoning", "medium") if source.take(config, "reasoning", bool) else None
    source.check_keys(given, ("enabled", "reasoningEffort"), lenient=True)
    if given.get("enabled") is False:
        return None
    return at(given, "reasoningEffort", given.get("reasoningEffort", "medium"))


@dataclass
class ErrorHandling:
    goes_on: bool | None = None
    """Whether the flow goes on after the step fails.

    None means the default: only a `prompt` or `set-variable` step inside a loop goes on.
    """
    retries: int | None = None
    models: list[At] = field(default_factory=list)
    message: At | None = None
    """The fallback message, which becomes the step's value if every retry and fallback model fails."""


def error_handling(holder: Table, source: Source) -> ErrorHandling | None:
    given, policies = holder.get("errorHandling"), ("continue", "fail", "retry", "fallback")
    if not isinstance(given, Table):
        policy, fallbacks = source.choice(holder, "errorHandling", policies[:3]), []
    else:
        source.check_keys(given, ("onError", "fallbacks"), lenient=True)
        policy = source.choice(given, "onError", policies)
        is_needed = "`onError: fallback`" if policy == "fallback" else None
        fallbacks = source.tables(source.take(given, "fallbacks", Rows, required=is_needed), "fallback")
    if policy in (None, "continue", "fail"):
        return ErrorHandling(goes_on=policy == "continue") if policy else None
    handling = ErrorHandling(retries=_USUAL_RETRIES if policy == "retry" else None)
    for fallback in fallbacks:
        source.check_keys(fallback, ("type", "model", "message"), lenient=True)
        kind = source.take(fallback, "type", str, required="A fallback") and source.choice(
            fallback, "type", ("retry", "model", "message")
        )
        if kind == "retry":
            handling.retries = (handling.retries or 0) + 1
        elif kind and source.take(fallback, kind, str, required="This fallback") and kind == "model":
            handling.models.append(at(fallback, "model"))
        elif kind == "message":
            handling.message, handling.retries = at(fallback, "message"), handling.retries or 0
    return handling
