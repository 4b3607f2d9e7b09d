"""The flow model. Its fields are the keys of native YAML, and every front end compiles to it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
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


def _as_list(written: Any) -> Any:
    return written if isinstance(written, list) else [written]


def _as_inputs(written: Any) -> Any:
    if isinstance(written, list) and all(isinstance(name, str) for name in written):
        return dict.fromkeys(written)
    return written


Expression = Annotated[str, BeforeValidator(_as_expression)]
Text = Annotated[str, BeforeValidator(_as_text)]
Word = Annotated[Text, Field(min_length=1, max_length=200)]
Duration = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=float | str)]
Count = Annotated[int, Field(ge=1, le=1_000_000_000)]


class Part(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, defer_build=True, use_attribute_docstrings=True
    )


class Marker(Part):
    marker: Word
    """A word that ends the loop when it opens or closes the reply and stands alone."""


def _condition_kind(written: Any) -> str:
    return "<marker>" if isinstance(written, dict | Marker) else "<expression>"


Condition = Annotated[
    Annotated[Expression, Tag("<expression>")] | Annotated[Marker, Tag("<marker>")],
    Discriminator(_condition_kind),
]
Conditions = Annotated[list[Condition], BeforeValidator(_as_list)]


class ModelOptions(Part):
    model: Word | None = None
    """A model's name, `provider/model`, or an alias from config.toml."""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_tokens: Count | None = None
    """The most tokens in one reply. A reply cut here is kept and marked."""
    params: dict[str, Any] = {}
    """More request fields, sent to the provider as they are."""


class BaseStep(Part):
    kind: ClassVar[str]

    id: Word
    """The step's name. Its value becomes the variable of that name."""
    when: Expression | None = None
    """Skip the step unless this holds."""
    timeout: Duration | None = None
    """The longest that one attempt at the step may take."""
    retries: Annotated[int, Field(ge=0, le=1000)] | None = None
    """Further attempts after a failure."""
    on_error: Literal["fail", "continue"] = "fail"
    """`continue` gives null and goes on. On a loop it applies to each iteration."""

    def children(self) -> list[Step]:
        return []


class PromptStep(BaseStep, ModelOptions):
    kind = "prompt"

    prompt: Text
    """The template of the user message."""
    system: Text | None = None
    json_: bool = Field(False, alias="json")
    """Read the reply as JSON."""
    schema_: dict[str, Any] | list[Any] | None = Field(None, alias="schema")
    """Read the reply as JSON of this shape: JSON Schema, or `{field: type}`."""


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

    @property
    def cap(self) -> int:
        return self.times or self.max_iterations or 10


class RepeatStep(BaseStep):
    kind = "repeat"

    repeat: Repeat

    def children(self) -> list[Step]:
        return self.repeat.steps


class Party(ModelOptions):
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


class TalkStep(BaseStep):
    kind = "talk"

    talk: Talk


class ForEach(Part):
    steps: Steps
    over: Expression | None = None
    """An expression that gives the list."""
    file: Text | None = None
    """A CSV, JSON Lines or text file, read when the run is submitted."""
    concurrency: Annotated[int, Field(ge=1, le=limits.STEPS_AT_ONCE)] = 1


class ForEachStep(BaseStep):
    kind = "for_each"

    for_each: ForEach

    def children(self) -> list[Step]:
        return self.for_each.steps


class ParallelStep(BaseStep):
    kind = "parallel"

    parallel: Steps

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
    for step in (PromptStep, RepeatStep, TalkStep, ForEachStep, ParallelStep, IfStep, SetStep, FlowStep)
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
    | Annotated[FlowStep, Tag("<flow>")],
    Discriminator(_step_kind),
]
Steps = Annotated[list[Step], Field(min_length=1)]


class Flow(Part):
    name: Word = "flow"
    description: Text | None = None
    model: Word | None = None
    """The model of steps that name none."""
    inputs: Annotated[dict[str, Any], BeforeValidator(_as_inputs)] = {}
    """Variables and their defaults. One with no default is required."""
    steps: Steps
    output: Expression | None = None
    """The run's output; by default the last step's value."""

    def to_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)

    def digest(self) -> str:
        return hashlib.sha256(compact_json(self.to_data()).encode()).hexdigest()[:16]


def walk(flow: Flow) -> Iterator[tuple[Step, tuple[Flow, ...]]]:
    """Every step in file order, with the flows around it, outermost first.

    A step's position in this order is how the workflow names it to an activity.
    """

    def visit(step: Step, around: tuple[Flow, ...]) -> Iterator[tuple[Step, tuple[Flow, ...]]]:
        yield step, around
        for child in step.children():
            yield from visit(child, (*around, step.flow) if isinstance(step, FlowStep) else around)

    for step in flow.steps:
        yield from visit(step, (flow,))


def speakers(step: Step, around: tuple[Flow, ...]) -> list[ModelOptions]:
    """The model settings of each voice in a step, with what they inherit filled in."""
    inherited = ModelOptions(model=next((flow.model for flow in reversed(around) if flow.model), None))
    if isinstance(step, TalkStep):
        return [_merged(inherited, step.talk, party) for party in step.talk.parties]
    return [_merged(inherited, step)] if isinstance(step, PromptStep) else []


def _merged(*layers: ModelOptions) -> ModelOptions:
    chosen: dict[str, Any] = {
        "params": {key: value for layer in layers for key, value in layer.params.items()}
    }
    for layer in layers:
        for name in ("model", "temperature", "max_tokens"):
            if (value := getattr(layer, name)) is not None:
                chosen[name] = value
    return ModelOptions(**chosen)
