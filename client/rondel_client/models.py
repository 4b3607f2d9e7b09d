"""What reads return. Their fields are those of the CLI's `--json`."""

from __future__ import annotations

from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, PlainSerializer, WithJsonSchema

from rondel_core.messages.endings import StopReason
from rondel_core.messages.verdict import Standing
from rondel_store.billing.ledger import CallState

Money = Annotated[
    Decimal,
    PlainSerializer(lambda usd: format(usd, "f"), return_type=str, when_used="json"),
    WithJsonSchema({"type": "string", "description": "Dollars, as an exact decimal."}),
]
ComparisonVerdict = Literal["better", "worse", "mixed", "no_clear_difference", "too_few_items", "unfinished"]
Status = Literal["running", "waiting", "completed", "failed", "cancelled"]


class ReadModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, json_schema_serialization_defaults_required=True)


class RunError(ReadModel):
    code: str
    message: str
    step: str | None
    path: str | None


class Items(ReadModel):
    total: int
    passed: int
    """Items that ended with no check unmet, which includes those that had none."""
    failed: int
    """Items that failed, or whose own loop ended without passing."""
    available: int
    """How many there were before any `limit`."""
    projected_usd: Money | None
    """With a `limit`: what all of them would cost, at the rate of those done."""
    projected_low_usd: Money | None = None
    projected_high_usd: Money | None = None
    """An interval around that, if the items that were done are like the rest. It takes five of them."""
    checked: int = 0
    """Items that had a check, whether or not it held."""
    unchecked: int = 0
    """Those of `passed` that had no check. They are done, and nothing more is known of them."""
    scored: int = 0
    mean_score: float | None = None
    """Over the `scored` items."""


class LoopStatus(ReadModel):
    id: str
    path: str
    kind: str
    iterations: int
    """Begun so far: rounds of a `talk`, items of a `for_each`."""
    max_iterations: int
    stop_reason: StopReason | None
    scores: list[int | float | None]
    best_iteration: int | None
    """The iteration whose value the loop gives."""
    items: Items | None = None
    """The counts of a `for_each` that is inside no other."""
    note: str | None = None
    """Why replies that held the loop's marker did not end it."""
    score: float | None = None
    """That of `best_iteration`, or the mean of a batch's items."""
    lower_is_better: bool = False
    gain: Literal["improved", "suspect", "not_shown"] | None = None
    """For an `optimize`: its entry in `gains`, in a word."""


class SteerStatus(ReadModel):
    text: str
    state: Literal["waiting", "sent", "not_used"]


class StepStatus(ReadModel):
    name: str
    path: str
    status: str


class ItemChange(ReadModel):
    """What became of an item that could change the files, such as a plan's task."""

    path: str
    index: int
    """From 1, among the items of this run."""
    id: str | None
    """A task's id in its plan."""
    title: str
    passed: bool
    summary: str
    reason: str | None
    """Why it did not pass."""
    check_held_before: bool | None
    """True if the check could not show that the task was done. Null if the check was not run before it."""
    commit: str | None


class Item(ReadModel):
    index: int
    """From 1."""
    input: Any
    output: Any
    stop_reason: str
    iterations: int | None
    score: float | None
    usd: Money | None
    error: str | None
    verdict: Standing | None = None
    """Null for an item that has not ended."""
    change: ItemChange | None = None
    """In a flow with `repo`, once the item has ended."""

    @property
    def failed(self) -> bool:
        return self.verdict in ("not_passed", "failed")

    def as_row(self) -> dict[str, Any]:
        """Flat, with the input's columns beside the results."""
        ours = self.model_dump(mode="json", exclude={"input", "verdict", "change"})
        theirs = self.input if isinstance(self.input, dict) else {"item": self.input}
        return (
            {"index": self.index}
            | {f"input_{key}" if key in ours else key: value for key, value in theirs.items()}
            | ours
        )


class ScoreRange(ReadModel):
    low: float
    high: float
    items: int


class Spread(ReadModel):
    """How the scores of a batch's finished items are spread."""

    ranges: list[ScoreRange]
    """In order. With few different scores, each has a range of its own."""
    mean: float | None
    unscored: int
    lower_is_better: bool


class BatchPreview(ReadModel):
    loop: str
    items: int
    available: int
    """How many there are before any `limit`."""
    first: Any
    last: Any
    new: int | None
    """With `reuse`: the items that are new or changed, or that the other run did not finish."""


class Estimate(ReadModel):
    """What a run can cost if no step fails. Either bound is null if it cannot be known."""

    least_usd: Money | None
    most_usd: Money | None


class DryRun(ReadModel):
    flow: str
    estimate: Estimate
    batches: list[BatchPreview]
    change: str | None
    """With `reuse`: the first thing found, apart from the items, that differs from the other run."""
    warnings: list[str]
    explanation: str


class Difference(ReadModel):
    """One measure of two batches, over the items that have it in both."""

    items: int
    first: float
    second: float
    interval: tuple[float, float] | None
    """For `second - first`, at 97.5%. Null if the items are too few for one."""
    p_value: float
    beyond_chance: bool


class ItemPair(ReadModel):
    first: Item
    second: Item


class Iteration(ReadModel):
    iteration: int
    ended: bool
    score: float | None
    best: bool
    """The loop gives this iteration's value."""
    calls: int
    usd: Money | None
    error: str | None = None
    """Why it failed."""


class Try(ReadModel):
    iteration: int
    candidate: int
    score: float | None
    kept: bool
    reason: str | None
    """Why it was not kept."""
    summary: str
    """The start of what `propose` gave."""
    commit: str | None
    usd: Money | None
    samples: list[float] = []
    """The scores whose mean is `score`. Empty with `cases`."""
    cases: int | None = None
    """How many cases it was measured on."""
    changes: str | None = None
    """The start of how it differs from the best that it was made from."""
    suspect: str | None = None
    """Why its gain should be doubted."""


class CaseChange(ReadModel):
    case: Any
    before: float | None
    after: float | None
    """Either score is null if the case got none."""
    paths: tuple[str, str]
    """Where the two were measured."""


class CaseChanges(ReadModel):
    """How a try did on each case that both it and an earlier one were measured on."""

    tries: tuple[str, str]
    """The earlier one and the later, as `ITERATION.CANDIDATE`. The start is `0`."""
    held_out: bool
    better: list[CaseChange]
    worse: list[CaseChange]
    """Each has the largest change first."""
    same: int


class HeldOut(ReadModel):
    """The start and the best on the cases that the proposer never saw."""

    cases: int
    start_score: float
    score: float
    low: float
    high: float
    """The 95% interval of the gain. Above zero is better, also with `minimize`."""


class Gain(ReadModel):
    """The best so far of an `optimize`."""

    loop: str
    score: float | None
    start_score: float | None
    improved: bool
    """There is evidence that the best is better than the start."""
    meets_require: bool
    iteration: int = 0
    """The iteration that made the best, or 0 while it is the start."""
    start_met_require: bool = True
    low: float | None = None
    high: float | None = None
    """The 95% interval of the gain, unless `held_out` has it. Above zero is better, also with `minimize`."""
    held_out: HeldOut | None = None
    evidence: str = ""
    """What `improved` rests on."""
    suspect: str | None = None
    """Why the gain should be doubted."""
    repo: str | None = None
    branch: str | None = None
    start_commit: str | None = None
    had_uncommitted_edits: bool = False
    """They are in `start_commit`, the branch's first."""
    files_changed: int = 0
    files: list[str] = []
    """The first 50."""
    test_settings: list[str] = []
    """The changed files that can configure tests."""
    notes: list[str] = []
    """What was left out of the start, and the patterns that fit no file."""
    start_samples: list[float] = []
    """The first scores of the start. Empty with `cases`."""
    explanation: str = ""
    review: str | None = None
    take: str | None = None
    """The commands that show the branch's changes and take them. With no gain shown, there is no `take`."""


class Repository(ReadModel):
    """The result of a flow with `repo`."""

    repo: str
    branch: str | None = None
    """Null until there is a commit."""
    start_commit: str
    commits: int = 0
    files_changed: int = 0
    sandboxed: bool
    had_uncommitted_edits: bool = False
    """They are in `start_commit`, the branch's first."""
    files: list[str] = []
    """The first 50."""
    test_settings: list[str] = []
    """The changed files that can configure tests."""
    notes: list[str] = []
    """What was left out of the start, and the patterns that fit no file."""
    items: list[ItemChange] = []
    review: str | None = None
    take: str | None = None
    """The commands that show the branch's changes and take them."""


class IterationStats(ReadModel):
    iteration: int
    reached: int
    passed: int
    pass_rate: float
    mean_gain: float | None
    usd: Money | None


class LoopStats(ReadModel):
    flow: str
    loop: str
    loops: int
    iterations: list[IterationStats]
    summary: str


class StepValue(ReadModel):
    step: str
    """The variable's name, such as `draft` or `item`."""
    value: Any


class Approval(ReadModel):
    id: str
    step: str
    text: str
    requested_at: datetime
    tool: str | None = None
    arguments: dict[str, Any] | None = None

    draft: str | None = None
    """The text that the approver may change."""
    expires_at: datetime | None = None
    """When it counts as rejected, if it has no answer by then."""
    about: list[StepValue] = []
    """What the steps after it will use. Empty where the flow does not tell."""


class Reported(ReadModel):
    """What coding agents with their own sign-in say that they used. Rondel has not seen these calls."""

    usd: Money | None
    input_tokens: int
    output_tokens: int


class CostSummary(ReadModel):
    usd: Money | None
    """Null if any answered call has no price."""
    priced_usd: Money
    unconfirmed_usd: Money | None
    """The most that the unconfirmed calls are likely to have cost. Not part of `usd`."""
    calls: int
    input_tokens: int
    output_tokens: int
    unpriced_calls: int
    unconfirmed_calls: int
    saved_usd: Money = Decimal(0)
    """What caching and `economy` saved. Below zero where writes were never read."""
    reused_usd: Money = Decimal(0)
    """What a replay, a fork or `reuse` did not pay again."""
    may_be_incomplete: bool = False
    """The user's own code may have made calls that were not metered. The run's `warnings` say where."""
    reported: Reported | None = None
    """Not part of `usd`."""


class Comparison(ReadModel):
    runs: tuple[str, str]
    loops: tuple[str, str]
    """The path of each run's batch."""
    verdict: ComparisonVerdict
    """Of the second run."""
    explanation: str
    matched: int
    unmatched: tuple[int, int]
    """How many of each run's items have no finished match in the other."""
    pass_rate: Difference
    score: Difference | None
    lower_is_better: bool
    wins: int
    losses: int
    ties: int
    costs: tuple[CostSummary, CostSummary]
    """Of the whole runs."""
    worse: list[ItemPair]
    """The losses, the largest first."""


class ProviderBatch(ReadModel):
    id: str
    """The provider's id for it, once that is known."""
    provider: str
    state: Literal[
        "unsent", "sending", "running", "cancelling", "completed", "expired", "cancelled", "failed", "lost"
    ]
    requests: int
    submitted_at: datetime | None

    @property
    def is_open(self) -> bool:
        return self.state in ("unsent", "sending", "running", "cancelling")


class RunSummary(ReadModel):
    id: str
    flow: str
    status: Status
    stop_reason: StopReason | None
    verdict: Standing | None = None
    """Null until it has ended. Only `passed` and `done` are successes."""
    fell_short: str | None = None
    """The path of the first loop or item that fell short."""
    created_at: datetime
    ended_at: datetime | None
    tags: dict[str, str]
    flow_hash: str
    forked_from: str | None
    parent: str | None = None
    """The run inside whose step it was started. That run's cost includes this one's."""
    deleted: bool
    """Its text has been removed."""
    error: RunError | None
    turns: int
    items: Items | None
    waiting_for: Literal["worker", "approval", "unpause", "retry", "sleep", "batch"] | None
    waiting_reason: str | None
    retry_at: datetime | None = None
    """When the next attempt at a failed call is due."""
    wakes_at: datetime | None = None
    """When its next sleep ends."""
    economy_until: datetime | None = None
    """The time by which it is to end, if it may wait for cheaper answers."""
    batches: list[ProviderBatch] = []
    batches_until: datetime | None = None
    """When it stops waiting for its open batches."""
    log: str | None = None
    """For a run that was sent to the background: the file that gets its progress."""
    approvals: list[Approval]
    loops: list[LoopStatus]
    steps: list[StepStatus]
    cost: CostSummary
    warnings: list[str] = []
    """What was changed or doubtful on the way, such as a value from which a secret was taken out."""


class ProgramStatus(ReadModel):
    """How the latest pass of a step's own code ended."""

    exit_code: int | None
    calls: int
    replayed_calls: int
    reused_usd: Money
    difference: str | None
    """Where its requests first differed from those on record."""
    runs: int
    """The runs that it started."""
    output: str | None = None
    """For `exec`: the end of what the program printed, however it ended."""


class RunningCommand(ReadModel):
    step: str
    path: str
    command: str
    stdout: str
    stderr: str
    """The end of what it has printed to each."""


class RunStatus(RunSummary):
    output: Any
    """Before the end, and after an early one, the best output so far."""
    variables: dict[str, Any]
    input: Any
    model: str | None
    """The one that was given in place of the flow's."""
    budget: dict[str, Any] | None
    explanation: str
    """Where the run is, or why it stopped, in a sentence or two."""
    steers: list[SteerStatus] = []
    program: ProgramStatus | None = None
    gains: list[Gain] = []
    repository: Repository | None = None
    commands: list[RunningCommand] = []
    """Those that are running, while someone follows the run's events."""
    forks: dict[str, Standing | None] = {}
    """The verdict of each run that was forked from it, by that run's id."""
    last_event: int = 0
    """The `seq` of its latest event."""


class Need(ReadModel):
    """Something that only a person can mend."""

    kind: Literal["approval", "worker", "budget", "key", "failure", "child", "stuck"]
    run: str
    flow: str
    since: datetime
    explanation: str
    has_ended: bool
    loop: str | None = None
    stuck: list[ItemChange] = []
    """The tasks of `loop` that did not pass."""


class ForkPreview(ReadModel):
    """What a fork would do. With an edited flow it may reuse more, where an edit leaves a request as it was."""

    forked_from: str
    reused_turns: int
    most_reused_turns: int
    """Higher than `reused_turns` where only running the fork can show whether a request has changed."""
    reused_usd: Money | None
    """What those turns cost the original."""
    items_reused: int
    items_to_do: int
    """Items that need at least one new call."""
    paid_from: list[str]
    """The first 20 places at which new work begins."""
    budget: dict[str, Any] | None
    warnings: list[str]
    explanation: str


class Turn(ReadModel):
    n: int
    at: datetime
    step: str
    path: str
    iteration: int | None
    party: int | None
    speaker: str | None
    model: str | None
    text: str
    reasoning: str | None
    tool_calls: list[dict[str, Any]]
    """Each has `name` and `arguments`, as the model wrote them."""
    tool_results: list[str | None] = []
    """What each of those calls gave, whole. Null for one that has not ended."""
    tool_failures: list[bool] = []
    """Whether each of those calls failed."""
    usd: Money | None
    truncated: bool
    reused: bool
    """It was taken from another run, by a fork or by `reuse`, and was not billed again."""
    prompt: list[dict[str, Any]] | None = None
    """The messages that were sent, if they were asked for."""
    note: str | None
    """`truncated`, `unreadable`, `filtered`, `refusal`, `unread`, `steer`, `summary`, `bad_summary` or `overflow`."""


class Call(ReadModel):
    id: int
    run: str
    at: datetime
    step: str
    path: str
    iteration: int | None
    attempt: int
    model: str
    state: CallState
    input_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    usd: Money | None
    saved_usd: Money | None = None
    rates: dict[str, str] | None
    """The dollars for a million tokens at which the call was priced."""
    note: str | None


class CostGroup(CostSummary):
    key: str | None
    """Null for the runs that lack the tag."""


class Cost(ReadModel):
    usd: Money | None
    priced_usd: Money
    unconfirmed_usd: Money | None
    input_tokens: int
    output_tokens: int
    unpriced_calls: int
    unconfirmed_calls: int
    saved_usd: Money = Decimal(0)
    reused_usd: Money = Decimal(0)
    may_be_incomplete: bool = False
    reported: Reported | None = None
    total_calls: int
    """All of them, even if `calls` is one page."""
    total_runs: int
    """The runs that made them."""
    calls: list[Call]
    groups: list[CostGroup] | None = None


class Change(ReadModel):
    kind: Literal["same", "removed", "added"]
    text: str


class FileDiff(ReadModel):
    path: str
    patch: str


class Diff(ReadModel):
    loop: str
    iterations: list[int]
    scores: list[float | None]
    texts: list[str]
    changes: list[Change]
    files: list[FileDiff] = []
    """For tries in a repository, in place of `changes`."""


EventType = Literal[
    "run_started", "run_resumed", "run_paused", "run_unpaused", "run_ended", "steered",
    "step_started", "step_ended", "iteration_started", "iteration_ended", "loop_ended",
    "turn_started", "turn_ended", "text", "text_withdrawn", "attempt_failed", "call_ended",
    "budget_spent", "failure_passed_over", "approval_requested", "approval_answered",
    "replay_differed", "program_ended", "repository_opened", "try_ended", "best_changed", "warning",
    "gain_checked", "sleep_started", "item_settled", "branch_moved",
    "batch_submitted", "batch_ended", "run_hurried",
]  # fmt: skip


class Event(ReadModel):
    seq: int
    at: datetime
    type: str
    step: str | None
    path: str | None
    data: dict[str, Any]


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
