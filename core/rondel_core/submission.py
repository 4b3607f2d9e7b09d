"""What a run was asked to do. It is stored once and never changes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rondel_core.plan import Node
from rondel_core.refs import Ref


@dataclass(frozen=True)
class Submission:
    flow: dict[str, Any]
    """The flow model's data, with sub-flows inside it."""
    plan: Node
    input: Ref = None
    inputs: dict[str, Ref] = field(default_factory=dict)
    files: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For each `for_each` over a file, by its step's index: the items' key and their count."""
    model: str | None = None
    """Replaces every model in the flow."""
    default_model: str | None = None
    """`RONDEL_MODEL` as the submitter had it, so that a resume from another shell does not change it."""
