"""What the client, the workflow and the activities say to each other.

All of it lands in Temporal's history. So it holds names, counters and references but no text, and a
field can be added with a default, never changed.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter

from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import Node

WORKFLOW = "rondel.run"
PROGRESS_QUERY = "progress"
WAKE_SIGNAL = "wake"

TURN = "rondel.turn"
CALL = "rondel.call"
RECALL = "rondel.recall"
EVALUATE = "rondel.evaluate"
RECORD = "rondel.record"
FINISH = "rondel.finish"

StopReason = Literal[
    "passed", "finished", "max_iterations", "stalled", "budget", "stopped", "rejected", "cancelled", "failed"
]
StepStatus = Literal["running", "completed", "skipped", "failed", "cancelled"]
UNMET: frozenset[str] = frozenset({"max_iterations", "stalled", "budget", "rejected"})
"""Stop reasons that are neither an error nor the result asked for."""
SHORTFALLS = UNMET | {"failed"}
"""Stop reasons that count an item of a `for_each` as failed."""

SUBJECT, REQUEST = "__subject", "__request"
"""The names under which a judge is given what it judges, and the prompt that made it."""
TALK = "__talk"
"""The name under which a function is given the `talk` that it is asked about."""
FEEDBACK = "__loop_feedback"
"""The name under which a function is given the loop's `feedback`, which leaves that name to its variables."""

Message = TypeVar("Message")


@dataclass
class Failure:
    code: str
    message: Ref
    """By reference, since a provider's error may quote the prompt."""
    step: str | None = None
    path: str | None = None
    retry: Literal["yes", "outer", "never"] = "yes"
    """`outer`: the step used up its own `retries`, but a step around it may try again."""
    owner: str | None = None
    """The path of the step whose time or budget ran out, or empty for the run. Steps inside it cannot catch the failure."""
    of_run: bool = False
    """It is no fault of the step's input, so the run fails, and no item counts as failed."""


@dataclass
class LoopNote:
    path: str
    id: str
    kind: str
    cap: int
    iterations: int = 0
    stop_reason: StopReason | None = None
    best_iteration: int | None = None
    scored: bool = False
    items: str | None = None
    available: int = 0
    """For a `for_each`: the key of its list, and that list's length before any limit."""
    marker_misses: int = 0
    marker_doubt: str | None = None
    """How many replies held the marker without passing, and the last one's `markers.Doubt`."""


@dataclass
class IterationNote:
    loop: str
    number: int
    value: Ref = None
    score: float | None = None
    stop_reason: StopReason | None = None
    """How an item of a `for_each` ended, or `failed` for a failed iteration of any loop."""
    failure: Failure | None = None


@dataclass
class Notes:
    """Progress for the store. It rides on the next activity, so it costs no round trip of its own."""

    version: int = 0
    steps: dict[str, tuple[str, StepStatus, Ref]] = field(default_factory=dict)
    loops: dict[str, LoopNote] = field(default_factory=dict)
    iterations: list[IterationNote] = field(default_factory=list)
    variables: dict[str, Ref] = field(default_factory=dict)
    output: Ref = None
    """The best output so far, if that has changed."""

    def __bool__(self) -> bool:
        return bool(self.steps or self.loops or self.iterations or self.variables or self.output)


@dataclass
class Check:
    """A request to evaluate a loop's `score` and `until` against the value just made."""

    node: int
    names: dict[str, Ref] = field(default_factory=dict)
    subject: Ref = None
    """The body's last value."""
    subject_names: list[str] = field(default_factory=list)
    """On a turn: the names under which the check reads that turn's value."""
    first: int = 0
    """The condition to start from. The check goes on up to the first judge or function."""


@dataclass
class Verdict:
    passed: bool = False
    score: float | None = None
    bare: bool = False
    """The subject is only the marker."""
    feedback: Ref = None
    marker_doubt: str | None = None
    """The subject holds a marker, which did not count for this `markers.Doubt`."""


@dataclass
class Order:
    """What every activity is told."""

    run: str
    stamp: str
    """Tells this run from one of the same id in another store, or from one since deleted."""
    epoch: int
    notes: Notes = field(default_factory=Notes)


@dataclass
class Task(Order):
    """An order to work out one value."""

    node: int = 0
    path: str = ""
    part: str = ""
    """Which of the step's values: `when`, `over`, a sub-call's number, and so on."""
    iteration: int | None = None
    names: dict[str, Ref] = field(default_factory=dict)
    deadline: tuple[float, str, bool] | None = None
    """When an enclosing step's time runs out, that step's path, and whether the time is a budget."""
    budgets: list[tuple[int, str]] = field(default_factory=list)
    """The index and path of each step around this one that has a budget."""
    width: int = 1
    """How many calls may be in flight beside this one, itself included."""
    may_reuse: bool = False
    """In a fork: nothing before this has differed from the original."""
    thread: str | None = None
    """The conversation that a repair or a tool round continues."""
    base: str | None = None
    """In a `talk`, the conversation that all parties share."""
    role: Literal["step", "judge", "condition", "guard", "select", "tool"] = "step"
    position: int = 0
    """Which condition, or which of a reply's tool calls."""
    last: bool = False
    """For a guard: no attempt is left, so a rejection is a failure."""
    rounds: int = 0
    tool_results: list[Ref] = field(default_factory=list)
    party: int | None = None
    repairs: int = 0
    check: Check | None = None

    @property
    def address(self) -> str:
        return f"{self.path}#{self.part}" if self.part else self.path


@dataclass
class Record(Order):
    """An order to write the notes now, and perhaps one thing more."""

    keep_failures: str | None = None
    """The flow went on past failures under this path, so a later epoch must meet them again."""
    forget_failures: str | None = None
    """Failures under this path are about to be retried."""
    collect: tuple[str, int] | None = None
    """Store the values of this loop's iterations as one list of this length."""
    waiting: str | None = None
    """The step at this path has asked for all its approvals, and now waits."""


@dataclass
class Finish(Order):
    stop_reason: StopReason = "finished"
    output: Ref = None
    early: bool = False
    """Keep the best output so far."""
    failure: Failure | None = None


@dataclass
class Outcome:
    value: Ref = None
    count: int = 0
    """The length of a list, a reply's number of tool calls, or the party chosen."""
    variables: dict[str, Ref] = field(default_factory=dict)
    asked: Ref = None
    """The prompt that a turn answered."""
    shape: str | None = None
    """The shape of a list that holds Python values."""
    stop: bool = False
    reused: bool = False
    available: int = 0
    pending: bool = False
    """It waits for a person's answer. Ask again when woken."""
    seconds_left: float | None = None
    thread: str | None = None
    unreadable: bool = False
    """Ask again: `thread` ends with what was wrong."""
    verdict: Verdict | None = None
    failure: Failure | None = None
    halt: Literal["cancelled", "stale"] | None = None
    """`stale` means that a newer epoch has the run, or that it has ended."""
    missing: bool = False
    """Nothing is recorded at the address that was recalled."""
    elsewhere: bool = False
    """This worker cannot reach the run's store. Send the order through the queue, for one that can."""
    unread: str | None = None
    """With a failure: the key of the reply whose reading raised. A resume reads it again before it pays again."""


@dataclass
class Start:
    run: str
    stamp: str
    epoch: int
    plan: Node
    inputs: dict[str, Ref] = field(default_factory=dict)
    input: Ref = None
    recorded: int = 0
    """How many results an earlier epoch left, to be looked up before anything is scheduled."""
    activities_per_history: int = 500
    forked: bool = False
    deadline: float | None = None
    """When the run's time budget ends."""
    state: Any = None
    """The interpreter's own state, across continue-as-new."""


def encode(message: object) -> bytes:
    return _adapter(type(message)).dump_json(message, exclude_defaults=True)


def decode(kind: type[Message], data: bytes | str) -> Message:
    message: Message = _adapter(kind).validate_json(data)
    return message


def to_data(message: object) -> Any:
    return _adapter(type(message)).dump_python(message, mode="json", exclude_defaults=True)


def from_data(kind: type[Message], data: Any) -> Message:
    message: Message = _adapter(kind).validate_python(data)
    return message


_adapters: dict[type, TypeAdapter[Any]] = {}
_building = threading.Lock()


def _adapter(kind: type) -> TypeAdapter[Any]:
    if kind not in _adapters:
        with _building:  # Else each thread of a worker that starts with a backlog builds its own.
            _adapters[kind] = _adapters.get(kind) or TypeAdapter(kind)
    return _adapters[kind]
