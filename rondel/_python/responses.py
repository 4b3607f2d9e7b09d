"""What an agent is given and what it gives back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rondel._python.adapters import FunctionCall
from rondel_client.models import Approval, CostSummary, RunStatus
from rondel_core.errors import RondelError
from rondel_core.messages.conversation import Entry
from rondel_core.messages.endings import StopReason


@dataclass(frozen=True, init=False)
class Message:
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str = ""

    def __init__(
        self, role: str, text: str | Sequence[Any] = "", *, contents: Sequence[Any] | None = None
    ) -> None:
        """Make a message from text, or from `contents`: a list of texts, file paths and answers to approvals.

        The list may also be passed as the second argument.
        """
        given = text if contents is None else contents
        parts = [given] if isinstance(given, str) else list(given)
        object.__setattr__(self, "role", role)
        object.__setattr__(self, "text", " ".join(part for part in parts if isinstance(part, str)))
        object.__setattr__(self, "_others", [part for part in parts if not isinstance(part, str)])

    @property
    def contents(self) -> list[Any]:
        return [*filter(None, [self.text]), *getattr(self, "_others", ())]


@dataclass(frozen=True)
class AgentResponseUpdate:
    """One message of a streamed run: a reply, or the feedback that follows it. With `stream="tokens"`, a piece of a reply."""

    text: str
    role: str = "assistant"
    iteration: int | None = None
    user_input_requests: Sequence[ApprovalRequest] = ()

    withdrawn: str = ""
    """Text to remove from the end of the pieces received so far, because it came from a failed attempt."""
    ends_reply: bool = False
    """True if this piece completes a reply. The reply is then recorded, and will not be withdrawn."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ApprovalResponse:
    request: ApprovalRequest
    approved: bool
    comment: str | None = None


@dataclass(frozen=True)
class ApprovalRequest:
    """A tool call that waits for a yes or a no."""

    id: str
    run_id: str
    function_call: FunctionCall

    def to_function_approval_response(self, approved: bool, comment: str | None = None) -> ApprovalResponse:
        """Return the answer to this request. Pass the answer to `agent.run` to continue the run."""
        return ApprovalResponse(self, approved, comment)


@dataclass(frozen=True)
class AgentResponse:
    text: str
    """The agent's replies, joined with line breaks."""
    messages: list[Message]
    """The replies, with the tool results and the feedback between them."""
    value: Any = None
    """The last reply, parsed as the agent's `output_type`."""
    user_input_requests: list[ApprovalRequest] = field(default_factory=list)
    stop_reason: StopReason | None = None
    """None while the run waits for an approval."""
    cost: CostSummary | None = None
    run_id: str | None = None
    usage_details: dict[str, int] | None = None
    """`input_token_count`, `output_token_count` and `total_token_count` of these replies, without a judge's."""

    def __str__(self) -> str:
        return self.text


class RunFailedError(RondelError):
    """An agent's run failed. Running it again with `run_id=error.run.id` goes on from the failed step."""

    code = "RUN_FAILED"

    def __init__(self, run: RunStatus) -> None:
        assert run.error is not None
        super().__init__(
            f"The run {run.id} failed at `{run.error.step}`: {run.error.message}", code=run.error.code
        )
        self.run = run


def messages_of(entries: Iterable[Entry]) -> list[Message]:
    return [Message(entry.role, entry.text) for entry in entries if entry.is_said]


def replies_in(messages: Iterable[Message]) -> str:
    return "\n".join(message.text for message in messages if message.role == "assistant" and message.text)


def requests_of(run_id: str, approvals: Iterable[Approval]) -> list[ApprovalRequest]:
    return [
        ApprovalRequest(each.id, run_id, FunctionCall(each.tool or "", each.arguments or {}))
        for each in approvals
    ]


def usage_of(read: int, written: int) -> dict[str, int]:
    return {"input_token_count": read, "output_token_count": written, "total_token_count": read + written}
