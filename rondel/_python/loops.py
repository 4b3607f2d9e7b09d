"""The middleware and evaluators that decide whether an agent runs another iteration."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from rondel._python.adapters import listed
from rondel._python.chat_client import ChatClient
from rondel._python.foreign import WrongValueError, check_unsupported
from rondel._python.responses import AgentResponse, Message
from rondel._python.sessions import AgentSession

if TYPE_CHECKING:
    from rondel._python.agents import Agent

_OF_THEIR_JUDGE = ("response_format", "verdict_parser")
Callback = Callable[..., Any]
"""A loop's callback, plain or async. It takes any of `LoopContext`'s fields as keyword arguments."""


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
    """An evaluator that lets your own function decide whether the loop continues.

    `evaluate` takes a `LoopContext`, and returns whether to continue, or `(continue, feedback)`.
    """

    evaluate: Callback


@dataclass
class CompletionMarkerLoopEvaluator:
    """An evaluator that continues the loop until a reply opens or closes with `marker`, standing alone."""

    marker: str


@dataclass
class AIJudgeLoopEvaluator:
    """An evaluator in which a model judges the latest reply against the request.

    What the judge finds lacking becomes the agent's next input.
    """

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
    """The cap on iterations. None means no cap, for a `should_continue` that is sure to end the loop."""
    _: KW_ONLY
    next_message: Callback | None = None
    """Returns the next iteration's input. If it returns None, the last input is repeated.

    With `fresh_context`, None gives the default request to continue instead.
    """
    record_feedback: Callback | None = None
    """Gives an entry for `progress` after each iteration."""
    inject_progress: bool = True
    fresh_context: bool = False
    """Start each iteration from the request and the progress log, without the earlier iterations' messages."""
    return_final_only: bool = False
    additional_instructions: str | None = None
    """Instructions that are added to the agent's own."""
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
        """Return a loop that runs until a judge, the model `client`, accepts the reply.

        The agent is told the criteria as well as the judge. In the judge's `instructions`, `{{criteria}}`
        marks where the criteria go.
        """
        if options.get("response_format") is JudgeVerdict:
            # The judge already replies in this format, so the option can be dropped.
            del options["response_format"]
        check_unsupported(
            "with_judge()", {name: options.pop(name) for name in _OF_THEIR_JUDGE if name in options}
        )
        if criteria:
            options.setdefault(
                "additional_instructions", f"Your reply will be judged by these criteria:{bullets(criteria)}"
            )
        return cls([AIJudgeLoopEvaluator(client, criteria or (), instructions)], max_iterations, **options)


def bullets(entries: Sequence[str]) -> str:
    return "".join(f"\n- {each}" for each in listed(entries))
