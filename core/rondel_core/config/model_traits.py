"""What the makers' docs say of their models, by name. What is not known here is learnt from a refusal."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Literal

Reasoning = Literal["none", "low", "medium", "high"]
Version = tuple[int, int]
LEAST_THINKING_TOKENS = 1024
"""The smallest thinking budget that is accepted by the Claude models that take such a budget."""

_GPT = re.compile(r"(?:^|[/:])gpt-(\d)(?:\.(\d))?(?![\d.])")
_O_SERIES = re.compile(r"(?:^|/)o\d(?:-|$)")
_CLAUDE = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?(?!\d)")
_ALWAYS_THINKS = re.compile(r"claude-(?:fable|mythos)|gemini-(?:2\.5-pro|[3-9])|gpt-oss|codex|-astra")
_GROK_THAT_REASONS = re.compile(r"grok-(?:3-mini|code|[4-9])(?!.*non-reasoning)")
_THINKS_UNASKED = re.compile(
    rf"gemini-2\.5-flash(?!-lite)|deepseek-(?:r\d|reasoner)|qwq|-thinking|{_GROK_THAT_REASONS.pattern}"
)
_OPEN_WEIGHTS = re.compile(
    r"gpt-oss|gguf|distill|[-_:]\d+(?:\.\d+)?b\b|deepseek-(?:r\d|v\d|coder)|kimi-k|glm-|minimax-m|command-[ra]|"
    r"(?:stral|mixtral|pixtral)(?!.*-latest$)",
    re.IGNORECASE,
)
_SNAPSHOT = re.compile(r"-(?:\d{4}-\d\d-\d\d|\d{8}|\d{4}|latest)$")

_SHUTDOWNS = {
    date(2026, 6, 15): "claude-sonnet-4 claude-sonnet-4-0 claude-opus-4 claude-opus-4-0",
    date(2026, 8, 5): "claude-opus-4-1",
    date(2026, 8, 10): "gpt-5.2-chat gpt-5.3-chat",
    date(
        2026, 10, 23
    ): "gpt-3.5-turbo gpt-4 gpt-4-turbo gpt-4o-2024-05-13 gpt-4.1-nano o1 o1-pro o3-mini o4-mini",
    date(2026, 11, 30): "claude-sonnet-4-5",
    date(2026, 12, 11): "gpt-5 gpt-5-mini gpt-5-nano gpt-5-pro o3 o3-pro",
    date(2027, 1, 14): "gpt-4o gpt-4o-mini gpt-4.1 gpt-4.1-mini",
    date(2027, 1, 22): "claude-opus-4-5",
    date(2027, 4, 1): "gpt-5.1",
}
_SHUTDOWN_OF = {name: day for day, names in _SHUTDOWNS.items() for name in names.split()}


@dataclass(frozen=True)
class Traits:
    name: str
    gpt: Version | None
    claude: Version | None

    @property
    def has_open_weights(self) -> bool:
        """Whether the model's weights are public. Anyone can then serve it, so its name says nothing of its
        price.
        """
        return _OPEN_WEIGHTS.search(self.name) is not None

    @property
    def takes_cache_options(self) -> bool:
        """Whether this is an OpenAI model that charges for a cache write, and lets a request say what to
        cache.
        """
        return self.gpt is not None and self.gpt >= (5, 6)

    @property
    def thinks_adaptively(self) -> bool:
        return self.claude is not None and self.claude >= (4, 6)

    @property
    def has_regional_price(self) -> bool:
        """Whether its maker charges more for keeping inference within one region."""
        return (self.claude or (0, 0)) >= (4, 6) or (self.gpt or (0, 0)) >= (5, 4)

    @property
    def reasons_unasked(self) -> bool:
        """Whether it reasons when a request names no effort. GPT-5.1 to GPT-5.4 do not."""
        if self.gpt:
            return (
                self.gpt == (5, 0) or self.gpt >= (5, 5) or self.nearest_effort("none") not in (None, "none")
            )
        if self.claude and self.claude >= (5, 0):
            return True
        return any(pattern.search(self.name) for pattern in (_O_SERIES, _ALWAYS_THINKS, _THINKS_UNASKED))

    @property
    def reasons_past_its_limit(self) -> bool:
        """Whether the model's reasoning is billed but not bounded by the reply's token limit, as at xAI."""
        return _GROK_THAT_REASONS.search(self.name) is not None

    @property
    def takes_temperature(self) -> bool:
        return self.claude is None or self.claude <= (4, 6)

    @property
    def shutdown(self) -> date | None:
        return _SHUTDOWN_OF.get(self.name) or _SHUTDOWN_OF.get(_SNAPSHOT.sub("", self.name))

    def nearest_effort(self, wanted: Reasoning) -> str | None:
        """The reasoning effort nearest to `wanted` that the model accepts. None for a model that does not
        reason.
        """
        gpt, claude = self.gpt, self.claude
        if (gpt and gpt < (5, 0)) or (claude and claude < (3, 7)):
            return None
        if gpt and "-pro" in self.name:
            return "high" if gpt == (5, 0) or wanted == "high" else "medium"
        if wanted != "none":
            return wanted
        is_too_new = (gpt and gpt >= (6, 1)) or (claude and claude >= (5, 5) and "haiku" not in self.name)
        if is_too_new or _O_SERIES.search(self.name) or _ALWAYS_THINKS.search(self.name):
            return "low"
        return "minimal" if gpt == (5, 0) else "none"


@lru_cache(maxsize=256)
def traits_of(model: str) -> Traits:
    return Traits(model, _version(_GPT, model), _version(_CLAUDE, model))


def _version(pattern: re.Pattern[str], model: str) -> Version | None:
    found = pattern.search(model)
    return (int(found[1]), int(found[2] or 0)) if found else None
