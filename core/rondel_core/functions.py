"""Users' functions, as the engine sees them, and what they can ask of their worker."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from rondel_core.config.settings import McpServer
from rondel_core.strands import Strand

HIDDEN_PREFIX = "__"
"""Variables with this prefix are internal to a front end, and are not shown to users."""


@dataclass(frozen=True)
class MarkedCall:
    """A call of a marked function that a durable function is about to make."""

    digest: str
    """The same for two calls only if they are of one function, with equal arguments."""
    name: str
    shown: str
    """The call as messages show it, such as `pay('a.pdf')`."""


@dataclass
class CallEnding:
    """How the call of a marked function ended."""

    value: Any = None
    error: Exception | None = None
    changes: Any = None
    """What the function changed in its arguments, in the form in which a replay makes those changes."""
    shared: list[Any] = field(default_factory=list)
    """Where the result and the arguments hold one and the same object, so that a replay gives no mere copy."""
    edits: tuple[str, str] | None = None
    """The trees of the repository's copy before and after the call, if they differ."""
    obstacle: str | None = None
    """Why a replay of this call could be wrong, if it could."""


@dataclass(frozen=True)
class RecordedCall:
    id: str
    key: str
    """What its idempotency key is made from. A call that repeats one which raised has that call's `key`."""
    ending: CallEnding | None = None
    """The ending that is on record. If there is none, the function has to be called."""


@dataclass(frozen=True)
class Parent:
    """The step inside which a run is started."""

    run_id: str
    stamp: str
    address: str
    budgets: list[tuple[str, dict[str, Any]]]
    """The scope and the limits of each budget that applies to the step."""
    place: str
    """Distinguishes the new run from others that the step starts. It is the same after a crash and in a fork.
    """


class StepServices(Protocol):
    """What a step's code can ask of its worker.

    The methods must be called from the task or thread that asks, since its calls are replayed to it.
    """

    def access(self) -> tuple[str, str]:
        """The gateway's URL, and this step's key."""

    def begin_call(self, call: MarkedCall, *, is_awaited: bool) -> Future[RecordedCall]: ...

    def end_call(self, call: RecordedCall, ending: CallEnding) -> Future[None]: ...

    def abandon_call(self, call: RecordedCall) -> None:
        """The call was cancelled or interrupted. It stays on record as begun."""

    def ask(self, question: dict[str, Any], timeout: float | None) -> Future[dict[str, Any]]:
        """Ask a person for approval. The future's result is the answer."""

    def sleep(self, seconds: float) -> Future[Any]: ...

    def as_parent(self, digest: str) -> Parent: ...

    def flag_bill(self, reason: str) -> None:
        """Record that the bill may lack calls, and warn the user with `reason`."""

    def warn(self, message: str) -> None: ...

    @property
    def is_closed(self) -> bool:
        """Whether the step's code has ended, or has been given up."""


class FileHistory(Protocol):
    def tree_now(self) -> str: ...

    def redo(self, before: str, after: str) -> None:
        """Make the files that differ between two trees as they are in the second."""


@dataclass
class Invocation:
    run_id: str
    key: str
    """The idempotency key: the same for every attempt at this call, and different for every other call."""
    store: Any
    meter: StepServices
    arguments: dict[str, Any] = field(default_factory=dict)
    names: dict[str, Any] = field(default_factory=dict)
    """What the step can read: built-in names and, for a `context` call, every variable."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The flow's variables, if this is a `context` call. Changes that the function makes to them are stored.
    """
    folder: Path | None = None
    """For a file tool: the only folder that it may read or write."""
    workspace: Path | None = None
    """The copy of a repository in which the call works, if there is one."""
    files: FileHistory | None = None
    """That copy's files, if the call may change them."""
    write_guard: Callable[[Path], None] | None = None
    """Raises if the user's code may not write to a path."""
    abandoned: Future[None] = field(default_factory=Future)
    """Becomes done when nobody waits for the call's result any more, as after a timeout."""
    is_check: bool = False
    """The call is a loop's condition or a step's guard."""
    warnings: list[str] = field(default_factory=list)
    """Warnings that are added to the run when the call ends."""
    recorded_calls: tuple[str, ...] = ()
    """The ids of the `RecordedCall`s inside which this code runs, outermost first."""
    is_durable: bool = False
    """The code runs inside a durable function, so the calls of marked functions are recorded."""
    strand: Strand | None = None
    """The task or thread in which the user's function began. None while only Rondel's own code runs."""

    def when_abandoned(self, act: Callable[[], object]) -> None:
        """Call `act` when the invocation is abandoned, or at once if it already has been."""
        self.abandoned.add_done_callback(lambda _: act())


@dataclass
class Returned:
    value: Any = None
    stop: bool = False
    """End the run here."""
    passed: bool = True
    """For a condition or a guard."""
    feedback: Any = None
    marker_doubt: str | None = None
    failed: bool = False
    """For a tool: the value says what went wrong."""


@dataclass(frozen=True)
class Function:
    """A function that a step or a model can call. Its callables may block, since each call gets a thread."""

    call: Callable[[Invocation], Returned]
    describe: Callable[[], dict[str, Any]] | None = None
    """Returns the `description` and `parameters` with which the function is offered to a model as a tool."""
    needs_approval: Callable[[Invocation], bool] | None = None
    parse: Callable[[Any], Any] | None = None
    """Turns a reply's JSON into a typed value, or raises `ValueError`."""

    server: McpServer | None = None
    """An MCP server that a Python program defines. If this is set, the other fields are not used."""


FunctionTable = Mapping[str, Function]
RUN_COMMAND = Function(
    lambda _: Returned("Error: this step has no copy of a repository to run a command in.", failed=True),
    lambda: {
        "description": "Run a shell command in the repository, and see its exit status and the end of its output.",
        "parameters": {
            "type": "object",
            "properties": {
                "command": {"type": "string"},
                "timeout": {
                    "type": "integer",
                    "description": "In seconds: 120 unless given, and at most 1800.",
                },
            },
            "required": ["command"],
        },
    },
)
"""The built-in tool. Where a step has a copy, the worker puts the real call in its place."""


def idempotency_key_for(run_id: str, stamp: str, address: str) -> str:
    return hashlib.sha256(f"{run_id} {stamp} {address}".encode()).hexdigest()[:32]


CURRENT: ContextVar[Invocation | None] = ContextVar("invocation", default=None)
NESTED_RUNS: set[str] = set()
"""The runs that a function has started, while this process works on them."""
STARTED_BY: WeakKeyDictionary[threading.Thread, Invocation] = WeakKeyDictionary()
"""The threads that a user's function has started by hand. They do not have its context."""


def running_call() -> Invocation:
    """The call in which this code runs, for code that Rondel only ever calls in one."""
    invocation = CURRENT.get()
    assert invocation is not None
    return invocation


def step_that_started_this_thread() -> Invocation | None:
    starter = STARTED_BY.get(threading.current_thread())
    return starter if starter and not starter.meter.is_closed and not CURRENT.get() else None
