"""What each activity gives. The results of turns and functions are also stored, by address."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from rondel_core.messages.codec import Message, decode
from rondel_core.messages.conversation import Summary
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import Ref


@dataclass
class CheckResult:
    """What a loop's conditions and its score made of one iteration."""

    passed: bool = False
    score: float | None = None
    bare: bool = False
    """The checked text is nothing but the marker, such as a lone "DONE"."""
    feedback: Ref = None
    marker_doubt: str | None = None
    """If the checked text holds a marker that did not count: the reason, as a `markers.Doubt`."""


@dataclass
class Compaction:
    """A summary that is being written, in as many pieces as it takes."""

    summary: Summary
    piece_bytes: int
    done: int = 0
    """How many characters of the older messages `so_far` covers."""
    so_far: Ref = None
    failures: int = 0
    """Replies in a row that were no summary."""


@dataclass
class TurnResult:
    value: Ref = None
    asked: Ref = None
    """The prompt that the turn answered."""
    variables: dict[str, Ref] = field(default_factory=dict)
    thread: str | None = None
    """The conversation, with this reply."""
    tool_calls: Annotated[int, Field(alias="count")] = 0
    """How many tools the reply asks for."""
    unreadable: bool = False
    """Ask again: `thread` ends with what was wrong."""
    compacting: bool = False
    """Ask again: this was no answer, but a step towards a `thread` that fits the model's context."""
    compaction: Compaction | None = None
    """The next turn writes a piece of this summary."""
    verdict: CheckResult | None = None
    reused: bool = False


@dataclass
class FunctionResult:
    value: Ref = None
    variables: dict[str, Ref] = field(default_factory=dict)
    """The variables that the function changed."""
    verdict: CheckResult | None = None
    next_party: Annotated[int, Field(alias="count")] = 0
    stop: bool = False
    """End the run here."""
    pending: bool = False
    """The step sleeps, or waits for a person's answer. The workflow asks again when woken, or after `seconds_left`."""
    seconds_left: float | None = None
    files: Ref = None
    """In a copy of a repository: the tree of its files, as the function left them."""
    seconds: float = 0
    """In an `optimize`: how long it took."""
    reused: bool = False
    tool_failed: bool = False
    """For a model's tool call: the value tells the model of a failure."""


@dataclass
class EvaluateResult:
    value: Ref = None
    verdict: CheckResult | None = None
    thread: str | None = None
    """For a `talk`: the conversation that opens with its topic."""
    items: Annotated[int, Field(alias="count")] = 0
    available: int = 0
    """For a `for_each`: how many items to run, and how many there were before any limit."""
    shape: str | None = None
    """The shape of a list that holds Python values."""


@dataclass
class RecordResult:
    value: Ref = None
    """The list that was collected, if one was asked for."""
    began_at: float = 0
    """When the timeout or time budget that was asked about began, by the store's clock."""
    piece: str = ""
    """The piece of the interpreter's position that was asked for."""
    awaits_batches: bool = False


@dataclass
class NoResult:
    """What any activity gives in place of its result."""

    failure: Failure | None = None
    unread: str | None = None
    """With a failure: the key of the reply whose reading raised. A resume reads it again before it pays again."""
    halt: Literal["cancelled", "stale"] | None = None
    """`stale` means that a newer epoch has the run, or that it has ended."""
    missing: bool = False
    """Nothing is recorded at the address that was recalled."""
    paused: bool = False
    """The run is paused. The workflow waits for a signal, and then sends the task again."""
    parked: Literal["in_batch", "no_room"] | None = None
    """The turn waits for a provider's batch: for its own answer, or for batches to give back what they reserved."""
    elsewhere: bool = False
    """A local activity has to wait, or cannot reach the run's store. Send the task through the queue."""


Recorded = TypeVar("Recorded", TurnResult, FunctionResult)


def decode_result(kind: type[Message], data: bytes | str) -> Message | NoResult:
    found = decode(NoResult, data)
    return decode(kind, data) if found == NoResult() else found
