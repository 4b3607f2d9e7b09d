"""What a flow does with the value of a command. That decides what the command may leave out, and still succeed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rondel_core.flow.model import OptimizeStep, Step


@dataclass(frozen=True)
class CommandUse:
    reads_status: bool = False
    """The flow reads its `ok` or its `exit_code`, so the flow decides what a failure means."""
    needs_whole_output: bool = False
    """The flow reads its `stdout`, and never asks whether that was `truncated`."""


def use_of_command(line: Sequence[Step], dotted_reads: Iterable[str]) -> CommandUse:
    """`line` is the command with the steps around it, any of which may give its value as their own."""
    holders = {"previous_result", *(step.variable for step in line)}
    fields = {
        field for name in dotted_reads for holder, field in pairwise(name.split(".")) if holder in holders
    }
    # The last step of `propose` is read by `optimize` itself.
    is_try = any(
        isinstance(around, OptimizeStep) and around.optimize.propose[-1] is step
        for around, step in pairwise(line)
    )
    return CommandUse(
        reads_status=is_try or not fields.isdisjoint({"ok", "exit_code"}),
        needs_whole_output=is_try or ("stdout" in fields and "truncated" not in fields),
    )
