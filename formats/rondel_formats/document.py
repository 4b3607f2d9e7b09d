"""YAML or JSON text as plain data that remembers its lines.

libyaml does the syntax. Scalars follow YAML 1.2, so `no`, `on` and dates stay text.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from rondel_core import limits
from rondel_core.errors import InvalidFlowError, Problem
from rondel_core.text import encodable

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS: dict[str, Any] = {"": None, "~": None} | {
    spelling: value
    for name, value in (("null", None), ("true", True), ("false", False))
    for spelling in (name, name.title(), name.upper())
}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
# The deepest nesting of lists and mappings that is allowed. Each level of steps takes up to three of them:
# the list of steps, the step's mapping, and the mapping under the step's kind.
_DEEPEST = 3 * limits.NESTING + 24
_TOO_DEEP = f"The flow is nested past the limit of {limits.NESTING} levels."
_MOST_VALUES = 200_000


@dataclass(frozen=True)
class Span:
    """Where a key and its value are written. Lines count from 1."""

    first: int
    last: int
    file: str | None = None
    text: str = field(default="", repr=False)
    path: str = ""
    key: str | None = None
    """The key as the user wrote it, in a file of another dialect. `path` is then its place in that file."""

    def line_of(self, word: str | None) -> int:
        if word and self.last > self.first:
            wanted = re.compile(rf"(?:\{{[{{%].*|\$)(?<![\w.]){re.escape(word)}\b")
            for offset, line in enumerate(self.text.split("\n")[self.first - 1 : self.last]):
                if wanted.search(line[:2000]):
                    return self.first + offset
        return self.first


_NO_LINE = Span(0, 0)


class Table(dict[str, Any]):
    def __init__(self, span: Span) -> None:
        self.span = span
        self.spans: dict[Any, Span] = {}

    def put(self, key: str, value: Any, span: Span) -> None:
        self[key], self.spans[key] = value, span


class Rows(list[Any]):
    def __init__(self, span: Span) -> None:
        self.span = span
        self.spans: dict[Any, Span] = {}

    def add(self, value: Any, span: Span) -> None:
        self.spans[len(self)] = span
        self.append(value)


def span_at(data: Any, location: tuple[str | int, ...]) -> Span | None:
    """The span of the value at `location`, or of its nearest parent if the file has no such value."""
    span: Span | None = getattr(data, "span", None)
    for key in location:
        try:
            span, data = getattr(data, "spans", {}).get(key, span), data[key]
        except (KeyError, IndexError, TypeError):
            break
    return span


def parse_document(text: str, file: str | None) -> tuple[Any, list[Problem]]:
    """Parse YAML or JSON. Returns the data, and the problems that did not stop the parsing."""
    builder = _Builder(_yaml_safe(text), file)
    try:
        return builder.document(), builder.problems
    except yaml.YAMLError as error:
        raise InvalidFlowError([*builder.problems, _syntax_problem(error, text, file)]) from None


def from_data(data: Any) -> tuple[Any, int]:
    """Convert Python data to the `Table` and `Rows` that `parse_document` gives, without line numbers.

    Returns the converted data, and roughly how long it would be as text.
    """
    size = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal size
        size += len(value) + 1 if isinstance(value, str) else 2
        if depth > _DEEPEST or size > limits.FLOW_FILE_BYTES:
            too_large = f"The flow is over the limit of {limits.FLOW_FILE_BYTES // limits.MEGABYTE} MB."
            raise InvalidFlowError([Problem("LIMIT_EXCEEDED", _TOO_DEEP if depth > _DEEPEST else too_large)])
        if isinstance(value, Mapping):
            table = Table(_NO_LINE)
            for key, part in value.items():
                table.put(
                    encodable(key) if isinstance(key, str) else json.dumps(key),
                    convert(part, depth + 1),
                    _NO_LINE,
                )
            return table
        if isinstance(value, list | tuple):
            rows = Rows(_NO_LINE)
            for part in value:
                rows.add(convert(part, depth + 1), _NO_LINE)
            return rows
        if isinstance(value, str):
            return encodable(value)
        json.dumps(value, allow_nan=False)  # Raises for what JSON cannot hold.
        return value

    try:
        return convert(data, 0), size
    except (TypeError, ValueError) as error:
        raise InvalidFlowError(
            [Problem("INVALID_VALUE", f"A flow must be plain JSON data: {error}.")]
        ) from None


def _yaml_safe(text: str) -> str:
    """If `text` is JSON, rewrite it so that the YAML parser reads it correctly. Other text is unchanged.

    JSON is valid YAML except for tabs, surrogate pairs, and characters that YAML requires to be escaped.
    """
    if text.lstrip()[:1] not in ("{", "["):
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text

    def escaped(found: re.Match[str]) -> str:
        if found.group().isascii() and found.group().isprintable() and "\\u" not in found.group():
            return found.group()
        plain = json.dumps(encodable(json.loads(found.group())), ensure_ascii=False)
        return re.sub(r"[^ -~]", lambda character: f"\\U{ord(character.group()):08x}", plain)

    return _JSON_STRING.sub(escaped, text).replace("\t", " ")


def _syntax_problem(error: yaml.YAMLError, text: str, file: str | None) -> Problem:
    mark = getattr(error, "problem_mark", None)
    said = str(getattr(error, "problem", None) or str(error).splitlines()[0])
    if "nesting depth" in said:
        return Problem("LIMIT_EXCEEDED", _TOO_DEEP, line=1, file=file)
    if "end of stream" in said or "expected ':'" in said:
        mark = getattr(error, "context_mark", None) or mark
    lines = text.split("\n")
    number = (
        min(mark.line + 1, len(lines))
        if mark
        else text.encode(errors="replace").count(b"\n", 0, getattr(error, "position", 0)) + 1
    )
    written = lines[number - 1]

    def first_line_with(start: str) -> int | None:
        return next((n for n, line in enumerate(lines[:number], 1) if re.match(start, line)), None)

    if "\t" in written[: len(written) - len(written.lstrip())]:
        fix = "Indent with spaces, not tabs."
    elif odd := first_line_with(r"[ -]*(\w*:)?\xa0"):
        fix = f"Line {odd} has a no-break space, as copied text often does. Type an ordinary space there."
    elif comment := first_line_with(r"\s*/[/*]"):
        fix = f"JSON has no comments. Remove the one on line {comment}, or start it with #."
    elif "mapping values" in said and written.count(": ") > 1:
        fix = "Put a value that holds `: ` in quotes, or write it as a block after `|`."
    elif re.search(r":\s+\{[{%]", written):
        fix = "Put a value that starts with { in quotes."
    else:
        fix = "Check the indentation, quotes and brackets here and on the line before."
    return Problem("SYNTAX_ERROR", f"This is not valid YAML or JSON: {said}. {fix}", line=number, file=file)


class _Builder:
    def __init__(self, text: str, file: str | None) -> None:
        self._text, self._file = text, file
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._values = self._characters = self._reached = self._line = 0
        self.problems: list[Problem] = []

    def document(self) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._node(event, 0)
                if data is not None and value is not None:
                    raise self._stop("The file holds a second document. Keep one flow in a file.", event)
                data = value if data is None else data
        return data

    def _node(self, event: Any, depth: int) -> Any:
        self._line = event.end_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._stop(
                    f"`*{event.anchor}` names no finished anchor. If it is text, quote it.", event
                )
            value, count, characters, height = self._anchors[event.anchor]
            self._grow(event, count, characters, depth + height)
            return value
        before, outer_reach, self._reached = (self._values, self._characters), self._reached, 0
        self._grow(event, 1, len(getattr(event, "value", "")), depth)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._stop("A value that starts with `!` is read as a YAML tag. Put it in quotes.", event)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._rows(event, depth)
        else:
            value = self._table(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = (
                value,
                self._values - before[0],
                self._characters - before[1],
                self._reached - depth,
            )
        self._reached = max(self._reached, outer_reach)
        return value

    def _rows(self, start: Any, depth: int) -> Rows:
        rows = Rows(self._span(start))
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            rows.add(self._node(event, depth + 1), self._span(event))
        return rows

    def _table(self, start: Any, depth: int) -> Table:
        table, inherited = Table(self._span(start)), []
        while type(event := next(self._events)) is not yaml.MappingEndEvent:
            if not hasattr(event, "value"):
                raise self._stop('A value that starts with {{ must be in quotes, as in "{{ name }}".', event)
            key, value = event.value, self._node(next(self._events), depth + 1)
            if key == "<<" and not event.style:
                inherited += value if isinstance(value, list) else [value]
            elif key in table:
                first, line = table.spans[key].first, event.start_mark.line + 1
                message = f"`{key}` is given twice, on lines {first} and {line}. Remove one."
                self.problems.append(Problem("DUPLICATE_KEY", message, key, line, self._file))
            else:
                table.put(key, value, self._span(event))
        for other in inherited:
            if not isinstance(other, Table):
                raise self._stop("`<<` takes a mapping, or a list of them.", start)
            for key in [key for key in other if key not in table]:
                table.put(key, other[key], other.spans[key])
        return table

    def _grow(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._reached = max(self._reached, depth)
        if depth > _DEEPEST:
            raise self._stop(_TOO_DEEP, event, "LIMIT_EXCEEDED")
        if self._values > _MOST_VALUES or self._characters > 2 * limits.FLOW_FILE_BYTES:
            raise self._stop(
                f"With its aliases expanded, the flow is over the limit of {limits.STEPS:,} steps, "
                f"{_MOST_VALUES:,} values or {2 * limits.FLOW_FILE_BYTES // limits.MEGABYTE} MB of text.",
                event,
                "LIMIT_EXCEEDED",
            )

    def _span(self, event: Any) -> Span:
        return Span(event.start_mark.line + 1, self._line, self._file, self._text)

    def _stop(self, message: str, event: Any, code: str = "SYNTAX_ERROR") -> InvalidFlowError:
        return InvalidFlowError(
            [*self.problems, Problem(code, message, line=event.start_mark.line + 1, file=self._file)]
        )


def plain_scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    is_float = _FLOAT.fullmatch(text) and not text.lstrip("+-").isdigit() and math.isfinite(float(text))
    return float(text) if is_float else text
