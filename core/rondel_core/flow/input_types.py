"""Inputs with a declared type. A command line and a form can only give text, so text is read as that type."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rondel_core.errors import InputError
from rondel_core.languages.schemas import Schema, full_schema, misfit
from rondel_core.messages.python_values import flatten
from rondel_core.replies.parsing import parse_json
from rondel_core.text import compact_json, excerpt

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_WANTED = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number, such as 1.5",
    "string": "text",
    "array": 'a JSON list, such as ["a", "b"]',
    "object": "a JSON object",
}


def typed_inputs(types: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: typed_input(name, types[name], value) if name in types else value
        for name, value in given.items()
    }


def typed_input(name: str, written_type: Any, value: Any) -> Any:
    """The value of an input as its declared type. Text that does not fit is read as a boolean or as JSON.

    Raises `InputError` if the value still does not fit.
    """
    schema = full_schema(written_type)
    try:
        plain = flatten(value)[0]
    except ValueError:
        # The value cannot be stored. The code that stores it reports that, with the reason.
        return value
    if (fault := misfit(schema, plain)) is None:
        return value
    for reading in _readings(value) if isinstance(value, str) else ():
        if (fault := misfit(schema, reading)) is None:
            return reading
    detail = (
        "" if fault.startswith("at $,") and ("is not of type" in fault or "enum" in schema) else f" ({fault})"
    )
    raise InputError(
        f"`{name}` takes {_wanted(schema)}, but got {excerpt(compact_json(plain), 60)}{detail}.",
        code="WRONG_TYPE",
    )


def _readings(text: str) -> list[Any]:
    readings: list[Any] = [_BOOLEANS[word]] if (word := text.strip().lower()) in _BOOLEANS else []
    with suppress(ValueError):
        readings.append(parse_json(text))
    return readings


def _wanted(schema: Schema) -> str:
    if "enum" in schema:
        return f"one of {', '.join(map(str, schema['enum']))}"
    kind = schema.get("type")
    return _WANTED.get(str(kind[0] if isinstance(kind, list) else kind), "a value that fits its type")
