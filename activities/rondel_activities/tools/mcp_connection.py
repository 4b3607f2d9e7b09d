"""One connection to an MCP server.

The MCP SDK takes a second to import, so this module is imported only when a server is first used.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx2
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types import PARSE_ERROR, CallToolResult, Tool
from pydantic import ValidationError

from rondel_core.config.loopback import keep_off_proxies
from rondel_core.config.mcp_servers import variables_for
from rondel_core.config.secrets import keep_secrets_of_server
from rondel_core.config.settings import McpServer, Settings
from rondel_core.home_paths import expand_home
from rondel_core.redaction import redact
from rondel_core.text import excerpt

Result = TypeVar("Result")

_START_SECONDS = 90
"""How long a server may take to start. It is long because `npx` and `uvx` may download the server first."""
_PING_SECONDS = 10
_MOST_TOOLS = 10_000
# This script starts a watchdog in the server's process group, and then runs the server. The watchdog reads a
# named pipe that only the worker writes to, and kills the group when the pipe closes, which happens even if
# the worker dies by SIGKILL. The script briefly opens the pipe for writing too, so that opening it for
# reading cannot block.
_WATCHED = 'exec 3<>"$0" 4<"$0" 3>&-; ( (read _ <&4; kill -s KILL 0) >/dev/null 2>&1 & ); exec "$@" 4<&-'

# Silence the SDK's logger, which logs a traceback for every error that the SDK also raises.
logging.getLogger("mcp.client").setLevel(logging.CRITICAL)


class ConnectionLostError(Exception):
    """The server did not start, has ended or has stopped answering, so the connection cannot be used."""


class CallRefusedError(Exception):
    """The server, or a proxy in front of it, rejected one call. The connection still works."""


class AnswerLostError(Exception):
    """One call may have taken effect, but its answer did not arrive in a readable form. The connection still works."""


class _StatusError(httpx2.RequestError):
    """An HTTP error with its status code, which the SDK's own errors leave out.

    It is a `RequestError` because the SDK then fails only that one request, and not the whole connection.
    """

    def __init__(self, response: httpx2.Response, detail: str) -> None:
        super().__init__(f"it answered {response.status_code}{detail}")
        self.is_refusal = response.is_client_error


class Connection:
    """A connection to one MCP server, held open by an asyncio task of its own.

    The task is needed because the SDK's client must be entered and exited in the same task.
    """

    def __init__(self, server: McpServer, folder: Path | None, settings: Settings) -> None:
        self.calls = 0
        """How many requests are in flight on this connection."""
        self._server, self._folder, self._settings = server, folder, variables_for(server, settings)
        keep_secrets_of_server(server, settings)
        keep_off_proxies([server.url or ""])
        self._client: Client | None = None
        self._tools: list[Tool] | None = None
        self._started, self._closing, self._trouble = asyncio.Event(), asyncio.Event(), "it ended"
        self.task = asyncio.create_task(self._hold())

    def close(self) -> None:
        self._closing.set()
        if not self._started.is_set():
            self.task.cancel()

    async def check(self) -> None:
        """Wait for the connection to start, and raise `ConnectionLostError` if it does not work.

        An idle connection is pinged, so that a tool call is not sent to a server that has ended in the
        meantime.
        """
        is_new = not self._started.is_set()
        await self._started.wait()
        if self._client is None or not (is_new or self.calls):
            with suppress(MCPError):
                # An error in reply to the ping still shows that the server is alive.
                await self._ask(lambda client: client.session.send_ping(), _PING_SECONDS)

    async def tools(self) -> list[Tool]:
        async def every_page(client: Client) -> list[Tool]:
            tools, cursor = list[Tool](), None
            while len(tools) < _MOST_TOOLS:
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    break
            return tools

        self._tools = self._tools or await self._ask(every_page, _START_SECONDS)
        return self._tools

    async def call(self, tool: str, arguments: dict[str, Any]) -> CallToolResult:
        async def send(client: Client) -> CallToolResult:
            try:
                return await client.call_tool(tool, arguments)
            except ValidationError:
                raise AnswerLostError("its answer was not a tool's result") from None
            except MCPError as error:
                if isinstance(status := error.__cause__, _StatusError):
                    raise (CallRefusedError if status.is_refusal else AnswerLostError)(str(status)) from None
                if error.code == PARSE_ERROR:
                    raise AnswerLostError("its answer could not be read") from None
                raise

        return await self._ask(send, self._server.timeout)

    async def _ask(self, ask: Callable[[Client], Awaitable[Result]], seconds: float) -> Result:
        if self._client is None or self.task.done():
            raise ConnectionLostError(self._trouble)
        self.calls += 1
        try:
            async with asyncio.timeout(seconds):
                return await ask(self._client)
        except TimeoutError:
            raise ConnectionLostError(f"it did not answer in {seconds:g} s") from None
        except (ConnectionClosedError, SessionNotFoundError) as error:
            is_status = isinstance(error.__cause__, _StatusError)
            raise ConnectionLostError(
                str(error.__cause__) if is_status else "the connection to it was lost"
            ) from None
        finally:
            self.calls -= 1

    async def _hold(self) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            try:
                async with AsyncExitStack() as held:
                    async with asyncio.timeout(_START_SECONDS):
                        transport = self._over_http() if self._server.url else self._over_stdio(errors)
                        client = Client(transport, validate_tool_results=False, cache=None)
                        self._client = await held.enter_async_context(client)
                    self._started.set()
                    await self._closing.wait()
            except Exception as error:
                errors.seek(0)
                self._trouble = _described(error, redact(errors.read())[-600:])
            finally:
                self._client = None
                self._started.set()

    @asynccontextmanager
    async def _over_stdio(self, errors: IO[str]) -> AsyncIterator[Any]:
        server = self._server
        env = {name: self._settings.get(name) or "" for name in server.pass_env} | server.env
        with tempfile.TemporaryDirectory(prefix="rondel-mcp-") as private:
            os.mkfifo(lifeline := Path(private, "lifeline"))
            command = [str(expand_home(server.command or "")), *server.args]
            parameters = StdioServerParameters(
                command="/bin/sh", args=["-c", _WATCHED, str(lifeline), *command], env=env, cwd=self._folder
            )
            with lifeline.open("r+b", buffering=0):
                async with stdio_client(parameters, errors) as streams:  # type: ignore[arg-type]
                    yield streams

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        token = self._settings.get(self._server.token_env or "")
        async with (
            httpx2.AsyncClient(
                headers={"authorization": f"Bearer {token}"} if token else {},
                timeout=httpx2.Timeout(None, connect=30),
                event_hooks={"response": [_check_status]},
            ) as http,
            # By default the SDK drops a result of over 1 MB, and ends every call when one request fails.
            streamable_http_client(
                self._server.url or "",
                http_client=http,
                max_sse_event_size=None,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


async def _check_status(response: httpx2.Response) -> None:
    """Raise `_StatusError` if the token is rejected, or if the response to a tool call is not an MCP message.

    A proxy's error page is an example of the second case.
    """
    request, status = response.request, response.status_code
    if request.method != "POST" or response.is_redirect:
        return
    if json.loads(request.content).get("method") != "tools/call":
        if status in (401, 403):
            raise _StatusError(response, ". Check its `token_env`")
        return
    kind = response.headers.get("content-type", "").lower()
    is_answer = status == 200 and kind.startswith(("application/json", "text/event-stream"))
    if is_answer or status == 404:  # The SDK reads a 404 as the end of the session.
        return
    body = (await response.aread()).decode(errors="replace")
    if not (kind.startswith("application/json") and '"jsonrpc"' in body):
        raise _StatusError(response, f" ({excerpt(redact(body), 300)})" if body.strip() else "")


def _described(error: BaseException, printed: str) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, httpx2.RequestError) and isinstance(error, ConnectionClosedError):
        error = error.__cause__
    if isinstance(error, TimeoutError):
        reason = f"it did not answer in {_START_SECONDS} s"
    else:
        reason = (
            "it ended" if isinstance(error, ConnectionClosedError) and printed else str(error) or repr(error)
        )
    return redact(f"{reason}. It printed: {excerpt(printed, 600)}" if printed.strip() else reason).rstrip(".")
