"""Finding an MCP server's settings, and what is wrong with them before it is started."""

from __future__ import annotations

from rondel_core.config.settings import McpServer, Settings
from rondel_core.errors import StepError, did_you_mean

SERVER_FAILED = "MCP_SERVER_FAILED"


def configured_server(name: str, settings: Settings) -> McpServer:
    if name not in settings.config.mcp:
        hint = did_you_mean(name, settings.config.mcp) or f" Add [mcp.{name}] to {settings.config_path}."
        raise StepError(f"There is no MCP server `{name}`.{hint}", code=SERVER_FAILED)
    return settings.config.mcp[name]


def require_variables(name: str, server: McpServer, settings: Settings) -> None:
    for variable in (server.token_env, *server.pass_env):
        if variable and not settings.get(variable):
            raise StepError(
                f"The MCP server `{name}` needs {variable}, which is not set.", code=SERVER_FAILED
            )
