"""Whether a Python program is still the one that began a stored run.

Releases compile one program to slightly different flows. A run keeps the flow that it began with, so for an
earlier release's run only what the user wrote is compared: the functions, the settings and the words.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from rondel_core.messages.submission import FORMAT, Submission

_SETTINGS = {"call", "guard", "select", "parser", "tools", "model", "temperature", "max_tokens", "marker"}
_SETTINGS |= {"max_iterations", "max_rounds", "budget", "schema", "params"}
_TEXTS = {"prompt", "system", "instructions", "criteria", "topic"}
_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)


def is_same_program(submission: Submission, compiled: dict[str, Any]) -> bool:
    """Whether `compiled`, the flow that the program compiles to at present, matches the stored run's flow."""
    if submission.flow == compiled:
        return True
    if submission.format == FORMAT or not submission.flow.get("open_scope"):
        return False
    before, now = (list(_written_in(flow)) for flow in (submission.flow, compiled))
    settings_before, settings_now = (
        [pair for pair in pairs if pair[0] in _SETTINGS] for pairs in (before, now)
    )
    # Today's compiler may tell a model more than the earlier one did, but leaves out nothing.
    return settings_before == settings_now and _words(before) <= _words(now)


def _written_in(data: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(data, list):
        for part in data:
            yield from _written_in(part)
    elif isinstance(data, dict):
        for key, value in sorted(data.items()):
            yield from [(key, value)] if key in _SETTINGS | _TEXTS else _written_in(value)


def _words(written: list[tuple[str, Any]]) -> set[str]:
    texts = (
        text
        for key, value in written
        if key in _TEXTS
        for text in (value if isinstance(value, list) else [value])
    )
    # The current compiler writes a literal brace as a tag. That is undone first, so that the words between
    # literal braces are found in both flows.
    return {
        word for text in texts for word in re.findall(r"\w+", _TAG.sub(" ", text.replace('{{ "{" }}', "{")))
    }
