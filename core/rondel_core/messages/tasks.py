"""What the workflow asks of each activity.

Tasks and their results land in Temporal's history. So they hold names, counters and references but no text.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple

from typing_extensions import TypeVar

from rondel_core.address import Address
from rondel_core.messages.endings import Failure, StopReason
from rondel_core.messages.progress import ProgressNotes
from rondel_core.messages.refs import Ref
from rondel_core.messages.results import Compaction, EvaluateResult, FunctionResult, RecordResult, TurnResult
from rondel_core.messages.verdict import Verdict

SUBJECT, REQUEST = "__subject", "__request"
"""The names under which a judge is given what it judges, and the prompt that made it."""
TALK = "__talk"
"""The name under which a function is given the `talk` that it is asked about."""
FEEDBACK = "__loop_feedback"
"""The name under which a function is given the loop's `feedback`, which leaves that name to its variables."""
REASONS = "__reasons"
"""The name under which the steps of a Python `repeat` are given what its judge or function found lacking."""
SHADOWING = "__shadowing"
"""The name under which a function is given the flow's own variables that are named like a built-in."""

ATTACHED = "__attached"
"""The name under which a turn is given the files that were read when its step started."""

LISTED = "__mcp_tools"
"""The name under which turns and tool calls are given what the step's MCP servers offered when it started."""
Result = TypeVar("Result", default=Any)
FunctionRole = Literal["step", "condition", "guard", "select", "tool", "attach", "list_tools"]


class Deadline(NamedTuple):
    at: float
    """By the store's clock."""
    owner: str
    """The path of the step whose time it is. Empty for the run's."""
    is_budget: bool
    """It comes from a `budget`, and not from a `timeout`."""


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
    failed: list[str] = field(default_factory=list)
    """The variables whose steps failed."""


@dataclass
class Workbench:
    """Where and for how long the functions of an `optimize` run, while they make one try or take one sample."""

    node: int
    loop: Address
    owner: Address
    """The address of the try or the sample."""
    timeout: float
    """For a step with none of its own."""
    candidate: int | None = None
    """None while measuring."""
    checkout: Ref = None
    """The stored `Checkout`, for a repository."""
    commit: Ref = None
    files: Ref = None
    """The tree that the next function must find: the commit's own, and then what each function left."""
    slowest: float = 0


class _ForActivity(Generic[Result]):
    activity: ClassVar[str]
    result_type: type[Result]


@dataclass(kw_only=True)
class ActivityTask(_ForActivity[Result]):
    run: str
    stamp: str
    """Tells this run from one of the same id in another store, or from one since deleted."""
    epoch: int
    number: int = 0
    """Counts the tasks of the epoch, so that no two are alike."""
    notes: ProgressNotes = field(default_factory=ProgressNotes)


@dataclass(kw_only=True)
class StepTask(ActivityTask[Result]):
    """Work out one value of a step."""

    node: int = 0
    path: Address = field(default=Address())
    part: str = ""
    """Which of the step's values: `when`, `over`, a tool call's number, and so on."""
    iteration: int | None = None
    names: dict[str, Ref] = field(default_factory=dict)
    deadline: Deadline | None = None
    """The earliest of the steps around this one, and of the run."""

    @property
    def address(self) -> Address:
        return self.path.with_part(self.part)


@dataclass(kw_only=True)
class RecordedTask(StepTask[Result]):
    """Its result is stored, since working it out again would cost money or have effects."""

    may_reuse: bool = False
    """In a fork: nothing before this has differed from the original."""
    width: int = 1
    """How many tasks may be in flight beside this one, itself included."""
    budgets: list[tuple[int, str]] = field(default_factory=list)
    """The index and path of each step around this one that has a budget."""
    position: int = 0
    """Which of a loop's conditions, or which of a reply's tool calls."""
    party: int | None = None
    thread: str | None = None
    """The conversation that a repair, a tool call or a tool round continues."""


@dataclass(kw_only=True)
class TurnTask(RecordedTask[TurnResult]):
    activity = "rondel.turn"
    result_type = TurnResult

    role: Literal["step", "judge"] = "step"
    base: str | None = None
    """In a `talk`, the conversation that all parties share."""
    rounds: int = 0
    repairs: int = 0
    compacting: int = 0
    """How many turns have gone into making room for this one."""
    compaction: Compaction | None = None
    tool_results: list[Ref] = field(default_factory=list)
    check: Check | None = None


@dataclass(kw_only=True)
class FunctionTask(RecordedTask[FunctionResult]):
    activity = "rondel.call"
    result_type = FunctionResult

    role: FunctionRole = "step"
    last: bool = False
    """For a guard: no attempt is left, so a rejection is a failure."""
    workbench: Workbench | None = None


Stage = Literal["start", "open", "commit", "score", "keep", "close"]


@dataclass(kw_only=True)
class StageTask(RecordedTask[FunctionResult]):
    """Rondel's own part of an `optimize`. Each stage can safely be done again, and answers in `variables`."""

    activity = "rondel.stage"
    result_type = FunctionResult
    stage: Stage = "start"
    loop: Address = field(default=Address())
    given: dict[str, Ref] = field(default_factory=dict)


@dataclass(kw_only=True)
class RecallTask(StepTask[TurnResult | dict[str, Any]]):
    """Give the result that an earlier epoch recorded, as it was stored."""

    activity = "rondel.recall"

    check: Check | None = None


@dataclass(kw_only=True)
class EvaluateTask(StepTask[EvaluateResult]):
    activity = "rondel.evaluate"
    result_type = EvaluateResult

    check: Check | None = None


@dataclass(kw_only=True)
class RecordTask(ActivityTask[RecordResult]):
    """Write the notes now, and perhaps one thing more."""

    activity = "rondel.record"
    result_type = RecordResult

    keep_failures: str | None = None
    """The flow went on past failures under this path, so a later epoch must meet them again."""
    forget_failures: str | None = None
    """Failures under this path are about to be retried."""
    collect: tuple[str, int] | None = None
    """Store the values of this loop's iterations as one list of this length."""
    waiting: str | None = None
    """The step at this path has asked for all its approvals, and now waits."""
    clock: tuple[str, bool] | None = None
    """Give the time at which this step's budget (true) or timeout (false) began, which is now if it has not."""
    save_piece: tuple[int, str] | None = None
    load_piece: int | None = None
    """Store, or give back, a numbered piece of a position that is too large for a history."""


@dataclass(kw_only=True)
class FinishTask(ActivityTask[RecordResult]):
    activity = "rondel.finish"
    result_type = RecordResult

    stop_reason: StopReason = "finished"
    output: Ref = None
    early: bool = False
    """Keep the best output so far."""
    verdict: Verdict = field(default_factory=Verdict)
    """That of the steps that have ended."""
    failure: Failure | None = None
