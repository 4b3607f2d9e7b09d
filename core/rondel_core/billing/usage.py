"""The tokens that a provider counted for one call."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    input_tokens: int
    cached_tokens: int
    """Part of `input_tokens`."""
    output_tokens: int
    reasoning_tokens: int
    """Part of `output_tokens`."""
    cache_write_tokens: int = 0
    """Part of `input_tokens`. Some models charge more for them."""
    hour_write_tokens: int = 0
    """Part of `cache_write_tokens`: those kept for an hour, which cost more again."""
