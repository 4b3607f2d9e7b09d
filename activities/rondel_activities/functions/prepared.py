"""A call that is ready to be made."""

from __future__ import annotations

from dataclasses import dataclass

from rondel_activities.builtin.shell import Command
from rondel_activities.repository.workbench import WorkFiles
from rondel_core.flow.model import Step
from rondel_core.functions import Function, Invocation, Returned


@dataclass(frozen=True)
class PreparedCall:
    step: Step
    name: str
    function: Function
    invocation: Invocation
    files: WorkFiles | None = None
    is_remote: bool = False
    """Whether the call runs in an MCP server, or is a model's command. Such a call is never blamed for a worker's crash."""
    command: Command | None = None


def refusing(call: PreparedCall, why: str) -> PreparedCall:
    """In place of a tool call that is not made: a call that tells the model why."""
    return PreparedCall(call.step, call.name, Function(lambda _: Returned(why, failed=True)), call.invocation)
