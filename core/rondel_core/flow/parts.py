"""What several kinds of step are made of."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
)

from rondel_core.config.model_traits import Reasoning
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


def as_gain(written: Any) -> float | str:
    if isinstance(written, str) and re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,6})? ?%", written):
        return written
    if type(number := as_number(written)) not in (int, float) or not number >= 0:
        raise ValueError("must be a number of 0 or more, or a share such as 3%")
    return float(number)


def as_list(written: Any) -> Any:
    return written if isinstance(written, list) else [written]


WRITING_TOOLS = ("write_file", "edit_file")
FILE_TOOLS = ("read_file", *WRITING_TOOLS, "list_files")
COMMAND_TOOL = "run_command"
"""Built in for a flow that has a repository, unless the user has a function of that name."""
_ROUNDS_FOR_EDITING = 100
SEARCH_TOOL = "search_files"
"""A file tool only beside another, or with a `workspace`. Alone it is the name of a user's own function."""


NO_NUL = r"^[^\x00]*$"


Expression = Annotated[str, BeforeValidator(_as_expression, json_schema_input_type=Any)]


Text = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float | bool)]


Word = Annotated[str, Field(min_length=1, max_length=200, pattern=NO_NUL), BeforeValidator(_as_text)]


Duration = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=float | str)]


Count = Annotated[int, Field(ge=1, le=1_000_000_000), BeforeValidator(as_number)]


Delimiter = Annotated[str, Field(pattern=r'^(?:[^"\r\n\x00]|\\t|tab)$')]


def added(default: Any) -> Any:
    """A field that is in no dump until it is set, so that the keys by which a fork finds older runs' calls hold."""
    return Field(default, exclude_if=lambda value: value == default)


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
    fallback: Annotated[list[Word], BeforeValidator(as_list)] = []
    """Models to try in turn while `model` is down."""
    reasoning: Reasoning | None = added(None)
    """How much the model thinks before it answers; by default as its maker chose."""
    cache: bool | None = added(None)
    """`false` asks for no cache writes. Otherwise a prompt is cached where a later request will share its start."""

    @property
    def is_written_for_chat(self) -> bool:
        """`params` are Chat Completions' fields, and Responses takes no limit under 16 tokens."""
        return bool(self.params.keys() - {"service_tier"}) or (self.max_tokens or 16) < 16


class Compact(Part):
    tokens: Annotated[int, Field(ge=256, le=1_000_000_000), BeforeValidator(as_number)] | None = None
    """The context to stay within; by default the model's own."""
    model: Word | None = None
    """Writes the summaries; by default the conversation's own."""


def _as_compact(written: Any) -> Any:
    return {} if written is True else None if written is False else written


Compacting = Annotated[Compact | None, BeforeValidator(_as_compact, json_schema_input_type=bool | Compact)]


class ToolOptions(Part):
    tools: list[Word] = []
    """Functions that the model may call. `mcp:NAME` is an MCP server's tools, and `mcp:NAME/TOOL` one of them."""
    approve_tools: Annotated[list[Word], BeforeValidator(as_list, json_schema_input_type=str | list[str])] = (
        added([])
    )
    """Each call of these tools, or of these servers' tools, waits for a person's approval."""
    max_tool_rounds: Count = 10
    """After this many rounds of calls, the model must answer. It is 100 unless set for a model that can edit files."""
    workspace: Text | None = None
    """The one folder that the file tools can touch; by default the folder of submission."""

    @property
    def can_edit(self) -> bool:
        return not {*WRITING_TOOLS, COMMAND_TOOL}.isdisjoint(self.tools)

    @property
    def most_rounds(self) -> int:
        is_set = "max_tool_rounds" in self.model_fields_set
        return _ROUNDS_FOR_EDITING if self.can_edit and not is_set else self.max_tool_rounds

    @model_serializer(mode="wrap")
    def _keep_rounds_that_were_set(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo):  # type: ignore[no-untyped-def]
        """A stored flow leaves out what equals a default, but here the default would then be another."""
        is_needed = info.exclude_defaults and self.can_edit and "max_tool_rounds" in self.model_fields_set
        return dump(self) | ({"max_tool_rounds": self.max_tool_rounds} if is_needed else {})


Words = Annotated[list[Word], BeforeValidator(as_list, json_schema_input_type=str | list[str])]
Sandbox = Annotated[
    bool | Annotated[list[Word], Field(min_length=1)],
    BeforeValidator(
        lambda written: written.split() if isinstance(written, str) else written,
        json_schema_input_type=bool | str | list[str],
    ),
]


class Repo(Part):
    path: Text
    """The folder of a git repository. Commands and file tools work in a private copy of it."""
    only: Words = []
    """What the steps may change, as patterns."""
    protect: Words = []
    """What they may not change."""
    link: Words = []
    """Untracked paths that the copy can read, such as `.venv`."""
    setup: Text | None = None
    """A command that prepares a copy, such as `npm ci`. It runs again when a manifest or a lock file changes."""
    writable: Words = []
    """What a command may write outside its copy."""
    pass_env: Words = []
    """The variables that commands are given although they look like secrets."""
    sandbox: Sandbox = True
    """`false`, or a command to put before each command in place of Rondel's own sandbox."""


class AgentProgram(NamedTuple):
    name: str
    install: str
    protocol: Literal["messages", "responses"]
    family: str
    """How the names of its usual models begin."""


CODING_AGENTS = {
    "claude": AgentProgram("Claude Code", "npm install -g @anthropic-ai/claude-code", "messages", "claude-"),
    "codex": AgentProgram("Codex", "npm install -g @openai/codex", "responses", "gpt-"),
}


class CodingAgent(Part):
    use: Literal["claude", "codex"]
    prompt: Text
    model: Word | None = None
    """By default the program's own choice."""
    args: list[Text] = []
    """More arguments for the program."""
    login: bool = False
    """Use the program's own sign-in, and not the provider's key. Its calls are then not metered."""


class Marker(Part):
    marker: Word
    """A word that ends the loop when it opens or closes the reply and stands alone."""
    by: Literal["any", "all"] = "any"
    """In a `talk`, the same as `by` beside `until`."""


class Cases(Part):
    """Where an `optimize` gets its cases. The keys are those of a `for_each`."""

    over: Expression | None = None
    file: Text | None = None
    files: Text | None = None
    sheet: Text | None = None
    hidden_rows: Literal["keep", "skip"] | None = None
    summary_rows: Literal["keep", "skip"] | None = None
    format: Literal["csv", "jsonl", "lines"] | None = None
    encoding: Word | None = None
    delimiter: Delimiter | None = None


_NAME_OF_A_FILE = re.compile(
    r"(?is).*\{\{.*|[^()\[\]]*\.(?:[ct]sv|jsonl?|ndjson|txt|xls[xmb]?|ods|ya?ml|parquet)"
)


def as_cases(written: Any) -> Any:
    if isinstance(written, str) and _NAME_OF_A_FILE.fullmatch(written.strip()):
        return {"file": written}
    return {"over": written} if isinstance(written, str | list) else written


def as_held_out(written: Any) -> Any:
    is_percent = isinstance(written, str) and written.endswith("%")
    share = as_number(written[:-1] if is_percent else written)
    if isinstance(share, str | list | dict | Cases) and not is_percent:
        return as_cases(written)
    if type(share) not in (int, float) or not 0 <= share / (100 if is_percent else 1) <= 0.9:
        raise ValueError("must be a share from 0 to 0.9, or a file of cases")
    return share / (100 if is_percent else 1)


HeldOut = Annotated[
    Annotated[float, Tag("<share>")] | Annotated[Cases, Tag("<cases>")],
    Discriminator(lambda given: "<share>" if isinstance(given, float) else "<cases>"),
    BeforeValidator(as_held_out, json_schema_input_type=float | str | list[Any] | Cases),
]


def _as_models(written: Any) -> Any:
    names = [_as_text(each) for each in as_list(written)]
    if written is not None and not (names and all(isinstance(each, str) and each for each in names)):
        raise ValueError("must be a model's name, or a list of them")
    return written


class Judge(ModelOptions):
    model: Annotated[Word | list[Word] | None, BeforeValidator(_as_models)] = None  # type: ignore[assignment]
    """A model, or a list of models that vote in turn."""
    votes: Annotated[int, Field(ge=1, le=25), BeforeValidator(as_number)] | None = added(None)
    """A majority of this many decides. By default each model has one vote."""
    criteria: Annotated[list[Text], BeforeValidator(as_list)] = []
    instructions: Text | None = None
    """Replaces the judge's standing instructions."""
    of: Expression | None = None
    """What is judged; by default the `keep` value."""
    request: Expression | None = None
    """What was asked for; by default the prompt that made the `keep` value."""
    ask: Text | None = None
    """A yes-or-no question, sent as written in place of all the above."""

    def voters(self) -> list[ModelOptions]:
        models = as_list(self.model)
        return [
            self.model_copy(update={"model": models[vote % len(models)]})
            for vote in range(self.votes or len(models))
        ]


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


Conditions = Annotated[list[Condition], BeforeValidator(as_list)]
