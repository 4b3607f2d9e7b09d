"""A model and its settings, as agents take them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from rondel_core.errors import InputError
from rondel_core.languages.templates import literal


@dataclass(frozen=True)
class ChatClient:
    """A model and its settings. The endpoint and the key come from Rondel's own settings."""

    model: str | None = None
    _: KW_ONLY
    temperature: float | None = None
    max_tokens: int | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    fallback: Sequence[str] | None = None
    reasoning: Literal["none", "low", "medium", "high"] | None = None
    cache: bool | None = None

    def _settings(self) -> dict[str, Any]:
        given = vars(self) | {
            "model": self.model and literal(self.model),
            "params": dict(self.params) or None,
        }
        return {name: value for name, value in given.items() if value is not None}


def as_client(given: ChatClient | str | None) -> ChatClient:
    if not isinstance(given, ChatClient | str | None):
        raise InputError(f"A client is `ChatClient(model)` or a model's name, not a {type(given).__name__}.")
    return given if isinstance(given, ChatClient) else ChatClient(given)
