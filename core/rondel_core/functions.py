"""Users' functions, as the engine sees them. They are found by name; no code is ever stored."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from cachetools import FIFOCache

from rondel_core.config.settings import McpServer
from rondel_core.flow.sameness import is_same_program
from rondel_core.messages.submission import FORMAT, App, Submission

HIDDEN_PREFIX = "__"
"""Variables with this prefix are internal to a front end, and are not shown to users."""
_RUNS_REMEMBERED = 1000


@dataclass
class RecordedCall:
    """One call of a marked function from inside a durable function, with its result if that is recorded."""

    id: str
    is_recorded: bool = False
    value: Any = None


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
    """The services that a step's code can ask of its worker. Every method may block."""

    exit_code: int | None
    output: str | None
    has_unmetered_key: bool

    def access(self) -> tuple[str, str]:
        """The gateway's URL, and this step's key."""

    def begin_call(self, digest: str, depth: int) -> RecordedCall: ...

    def end_call(self, call: RecordedCall, name: str, returned: tuple[Any] | None) -> None:
        """Record the end of a call. `returned` holds its result in a tuple, or is None if the call raised."""

    def as_parent(self, digest: str) -> Parent: ...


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
    """In an `optimize` of a repository: the try's copy."""
    abandoned: Future[None] = field(default_factory=Future)
    """Becomes done when nobody waits for the call's result any more, as after a timeout."""
    is_check: bool = False
    """The call is a loop's condition or a step's guard."""
    warnings: list[str] = field(default_factory=list)
    """Warnings that are added to the run when the call ends."""
    recorded_call: str = ""
    """The id of the `RecordedCall` inside which this code runs, or empty if there is none."""
    recording_depth: int = 0
    """How deeply recorded calls are nested here.

    It is 0 outside a durable function, 1 directly inside it, and one more in each marked function below it.
    """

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


class Functions:
    """The registry of the users' functions in this process.

    Two flows with the same structure have the same digest and the same names for their functions. So
    functions are also kept by run and by module, to tell which flow they belong to.
    """

    def __init__(self) -> None:
        self.named: dict[str, Function] = {}
        """Marked functions that any flow may call, by name. A later function replaces an earlier one."""
        self.of_module: dict[str, FunctionTable] = {}
        """The functions that each `--app` module marked, by the module's `module_key`."""
        self.of_flow: dict[tuple[str, str], tuple[dict[str, Any], FunctionTable]] = {}
        """Each flow in an `--app` module, with its functions, by `module:variable` and the flow's digest."""
        self.of_run: dict[str, FunctionTable] = {}
        """The functions of each run that this process is working on, by the run's id."""
        self.nested_runs: set[str] = set()
        """The runs that a function has started, while this process works on them."""
        self.threads_before: dict[int, set[threading.Thread]] = {}
        """For each running durable function: the threads that already existed when it started.

        Any other thread may have been started by that function.
        """
        self._started_here: FIFOCache[tuple[str, str], FunctionTable] = FIFOCache(_RUNS_REMEMBERED)
        self._lock = threading.Lock()

    def remember(self, run_id: str, flow_hash: str, functions: FunctionTable) -> None:
        """Keep a run's functions for the run and its forks, until newer runs push them out of the cache."""
        with self._lock:
            self._started_here[run_id, flow_hash] = functions

    def find(self, name: str, run_id: str, flow_hash: str, submission: Submission) -> Function | None:
        modules = reversed(submission.app.modules) if submission.app else ()
        tables = (
            self.of_run.get(run_id, {}),
            self._of_python_flow(run_id, flow_hash, submission),
            *(self.of_module.get(module_key(module), {}) for module in modules),
            self.named,
        )
        return next((table[name] for table in tables if name in table), None)

    def _of_python_flow(self, run_id: str, flow_hash: str, submission: Submission) -> FunctionTable:
        app = submission.app or App("")
        if not app.target and (own := self._started_here.get((submission.origin or run_id, flow_hash))):
            return own
        loaded = {
            name: functions
            for (name, digest), (flow, functions) in list(self.of_flow.items())
            if digest == flow_hash or (submission.format < FORMAT and is_same_program(submission, flow))
        }
        if app.flow_name:
            return loaded.get(app.flow_name, {})
        # The run does not record which variable held its flow. So use a loaded flow only if it is the single
        # one that matches the run's flow and the variable in the run's target, if the target names one.
        variable = (app.target or "").partition(".py:")[2]
        fitting = [table for name, table in loaded.items() if variable in ("", name.partition(":")[2])]
        return fitting[0] if len(fitting) == 1 else {}


def module_key(written: str) -> str:
    """A module's bare name: `app` for each of `app`, `pkg.app` and `src/app.py`.

    A worker may be given the module in a different form from the one that the run was submitted with.
    """
    return Path(written).stem if written.endswith(".py") else written.rpartition(".")[2]


def idempotency_key_for(run_id: str, stamp: str, address: str) -> str:
    return hashlib.sha256(f"{run_id} {stamp} {address}".encode()).hexdigest()[:32]


FUNCTIONS = Functions()
CURRENT: ContextVar[Invocation] = ContextVar("invocation")
