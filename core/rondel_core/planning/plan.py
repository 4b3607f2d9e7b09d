"""What planning a flow gives."""

from __future__ import annotations

from dataclasses import dataclass, field

from rondel_core.messages.skeleton import Node

Location = tuple[str | int, ...]


@dataclass(frozen=True)
class Finding:
    """A problem at a place in the flow model. The reader of a file turns the place into a line."""

    code: str
    message: str
    at: Location
    word: str | None = None
    """Text to look for, to pick the line inside a long template."""


@dataclass
class Plan:
    root: Node
    errors: list[Finding] = field(default_factory=list)
    dotted_reads: list[tuple[str, Location]] = field(default_factory=list)
    reads_input: bool = False
    locations: list[Location] = field(default_factory=list)
    """Where each step is, by its index."""
    item_fields: dict[int, set[str]] = field(default_factory=dict)
    """The fields of `item` that each `for_each` reads, by its index."""

    def refuse(self, code: str, message: str, at: Location, word: str | None = None) -> None:
        if (finding := Finding(code, message, at, word)) not in self.errors:
            self.errors.append(finding)
