"""Turning a command's exit status and output into the value of its step.

Output is never cut silently: it is complete, or it says that it was cut, or the step fails.
"""

from __future__ import annotations

import re
import signal
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rondel_activities.builtin.command_output import Printed
from rondel_activities.failures import Fault
from rondel_core import limits
from rondel_core.flow.model import ShellStep
from rondel_core.planning.commands import CommandUse
from rondel_core.redaction import redact_content
from rondel_core.replies.parsing import parse_json, read_json
from rondel_core.text import as_text, excerpt, without_colours

COULD_NOT_RUN = (126, 127)
_SHELLS_SIGNAL_BASE = 128
_LAST_SIGNAL = 31
_LAST_WORDS = 2000
_A_FAILURE = re.compile(r"(?m)^[ \t]*(?:not ok\b|(?:--- )?FAIL|[✖✗✕×●] ).*\n(?:[ \t]+(?!ok\b|[✔✓]).*\n){0,8}")
"""The line on which a test runner names a test that failed, and the indented details under it."""


@dataclass(frozen=True)
class Ended:
    code: int
    stdout: Printed
    stderr: Printed
    seconds: float = 0
    cpu_seconds: float = 0

    @property
    def signal(self) -> str | None:
        """The name of the signal that ended the command, if any.

        When a shell's child is killed, the shell exits with 128 plus the signal's number.
        """
        number = -self.code if self.code < 0 else self.code - _SHELLS_SIGNAL_BASE
        return signal.Signals(number).name if 0 < number <= _LAST_SIGNAL else None


def value_of(step: ShellStep, use: CommandUse, ended: Ended, warnings: list[str]) -> Any:
    if step.as_text or step.json_:
        if ended.code:
            raise failure_of(ended)
        text = _whole_text(ended.stdout)
        return _json_in(text) if step.json_ else text.rstrip("\n")
    if ended.code and not use.reads_status:
        advice = f"To go on all the same, have the flow read `{step.variable or step.id}.ok`."
        if ended.signal or ended.code in COULD_NOT_RUN or step.metered or use.must_succeed:
            raise failure_of(ended, advice)
        warnings.append(
            f"The command `{step.label}` exited with status {ended.code}, and the flow does not read its `ok`."
        )
    value = {"ok": ended.code == 0, "exit_code": ended.code, "stdout": "", "stderr": ended.stderr.tail()}
    if step.timed:  # A command that failed has no time, or failing early would look like speed.
        value |= {
            name: None if ended.code else round(getattr(ended, name), 6)
            for name in ("seconds", "cpu_seconds")
        }
    if ended.code == 0 and use.needs_whole_output:
        return value | {"stdout": _whole_text(ended.stdout)}
    # Keep only the end of output that is over the size limit, or of a failed command's long output. A failed
    # command's output is a log, and the error is usually at its end.
    if ended.stdout.dropped or (ended.code and ended.stdout.is_long):
        if use.needs_whole_output:
            warnings.append(
                f"`{step.label}` failed and printed a lot, so its `stdout` is only the last 64 KB."
            )
        return value | {"stdout": ended.stdout.tail(), "truncated": True}
    return value | {"stdout": ended.stdout.data.decode(errors="replace")}


def failure_of(ended: Ended, advice: str = "") -> Fault:
    how = f"exited with status {ended.code}{f' ({ended.signal})' if ended.signal else ''}"
    said = last_words(ended.stdout, ended.stderr)
    message = f"The command {how}{f': {said}' if said else '.'}"
    return Fault(f"{message}\n{advice}".strip(), "COMMAND_FAILED")


def last_words(stdout: Printed, stderr: Printed) -> str:
    """The end of each stream, without its colours. Standard error comes first, since it usually has the cause."""
    texts = (without_colours(each.tail()).strip() for each in (stderr, stdout))
    ends = (text if len(text) <= _LAST_WORDS else f"…{text[-_LAST_WORDS:]}" for text in texts if text)
    return "\nOn standard output:\n".join(ends)


def exit_code_of(value: Any) -> Any:
    return value.get("exit_code") if isinstance(value, dict) else None


def end_of(value: Any, length: int) -> str:
    """The last `length` characters of a value, or of a command's output.

    Most test runners print their summary last. For those that do not, the earlier lines that tell of a failure
    get up to half of the room.
    """
    if exit_code_of(value) is not None:
        value = (
            f"{value.get('stdout', '')}{value.get('stderr', '')}".strip()
            or f"exit code {exit_code_of(value)}"
        )
    text = as_text(value)
    if len(text) <= length:
        return text
    failures = "".join(found[0] for found in _A_FAILURE.finditer(text[: -length // 2]))[: length // 2]
    return f"{failures}…{text[len(failures) - length :]}"


def _whole_text(printed: Printed) -> str:
    if printed.dropped:
        most = limits.VALUE_BYTES // limits.MEGABYTE
        message = f"The command printed more than the limit of {most} MB for one value. Have it print less, or write a file."
        raise Fault(message, "LIMIT_EXCEEDED", "never")
    try:
        return printed.data.decode()
    except UnicodeDecodeError as error:
        line = printed.data.count(b"\n", 0, error.start) + 1
        message = f"Line {line:,} of what the command printed is not UTF-8. Convert it, as with `| iconv -f cp1252 -t utf-8`."
        raise Fault(message, "COMMAND_FAILED", "never") from None


def _json_in(text: str) -> Any:
    # A program often logs before it prints its result.
    for part, read in ((text, parse_json), (text.strip().rpartition("\n")[2], parse_json), (text, read_json)):
        with suppress(ValueError):
            return read(part)
    said = excerpt(redact_content(text)[-500:], 500)
    raise Fault(f"The command printed no single JSON value. It printed: {said}", "COMMAND_FAILED")
