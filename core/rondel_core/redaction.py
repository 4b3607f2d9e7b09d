"""Keeping keys out of errors and logs. Providers quote them back, and so do HTTP libraries."""

from __future__ import annotations

# Shorter ones are placeholders for local servers, and replacing them would garble ordinary words.
_SHORTEST = 7
_secrets: set[str] = set()


def keep_secret(secret: str | None) -> None:
    if secret and len(secret) >= _SHORTEST:
        _secrets.add(secret)


def redact(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "[redacted]")
    return text
