"""Keeping the values of secrets out of text. `config/secrets.py` says which settings hold them."""

from __future__ import annotations

import json
import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

REDACTED = "[redacted]"
# A value shorter than this is not redacted. It is taken for a placeholder key, as local servers accept.
_SHORTEST = 7
_DATE_OR_NUMBER = re.compile(
    r"[+-]?[\d,]*\.?\d+(?:[eE][+-]?\d{1,3})?|\d{1,4}([-/.])\d{1,2}(?:\1\d{1,4})?(?:[T ][\d:.]+ ?(?:Z|[+-][\d:]+)?)?"
)
_WORD = r"(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,14})"
_ORDINARY = re.compile(rf"{_WORD}(?:[ _.-]{_WORD})?\d{{0,4}}")
"""Matches secrets that look like ordinary words, such as `postgres`, `not-needed` or `password123`.

Such text may be in a file for other reasons, so it is redacted only from errors and logs.
"""
_distinctive: dict[str, str] = {}
"""Each way of writing a secret, with the name of the setting that it came from."""
_ordinary: set[str] = set()
_found: ContextVar[set[str] | None] = ContextVar("redacted", default=None)


def register_secret(secret: str | None, name: str) -> None:
    if not secret or len(secret) < _SHORTEST or _DATE_OR_NUMBER.fullmatch(secret):
        return
    if _ORDINARY.fullmatch(secret):
        _ordinary.add(secret)
        return
    # Programs also print a secret quoted for JSON, Python, a shell or a URL, in base64, or line by line.
    quoted = (json.dumps(secret)[1:-1], repr(secret)[1:-1], secret.replace("'", "'\\''"))
    encoded = (quote(secret, safe="", errors="replace"), b64encode(secret.encode(errors="replace")).decode())
    lines = [line for line in secret.splitlines() if len(line) >= 40 and " " not in line]
    for form in (secret, *quoted, *encoded, *lines):
        _distinctive.setdefault(form, name)


def redact_content(text: str, *, unless_in: str = "") -> str:
    """Replace the secrets in content, such as a user's file or a command's output.

    Secrets that look like ordinary words are left alone, so that innocent text is not damaged. So is any
    secret that also occurs in `unless_in`.
    """
    for secret in sorted(_distinctive, key=len, reverse=True):
        if secret in text and secret not in unless_in:
            text = text.replace(secret, REDACTED)
            if (found := _found.get()) is not None:
                found.add(_distinctive[secret])
    return text


def holds_secret(text: str) -> bool:
    return any(secret in text for secret in tuple(_distinctive))


def redact_data(data: Any) -> Any:
    """As `redact_content`, for every text inside a JSON value."""
    if isinstance(data, dict):
        return {redact_data(key): redact_data(part) for key, part in data.items()}
    if isinstance(data, list | tuple):
        return [redact_data(part) for part in data]
    return redact_content(data) if isinstance(data, str) else data


def redact(text: str) -> str:
    """Replace the secrets in an error or a log line, where providers and HTTP libraries may quote a key.

    Unlike `redact_content`, this also replaces a secret that looks like an ordinary word, if it stands alone.
    """
    text = redact_content(text)
    for secret in tuple(_ordinary):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w|://)", REDACTED, text)
    return text


@contextmanager
def noting_redactions() -> Iterator[set[str]]:
    """Collect the names of the secrets that this thread or task redacts inside the `with` block."""
    token = _found.set(found := set[str]())
    try:
        yield found
    finally:
        _found.reset(token)
