"""Keeping the values of secrets out of text. `secrets.py` says which variables hold them."""

from __future__ import annotations

import re

REDACTED = "[redacted]"
# Shorter ones are placeholders for local servers.
_SHORTEST = 7
_WORD = r"(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,14})"
_ORDINARY = re.compile(rf"{_WORD}(?:[ _.-]{_WORD})?\d{{0,4}}|\d{{1,10}}")
"""Such as `postgres`, `not-needed` or `password123`: text that may well be in a file for another reason."""

_distinctive: set[str] = set()
_ordinary: set[str] = set()


def keep_secret(secret: str | None) -> None:
    if secret and len(secret) >= _SHORTEST:
        (_ordinary if _ORDINARY.fullmatch(secret) else _distinctive).add(secret)


def redact_content(text: str) -> str:
    """For a user's file or a command's output, which must stay as it is unless it truly holds a secret."""
    for secret in sorted(_distinctive, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text


def redact(text: str) -> str:
    """For errors and logs, since providers and HTTP libraries quote keys back. An ordinary word goes too, if it is whole."""
    text = redact_content(text)
    for secret in tuple(_ordinary):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w|://)", REDACTED, text)
    return text
