"""A provider's reply, as it arrives."""

from __future__ import annotations

from rondel_core.text import encodable


def joined(parts: list[str]) -> str:
    return encodable("".join(parts))
