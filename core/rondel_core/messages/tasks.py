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
from rondel_core.optimizing.reserves import HeldBack

SUBJECT, REQUEST = "__subject", "__request"
"""The names under which a judge is given what it judges, and the prompt that made it."""
TALK = "__talk"
"""The name under which a function is given the `talk` that it is asked about."""
FEEDBACK = "__loop_feedback"
"""The name under which a function is given the loop's `feedback`.

The plain name `feedback` thus stays free for a variable of the flow.
"""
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
    """When the time runs out, by the store's clock."""
    owner: str
    """The path of the step that set the time limit, or empty if the run did."""
    is_budget: bool
    """True if the limit comes from a `budget`, and false if from a `timeout`."""


@dataclass
class Check:
    """A request to evaluate a loop's `score` and `until` against the value just made."""

    node: int
    names: dict[str, Ref] = field(default_factory=dict)
    subject: Ref = None
    """The body's last value."""
    subject_names: list[str] = field(default_factory=list)
    """If the check is sent with a turn: the names under which the check reads that turn's value."""
    first: int = 0
    """The position of the first condition to evaluate. Evaluation stops at the next judge or function."""
    failed: list[str] = field(default_factory=list)
    """The variables whose steps failed."""


@dataclass
class Workbench:
    """Where and for how long functions run: those of a flow with `repo`, or of one try or sample of an `optimize`."""

    node: int
    """The `optimize`, or `ROOT` for the flow's own workbench."""
    loop: Address
    """The `optimize` whose clone holds the files. Empty for the flow's clone."""
    owner: Address
    """The address of the try or the sample."""
    timeout: float
    """The timeout, in seconds, for a step that sets none of its own. 0 is none."""
    candidate: int | None = None
    """The number of the try that is being proposed. None while `measure` runs, and 0 for the flow's own."""
    checkout: Ref = None
    """The stored `Checkout`, for a repository."""
    commit: Ref = None
    files: Ref = None
    """The git tree that the copy must hold when the next function starts.

    At first it is the commit's tree, and after that the tree that the previous function left.
    """
    slowest: float = 0
    seconds: float = 0
    """How long the slowest function here took, and all of them together."""
    lane: int = 0
    """Cases that are measured at once each have a copy, with this number."""
    is_timing: bool = False
    """The score may be a time, so no other timing may run on the host beside these functions."""


class _ForActivity(Generic[Result]):
    activity: ClassVar[str]
    result_type: type[Result]


@dataclass(kw_only=True)
class ActivityTask(_ForActivity[Result]):
    run: str
    stamp: str
    """Distinguishes this run from a run with the same id that is in another store, or was deleted."""
    epoch: int
    number: int = 0
    """The task's serial number within its epoch, which makes every task unique."""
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
    """The earliest of the deadlines of the run and of the steps around this one."""

    @property
    def address(self) -> Address:
        return self.path.with_part(self.part)


@dataclass(kw_only=True)
class RecordedTask(StepTask[Result]):
    """A task whose result is stored, because doing it again would cost money or have side effects."""

    may_reuse: bool = False
    """In a forked run: every task before this one matched the original run's, so this one's result may be reused too."""
    width: int = 1
    """How many tasks may be in flight beside this one, itself included."""
    budgets: list[tuple[int, str]] = field(default_factory=list)
    """The index and path of each step around this one that has a budget."""
    held_back: HeldBack | None = None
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
    vote: int = 0
    base: str | None = None
    """In a `talk`, the conversation that all parties share."""
    rounds: int = 0
    repairs: int = 0
    compacting: int = 0
    """How many compaction turns have been made so far to get this turn's request to fit the context."""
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


Stage = (
    Literal["start", "open", "commit", "score", "spoil", "confirm", "keep", "claim", "close"]
    | Literal["before", "item", "rest", "publish"]
)


@dataclass(kw_only=True)
class StageTask(RecordedTask[FunctionResult]):
    """One stage of the work that Rondel does around the user's steps in a repository or an `optimize`.

    Every stage is safe to repeat, and returns its results in `variables`.
    """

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
    """Write the progress notes to the store at once, and do whatever the other fields ask for."""

    activity = "rondel.record"
    result_type = RecordResult

    keep_failures: str | None = None
    """Keep the failures under this path.

    The flow went on past them, so a later epoch must get the same failures and not retry those steps.
    """
    forget_failures: str | None = None
    """Delete the recorded failures under this path, because those steps are about to be retried."""
    collect: tuple[str, int] | None = None
    """A loop's path and a length: store the values of that loop's iterations as one list of that length."""
    waiting: str | None = None
    """The step at this path has asked for all its approvals, and now waits."""
    clock: tuple[str, bool] | None = None
    """A step's path, and true for its budget or false for its timeout: return when that clock started.

    A clock that has not started yet is started by this task.
    """
    save_piece: tuple[int, str] | None = None
    load_piece: int | None = None
    """`save_piece` stores, and `load_piece` returns, one numbered piece of the interpreter's state.

    They are used when the state is too large to pass through Temporal's history, and for an item that waits.
    """
    send_batches: bool = False
    """Every branch waits, so no more requests will join the batches that are gathering."""


@dataclass(kw_only=True)
class FinishTask(ActivityTask[RecordResult]):
    activity = "rondel.finish"
    result_type = RecordResult

    stop_reason: StopReason = "finished"
    output: Ref = None
    early: bool = False
    """Whether the run ends before its flow does. If so, the best output so far is kept and `output` is
    unused.
    """
    verdict: Verdict = field(default_factory=Verdict)
    """The combined verdict of the steps that have ended."""
    failure: Failure | None = None
