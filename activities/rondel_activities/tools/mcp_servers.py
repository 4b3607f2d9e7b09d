"""A worker's MCP servers. Each starts when a step first needs it, serves all runs, and ends with the worker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rondel_activities.failures import Fault
from rondel_activities.tools.offering import ListedTool
from rondel_activities.tools.results import ToolResult, read_call_result
from rondel_activities.tools.schemas import as_parameters
from rondel_core.config.mcp_servers import SERVER_FAILED, require_variables
from rondel_core.config.settings import McpServer, Settings
from rondel_core.text import excerpt

if TYPE_CHECKING:
    from rondel_activities.tools.mcp_connection import Connection

_PAUSES = (0, 0, 1)
"""The seconds to wait before each attempt to get a working connection.

The second attempt follows at once, because the first may only have found that the old connection is dead.
"""


@dataclass(frozen=True)
class ServerUse:
    name: str
    server: McpServer
    folder: Path | None
    is_shared: bool = True
    """Whether the connection stays open for later calls.

    It is false for a server that runs in a try's copy of a repository, because the copy is soon removed.
    """

    @property
    def key(self) -> tuple[str, Path | None]:
        return self.server.model_dump_json(), self.folder


def outcome_unknown(why: str) -> ToolResult:
    return ToolResult(
        f"Error: the outcome of this call is unknown, because {why}. It may or may not have taken effect. "
        "Check before you repeat it, unless a repeat is harmless.",
        failed=True,
    )


class McpServers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._current: dict[tuple[str, Path | None], Connection] = {}
        self._open: set[Connection] = set()

    async def list_tools(self, use: ServerUse) -> tuple[list[ListedTool], list[str]]:
        """The server's tools, and a warning for each tool that is left out because its schema is unusable."""
        listed, warnings = [], []
        async with self._connected(use) as connection:
            try:
                tools = await connection.tools()
            except Exception as error:
                self._retire(use, connection)
                raise _failed(use, f"it did not list its tools: {excerpt(str(error), 300)}") from None
        for tool in tools:
            try:
                parameters = as_parameters(tool.input_schema)
            except (ValueError, TypeError, AttributeError) as error:
                warnings.append(
                    f"The tool `{tool.name}` of `{use.name}` is left out, since providers would refuse it: {error}."
                )
                continue
            hints = tool.annotations
            listed.append(
                ListedTool(
                    name=tool.name,
                    description=tool.description or tool.title or tool.name,
                    parameters=parameters,
                    is_safe_to_repeat=bool(hints and (hints.read_only_hint or hints.idempotent_hint)),
                )
            )
        return listed, warnings

    async def call(self, use: ServerUse, tool: str, arguments: dict[str, Any]) -> ToolResult:
        async with self._connected(use) as connection:
            from rondel_activities.tools.mcp_connection import (
                AnswerLostError,
                CallRefusedError,
                ConnectionLostError,
            )

            try:
                result = await connection.call(tool, arguments)
            except ConnectionLostError as error:
                self._retire(use, connection)
                return outcome_unknown(f"the server failed: {error}")
            except AnswerLostError as error:
                return outcome_unknown(f"the server failed: {error}")
            except CallRefusedError as error:
                return ToolResult(f"Error: the server refused this call: {error}.", failed=True)
        return await asyncio.to_thread(read_call_result, result)

    async def close(self) -> None:
        for connection in self._open:
            connection.close()
        await asyncio.gather(*(connection.task for connection in self._open), return_exceptions=True)

    @asynccontextmanager
    async def _connected(self, use: ServerUse) -> AsyncIterator[Connection]:
        connection = await self._working_connection(use)
        try:
            yield connection
        finally:
            if not use.is_shared or self._current.get(use.key) is not connection:
                self._retire(use, connection)

    async def _working_connection(self, use: ServerUse) -> Connection:
        require_variables(use.name, use.server, self._settings)
        await asyncio.to_thread(import_module, "rondel_activities.tools.mcp_connection")
        from rondel_activities.tools.mcp_connection import Connection, ConnectionLostError

        trouble = ""
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            if is_new := use.key not in self._current:
                self._open = {each for each in self._open if not each.task.done()}
                self._current[use.key] = Connection(use.server, use.folder, self._settings)
                self._open.add(self._current[use.key])
            try:
                await (connection := self._current[use.key]).check()
                return connection
            except ConnectionLostError as error:
                trouble = str(error)
                self._retire(use, connection)
                if is_new and use.server.command:
                    break
        raise _failed(use, trouble)

    def _retire(self, use: ServerUse, connection: Connection) -> None:
        """Stop giving this connection to new calls, and close it unless calls are still in flight on it."""
        if self._current.get(use.key) is connection:
            del self._current[use.key]
        if not connection.calls:
            connection.close()


def _failed(use: ServerUse, why: str) -> Fault:
    return Fault(f"The MCP server `{use.name}` cannot be used: {why}.", SERVER_FAILED, "never")
