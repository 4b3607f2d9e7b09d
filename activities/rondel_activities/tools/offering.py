"""The tools that are offered to a prompt or to a party of a `talk`, under the names that the model sees."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_core.compaction.view import READ_RESULT
from rondel_core.config.mcp_servers import SERVER_FAILED
from rondel_core.errors import did_you_mean
from rondel_core.flow.mcp_names import OWN, mcp_name, mcp_names, names_of_tool
from rondel_core.flow.parts import ToolOptions
from rondel_core.functions import Function, Returned

_TAKEN_EVERYWHERE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ListedTool(TypedDict):
    name: str
    description: str
    parameters: dict[str, Any]
    is_safe_to_repeat: bool


Listing = Mapping[str, list[ListedTool]]
"""The tools that each MCP server offers, by the server's name."""


@dataclass(frozen=True)
class OfferedTool:
    function: Function
    names: set[str]
    """The names by which `approve_tools` can refer to this tool."""
    server: str | None = None
    listed: ListedTool | None = None

    def for_model(self, name: str) -> dict[str, Any]:
        described = self.function.describe() if self.function.describe else {}
        return {"type": "function", "function": {"name": name, **described}}


def offered_tools(run: StoredRun, options: ToolOptions, listing: Listing | None) -> dict[str, OfferedTool]:
    # A function's name may have a prefix and a dot, which keep different agents' tools apart. The model sees
    # only the part after the last dot.
    own = {name.rpartition(".")[2]: name for name in options.tools if not mcp_name(name)}
    offered = {short: OfferedTool(run.function(name), {short, name}) for short, name in own.items()}
    chosen = _chosen(options, listing or {})
    uses = Counter([READ_RESULT, *offered, *(name for _, name in chosen)])
    for (server, name), listed in chosen.items():
        is_plain = uses[name] == 1 and _TAKEN_EVERYWHERE.fullmatch(name)
        offered[name if is_plain else _distinct_name(server, name)] = _on_server(server, listed)
    known = {name for tool in offered.values() for name in tool.names}
    for name in sorted(set(options.approve_tools) - known):
        message = (
            f"`approve_tools` names `{name}`, which is none of the step's tools.{did_you_mean(name, known)}"
        )
        raise Fault(message, "UNKNOWN_NAME", "never", of_run=True)
    for name, tool in offered.items():
        if tool.names.intersection(options.approve_tools):
            offered[name] = replace(tool, function=replace(tool.function, needs_approval=lambda _: True))
    return offered


def _chosen(options: ToolOptions, listing: Listing) -> dict[tuple[str, str], ListedTool]:
    chosen: dict[tuple[str, str], ListedTool] = {}
    for server, wanted in mcp_names(options):
        tools = {tool["name"]: tool for tool in listing[server]}
        if not tools or (wanted and wanted not in tools):
            hint = did_you_mean(wanted or "", tools) or f" It has: {', '.join(list(tools)[:40]) or 'none'}."
            message = (
                f"The MCP server `{server.removeprefix(OWN)}` has no tool{f' `{wanted}`' if wanted else 's'}."
            )
            raise Fault(message + hint, SERVER_FAILED, "never")
        chosen |= {(server, name): tool for name, tool in tools.items() if wanted in (None, name)}
    return chosen


def _on_server(server: str, tool: ListedTool) -> OfferedTool:
    described = {"description": tool["description"], "parameters": tool["parameters"]}
    return OfferedTool(
        Function(Returned, lambda: described), names_of_tool(server, tool["name"]), server, tool
    )


def _distinct_name(server: str, tool: str) -> str:
    """A name for an MCP tool whose own name clashes with another tool's, or is one that providers reject.

    It is made only from the names of the server and the tool, so it is the same in every run.
    """
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{server.removeprefix(OWN)[:16]}_{tool}")
    digest = hashlib.sha256(ascii([server, tool]).encode()).hexdigest()[:6]
    return f"{'' if readable[0].isalpha() else '_'}{readable[:56]}_{digest}"
