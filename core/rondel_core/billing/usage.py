"""The tokens that a provider counted for one call."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    cached_tokens: int = 0
    """Part of `input_tokens`."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    """Part of `output_tokens`."""
    cache_write_tokens: int = 0
    """Part of `input_tokens`. Some models charge more for them."""
    hour_write_tokens: int = 0
    """Part of `cache_write_tokens`: those that Anthropic keeps for an hour, which cost more again."""
    half_day_write_tokens: int = 0
    """Part of `cache_write_tokens`: those that OpenAI keeps for 12 hours."""
    audio_input_tokens: int = 0
    """Part of `input_tokens`."""
    audio_output_tokens: int = 0
    """Part of `output_tokens`."""
    web_searches: int = 0
    """Searches that the provider ran for the model. Each has a fee."""


@dataclass(frozen=True)
class BilledPart:
    """One model's share of a call. A call has several if the provider compacts, or falls back to another model."""

    usage: Usage
    model: str | None = None
    """None for the model that the request named."""


def total_usage(usages: Iterable[Usage]) -> Usage:
    counted = list(usages)
    return Usage(**{each.name: sum(getattr(usage, each.name) for usage in counted) for each in fields(Usage)})
