"""How a flow names the tools of MCP servers."""

from __future__ import annotations

from typing import NamedTuple

from rondel_core.flow.parts import ToolOptions

PREFIX = "mcp:"
OWN = "@"
"""The prefix of the name of a server that a Python program defines.

Such a server is looked up among the program's functions, and not in config.toml.
"""


class McpName(NamedTuple):
    server: str
    tool: str | None
    """The tool's name, or None for all of the server's tools."""

    @property
    def function(self) -> str | None:
        return f"{PREFIX}{self.server}" if self.server.startswith(OWN) else None


def mcp_name(written: str) -> McpName | None:
    server, _, tool = written.removeprefix(PREFIX).partition("/")
    return McpName(server, tool or None) if written.startswith(PREFIX) else None


def mcp_names(options: ToolOptions) -> list[McpName]:
    return [name for name in map(mcp_name, options.tools) if name]


def names_of_server(server: str) -> set[str]:
    """The names by which `approve_tools` can refer to all of a server's tools."""
    return {spelling for name in (server, server.removeprefix(OWN)) for spelling in (name, f"{PREFIX}{name}")}


def names_of_tool(server: str, tool: str) -> set[str]:
    return {tool, *names_of_server(server), *(f"{name}/{tool}" for name in names_of_server(server))}
