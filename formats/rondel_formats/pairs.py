"""Parsing NAME=VALUE pairs from command-line flags and query strings."""

from __future__ import annotations

from rondel_core.errors import InputError


def pairs(written: list[str] | None, flag: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in written or []:
        name, equals, value = pair.partition("=")
        if not equals or not name.strip():
            raise InputError(f"{flag} takes NAME=VALUE, but got `{pair}`.")
        if found.setdefault(name.strip(), value) != value:
            raise InputError(f"{flag} gives `{name}` twice. Keep one.")
    return found
