"""What planning a flow gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rondel_core.messages.skeleton import Node

Location = tuple[str | int, ...]


@dataclass(frozen=True)
class Finding:
    """A problem at a place in the flow model. The reader of a file turns the place into a line."""

    code: str
    message: str
    at: Location
    word: str | None = None
    """Text to search for in a long template, to find the line that the problem is on."""


@dataclass(frozen=True)
class Written:
    source: Any
    """An expression, or a value with templates anywhere inside it."""
    is_template: bool
    at: Location


@dataclass
class Plan:
    root: Node
    errors: list[Finding] = field(default_factory=list)
    dotted_reads: list[tuple[str, Location]] = field(default_factory=list)
    reads_input: bool = False
    locations: list[Location] = field(default_factory=list)
    """Where each step is, by its index."""
    written: list[Written] = field(default_factory=list)
    """Every template and expression that reads a variable."""
    unused_edits: list[int] = field(default_factory=list)
    """The indexes of the approvals with an `edit` after which some step still uses the unedited text."""

    def refuse(self, code: str, message: str, at: Location, word: str | None = None) -> None:
        if (finding := Finding(code, message, at, word)) not in self.errors:
            self.errors.append(finding)
