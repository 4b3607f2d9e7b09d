"""Errors, split by what the caller should do next."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal


@dataclass(frozen=True)
class Remedy:
    """Advice in an error message to use another operation, such as `resume`.

    Each front end puts its own name for the operation in place of the `{}` in `sentence`.
    """

    sentence: str
    operation: Literal["list", "status", "resume", "fork"]
    run_id: str = ""

    @property
    def as_command(self) -> str:
        return f"rondel {self.operation} {self.run_id}".rstrip()

    def naming(self, operation: str) -> str:
        return self.sentence.format(f"`{operation}`")


class RondelError(Exception):
    """Base of every Rondel error. `code` is stable; the message names the cause and the fix."""

    code = "ERROR"

    def __init__(self, message: str, *, code: str | None = None, remedy: Remedy | None = None) -> None:
        self.cause, self.remedy = message, remedy
        self.message = f"{message} {remedy.naming(remedy.as_command)}" if remedy else message
        self.code = code or self.code
        super().__init__(self.message)


class InputError(RondelError):
    """The request is wrong and nothing was started. Change it and try again."""

    code = "BAD_INPUT"


class RunNotFoundError(InputError):
    """The store has no run with that id."""

    code = "RUN_NOT_FOUND"


class UnavailableError(RondelError):
    """The store or Temporal cannot be used now. The same request may work later."""

    code = "UNAVAILABLE"


class WrongSettingError(UnavailableError):
    """A server cannot be used until its address or the credentials are put right."""


class StoreError(RondelError):
    """The store answers, but refuses a statement. Waiting would not help."""

    code = "STORE_ERROR"


class StepError(RondelError):
    """A step cannot produce its value. This becomes the run's `error`, and is not raised to the caller."""

    code = "STEP_FAILED"


@dataclass(frozen=True)
class Problem:
    """One finding of validation."""

    code: str
    message: str
    path: str = ""
    line: int | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "line", self.line or None)  # A flow that was given as data has no lines.

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        if self.line and not self.file:
            place = f"line {self.line}"
        return f"{place + ': ' if place else ''}{self.message} [{self.code}]"


class InvalidFlowError(InputError):
    """The flow has mistakes. `problems` lists all of them."""

    code = "INVALID_FLOW"

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = list(problems)


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.65) -> str:
    """A sentence to append to a message, or nothing when no known word is close."""
    by_lower = {name.lower(): name for name in sorted(known)}
    close = get_close_matches(word.lower()[:200], by_lower, n=1, cutoff=cutoff)
    return f" Did you mean `{by_lower[close[0]]}`?" if close else ""
