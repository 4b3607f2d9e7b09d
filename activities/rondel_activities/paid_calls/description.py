"""What the executor must be told about a call."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from rondel_activities.paid_calls.prompt_size import PromptSize
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.fields import Body
from rondel_core.address import Address
from rondel_core.billing.economy import Way
from rondel_core.billing.pricing import Terms, terms_of, with_way
from rondel_core.config.model_traits import Reasoning
from rondel_core.config.providers import ModelRoute
from rondel_core.messages.tasks import RecordedTask


class Sender(Protocol):
    async def request(
        self, body: Body, completion: Completion, max_silence: float | None, on_data: Callable[[], None]
    ) -> None:
        """Sends the body, and fills in `completion` as the reply arrives. Raises a `ProviderError`."""


@dataclass(frozen=True)
class Wire:
    """How one call is written, sent and read."""

    build_body: Callable[[Set[str], int | None], Body]
    """Builds the request's body from the endpoint's quirks and any limit that Rondel puts on the reply."""
    sender: Sender
    completion: type[Completion]
    default_limit: int | None = None
    """The limit to send when the request has none, for a protocol that needs one."""


@dataclass(frozen=True, kw_only=True)
class PaidCall:
    task: RecordedTask
    """The task that makes the call. It gives the run, the step's path, the deadline and the budgets."""
    address: Address
    step: str
    """The step's name, as the ledger shows it."""
    route: ModelRoute
    wire: Wire
    prompt: PromptSize
    params: Mapping[str, Any]
    """The request's fields that the user chose, apart from the conversation."""
    max_tokens: int | None
    """The user's own limit on the reply."""
    timeout: float
    width: int
    """How many calls may be in flight under the same budget, this one included."""
    reasoning: Reasoning | None = None
    purpose: Literal["judge", "summary"] | None = None
    unbounded: str | None = None
    """Something in the conversation whose cost cannot be known beforehand. `params` are checked separately."""
    room: int | None = None
    """A lower token limit for the reply, set after Rondel's earlier limit did not fit the model's context."""
    shared_start: str | None = None
    """A digest of the prompt's start, if other calls wait for this one to have it cached."""
    has_fallbacks: bool = False
    is_model_of_item: bool = False
    """An item of a batch chose the model, so a model with no price fails only that item."""
    request_key: str | None = None
    """Set for a turn, which can wait for a cheaper way. The user's own code needs its answer now."""
    has_own_timeout: bool = False
    way: Way | None = None
    """The cheaper way that this attempt takes."""
    later_turns: int = 0
    """In a batch: how many more turns this call's item needs."""

    def terms(self, served: Mapping[str, Any] | None = None) -> Terms:
        """What the price depends on, given what the reply says that it was `served` on."""
        return with_way(terms_of(self.params, served), self.way)

    @property
    def copies(self) -> int:
        """How many replies the request asks for. Providers also take `8.0` and `"8"` for 8."""
        try:
            return max(1, math.ceil(float(self.params.get("n") or 1)))
        except (TypeError, ValueError, OverflowError):
            return 1  # The provider refuses such a request.

    @property
    def reasons(self) -> bool:
        """Whether the model will spend tokens on reasoning before it answers."""
        if self.reasoning:
            return self.route.traits.nearest_effort(self.reasoning) not in (None, "none")
        for name, key in (("reasoning_effort", ""), ("reasoning", "effort"), ("thinking", "type")):
            setting = self.params.get(name)
            if stated := setting.get(key) if isinstance(setting, dict) else setting:
                return stated not in ("none", "disabled")
        return self.route.traits.reasons_unasked

    @property
    def is_flex(self) -> bool:
        return self.params.get("service_tier") == "flex"
