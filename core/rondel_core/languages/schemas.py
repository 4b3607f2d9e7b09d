"""Schemas of replies: JSON Schema, or the short form `{score: integer, advice: string}`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from rondel_core.errors import did_you_mean
from rondel_core.languages.regex import compile_pattern, pattern_found
from rondel_core.text import excerpt

Schema = dict[str, Any]

_SHORT_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object")} | {
    "str": "string",
    "text": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
}
_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_STRUCTURAL = ("$schema", "$ref", "$defs", "properties", "anyOf", "oneOf", "allOf", "enum")
_STRICT_KEYWORDS = frozenset(
    {"type", "properties", "required", "additionalProperties", "items", "enum", "description", "title"}
)


def full_schema(written: Any) -> Schema:
    """The JSON Schema for a schema written in full or in the short form. Raises `ValueError` if unusable."""
    if not _is_json_schema(written):
        return _expand(written, "")

    for part in _parts(written):
        target = part.get("$ref")
        if isinstance(target, str):
            # Check the target of a `$ref` separately. It may be under an unknown keyword, which the check of
            # the whole schema skips.
            _require_valid(_referred_to(target, written), target)
        if isinstance(part.get("pattern"), str):
            compile_pattern(part["pattern"])
        for keyword in ("patternProperties", "$dynamicRef"):
            if keyword in part:
                raise ValueError(f"uses `{keyword}`, which is not supported")
    _require_valid(written)
    return dict(written)


def misfit(schema: Schema, value: Any) -> str | None:
    """Why the value breaks the schema, or None."""
    from referencing import Registry

    # An empty registry keeps jsonschema from fetching anything.
    errors = _validator_class()(schema, registry=Registry()).iter_errors(value)
    try:
        faults = [
            f"at {error.json_path}, {excerpt(error.message, 200)}"
            for error, _ in zip(errors, range(5), strict=False)
        ]
    except RecursionError:
        return "the schema refers to itself without end"
    return "; ".join(faults) or None


def strict_form(schema: Schema) -> Schema | None:
    """The schema as providers' strict mode wants it, or None if that would change its meaning."""
    if not schema.keys() <= _STRICT_KEYWORDS or not ("type" in schema or "enum" in schema):
        return None
    strict = dict(schema)
    types = schema.get("type", [])
    if "array" in types:
        strict["items"] = strict_form(schema["items"]) if isinstance(schema.get("items"), dict) else None
        if strict["items"] is None:
            return None
    if "object" in types:
        fields = {
            name: strict_form(part) if isinstance(part, dict) else None
            for name, part in schema.get("properties", {}).items()
        }
        complete = fields and set(schema.get("required", [])) == fields.keys()
        if not complete or None in fields.values() or schema.get("additionalProperties"):
            return None
        strict |= {"properties": fields, "additionalProperties": False}
    return strict


def _is_json_schema(written: Any) -> bool:
    if not isinstance(written, dict):
        return False
    # `{type: string, title: string}` describes two fields; `{type: string}` describes a string.
    if len(written) > 1 and all(_is_type_word(value) for value in written.values()):
        return False
    if any(key in written and not _is_type_word(written[key]) for key in _STRUCTURAL):
        return True
    kind = written.get("type")
    kinds = kind if isinstance(kind, list) else [kind]
    keywords = {*_validator_class().VALIDATORS, "title", "description", "default", "examples"}
    return all(name in _JSON_TYPES for name in kinds) and written.keys() <= keywords


def _is_type_word(value: Any) -> bool:
    return isinstance(value, str) and value.removesuffix("?") in _SHORT_TYPES


def _expand(short: Any, place: str) -> Schema:
    if _is_type_word(short):
        name = _SHORT_TYPES[short.removesuffix("?")]
        return {"type": [name, "null"] if short.endswith("?") else name}
    if isinstance(short, list) and len(short) == 1:
        return {"type": "array", "items": _expand(short[0], place)}
    if isinstance(short, list) and short and all(isinstance(choice, str) for choice in short):
        return {"type": "string", "enum": short}
    if _is_json_schema(short):
        return full_schema(short)
    if isinstance(short, dict) and short:
        return {
            "type": "object",
            "properties": {name: _expand(part, name) for name, part in short.items()},
            "required": [name for name, part in short.items() if not str(part).endswith("?")],
        }
    raise ValueError(
        f"has `{excerpt(str(short), 40)}`{f' for `{place}`' if place else ''}, which is not a type."
        f"{did_you_mean(str(short), _JSON_TYPES)} Use string, integer, number, boolean, "
        "[type] for a list, [a, b] for a choice, or full JSON Schema"
    )


def _parts(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from _parts(part)


def _require_valid(schema: Any, *within: str) -> None:
    from jsonschema import SchemaError

    try:
        _validator_class().check_schema(schema, format_checker=None)
    except SchemaError as error:
        place = ".".join(map(str, (*within, *error.absolute_path)))
        raise ValueError(f"is not valid JSON Schema at `{place}`: {error.message}") from None


def _referred_to(target: str, schema: Schema) -> Any:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(schema)).lookup(target).contents
    except (Unresolvable, ValueError, TypeError, AttributeError):
        raise ValueError(f"has `$ref: {target}`, which is not a place inside this schema") from None


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def pattern(validator: Any, expression: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not pattern_found(expression, value):
            yield ValidationError(f"{value!r} does not match {expression!r}")

    extend: Any = validators.extend
    return extend(Draft202012Validator, {"pattern": pattern})
