"""Which fields of a command's value a flow reads.

That decides whether a non-zero exit, or output that is too long to keep whole, fails the step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rondel_core.flow.model import OptimizeStep, Step


@dataclass(frozen=True)
class CommandUse:
    reads_status: bool = False
    """The flow reads its `ok` or its `exit_code`, so the flow decides what a failure means."""
    must_succeed: bool = False
    """Unless the flow reads its status, any exit but 0 fails the step. It is `timed`, or a step of `confirm`."""
    needs_whole_output: bool = False
    """The flow reads its `stdout`, and never asks whether that was `truncated`."""


def use_of_command(line: Sequence[Step], dotted_reads: Iterable[str]) -> CommandUse:
    """How the flow uses a command's value.

    `line` is the steps around the command, and then the command. Reads of those outer steps count too,
    because a step may pass on the value of a step inside it.
    """
    holders = {"previous_result", *(step.variable for step in line)}
    fields = {
        field for name in dotted_reads for holder, field in pairwise(name.split(".")) if holder in holders
    }
    # `optimize` itself reads the exit status and the output of the last step of `propose`.
    is_try = any(
        isinstance(around, OptimizeStep) and around.optimize.propose[-1] is step
        for around, step in pairwise(line)
    )
    confirming = [
        step is around.optimize.confirm[-1] and step is line[-1]
        for around, step in pairwise(line)
        if isinstance(around, OptimizeStep) and any(step is each for each in around.optimize.confirm)
    ]
    return CommandUse(
        must_succeed=bool(confirming) or getattr(line[-1], "timed", False),
        reads_status=is_try or any(confirming) or not fields.isdisjoint({"ok", "exit_code"}),
        needs_whole_output=is_try or ("stdout" in fields and "truncated" not in fields),
    )
