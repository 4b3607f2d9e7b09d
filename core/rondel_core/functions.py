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
"""Variables whose names start so are a front end's own, and users are not shown them."""
_RUNS_REMEMBERED = 1000


@dataclass
class RecordedCall:
    """One call of a marked function, inside a durable one."""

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
    """Each one's scope and limits."""
    place: str
    """Tells the run from the step's others, and is the same after a crash and in a fork."""


class StepServices(Protocol):
    """What a step's own code can ask of its worker. Each may block."""

    exit_code: int | None
    output: str | None
    has_unmetered_key: bool

    def access(self) -> tuple[str, str]:
        """The gateway's URL, and this step's key."""

    def begin_call(self, digest: str, depth: int) -> RecordedCall: ...

    def end_call(self, call: RecordedCall, name: str, returned: tuple[Any] | None) -> None:
        """`returned` is None if it raised."""

    def as_parent(self, digest: str) -> Parent: ...


@dataclass
class Invocation:
    run_id: str
    key: str
    """The same for every attempt at this call, and different for every other call."""
    store: Any
    meter: StepServices
    arguments: dict[str, Any] = field(default_factory=dict)
    names: dict[str, Any] = field(default_factory=dict)
    """What the step can read: built-in names and, for a `context` call, every variable."""
    variables: dict[str, Any] = field(default_factory=dict)
    """For a `context` call. Changes made here are stored."""
    folder: Path | None = None
    """For a file tool: all that it may touch."""
    workspace: Path | None = None
    """In an `optimize` of a repository: the try's copy."""
    abandoned: Future[None] = field(default_factory=Future)
    """Done once nobody waits for the result any more."""
    is_check: bool = False
    """The call is a loop's condition or a step's guard."""
    warnings: list[str] = field(default_factory=list)
    """They are added to the run's when the call ends."""
    recorded_call: str = ""
    """The id of the marked function's call that this is inside."""
    recording_depth: int = 0
    """1 in a durable function, and one more in each marked function that it calls."""

    def when_abandoned(self, act: Callable[[], object]) -> None:
        """At once, if it already is."""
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
    """Its callables may block: each call gets a thread."""

    call: Callable[[Invocation], Returned]
    describe: Callable[[], dict[str, Any]] | None = None
    """Its `description` and `parameters`, for a model."""
    needs_approval: Callable[[Invocation], bool] | None = None
    parse: Callable[[Any], Any] | None = None
    """Turns a reply's JSON into a typed value, or raises `ValueError`."""

    server: McpServer | None = None
    """In place of all the above: an MCP server that a Python program defines."""


FunctionTable = Mapping[str, Function]


class Functions:
    """A process's functions. Two flows of one shape name theirs alike, so a digest alone does not tell whose they are."""

    def __init__(self) -> None:
        self.named: dict[str, Function] = {}
        """Marked for any flow. Of two with one name, the later."""
        self.of_module: dict[str, FunctionTable] = {}
        """Those that each `--app` module marked, by its `module_key`."""
        self.of_flow: dict[tuple[str, str], tuple[dict[str, Any], FunctionTable]] = {}
        """The flows in those modules with their functions, by `module:variable` and digest."""
        self.of_run: dict[str, FunctionTable] = {}
        """Of the runs that this process is working on."""
        self.nested_runs: set[str] = set()
        """The runs that a function has started, while this process works on them."""
        self.threads_before: dict[int, set[threading.Thread]] = {}
        """For each durable function that is running: the threads that it cannot have started."""
        self._started_here: FIFOCache[tuple[str, str], FunctionTable] = FIFOCache(_RUNS_REMEMBERED)
        self._lock = threading.Lock()

    def remember(self, run_id: str, flow_hash: str, functions: FunctionTable) -> None:
        """For the run and its forks, for as long as it is among the latest."""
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
        # A run that does not name its flow's variable is known only by its shape and its target.
        variable = (app.target or "").partition(".py:")[2]
        fitting = [table for name, table in loaded.items() if variable in ("", name.partition(":")[2])]
        return fitting[0] if len(fitting) == 1 else {}


def module_key(written: str) -> str:
    """The same for `app`, `pkg.app` and `src/app.py`, since a worker may be given it in another form."""
    return Path(written).stem if written.endswith(".py") else written.rpartition(".")[2]


def idempotency_key_for(run_id: str, stamp: str, address: str) -> str:
    return hashlib.sha256(f"{run_id} {stamp} {address}".encode()).hexdigest()[:32]


FUNCTIONS = Functions()
CURRENT: ContextVar[Invocation] = ContextVar("invocation")
