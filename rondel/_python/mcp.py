"""`MCP`: a server whose tools an agent may call."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from rondel._python.adapters import faults_of, listed
from rondel_core.config.settings import McpServer
from rondel_core.errors import InputError


class MCP:
    """An MCP server, to be listed in an agent's `tools`.

    The server's settings are never stored, so `env` may hold a secret.
    """

    def __init__(
        self,
        command: str | None = None,
        args: Sequence[str | Path] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        url: str | None = None,
        token_env: str | None = None,
        timeout: str | float = 300,
        name: str = "server",
        tools: Sequence[str] = (),
    ) -> None:
        """Describe how to start or reach the server.

        With no `args`, `command` may be a whole command line, or a URL. If `tools` is given, the agent is
        offered only the tools that it names.
        """
        if command and command.startswith(("http://", "https://")):
            command, url = None, command
        try:
            if command and args is None and not Path(command[:255]).is_file():
                command, *args = shlex.split(command)
            self._server = McpServer.model_validate(
                {"command": command, "args": [str(each) for each in listed(args)], "env": env or {}}
                | {"cwd": cwd and str(cwd), "url": url, "token_env": token_env, "timeout": timeout}
            )
        except ValueError as error:
            raise InputError(
                f"MCP(...): {faults_of(error) if isinstance(error, ValidationError) else error}"
            ) from None
        self.name, self._tools = name, list(listed(tools))

    def __repr__(self) -> str:
        return f"MCP(name={self.name!r})"
