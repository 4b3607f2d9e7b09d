"""Removing secrets from the results of commands, functions and tools before they are stored.

All such results pass through here. Code that shortens a text must also redact it before cutting, because a
secret that was cut in half would not be recognised here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from rondel_core.messages.refs import NewValues, Ref
from rondel_core.redaction import REDACTED, noting_redactions, redact_data

Result = TypeVar("Result")


class RedactedValues(NewValues):
    def add(self, value: Any) -> str:
        return super().add(redact_data(value))

    def add_checked(self, value: Any, what: str) -> Ref:
        return super().add_checked(redact_data(value), what)


def warning_of_redactions(work: Callable[[], Result], step: str, warnings: list[str]) -> Result:
    """Run `work`, and add a warning to `warnings` for each secret that was redacted while it ran."""
    with noting_redactions() as names:
        result = work()
    warnings += [
        f"What `{step}` gave or wrote held the value of {name}, and has {REDACTED} in its place. "
        "If that is no secret, give the variable another name."
        for name in sorted(names)
    ]
    return result
