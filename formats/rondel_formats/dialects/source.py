"""What the readers of all dialects share.

These helpers take checked values from a user's file, and build native data that records where in that file
each value was written.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from rondel_core.errors import Problem, did_you_mean
from rondel_core.flow.parts import as_number
from rondel_core.languages.expressions.syntax import KEYWORDS
from rondel_core.planning.names import RESERVED
from rondel_core.text import excerpt
from rondel_formats.document import Rows, Span, Table

_KINDS: dict[Any, str] = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    Rows: "a list",
    Table: "a mapping",
}


@dataclass(frozen=True)
class At:
    """A native value, and where in the user's file it came from."""

    value: Any
    span: Span


def at(table: Table, key: str, value: Any = ...) -> At:
    """Pair `table[key]` with its place in the user's file.

    If `value` is given, it is the compiled form of `table[key]`, and is used instead.
    """
    return At(table.get(key) if value is ... else value, replace(table.spans.get(key, table.span), key=key))


def native(data: Any, span: Span) -> Any:
    """Convert dicts and lists to `Table` and `Rows`, leaving out keys whose value is None.

    A value that has a span of its own, such as an `At`, keeps it. Every other value gets `span`.
    """
    if isinstance(data, At):
        return native(data.value, data.span)
    if isinstance(data, Table | Rows):
        return data
    if isinstance(data, dict):
        table = Table(span)
        for key, value in data.items():
            if (built := native(value, span)) is not None:
                table.put(key, built, getattr(value, "span", span))
        return table
    if isinstance(data, list):
        rows = Rows(span)
        for value in data:
            rows.add(native(value, span), getattr(value, "span", span))
        return rows
    return data


class Source:
    def __init__(self) -> None:
        self.errors: list[Problem] = []
        self.warnings: list[Problem] = []
        self._names = set(RESERVED | KEYWORDS | {"best", "feedback"})

    def error(self, code: str, message: str, span: Span) -> None:
        self.errors.append(Problem(code, message, span.path, span.first, span.file))

    def invalid(self, message: str, span: Span) -> None:
        self.error("INVALID_VALUE", message, span)

    def warn(self, code: str, message: str, span: Span, word: str | None = None) -> None:
        self.warnings.append(Problem(code, message, span.path, span.line_of(word), span.file))

    def take(self, table: Table, key: str, kind: Any, *, required: str | None = None) -> Any:
        """Return `table[key]` if it is of type `kind`. For another type, record an error and return None.

        A missing key gives None too, and is an error only if `required` is given. `required` is the subject
        of that error's message, such as "A loop step".
        """
        value = as_number(table.get(key)) if kind is int else table.get(key)
        if value is None or (required and value in ("", [])):
            if required:
                self.error("MISSING_KEY", f"{required} needs `{key}`. Add it.", at(table, key).span)
            return None
        if kind is str and isinstance(value, int | float):
            return json.dumps(value)
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            message = f"`{key}` must be {_KINDS[kind]}, but it is {excerpt(json.dumps(value, ensure_ascii=False), 50)}."
            self.invalid(message, table.spans[key])
            return None
        return value

    def number(
        self, table: Table, key: str, least: int, most: int, *, required: str | None = None
    ) -> int | None:
        """As `take`, for a whole number from `least` to `most`."""
        value: int | None = self.take(table, key, int, required=required)
        if value is None or least <= value <= most:
            return value
        self.invalid(f"`{key}` must be from {least} to {most}, but it is {value}.", table.spans[key])
        return None

    def choice(
        self, table: Table, key: str, choices: Collection[str], code: str = "INVALID_VALUE"
    ) -> str | None:
        if (value := self.take(table, key, str)) is None or value.strip().lower() in choices:
            return None if value is None else str(value).strip().lower()
        hint = did_you_mean(value, choices) or f" Use one of: {', '.join(choices)}."
        self.error(code, f"`{key}` cannot be `{excerpt(value, 40)}`.{hint}", table.spans[key])
        return None

    def step_type(self, table: Table, types: Collection[str], subject: str) -> str | None:
        """The `type` of a step or a node, which must be one of `types`. Errors call the table `subject`."""
        is_given = self.take(table, "type", str, required=subject)
        return self.choice(table, "type", types, "UNSUPPORTED_STEP_TYPE") if is_given else None

    def tables(self, rows: Rows | None, what: str) -> list[Table]:
        for position, row in enumerate(rows or ()):
            if not isinstance(row, Table):
                assert rows is not None
                self.invalid(f"Each {what} must be a mapping with a `type`.", rows.spans[position])
        return [row for row in rows or () if isinstance(row, Table)]

    def check_keys(self, table: Table, known: Iterable[str], *, lenient: bool = False) -> None:
        """Record an error for each key of `table` that is not in `known`.

        With `lenient`, an unknown key gets only a warning, unless it looks like a typo of a known key. That
        is for products whose files carry settings that mean nothing in Rondel.
        """
        known = [*known, "description"]
        for key in table:
            if key in known:
                continue
            hint = did_you_mean(key, set(known) - table.keys(), cutoff=0.8 if lenient else 0.65)
            if lenient and not hint:
                self.warn("NO_EFFECT", f"`{key}` is read but has no effect in Rondel.", table.spans[key])
            else:
                hint = hint or f" The keys here are: {', '.join(known)}."
                self.error("UNKNOWN_KEY", f"`{key}` is not a key here.{hint}", table.spans[key])

    def reserve(self, names: Iterable[str]) -> None:
        self._names.update(names)

    def fresh_name(self, wanted: str) -> str:
        """An identifier close to `wanted` that nothing else has."""
        unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", wanted))
        base = re.sub(r"\W+", "_", unaccented, flags=re.ASCII).strip("_")[:60]
        name = base = base if base.isidentifier() else f"step_{base}".rstrip("_")
        while name in self._names:
            name = f"{base}_{len(self._names)}" if name == base else f"{name}_"
        self._names.add(name)
        return name


def note_paths(data: Any, path: str = "") -> None:
    """Give each span its path in the user's file, for errors."""
    if isinstance(data, Table | Rows) and not data.span.path:
        data.span = replace(data.span, path=path or ".")
        for key, span in data.spans.items():
            inner = f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}".lstrip(".")
            data.spans[key] = replace(span, path=inner)
            note_paths(data[key], inner)


def subscripts(fields: Iterable[str]) -> str:
    """Write `fields` as a path such as `.a[0]["b-c"]`, which is valid in templates and in expressions."""
    return "".join(
        f"[{int(each)}]"
        if re.fullmatch(r"[0-9]{1,9}", each)
        else f".{each}"
        if each.isidentifier() and each.isascii()
        else f"[{quoted(each)}]"
        for each in fields
    )


def fields_of(value: str, fields: list[str]) -> str:
    """The template expression that reads `fields` from `value`, which may be JSON text."""
    return f"({value} | as_data){subscripts(fields)}" if fields else value


def quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
