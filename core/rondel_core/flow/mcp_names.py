"""How a flow names the tools of MCP servers."""

from __future__ import annotations

from typing import NamedTuple

from rondel_core.flow.parts import ToolOptions

PREFIX = "mcp:"
OWN = "@"
"""Starts the name of a server that a Python program defines. It is found among that program's functions."""


class McpName(NamedTuple):
    server: str
    tool: str | None
    """None for all of the server's."""

    @property
    def function(self) -> str | None:
        return f"{PREFIX}{self.server}" if self.server.startswith(OWN) else None


def mcp_name(written: str) -> McpName | None:
    server, _, tool = written.removeprefix(PREFIX).partition("/")
    return McpName(server, tool or None) if written.startswith(PREFIX) else None


def mcp_names(options: ToolOptions) -> list[McpName]:
    return [name for name in map(mcp_name, options.tools) if name]


def names_of_server(server: str) -> set[str]:
    """The ways in which `approve_tools` can mean all of its tools."""
    return {spelling for name in (server, server.removeprefix(OWN)) for spelling in (name, f"{PREFIX}{name}")}


def names_of_tool(server: str, tool: str) -> set[str]:
    return {tool, *names_of_server(server), *(f"{name}/{tool}" for name in names_of_server(server))}
