"""Preparing a call that a model asked for, and the listing of a step's MCP tools."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rondel_activities.builtin.file_tools import FILE_FUNCTIONS
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.functions.prepared import PreparedCall, refusing
from rondel_activities.tools.long_results import read_result
from rondel_activities.tools.mcp_servers import McpServers, ServerUse, outcome_unknown
from rondel_activities.tools.offering import ListedTool, offered_tools
from rondel_core.compaction.view import READ_RESULT
from rondel_core.config.mcp_servers import configured_server
from rondel_core.config.settings import Settings
from rondel_core.flow.mcp_names import OWN, McpName
from rondel_core.flow.queries import servers_of
from rondel_core.functions import Function, Invocation, Returned
from rondel_core.home_paths import expand_home
from rondel_core.messages.tasks import LISTED, FunctionTask
from rondel_core.replies.parsing import parse_json
from rondel_core.text import excerpt
from rondel_repositories.copies import Copy
from rondel_store.runs.values import Values

Result = TypeVar("Result")


@dataclass(frozen=True)
class ToolAccess:
    """Lets a function's thread use the worker's MCP servers, which run on the worker's event loop."""

    servers: McpServers
    loop: asyncio.AbstractEventLoop
    settings: Settings
    was_begun: bool
    """Whether an earlier attempt at the task was interrupted, and so may already have sent the tool call."""

    def use_of(self, name: str, run: StoredRun, copy: Copy | None = None) -> ServerUse:
        function = McpName(name, None).function
        server = (run.function(function).server if function else None) or configured_server(
            name, self.settings
        )
        if server.url:
            return ServerUse(name.removeprefix(OWN), server, None)
        submitted_in = Path(run.submission.folder or "")
        start = copy.folder if copy else submitted_in if submitted_in.is_dir() else Path.cwd()
        folder = (start / expand_home(server.cwd or "")).absolute()
        return ServerUse(name.removeprefix(OWN), server, folder, not (copy and folder.is_relative_to(start)))

    def wait_for(self, work: Coroutine[Any, Any, Result], invocation: Invocation) -> Result:
        done = asyncio.run_coroutine_threadsafe(work, self.loop)
        invocation.when_abandoned(done.cancel)
        return done.result()


def prepare_listing(
    task: FunctionTask, run: StoredRun, invocation: Invocation, access: ToolAccess
) -> PreparedCall:
    step = run.step(task.node)
    uses = {name: access.use_of(name, run) for name in servers_of(step)}

    def list_tools(invocation: Invocation) -> Returned:
        listing: dict[str, list[ListedTool]] = {}
        for name, use in uses.items():
            listing[name], left_out = access.wait_for(access.servers.list_tools(use), invocation)
            invocation.warnings += left_out
        for user in step.tool_users():
            # Check the step's tool names against the listing before returning it. If a name is wrong, the
            # listing is not recorded, so a resumed run asks the server again.
            offered_tools(run, user, listing)
        return Returned(listing)

    return PreparedCall(step, "tools", Function(list_tools), invocation, is_remote=True)


def prepare_tool(
    task: FunctionTask,
    run: StoredRun,
    stored: Values,
    invocation: Invocation,
    copy: Copy | None,
    access: ToolAccess,
) -> PreparedCall:
    """Prepare the tool call that a model asked for.

    An unknown tool or malformed arguments do not fail the step: the model gets the error as the tool's
    answer.
    """
    entries, options = stored.conversation(task.thread), run.tool_options(task.node, task.party)
    asked = entries[-1].tool_calls[task.position]["function"]
    offered = offered_tools(run, options, stored.resolve(task.names.get(LISTED)))
    name, tool = asked["name"], offered.get(asked["name"])
    reader = Function(lambda invocation: Returned(read_result(entries, invocation.arguments)))
    call = PreparedCall(run.step(task.node), name, tool.function if tool else reader, invocation)
    if tool is None and name != READ_RESULT:
        return refusing(call, f"Error: there is no tool `{name}`. The tools are: {', '.join(offered)}.")
    try:
        invocation.arguments = {**parse_json(asked["arguments"].strip() or "{}")}
    except (ValueError, TypeError) as error:
        wrote = excerpt(asked["arguments"], 500)
        return refusing(call, f"Error: the arguments must be one JSON object ({error}). You wrote: {wrote}")
    if tool and tool.server and tool.listed:
        return _on_server(call, access.use_of(tool.server, run, copy), tool.listed, access)
    if name in FILE_FUNCTIONS:
        invocation.folder = run.folder(options.workspace, run.variables(stored, task.names), copy)
    return call


def _on_server(call: PreparedCall, use: ServerUse, tool: ListedTool, access: ToolAccess) -> PreparedCall:
    def send(invocation: Invocation) -> Returned:
        if access.was_begun and not tool["is_safe_to_repeat"]:
            return Returned(outcome_unknown("the worker stopped while it was under way"))
        return Returned(
            access.wait_for(access.servers.call(use, tool["name"], invocation.arguments), invocation)
        )

    return replace(call, function=replace(call.function, call=send), is_remote=True)
