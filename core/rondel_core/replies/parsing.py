"""Reading a model's reply: reasoning apart from the answer, JSON out of prose."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_THINKING = re.compile(r"^[ \t]*<(think|thinking)>(.*?)(?:</\1>|\Z)\s*", re.DOTALL | re.MULTILINE)
# Matches reasoning that has only a closing tag, because some chat templates put the opening tag in the
# prompt. A tag after a space or a quote does not match, since the reply is then only mentioning the tag.
_UNOPENED = re.compile(r"""\A(.*?)(?<![ \t`"'(])</think>(?![`"'])\s*""", re.DOTALL)
_FENCE = re.compile(r"^[ \t]*```(?:json\w*)?[ \t]*\r?\n(.*?)```[ \t]*\r?$", re.DOTALL | re.M | re.IGNORECASE)
_JSON_START = re.compile(r"""\{\s*["'}]|\{\s*\w+\s*:|\[\s*(?:[\[\]{"\d-]|true|false|null)""")
_STRUCTURE = re.compile(r'"(?:[^"\\]|\\.)*+"|[\[\]{}]', re.DOTALL)
_DEEPEST = 100
_MOST_CANDIDATES = 200
_LONGEST_PRINTED_LIST = 1_000_000


class UnreadableError(ValueError):
    """A reply cannot be read as the value that was asked for. The message tells the model what to correct."""


def split_reasoning(reply: str) -> tuple[str, str]:
    """The answer, and the reasoning that was written inside `<think>` tags."""
    if "think" not in reply:
        return reply, ""
    thoughts = [found[2] for found in _THINKING.finditer(reply)]
    answer = _THINKING.sub("", reply)
    unopened = None if thoughts or "<think>" in reply else _UNOPENED.match(reply)
    if unopened and unopened[1].count("```") % 2 == 0 and not is_json_object(reply):
        thoughts, answer = [unopened[1]], reply[unopened.end() :]
    return answer, "\n".join(thought.strip() for thought in thoughts)


def after_thinking(start: str) -> str:
    """The answer so far in a reply that is still arriving, without any opening `<think>` block."""
    if any(tag.startswith(start.lstrip()) for tag in ("<think>", "<thinking>")):
        return ""
    found = _THINKING.match(start.lstrip())
    return start.lstrip()[found.end() :] if found else start


def parse_json(text: str, read_constant: Callable[[str], None] | None = None) -> Any:
    """Strict JSON that every later layer can hold: finite numbers and bounded depth.

    With `read_constant`, `NaN` and `Infinity` are passed to it and become null.
    """
    try:
        value = json.loads(text, strict=False, parse_constant=read_constant or _finite, parse_float=_finite)
    except RecursionError:
        raise ValueError(f"it is nested more than {_DEEPEST} deep") from None
    level = [value]
    for _ in range(_DEEPEST + 1):
        level = [
            inner
            for outer in level
            if isinstance(outer, list | dict)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not level:
            return value
    raise ValueError(f"it is nested more than {_DEEPEST} deep")


def read_json(reply: str, fault_of: Callable[[Any], str | None] = lambda value: None) -> Any:
    """The one JSON value in a reply that `fault_of` accepts.

    The whole reply is tried first, then fenced blocks, then JSON inside prose. Two different values
    that both fit are unreadable: picking one could turn an example into a verdict.
    """
    fault = "it holds no JSON"
    for rank, sources in enumerate(([reply], _FENCE.findall(reply), _bracketed(reply))):
        fitting: list[Any] = []
        for source, _ in zip(sources, range(_MOST_CANDIDATES), strict=False):
            try:
                value = parse_json(source)
            except ValueError as error:
                if rank:
                    fault = f"its JSON is malformed ({error})"
                continue
            if (misfit := fault_of(value)) is not None:
                if rank == 0:
                    raise UnreadableError(misfit)
                fault = misfit
            elif value not in fitting:
                fitting.append(value)
        # A citation such as [1] is valid JSON too, so it is used only if nothing else fits.
        fitting = [value for value in fitting if not _is_citation(value)] or fitting
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise UnreadableError("it holds more than one JSON value")
    raise UnreadableError(fault)


def json_or_none(text: str) -> Any:
    with suppress(UnreadableError):
        return read_json(text)
    return None


def list_in(text: str) -> list[Any] | None:
    """The list in a text, written as JSON or as Python prints a list. None if there is no list."""
    if isinstance(found := json_or_none(text), list):
        return found
    before, printed = text.partition("[")[0], text[text.find("[") : text.rfind("]") + 1]
    if found is None and "{" not in before and len(printed) <= _LONGEST_PRINTED_LIST:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            found = parse_json(json.dumps(ast.literal_eval(printed)))
    return found if isinstance(found, list) else None


def is_json_object(text: str) -> bool:
    try:
        return isinstance(parse_json(text), dict)
    except ValueError:
        return False


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{literal} is not a JSON number")
    return number


def _is_citation(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and type(value[0]) is int


def _bracketed(text: str) -> Iterator[str]:
    """The outermost bracketed spans of the text that look like JSON.

    A span that is never closed runs to the end of the text, so that a value inside it is not taken on its
    own.
    """
    position = 0
    while start := _JSON_START.search(text, position):
        depth, position = 0, len(text)
        for token in _STRUCTURE.finditer(text, start.start()):
            depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token.group(), 0)
            if depth == 0:
                position = token.end()
                break
        yield text[start.start() : position]
