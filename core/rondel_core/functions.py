"""Users' functions, as the engine sees them. They are found by name; no code is ever stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HIDDEN_PREFIX = "__"
"""Variables whose names start so are a front end's own, and users are not shown them."""


@dataclass
class Invocation:
    run_id: str
    key: str
    """The same for every attempt at this call, and different for every other call."""
    store: Any
    arguments: dict[str, Any] = field(default_factory=dict)
    names: dict[str, Any] = field(default_factory=dict)
    """What the step can read: built-in names and, for a `context` call, every variable."""
    variables: dict[str, Any] = field(default_factory=dict)
    """For a `context` call. Changes made here are stored."""
    folder: Path | None = None
    """For a file tool: all that it may touch."""
    on_abandon: list[Callable[[], object]] = field(default_factory=list)
    """Called if nobody waits for the result any more."""


@dataclass
class Returned:
    value: Any = None
    stop: bool = False
    """End the run here."""
    passed: bool = True
    """For a condition or a guard."""
    feedback: Any = None


@dataclass(frozen=True)
class Function:
    """Its callables may block: each call gets a thread."""

    call: Callable[[Invocation], Returned]
    describe: Callable[[], dict[str, Any]] | None = None
    """Its `description` and `parameters`, for a model."""
    needs_approval: Callable[[Invocation], bool] | None = None
    parse: Callable[[Any], Any] | None = None
    """Turns a reply's JSON into a typed value, or raises `ValueError`."""


class Functions:
    """A process's functions: a run's own, then its flow's, then those marked for any flow."""

    def __init__(self) -> None:
        self.named: dict[str, Function] = {}
        self.of_flow: dict[str, Mapping[str, Function]] = {}
        self.of_run: dict[str, Mapping[str, Function]] = {}

    def find(self, name: str, run_id: str, flow_hash: str) -> Function | None:
        return (
            self.of_run.get(run_id, {}).get(name)
            or self.of_flow.get(flow_hash, {}).get(name)
            or self.named.get(name)
        )


FUNCTIONS = Functions()
CURRENT: ContextVar[Invocation] = ContextVar("invocation")
