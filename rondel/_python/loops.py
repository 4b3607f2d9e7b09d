"""How an agent decides to go round again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from rondel._python.adapters import listed
from rondel._python.chat_client import ChatClient
from rondel._python.foreign import WrongValueError, check_foreign
from rondel._python.responses import AgentResponse, Message
from rondel._python.sessions import AgentSession

if TYPE_CHECKING:
    from rondel._python.agents import Agent

_OF_THEIR_JUDGE = ("response_format", "verdict_parser")
Callback = Callable[..., Any]
"""Takes any of `LoopContext`'s fields as keyword arguments. It may be a coroutine function."""


@dataclass
class LoopContext:
    iteration: int
    """The iteration that has just ended, from 1."""
    last_result: AgentResponse
    messages: list[Message]
    """That iteration's input."""
    original_messages: list[Message]
    session: AgentSession | None
    agent: Agent
    progress: list[str]
    feedback: str | None

    @property
    def last_response(self) -> AgentResponse:
        return self.last_result


@dataclass
class DelegateLoopEvaluator:
    """`evaluate` takes a `LoopContext`, and returns whether to continue or `(continue, feedback)`."""

    evaluate: Callback


@dataclass
class CompletionMarkerLoopEvaluator:
    """Continues until a reply opens or closes with the marker, standing alone."""

    marker: str


@dataclass
class AIJudgeLoopEvaluator:
    """A model reads the request and the latest reply. What it finds lacking is the next input."""

    client: ChatClient | str
    criteria: Sequence[str] = ()
    instructions: str | None = None


class JudgeVerdict(BaseModel):
    """What a judge replies. To write your own judge, give an agent this as its `output_type`."""

    reasoning: str = ""
    answered: bool


LoopEvaluator = DelegateLoopEvaluator | CompletionMarkerLoopEvaluator | AIJudgeLoopEvaluator


@dataclass
class AgentLoopMiddleware:
    """Runs an agent again for as long as `should_continue` returns True, or `(True, feedback)`."""

    should_continue: Callback | Sequence[LoopEvaluator]
    max_iterations: int | None = 10
    """None is for a predicate that is sure to end."""
    _: KW_ONLY
    next_message: Callback | None = None
    """Gives the next input; None repeats the last one."""
    record_feedback: Callback | None = None
    """Gives an entry for `progress` after each iteration."""
    inject_progress: bool = True
    fresh_context: bool = False
    """Start each iteration from the request and the progress log, without the earlier iterations' messages."""
    return_final_only: bool = False
    additional_instructions: str | None = None
    """Added to the agent's own."""
    _logs_feedback: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if self.max_iterations is not None and self.max_iterations < 1:
            raise WrongValueError(
                f"`max_iterations` is a positive integer, or None for no cap, not {self.max_iterations}."
            )

    @classmethod
    def with_judge(
        cls,
        client: ChatClient | str,
        *,
        criteria: Sequence[str] | None = (),
        instructions: str | None = None,
        max_iterations: int | None = 5,
        **options: Any,
    ) -> Self:
        """The agent is told the criteria too. In `instructions`, `{{criteria}}` marks their place."""
        if options.get("response_format") is JudgeVerdict:
            del options["response_format"]  # The judge is always asked for that.
        check_foreign(
            "with_judge()", {name: options.pop(name) for name in _OF_THEIR_JUDGE if name in options}
        )
        if criteria:
            options.setdefault(
                "additional_instructions", f"Your reply will be judged by these criteria:{bullets(criteria)}"
            )
        return cls([AIJudgeLoopEvaluator(client, criteria or (), instructions)], max_iterations, **options)


def bullets(entries: Sequence[str]) -> str:
    return "".join(f"\n- {each}" for each in listed(entries))
