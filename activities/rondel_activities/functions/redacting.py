"""The one place through which all that a command, a function or a tool gives must pass, on its way to the store.

Code that shortens a text redacts it first as well, since half a secret could not be found here.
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
    """Does the work. If a secret was taken out of anything on the way, the run is told."""
    with noting_redactions() as names:
        result = work()
    warnings += [
        f"What `{step}` gave or wrote held the value of {name}, and has {REDACTED} in its place. "
        "If that is no secret, give the variable another name."
        for name in sorted(names)
    ]
    return result
