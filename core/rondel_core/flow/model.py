"""The flow model. Its fields are the keys of native YAML, and every front end compiles to it."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from rondel_core import limits
from rondel_core.text import compact_json
from rondel_core.units import parse_duration


def _as_expression(written: Any) -> Any:
    # YAML reads `set: 0` and `over: [a, b]` as values; their JSON is the expression for them.
    return written if isinstance(written, str) else json.dumps(written, ensure_ascii=False)


def _as_text(written: Any) -> Any:
    return json.dumps(written) if isinstance(written, int | float) else written


def as_number(written: Any) -> Any:
    """`"4"` and `4.0` are 4, as forms and spreadsheets write it."""
    if isinstance(written, str) and re.fullmatch(r"\s*-?[0-9]{1,12}(\.[0-9]{1,12})?\s*", written):
        written = float(written)
    return (
        int(written)
        if isinstance(written, float) and written.is_integer() and abs(written) < 1e15
        else written
    )


def _as_list(written: Any) -> Any:
    return written if isinstance(written, list) else [written]


def _as_inputs(written: Any) -> Any:
    if isinstance(written, list) and all(isinstance(name, str) for name in written):
        return dict.fromkeys(written)
    return written


FILE_TOOLS = ("read_file", "write_file", "edit_file", "list_files")
_NO_NUL = r"^[^\x00]*$"

Expression = Annotated[str, BeforeValidator(_as_expression, json_schema_input_type=Any)]
Text = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float | bool)]
Word = Annotated[str, Field(min_length=1, max_length=200, pattern=_NO_NUL), BeforeValidator(_as_text)]
Duration = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=float | str)]
Count = Annotated[int, Field(ge=1, le=1_000_000_000), BeforeValidator(as_number)]


class Part(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, defer_build=True, use_attribute_docstrings=True
    )


class Budget(Part):
    """Hard limits. When one runs out, the run or the loop ends with its best value so far."""

    usd: Annotated[float, Field(gt=0, le=1_000_000), BeforeValidator(as_number)] | None = None
    tokens: Count | None = None
    calls: Count | None = None
    time: Duration | None = None


class ModelOptions(Part):
    model: Word | None = None
    """A model's name, `provider/model`, or an alias from config.toml."""
    temperature: Annotated[float, Field(ge=0, le=2), BeforeValidator(as_number)] | None = None
    max_tokens: Count | None = None
    """The most tokens in one reply. A reply cut here is kept and marked."""
    params: dict[str, Any] = {}
    """More request fields, sent to the provider as they are."""
    fallback: Annotated[list[Word], BeforeValidator(_as_list)] = []
    """Models to try in turn while `model` is down."""


class ToolOptions(Part):
    tools: list[Word] = []
    """Functions that the model may call."""
    max_tool_rounds: Count = 10
    """After this many rounds of calls, the model must answer."""
    workspace: Text | None = None
    """The one folder that the file tools can touch; by default the folder of submission."""


class Marker(Part):
    marker: Word
    """A word that ends the loop when it opens or closes the reply and stands alone."""
    by: Literal["any", "all"] = "any"
    """In a `talk`, the same as `by` beside `until`."""


class Judge(ModelOptions):
    criteria: Annotated[list[Text], BeforeValidator(_as_list)] = []
    instructions: Text | None = None
    """Replaces the judge's standing instructions."""
    of: Expression | None = None
    """What is judged; by default the `keep` value."""
    request: Expression | None = None
    """What was asked for; by default the prompt that made the `keep` value."""
    ask: Text | None = None
    """A yes-or-no question, sent as written in place of all the above."""


class Judged(Part):
    judge: Judge
    """A model decides, and its reasons become `feedback`."""


class Call(Part):
    call: Word
    """A function marked `@rondel.function`."""
    with_: dict[str, Any] = Field({}, alias="with")
    """Its arguments."""
    context: bool = False
    """Give it every variable, and store those that it changes. Python flows compile to this."""


def _condition_kind(written: Any) -> str:
    keys = (
        written
        if isinstance(written, dict)
        else type(written).model_fields
        if isinstance(written, Part)
        else None
    )
    if keys is None:
        return "<expression>"
    return "<judged>" if "judge" in keys else "<called>" if "call" in keys else "<marker>"


Condition = Annotated[
    Annotated[Expression, Tag("<expression>")]
    | Annotated[Marker, Tag("<marker>")]
    | Annotated[Judged, Tag("<judged>")]
    | Annotated[Call, Tag("<called>")],
    Discriminator(_condition_kind),
]
Conditions = Annotated[list[Condition], BeforeValidator(_as_list)]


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
    save_as: Literal[False] | Annotated[str, Field(min_length=1, max_length=200, pattern=_NO_NUL)] | None = (
        None
    )
    """The variable for its value, if not its id; false for none."""
    aside: bool = False
    """Its value does not become `previous_result`."""
    listed: bool = True
    """Whether it appears in the run's `steps`."""

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def variable(self) -> str | None:
        return None if self.save_as is False else self.save_as or self.id

    def children(self) -> list[Step]:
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


class Repeat(Part):
    steps: Steps
    times: Count | None = None
    """Run exactly this many iterations."""
    max_iterations: Count | None = None
    """The cap on a loop with `until`; 10 unless set."""
    until: Conditions = []
    """Stop once all of these hold. Checked after every iteration."""
    score: Expression | None = None
    """A number for each iteration. If none passes, the highest is kept."""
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


class RepeatStep(BaseStep):
    kind = "repeat"

    repeat: Repeat

    def children(self) -> list[Step]:
        return self.repeat.steps


class Party(ModelOptions, ToolOptions):
    name: Word
    instructions: Text | None = None


class Talk(ModelOptions):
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
    select: Word | None = None
    """A function that names the next speaker; by default they go in order."""
    stop_word: Word | None = None
    """A turn that is only this word is not the `final` one. A marker needs none."""


class TalkStep(BaseStep):
    kind = "talk"

    talk: Talk


class ForEach(Part):
    steps: Steps
    over: Expression | None = None
    """An expression that gives the list."""
    file: Text | None = None
    """A CSV, JSON Lines or text file, read when the run is submitted."""
    format: Literal["csv", "jsonl", "lines"] | None = None
    """How to read `file`; by default its ending says."""
    encoding: Word | None = None
    """That of `file`, such as cp1250, if it is not Unicode."""
    delimiter: Annotated[str, Field(pattern=r'^(?:[^"\r\n\x00]|\\t|tab)$')] | None = None
    """The one character between a table's cells, or `tab`."""
    concurrency: Annotated[int, Field(ge=1, le=limits.STEPS_AT_ONCE), BeforeValidator(as_number)] = 1
    item_as: Word | None = None
    """Another variable for the item."""
    index_as: Word | None = None
    """A variable for the item's number from 0."""
    share_variables: bool = False
    """Run the items in order on the flow's own variables."""


class ForEachStep(BaseStep):
    kind = "for_each"

    for_each: ForEach

    def children(self) -> list[Step]:
        return self.for_each.steps


class ParallelStep(BaseStep):
    kind = "parallel"

    parallel: Steps
    collect: bool = False
    """Give a list in place of a mapping."""
    fail_fast: bool = False
    """When a branch fails, the others stop at their next step."""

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


class ApprovalStep(BaseStep):
    kind = "approval"

    approval: Text
    """The question for a person. Running out of `timeout` is a no."""
    required: bool = False
    """A no ends the run."""


class FlowStep(BaseStep):
    kind = "flow"

    flow: Flow
    """Another flow file. It is read at submission and stored with this one."""
    with_: dict[str, Any] = Field({}, alias="with")
    """That flow's inputs."""

    def children(self) -> list[Step]:
        return self.flow.steps


STEP_KINDS: dict[str, type[BaseStep]] = {
    step.kind: step
    for step in (
        PromptStep,
        RepeatStep,
        TalkStep,
        ForEachStep,
        ParallelStep,
        IfStep,
        SetStep,
        CallStep,
        ShellStep,
        ApprovalStep,
        FlowStep,
    )
}


def _step_kind(written: Any) -> str | None:
    if isinstance(written, BaseStep):
        return f"<{written.kind}>"
    kinds = [key for key in written if key in STEP_KINDS] if isinstance(written, dict) else []
    return f"<{kinds[0]}>" if len(kinds) == 1 else None


Step = Annotated[
    Annotated[PromptStep, Tag("<prompt>")]
    | Annotated[RepeatStep, Tag("<repeat>")]
    | Annotated[TalkStep, Tag("<talk>")]
    | Annotated[ForEachStep, Tag("<for_each>")]
    | Annotated[ParallelStep, Tag("<parallel>")]
    | Annotated[IfStep, Tag("<if>")]
    | Annotated[SetStep, Tag("<set>")]
    | Annotated[CallStep, Tag("<call>")]
    | Annotated[ShellStep, Tag("<shell>")]
    | Annotated[ApprovalStep, Tag("<approval>")]
    | Annotated[FlowStep, Tag("<flow>")],
    Discriminator(_step_kind),
]
Steps = Annotated[list[Step], Field(min_length=1)]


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
    steps: Steps
    output: Expression | None = None
    """The run's output; by default the last step's value."""
    budget: Budget | None = None
    max_wait: Duration | None = None
    """How long a call waits out an outage, a rate limit or a spent quota."""
    open_scope: bool = False
    """Functions set variables of their own, so names are not checked."""

    def to_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)

    def digest(self) -> str:
        return hashlib.sha256(compact_json(self.to_data()).encode()).hexdigest()[:16]
