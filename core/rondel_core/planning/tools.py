"""Checking a step's tools and its compaction."""

from __future__ import annotations

from rondel_core.errors import did_you_mean
from rondel_core.flow.mcp_names import mcp_name, mcp_names
from rondel_core.flow.model import PromptStep, Step, TalkStep
from rondel_core.flow.parts import ToolOptions
from rondel_core.flow.queries import compact_of
from rondel_core.planning.plan import Location, Plan


def check_tools(user: ToolOptions, at: Location, plan: Plan) -> None:
    """Check a step's `tools` and `approve_tools`.

    A name in `approve_tools` that matches no tool is refused, since a typo would let calls run unapproved.
    """
    if any(not name.server for name in mcp_names(user)):
        plan.refuse("INVALID_VALUE", "Write an MCP server as `mcp:NAME`, or `mcp:NAME/TOOL`.", (*at, "tools"))
    known = {*user.tools, *(name.rpartition(".")[2] for name in user.tools)}
    servers = {name.server for name in mcp_names(user)}
    for name in user.approve_tools:
        # An MCP server's tools are known only at run time, so a name that may be one of them is checked then.
        may_be_a_servers = named.server in servers if (named := mcp_name(name)) else bool(servers)
        if name not in known and not may_be_a_servers:
            message = (
                f"`approve_tools` names `{name}`, which is not under `tools`.{did_you_mean(name, known)}"
            )
            plan.refuse("UNKNOWN_NAME", message, (*at, "approve_tools"))


def check_compact(step: Step, at: Location, plan: Plan) -> None:
    has_window = (isinstance(step, PromptStep) and (step.window or step.window_tokens)) or (
        isinstance(step, TalkStep) and step.talk.window
    )
    if has_window and compact_of(step):
        message = "`window` drops older messages, and `compact` summarises them. Use one of the two."
        plan.refuse("CONFLICTING_KEYS", message, at)
