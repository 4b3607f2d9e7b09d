"""What both Python front ends compile to: a flow, and its functions by name."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from rondel._python.adapters import as_tool, faults_of, identifier, keyword_function
from rondel_core.errors import InputError, InvalidFlowError, Problem
from rondel_core.functions import Function, Returned
from rondel_core.languages.expressions.syntax import KEYWORDS
from rondel_core.languages.templates import literal
from rondel_core.planning.names import RESERVED
from rondel_formats.flows.loading import CheckedFlow, load_flow

if TYPE_CHECKING:
    from rondel._python.agents import Agent

Data = dict[str, Any]


@dataclass
class Compiled:
    loaded: CheckedFlow
    functions: dict[str, Function]
    variables: dict[str, Any] = field(default_factory=dict)
    flow_name: str | None = None


class Builder:
    """Hands out names by order of appearance, so the same program gives the same names in any process."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._taken: Counter[str] = Counter(RESERVED | KEYWORDS)

    def unique(self, name: str) -> str:
        base = candidate = identifier(name, "step")
        while self._taken[candidate]:
            self._taken[base] += 1
            candidate = f"{base}_{self._taken[base]}"
        self._taken[candidate] += 1
        return candidate

    def register(self, name: str, function: Function) -> str:
        self.functions[name] = function
        return name

    def voice(self, agent: Agent, owner: str) -> Data:
        """An agent's settings, as a `prompt` step and a party both take them."""
        tools = [as_tool(each) for each in agent.tools]
        for name, count in Counter(each.name for each in tools).items():
            if count > 1 or not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
                raise InputError(
                    f"The agent `{agent.name}` needs distinct, plain tool names. Rename `{name}` with @tool(name=...)."
                )
        names = [
            self.register(f"{owner}.{each.name}", keyword_function(each, agent.auto_approval_rules))
            for each in tools
        ]
        rounds = {"tools": names, "max_tool_rounds": agent.max_tool_rounds} if names else {}
        return agent.client._settings() | rounds

    def prompt(self, agent: Agent, step_id: str, prompt: str) -> Data:
        step = {"prompt": prompt, **self.voice(agent, step_id)}
        if agent._system_prompt:
            step["system"] = literal(agent._system_prompt)
        if agent.output_type is not None:
            adapter = TypeAdapter(agent.output_type)
            step["schema"] = {
                "$schema": "https://json-schema.org/draft/2020-12/schema",
                **adapter.json_schema(),
            }
            step["parser"] = self.register(
                f"{step_id}:output_type", Function(Returned, parse=lambda data: _parsed(adapter, data))
            )
        return step

    def finish(self, flow: Data, variables: dict[str, Any] | None = None) -> Compiled:
        try:
            return Compiled(load_flow(flow), self.functions, variables or {})
        except InvalidFlowError as error:
            # Lines would be those of generated text.
            raise InvalidFlowError(
                [Problem(each.code, each.message, each.path) for each in error.problems]
            ) from None


def listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [] if given is None else [given]


def _parsed(adapter: TypeAdapter[Any], data: Any) -> Any:
    try:
        return adapter.validate_json(json.dumps(data))
    except ValidationError as error:
        raise ValueError(faults_of(error)) from None
