"""The flow model. Its fields are the keys of native YAML, and every front end compiles to it."""

from __future__ import annotations

import hashlib
import os
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from rondel_core import limits
from rondel_core.billing.economy import as_economy
from rondel_core.flow.parts import (
    NO_NUL,
    Budget,
    Call,
    Cases,
    CodingAgent,
    Compacting,
    Condition,
    Conditions,
    Count,
    Delimiter,
    Duration,
    Expression,
    HeldOut,
    Judge,
    Judged,
    ModelOptions,
    Part,
    Repo,
    Sandbox,
    Text,
    ToolOptions,
    Word,
    Words,
    added,
    as_cases,
    as_gain,
    as_list,
    as_number,
)
from rondel_core.messages.skeleton import LOOP_UNITS
from rondel_core.text import compact_json


def _as_inputs(written: Any) -> Any:
    if isinstance(written, list) and all(isinstance(name, str) for name in written):
        return dict.fromkeys(written)
    return written


class BaseStep(Part):
    kind: ClassVar[str]

    id: Word
    """The step's name. Its value becomes the variable of that name."""
    when: Expression | None = None
    """Skip the step unless this holds."""
    timeout: Duration | None = None
    """The longest that one attempt at the step may take."""
    retries: Annotated[int, Field(ge=0, le=1000), BeforeValidator(as_number)] | None = None
    """Further attempts after a failure."""
    on_error: Literal["fail", "continue", "keep"] = "fail"
    """`continue` gives null and goes on; `keep` leaves the variable as it was. On a loop it applies to each iteration."""

    guard: Word | None = None
    """A function that accepts the step's value or rejects it, which counts as a failure."""
    name: Word | None = None
    """What reports call the step, if not its id."""
    save_as: Literal[False] | Annotated[str, Field(min_length=1, max_length=200, pattern=NO_NUL)] | None = (
        None
    )
    """The variable for its value, if not its id; false for none."""
    aside: bool = False
    """Its value does not become `previous_result`."""
    listed: bool = True
    """Whether it appears in the run's `steps`."""

    @model_validator(mode="before")
    @classmethod
    def _take_mends_beside_the_loop(cls, written: Any) -> Any:
        """`mends` goes with `when`, so people also write it beside that, and not among the loop's own keys."""
        loop = written.get(cls.kind) if isinstance(written, dict) and cls.kind in LOOP_UNITS else None
        if not isinstance(loop, dict) or "mends" not in written or "mends" in loop:
            return written
        rest = {key: value for key, value in written.items() if key != "mends"}
        return rest | {cls.kind: loop | {"mends": written["mends"]}}

    def mended_ids(self) -> list[str]:
        loop = getattr(self, self.kind, None)
        return loop.mends if isinstance(loop, Loop) else []

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def variable(self) -> str | None:
        return None if self.save_as is False else self.save_as or self.id

    def children(self) -> list[Step]:
        return []

    def conditions(self) -> list[Condition]:
        return []

    def own_budget(self) -> Budget | None:
        return None

    def tool_users(self) -> list[ToolOptions]:
        return []


class PromptStep(BaseStep, ModelOptions, ToolOptions):
    kind = "prompt"

    prompt: Text
    """The template of the user message."""
    system: Text | None = None
    json_: bool = Field(False, alias="json")
    """Read the reply as JSON."""
    schema_: dict[str, Any] | list[Any] | None = Field(None, alias="schema")
    """Read the reply as JSON of this shape: JSON Schema, or `{field: type}`."""
    parser: Word | None = None
    """A function that turns that JSON into a typed value. Python's `output_type` compiles to this."""
    thread: Word | None = None
    """A variable that holds a conversation. The step sends it, and adds its own exchange to it."""
    window: Count | None = None
    """Of a `thread`, send only the first message and this many of the latest."""
    window_tokens: Count | None = added(None)
    """The same, with as many of the latest as make about this many tokens."""
    compact: Compacting = added(None)
    """Summarise older messages when the context is nearly full."""
    earlier: Expression | None = added(None)
    """Gives a list of `{role, content}` to send before the prompt."""
    attach: Annotated[list[Text], BeforeValidator(as_list, json_schema_input_type=str | list[str])] = added(
        []
    )
    """Paths of images and PDFs to send with the prompt. Each is a template, and may give a list."""

    def tool_users(self) -> list[ToolOptions]:
        return [self]


class Loop(Part):
    mends: Annotated[list[Word], BeforeValidator(as_list, json_schema_input_type=str | list[str])] = added([])
    """The ids of earlier loops. If this loop passes, it does not count that they fell short."""


class Repeat(Loop):
    steps: Steps
    times: Count | None = None
    """Run exactly this many iterations."""
    max_iterations: Count | None = None
    """The cap on a loop with `until`; 10 unless set."""
    until: Conditions = []
    """Stop once all of these hold. Checked after every iteration."""
    score: Expression | None = None
    """A number for each iteration. If none passes, the highest is kept."""
    minimize: Expression | None = added(None)
    """As `score`, but the lowest is kept."""
    keep: Word | None = None
    """The step whose value is the loop's value."""
    collect: bool = False
    """Give the list of every iteration's value."""
    patience: Count | None = None
    """Stop after this many iterations in a row with no gain."""
    min_gain: Annotated[float, Field(ge=0)] = 0
    """The least rise in the best score that counts as a gain."""
    budget: Budget | None = None
    """Ends this loop only."""
    index_as: Word | None = None
    """A variable for the iteration's number from 0."""
    count_as: Word | None = None
    """A variable for the number of iterations, once the loop has ended."""

    @property
    def cap(self) -> int:
        return self.times or self.max_iterations or 10

    @property
    def objective(self) -> str | None:
        return self.minimize if self.score is None else self.score


class RepeatStep(BaseStep):
    kind = "repeat"

    repeat: Repeat

    def children(self) -> list[Step]:
        return self.repeat.steps

    def conditions(self) -> list[Condition]:
        return self.repeat.until

    def own_budget(self) -> Budget | None:
        return self.repeat.budget


class Optimize(Loop):
    propose: Steps
    """Make one try. They read `best`, `tries`, `candidate` and `idle`."""
    measure: Steps
    """Run on the start, and then on each try, which they read as `draft`."""
    confirm: list[Step] = added([])
    """A try must also pass these before it is kept. The last one decides, and `propose` never sees their output."""
    cases: Annotated[
        Cases | None, BeforeValidator(as_cases, json_schema_input_type=str | list[Any] | Cases)
    ] = added(None)
    """A file or an expression. `measure` runs for each `case`, and the score is the mean."""
    held_out: HeldOut = added(0.3)
    """The cases on which a gain must show, and which `propose` never sees: a share, a file, or 0."""
    concurrency: Annotated[int, Field(ge=1, le=limits.STEPS_AT_ONCE), BeforeValidator(as_number)] = added(1)
    """How many of a try's cases are measured at once."""
    probe: bool = added(True)
    """Check that `measure` sees the files that a try changed, by spoiling them and measuring again."""
    repo: Text | None = None
    """The folder of a git repository to improve. Each try works in a copy of it. By default it is the flow's."""
    start: Expression | None = None
    """The text to improve, in place of `repo`."""
    only: Words = []
    """What a try may change, as patterns."""
    protect: Words = []
    """What a try may not change."""
    link: Words = []
    """Untracked paths that each copy can read, such as `.venv`."""
    setup: Text | None = added(None)
    """A command that prepares a copy, such as `npm ci`. It runs again when a manifest or a lock file changes."""
    writable: Words = added([])
    """What a command may write outside its copy."""
    pass_env: Words = added([])
    """The variables that commands are given although they look like secrets."""
    sandbox: Sandbox = added(True)
    """`false`, or a command to put before each command in place of Rondel's own sandbox."""
    require: Expression | None = None
    """What must hold for a try to be kept."""
    minimize: Expression | None = None
    maximize: Expression | None = None
    samples: Annotated[int, Field(ge=1, le=100), BeforeValidator(as_number)] | None = None
    """How often a try that looks better is measured. By default that follows from the noise, and 1 keeps any gain."""
    candidates: Annotated[int, Field(ge=1, le=100), BeforeValidator(as_number)] = 1
    """The tries that an iteration makes at once."""
    max_iterations: Count = 10
    until: Conditions = []
    """Stop once all of these hold for the best."""
    patience: Count | None = None
    """Stop after this many iterations in a row with no try kept."""
    min_gain: Annotated[float | str, BeforeValidator(as_gain, json_schema_input_type=float | str)] = 0.0
    """The least gain for which a try is kept: a number, or a share of the best score such as `3%`."""
    budget: Budget | None = None
    """Ends this loop only."""

    @property
    def objective(self) -> str | None:
        return self.maximize if self.minimize is None else self.minimize

    @property
    def case_sources(self) -> dict[str, Cases]:
        """`cases`, and `held_out` if it has cases of its own, each under its key."""
        return {key: each for key in ("cases", "held_out") if isinstance(each := getattr(self, key), Cases)}

    def rules(self, of_flow: Repo | None) -> Repo:
        """How the loop's copies are made and guarded. A loop on the flow's files adds its patterns to the flow's."""
        if self.repo is None and of_flow:
            return of_flow.model_copy(
                update={"only": self.only or of_flow.only, "protect": [*of_flow.protect, *self.protect]}
            )
        return Repo(path=self.repo or ".", **self.model_dump(include=set(Repo.model_fields)))


class OptimizeStep(BaseStep):
    kind = "optimize"
    optimize: Optimize

    def children(self) -> list[Step]:
        return self.optimize.propose + self.optimize.measure + self.optimize.confirm

    def conditions(self) -> list[Condition]:
        return self.optimize.until

    def own_budget(self) -> Budget | None:
        return self.optimize.budget


class Party(ModelOptions, ToolOptions):
    name: Word
    instructions: Text | None = None


class Talk(ModelOptions, Loop):
    parties: Annotated[list[Party], Field(min_length=2, max_length=50)]
    instructions: Text | None = None
    """What every party is told, before its own instructions."""
    topic: Text | None = None
    """The opening message; by default the last step's value, else the run's input."""
    max_rounds: Count = 3
    until: Conditions = []
    """Stop once all of these hold. Checked after every turn, which it sees as `text`."""
    by: Literal["any", "all"] = "any"
    """`all`: `until` must hold for each party's latest turn."""
    window: Count | None = None
    """Send only the topic and this many of the latest turns."""
    compact: Compacting = added(None)
    """Summarise older turns when the context is nearly full."""
    select: Word | None = None
    """A function that names the next speaker; by default they go in order."""
    stop_word: Word | None = None
    """A turn that is only this word is not the `final` one. A marker needs none."""


class TalkStep(BaseStep):
    kind = "talk"

    talk: Talk

    def conditions(self) -> list[Condition]:
        return self.talk.until

    def tool_users(self) -> list[ToolOptions]:
        return list(self.talk.parties)


class ForEach(Loop):
    steps: Steps
    over: Expression | None = None
    """An expression that gives the list."""
    file: Text | None = None
    """A CSV, JSON Lines or text file or an .xlsx workbook, read when the run is submitted."""
    files: Text | None = added(None)
    """A folder, or a pattern such as `docs/**/*.md`. Each file is an item with `path`, `name` and `text`."""
    plan: Text | None = added(None)
    """A file in the flow's `repo` whose open tasks are the items. Each that passes is ticked and committed."""
    sheet: Text | None = added(None)
    """The workbook's sheet; by default the first that is visible."""
    hidden_rows: Literal["keep", "skip"] | None = added(None)
    """Whether a sheet's hidden and filtered rows are items. A sheet that has any is refused unless this is set."""
    summary_rows: Literal["keep", "skip"] | None = added(None)
    """The same, for a table's rows of totals or of units."""
    score: Expression | None = added(None)
    """A number for each item, once its steps have run. Higher is better."""
    format: Literal["csv", "jsonl", "lines"] | None = None
    """How to read `file`; by default its ending says."""
    encoding: Word | None = None
    """That of `file`, such as cp1250, if it is not Unicode."""
    delimiter: Delimiter | None = None
    """The one character between a table's cells, or `tab`."""
    concurrency: Annotated[int, Field(ge=1, le=limits.STEPS_AT_ONCE), BeforeValidator(as_number)] = 1
    item_as: Word | None = None
    """Another variable for the item."""
    index_as: Word | None = None
    """A variable for the item's number from 0."""
    share_variables: bool = False
    """Run the items in order on the flow's own variables."""
    merge_variables: bool = added(False)
    """Once all items have ended, keep the variables that they set. A later item's value wins."""

    @property
    def keeps_variables(self) -> bool:
        return self.share_variables or self.merge_variables


class ForEachStep(BaseStep):
    kind = "for_each"

    for_each: ForEach

    def children(self) -> list[Step]:
        return self.for_each.steps


def as_for_each(cases: Cases) -> ForEach:
    """The cases as the source of a loop with no steps, so that they are checked and read as items are."""
    return ForEach.model_construct(steps=[], **dict(cases))


class JudgeStep(BaseStep):
    kind = "judge"

    judge: Judge
    """A model decides whether a value passes, by default the last step's. It gives `{passed, reasons, votes}`."""

    def conditions(self) -> list[Condition]:
        return [Judged(judge=self.judge)]


class ParallelStep(BaseStep):
    kind = "parallel"

    parallel: Steps
    collect: bool = False
    """Give a list in place of a mapping."""
    fail_fast: bool = False
    """When a branch fails, the others stop at their next step."""
    partial: bool = added(False)
    """A branch that fails gives null. The step fails only if all do."""
    concurrency: Count | None = added(None)
    """The most branches that run at once."""

    def children(self) -> list[Step]:
        return self.parallel


class IfStep(BaseStep):
    kind = "if"

    if_: Expression = Field(alias="if")
    then: list[Step] = []
    else_: list[Step] = Field([], alias="else")

    def children(self) -> list[Step]:
        return self.then + self.else_


class SetStep(BaseStep):
    kind = "set"

    set: Expression


class CallStep(BaseStep, Call):
    kind = "call"


class ShellStep(BaseStep):
    kind = "shell"

    shell: Text
    """A command. It is not a template: values reach it through `env` and `stdin`."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], Any] = {}
    stdin: Text | None = None
    cwd: Text | None = None
    """By default the folder of submission."""
    as_text: bool = False
    """The value is its standard output, and a non-zero exit fails the step."""
    json_: bool = Field(False, alias="json", exclude_if=lambda value: not value)
    """The value is the JSON that it printed, and a non-zero exit fails the step."""
    timed: bool = added(False)
    """The value also has `seconds` and `cpu_seconds`, by Rondel's own clock."""
    metered: bool = added(False)
    """Its model calls go through Rondel, so they are billed, capped, and replayed after a crash."""
    replay: bool = added(True)
    """`false` only bills them, for a program that keeps its own progress."""


class CodingAgentStep(BaseStep):
    kind = "coding_agent"

    coding_agent: CodingAgent
    """Claude Code or Codex works in the copy of the flow's `repo`. The value is its last message."""


class ApprovalStep(BaseStep):
    kind = "approval"

    approval: Text
    """The question for a person. Running out of `timeout` is a no."""
    required: bool = False
    """A no ends the run."""

    edit: Expression | None = added(None)
    """A text that the approver may change. The step's value then has it as `text`."""


class SleepStep(BaseStep):
    kind = "sleep"

    sleep: Duration
    """How long to wait, such as `1h`. No worker needs to be running meanwhile."""
    aside: bool = True


class FlowStep(BaseStep):
    kind = "flow"

    flow: Flow
    """Another flow file. It is read at submission and stored with this one."""
    with_: dict[str, Any] = Field({}, alias="with")
    """That flow's inputs."""

    def children(self) -> list[Step]:
        return self.flow.steps

    def own_budget(self) -> Budget | None:
        return self.flow.budget


def _step_kind(written: Any) -> str | None:
    if isinstance(written, BaseStep):
        return f"<{written.kind}>"
    kinds = [key for key in written if key in STEP_KINDS] if isinstance(written, dict) else []
    return f"<{kinds[0]}>" if len(kinds) == 1 else None


Step = Annotated[
    Annotated[PromptStep, Tag("<prompt>")]
    | Annotated[RepeatStep, Tag("<repeat>")]
    | Annotated[OptimizeStep, Tag("<optimize>")]
    | Annotated[TalkStep, Tag("<talk>")]
    | Annotated[ForEachStep, Tag("<for_each>")]
    | Annotated[JudgeStep, Tag("<judge>")]
    | Annotated[ParallelStep, Tag("<parallel>")]
    | Annotated[IfStep, Tag("<if>")]
    | Annotated[SetStep, Tag("<set>")]
    | Annotated[CallStep, Tag("<call>")]
    | Annotated[ShellStep, Tag("<shell>")]
    | Annotated[CodingAgentStep, Tag("<coding_agent>")]
    | Annotated[ApprovalStep, Tag("<approval>")]
    | Annotated[SleepStep, Tag("<sleep>")]
    | Annotated[FlowStep, Tag("<flow>")],
    Discriminator(_step_kind),
]
STEP_KINDS: dict[str, type[BaseStep]] = {step.kind: step for step in BaseStep.__subclasses__()}
Steps = Annotated[list[Step], Field(min_length=1)]


def _as_repo(written: Any) -> Any:
    return {"path": os.fspath(written)} if isinstance(written, str | os.PathLike) else written


class Flow(Part):
    name: Word = "flow"
    description: Text | None = None
    model: Word | None = None
    """The model of steps that name none."""
    inputs: Annotated[
        dict[str, Any], BeforeValidator(_as_inputs, json_schema_input_type=dict[str, Any] | list[str])
    ] = {}
    """Variables and their defaults. One with no default is required."""
    types: dict[str, Any] = {}
    """The types of inputs, in `schema`'s short form. Text that is given for one is read as its type."""
    optional: list[Word] = []
    """Variables that may be given, and have no value until then."""
    repo: Annotated[Repo | None, BeforeValidator(_as_repo, json_schema_input_type=str | Repo)] = added(None)
    """A git repository. The steps work in a private copy, and the result is a branch."""
    steps: Steps
    output: Expression | None = None
    """The run's output; by default the last step's value."""
    budget: Budget | None = None
    max_wait: Duration | None = None
    """How long a call waits out an outage, a rate limit or a spent quota."""
    economy: Annotated[
        float | str | None,
        BeforeValidator(
            lambda written: None if written is None else as_economy(written),
            json_schema_input_type=float | str,
        ),
    ] = added(None)
    """Answers may take until then, if that is cheaper: a duration such as `8h`, or a time of day such as `07:00`."""
    open_scope: bool = False
    """Functions set variables of their own, so names are not checked."""

    def to_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)

    def digest(self) -> str:
        return hashlib.sha256(compact_json(self.to_data()).encode()).hexdigest()[:16]


OPTIONS_OF_KINDS: dict[str, type[Part]] = {
    "repeat": Repeat,
    "optimize": Optimize,
    "talk": Talk,
    "for_each": ForEach,
    "judge": Judge,
    "coding_agent": CodingAgent,
    "flow": Flow,
}
"""For the kinds whose own key holds a mapping: what is in it."""
