"""A flow's skeleton: all that the workflow needs to walk it, and none of its text.

These classes are stored in Temporal's history, so a field can be added with a default, never changed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["prompt", "repeat", "talk", "for_each", "parallel", "if", "set", "flow"]
ROOT = -1


@dataclass
class Loop:
    cap: int = 0
    """Iterations or rounds at most. A `for_each` learns its count when it starts."""
    conditions: int = 0
    scored: bool = False
    check_reads: list[str] = field(default_factory=list)
    body_names: list[str] = field(default_factory=list)
    """The variables that make up `previous` and `best`."""
    keep: str | None = None
    collect: bool = False
    concurrency: int = 1
    parties: list[str] = field(default_factory=list)
    opening_reads: list[str] = field(default_factory=list)
    """What `over` or `topic` reads."""


@dataclass
class Node:
    index: int
    """The step's position in `flow.walk`, or `ROOT`."""
    id: str
    kind: Kind
    reads: list[str] = field(default_factory=list)
    when: list[str] | None = None
    """What `when` reads; None if the step has none."""
    output: list[str] | None = None
    """What a flow's `output` reads; None if it has none."""
    timeout: float | None = None
    retries: int | None = None
    on_error: Literal["fail", "continue"] = "fail"
    steps: list[Node] = field(default_factory=list)
    otherwise: list[Node] = field(default_factory=list)
    loop: Loop = field(default_factory=Loop)
    introduces: list[str] = field(default_factory=list)
    """Variables that exist only through this step. Cleared, so that no earlier pass shows through."""
