"""Rewriting an MCP tool's input schema into a form that model providers accept.

If a provider rejects one tool's schema, every request that offers the tool fails.
"""

from __future__ import annotations

from typing import Any

Schema = dict[str, Any]

_COMBINERS = ("anyOf", "oneOf", "allOf")
_NOT_AT_THE_ROOT = (*_COMBINERS, "$ref", "$schema", "enum", "const", "not", "if", "then", "else")
_HOLD_DATA = ("default", "examples", "enum", "const")
_DEEPEST_REFERENCE = 10


def as_parameters(schema: Schema) -> Schema:
    """The schema with a plain object at its root, and with `items` on every array.

    Raises `ValueError` if the schema does not describe an object.
    """
    properties, required = _fields_of(schema, schema, 0)
    rest = {key: value for key, value in schema.items() if key not in (*_NOT_AT_THE_ROOT, "required")}
    repaired: Schema = _with_items(rest | {"type": "object", "properties": properties})
    return repaired | ({"required": required} if required else {})


def _fields_of(schema: Any, root: Schema, depth: int) -> tuple[Schema, list[str]]:
    """The properties of an object's schema and the required names, with combinations and `$ref` merged in.

    Of the alternatives in an `anyOf` or a `oneOf`, every property is included, but a property is required
    only if all of them require it.
    """
    if (
        not isinstance(schema, dict)
        or "object" not in schema.get("type", "object")
        or depth > _DEEPEST_REFERENCE
    ):
        raise ValueError("its arguments are not an object")
    properties, required = dict(schema.get("properties") or {}), list(schema.get("required") or ())
    groups = {key: schema[key] for key in _COMBINERS if schema.get(key)}
    if reference := schema.get("$ref"):
        table, _, name = str(reference).removeprefix("#/").partition("/")
        groups["allOf"] = [*groups.get("allOf", ()), root.get(table, {}).get(name)]
    for combiner, forms in groups.items():
        fields = [_fields_of(form, root, depth + 1) for form in forms]
        for name in dict.fromkeys(name for each, _ in fields for name in each):
            kinds = [each[name] for each, _ in fields if name in each]
            kinds = [kind for position, kind in enumerate(kinds) if kind not in kinds[:position]]
            properties.setdefault(name, kinds[0] if len(kinds) == 1 else {"anyOf": kinds})
        needed = (name for _, names in fields for name in names)
        required += [
            name for name in needed if combiner == "allOf" or all(name in names for _, names in fields)
        ]
    return properties, list(dict.fromkeys(required))


def _with_items(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_items(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {
        key: value if key in (*_HOLD_DATA, "properties") else _with_items(value)
        for key, value in schema.items()
    }
    # A parameter may be named `default` or `enum`.
    if isinstance(properties := schema.get("properties"), dict):
        inner["properties"] = {name: _with_items(each) for name, each in properties.items()}
    kind = schema.get("type")
    is_array = "array" in (kind if isinstance(kind, list) else [kind])
    return inner | {"items": {}} if is_array and "items" not in schema else inner
