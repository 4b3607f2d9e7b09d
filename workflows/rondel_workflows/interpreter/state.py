"""The interpreter's position, as plain data, so that continue-as-new can happen at any depth.

A step that is entered again with its frame goes on from where it was. Retries use that too.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from rondel_core.messages.endings import Failure, StopReason
from rondel_core.messages.refs import Ref
from rondel_core.messages.tasks import TurnTask, Workbench
from rondel_core.messages.verdict import Verdict, combine
from rondel_core.optimizing.reserves import Cost


@dataclass
class Variables:
    names: dict[str, Ref] = field(default_factory=dict)
    loops: dict[str, Ref] = field(default_factory=dict)
    last_indexes: list[str] = field(default_factory=list)
    """The names that hold the last index of a loop which has ended, and so are not the flow's own."""
    asked: dict[str, Ref] = field(default_factory=dict)
    """The prompt behind each variable that a model wrote, for judges."""
    diverged: bool = False
    """In a fork: a step here has differed from the original's, so nothing after it is reused."""
    last: Ref = None
    before_last: Ref = None
    failed: list[str] = field(default_factory=list)
    """The variables whose steps failed, which left them null or out of date. They cannot make a check pass."""
    passed_over: Failure | None = None
    """The failure that left `last` null, when the flow went on past it."""
    fatal: Failure | None = None
    """In a `partial` parallel step: the failure that ended this branch."""

    def note_failed(self, name: str | None, has_failed: bool) -> None:
        self.failed = [each for each in self.failed if each != name] + ([name] if name and has_failed else [])


@dataclass(frozen=True)
class FilesMark:
    """A workbench's files at one moment."""

    commit: Ref
    files: Ref


@dataclass
class LoopState:
    """What every kind of loop keeps."""

    iteration: int = 0
    stop_reason: StopReason | None = None
    kept: Ref = None
    kept_iteration: int | None = None
    kept_score: float | None = None
    kept_verdict: Verdict = field(default_factory=Verdict)
    """The verdict of the steps in the iteration that is kept."""
    marker_misses: int = 0
    """How many replies held the loop's marker in a way that did not count."""
    marker_doubt: str | None = None
    """Why the marker did not count in the latest such reply."""


@dataclass
class RepeatState(LoopState):
    best_score: float | None = None
    best: Ref = None
    previous: Ref = None
    feedback: Ref = None
    reasons: Ref = None
    """The `feedback`, if a judge or a function gave it. Otherwise `feedback` is only the iteration's value."""
    idle: int = 0
    """Iterations in a row with no gain."""
    drafts: list[Ref] = field(default_factory=list)
    kept_files: FilesMark | None = None


@dataclass
class TalkState(LoopState):
    agreed: list[int] = field(default_factory=list)
    """The parties whose latest turn met the condition."""
    thread: str | None = None
    heard: str | None = None
    """`thread` with the turn that is being checked."""
    turns: int = 0


@dataclass
class BatchState(LoopState):
    items: Ref = None
    shape: str | None = None
    count: int = 0
    available: int = 0
    """How many items there were before any limit."""
    merged: dict[str, tuple[int, Ref]] = field(default_factory=dict)
    """For `merge_variables`: each variable's value, with the index of the last item that set it."""
    notes: list[Ref] = field(default_factory=list)
    """In a plan: what became of the latest tasks."""
    check_holds: bool | None = None
    """In a plan: whether the check holds for the files that the current task began with. None if not known."""


@dataclass
class OptimizeState(LoopState):
    idle: int = 0
    """Iterations in a row that kept no try."""
    search: Search | None = None
    """None until the `start` stage has run."""


@dataclass
class Reading:
    """What one run of `measure` gave."""

    score: float | None = None
    is_boolean: bool = False
    reason: Ref = None
    """Why its subject cannot be kept, if it cannot."""
    only_lacks_score: bool = False
    """That reason has nothing to do with `require`."""
    has_failed_step: bool = False
    """A step failed, or a command exited with an error, or one passed on the text of a spoiled file."""
    measured: dict[str, Ref] = field(default_factory=dict)
    verdict: Verdict = field(default_factory=Verdict)
    slowest: float = 0
    cost: Cost = field(default_factory=Cost)


@dataclass
class Series:
    """The runs of `measure` on one subject, for one purpose: its samples, or its cases in the order of the race."""

    taken: int = 0
    scores: list[float] = field(default_factory=list)
    fault: Ref = None
    """The `reason` of the first reading that had one."""
    has_failed_step: bool = False
    unscored: list[int] = field(default_factory=list)
    """The positions in `scores` of the cases that got no score, and stand there as wrong."""
    worst: list[tuple[float, Ref]] = field(default_factory=list)
    """The cases with the worst scores, each as the proposer would see it."""
    frame: Frame | None = None
    """The sample that is being taken, or the block of cases."""
    block: dict[int, Reading] = field(default_factory=dict)


@dataclass
class TryState:
    """One try of an `optimize`, or its start."""

    iteration: int = 0
    candidate: int = 0
    value: Ref = None
    asked: Ref = None
    """The prompt that made it, for a judge in `confirm`."""
    identity: Ref = None
    """Equal for tries with the same files or text."""
    commit: Ref = None
    changed: list[str] = field(default_factory=list)
    """A digest of each path that it changed."""
    described: Ref = None
    meets: bool = False
    """`require` has held each time."""
    own: Series = field(default_factory=Series)
    rival: Series = field(default_factory=Series)
    """What it is compared with: the best, measured beside it."""
    afresh: Series = field(default_factory=Series)
    spoiled: Series = field(default_factory=Series)
    by_case: list[float] = field(default_factory=list)
    """For the start and a try that is kept: the score on every case, in the order of the cases."""
    measured: dict[str, Ref] = field(default_factory=dict)
    slowest: float = 0
    cost: Cost = field(default_factory=Cost)
    reason: list[Ref] = field(default_factory=list)
    """Why the try is not kept, as pieces of text. Empty while it may still be kept."""
    withheld: Ref = None
    """The rest of that reason, which the proposer is not told."""
    is_behind: bool = False
    """It has lost only to an earlier score of the best, so it may get another look."""
    is_ahead: bool = False
    """Its scores are enough for it to be kept."""
    is_probed: bool = False
    is_confirmed: bool = False
    workbench: Workbench | None = None
    confirming: Frame | None = None
    verdict: Verdict = field(default_factory=Verdict)
    """The verdict of the steps that made this try and measured it."""
    diverged: bool = False
    """In a fork: this try has differed from the original run's. The other tries may still reuse their
    samples.
    """


@dataclass(frozen=True)
class CaseList:
    key: Ref = None
    count: int = 0


@dataclass
class Search:
    """The progress of an `optimize`: its start, its best try and the current iteration."""

    start: TryState
    best: TryState
    checkout: Ref = None
    flows_checkout: Ref = None
    """Set if the tries that are kept move the branch of the flow's `repo`."""
    branch: Ref = None
    phase: Literal["propose", "measure", "decide", "check"] = "propose"
    tries: list[TryState] = field(default_factory=list)
    """The tries of the current iteration."""
    seen: dict[str, str] = field(default_factory=dict)
    """The name of the try that first had each identity."""
    told: Ref = None
    """What the proposer is told of earlier tries."""
    bar: float | None = None
    """The score that a try's first sample must beat: the best try's mean over its latest samples.

    Once the best has been sampled again, the samples that got it kept are left out, since they were probably lucky.
    """
    is_noisy: bool = False
    calls_models: bool = False
    is_boolean: bool = False
    """The scores of the cases are true or false."""
    tuning: CaseList = field(default_factory=CaseList)
    held_out: CaseList = field(default_factory=CaseList)
    gained: float = 0
    """The sum of the gains for which tries were kept."""
    noticed: list[list[str]] = field(default_factory=list)
    """Each is the `changed` of a try whose files `measure` is known to see."""
    unnoticed: int = 0
    """How many tries changed only files that `measure` does not see."""
    confirm_has_run: bool = False
    suspect: Ref = None
    last: TryState | None = None
    """The last comparison. Its `own` is of the best, and its `rival` of the start."""
    spent: Failure | None = None
    """The failure of a budget that ran out in this iteration."""
    ended_by: Failure | None = None
    """The failure of the budget that ended the search, or cut its last comparison short."""


@dataclass
class Waiting:
    """The branches of a fan-out that wait for providers' batches."""

    batch_round: int
    """The round in which the `shelved` ones were put aside."""
    shelved: list[tuple[int, int]] = field(default_factory=list)
    """The index of each branch whose frame is in the store, with the number of that piece."""
    due: list[tuple[int, int]] = field(default_factory=list)
    """The same, for those of an earlier round, which can go on."""
    roomless: list[tuple[int, int]] = field(default_factory=list)
    due_later: list[tuple[int, int]] = field(default_factory=list)
    """As `shelved` and `due`, for the branches whose request a budget had no room for."""
    has_no_room: bool = False
    failure: Failure | None = None
    """A branch's failure. It is raised once the others have ended, since their answers are paid for."""
    failed: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class Frame:
    entered: bool = False
    tries: int = 0
    rejections: int = 0
    stop: bool = False
    diverged: bool = False
    """In a fork: one of this step's branches has differed from the original's. The other branches may still reuse turns."""
    deadline: float | None = None
    budget_ends: float | None = None
    index: int = 0
    """The next step of a sequence, or the next branch to open."""
    value: Ref = None
    child: Frame | None = None
    branch: bool | None = None
    variables: Variables | None = None
    repeat: RepeatState | None = None
    talk: TalkState | None = None
    batch: BatchState | None = None
    optimize: OptimizeState | None = None
    loop_names: dict[str, Ref] = field(default_factory=dict)
    """In the frame of an iteration: its item and its index."""
    turn: TurnTask | None = None
    """The next turn of a step that was suspended between two rounds of tool calls."""
    open: dict[int, Frame] = field(default_factory=dict)
    waiting: Waiting | None = None
    done: dict[int, Variables] = field(default_factory=dict)
    verdict: Verdict = field(default_factory=Verdict)
    """The verdict of the steps inside this one that have ended."""
    workbench: Workbench | None = None
    """In the frame of a flow with `repo`, or of one run of `measure`: its current commit and files."""
    files_before: FilesMark | None = None
    """The files with which the step or the iteration began."""
    checking_first: Frame | None = None
    """In the frame of a plan's task: the run of its check before the task."""

    @property
    def loop(self) -> LoopState | None:
        return self.repeat or self.talk or self.batch or self.optimize

    def verdict_so_far(self) -> Verdict:
        """The frame's verdict, together with that of whatever has ended inside the steps that are still open."""
        inside = [self.child, *self.open.values()]
        return combine(self.verdict, *(frame.verdict_so_far() for frame in inside if frame))
