"""What the compilers of flows and of agents share."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from itertools import count
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rondel._python.adapters import as_tool, faults_of, identifier, keyword_function
from rondel._python.agent_settings import AgentSettings
from rondel._python.mcp import MCP
from rondel_client.submit.preparing import RepoOption, repo_data
from rondel_client.submit.user_code import CompiledFlow, FlowName
from rondel_core.errors import InputError
from rondel_core.flow.mcp_names import OWN, PREFIX, mcp_name
from rondel_core.functions import Function, Returned
from rondel_core.languages.expressions.syntax import KEYWORDS
from rondel_core.languages.templates import literal
from rondel_core.planning.names import RESERVED
from rondel_formats.flows.loading import load_flow

Data = dict[str, Any]
UNSEEN = {"listed": False, "save_as": False}
_JSON_SCHEMA = "https://json-schema.org/draft/2020-12/schema"


class Builder:
    """Collects a flow's functions, and gives its steps unique names, while the flow is compiled.

    Names are given in order of appearance, so the same program gets the same names in any process.
    """

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._servers: dict[MCP, str] = {}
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

    def aside_value(self, expression: str, variable: str) -> Data:
        return {
            "id": self.unique("note"),
            "set": expression,
            "aside": True,
            "listed": False,
            "save_as": variable,
        }

    def voice(self, agent: AgentSettings, owner: str) -> Data:
        """Register an agent's tools, and return its model and tool settings.

        The result fits both a `prompt` step and a party of a `talk`.
        """
        servers = [
            each
            for each in agent.tools
            if isinstance(each, MCP) or (isinstance(each, str) and mcp_name(each))
        ]
        tools = [as_tool(each) for each in agent.tools if each not in servers]
        for name, uses in Counter(each.name for each in tools).items():
            if uses > 1 or not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
                raise InputError(
                    f"The agent `{agent.name}` needs distinct, plain tool names. Rename `{name}` with @tool(name=...)."
                )
        names = [
            self.register(f"{owner}.{each.name}", keyword_function(each, agent.auto_approval_rules))
            for each in tools
        ]
        names += [
            name for each in servers for name in (self._names_on(each) if isinstance(each, MCP) else [each])
        ]
        rounds = {"tools": names, "max_tool_rounds": agent.max_tool_rounds} if names else {}
        return (
            agent.client._settings()
            | rounds
            | ({"approve_tools": agent.approve_tools} if agent.approve_tools else {})
        )

    def _names_on(self, server: MCP) -> list[str]:
        if server not in self._servers:
            base = f"{PREFIX}{OWN}{identifier(server.name, 'server')}"
            names = (f"{base}_{number}" if number > 1 else base for number in count(1))
            name = next(name for name in names if name not in self.functions)
            self._servers[server] = self.register(name, Function(Returned, server=server._server))
        return [f"{self._servers[server]}/{tool}" for tool in server._tools] or [self._servers[server]]

    def prompt(self, agent: AgentSettings, step_id: str, prompt: str) -> Data:
        step = {"prompt": prompt, **self.voice(agent, step_id)}
        if agent.compact:
            step["compact"] = agent.compact
        if agent._system_prompt:
            step["system"] = literal(agent._system_prompt)
        if isinstance(agent.output_type, Mapping):
            step["schema"] = {"$schema": _JSON_SCHEMA, **agent.output_type}
        elif agent.output_type is not None:
            adapter = TypeAdapter(agent.output_type)
            step["schema"] = {
                "$schema": _JSON_SCHEMA,
                **adapter.json_schema(),
            }
            step["parser"] = self.register(
                f"{step_id}:output_type", Function(Returned, parse=lambda data: _parsed(adapter, data))
            )
        return step

    def finish(
        self,
        flow: Data,
        variables: dict[str, Any],
        name: FlowName | None,
    ) -> CompiledFlow:
        return CompiledFlow(load_flow(flow, "native"), self.functions, variables, name)


def repo_of(given: RepoOption | None) -> Data | None:
    if given is None:
        return None
    keys = repo_data(given)
    return keys | {"path": literal(keys.get("path", "."))}


def _parsed(adapter: TypeAdapter[Any], data: Any) -> Any:
    try:
        return adapter.validate_json(json.dumps(data))
    except ValidationError as error:
        raise ValueError(faults_of(error)) from None
