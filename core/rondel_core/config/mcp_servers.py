"""Looking up an MCP server's settings, and checking that the variables it needs are set."""

from __future__ import annotations

from rondel_core.config.settings import McpServer, Settings, withheld_message
from rondel_core.errors import StepError, did_you_mean

SERVER_FAILED = "MCP_SERVER_FAILED"


def configured_server(name: str, settings: Settings) -> McpServer:
    if name not in settings.config.mcp:
        hint = did_you_mean(name, settings.config.mcp) or f" Add [mcp.{name}] to {settings.config_path}."
        raise StepError(f"There is no MCP server `{name}`.{hint}", code=SERVER_FAILED)
    return settings.config.mcp[name]


def variables_for(server: McpServer, settings: Settings) -> Settings:
    """The settings in which to look up the variables that are passed to a server.

    If a folder's `.env` chose `RONDEL_HOME`, it also chose the config.toml there. A server from that file
    then gets only the variables of the `.env`, and no secret from the environment.
    """
    return settings.secrets_for("RONDEL_HOME") if server in settings.config.mcp.values() else settings


def require_variables(name: str, server: McpServer, settings: Settings) -> None:
    for variable in (server.token_env, *server.pass_env):
        if variable and not variables_for(server, settings).get(variable):
            if settings.get(variable):
                raise StepError(withheld_message(variable, "RONDEL_HOME"), code=SERVER_FAILED)
            raise StepError(
                f"The MCP server `{name}` needs {variable}, which is not set.", code=SERVER_FAILED
            )
