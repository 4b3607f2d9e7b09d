"""A flow as native YAML, and the JSON Schema of that YAML."""

from __future__ import annotations

from typing import Any

import yaml

from rondel_core.flow.model import OPTIONS_OF_KINDS, STEP_KINDS, Flow
from rondel_formats.document import plain_scalar

_FIRST = ("id", "name", "description", "when", "if", "model", "inputs", "types", "optional", "system")
_LAST = ("steps", "then", "else", "output")


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    style = '"' if any(each in text for each in "\x85\u2028\u2029") else "|" if "\n" in text else None
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, style or (None if isinstance(plain_scalar(text), str) else "'")
    )


_Dumper.add_representer(str, _text)


def native_yaml(flow: Flow) -> str:
    return yaml.dump(
        _tidied(flow.to_data()), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000
    )


def _tidied(holder: dict[str, Any]) -> dict[str, Any]:
    """Put the keys of a flow or a step in reading order, and write a lone `until` condition without a list.

    Nested steps are tidied too. The user's own data, such as inputs and schemas, is left as it is.
    """

    def rank(key: str) -> int:
        if key in _FIRST:
            return _FIRST.index(key) - 20
        return _LAST.index(key) + 2 if key in _LAST else int(key not in STEP_KINDS)

    tidied = {}
    for key in sorted(holder, key=rank):
        value = holder[key]
        if key in ("steps", "then", "else", "parallel", "parties"):
            value = [_tidied(step) for step in value]
        elif key in OPTIONS_OF_KINDS:
            value = _tidied(value)
        tidied[key] = value[0] if key == "until" and len(value) == 1 else value
    return tidied


def flow_schema() -> dict[str, Any]:
    """The JSON Schema of flow files.

    This is the schema of `Flow`, loosened to allow the short forms that loading expands, such as a step with
    no `id`, an `iterate` step, or a path under `flow`.
    """
    schema = Flow.model_json_schema()
    parts = schema["$defs"]
    parts["IterateStep"] = {
        "type": "object",
        "required": ["iterate"],
        "properties": {"iterate": {"type": "object"}},
    }
    for part in parts.values():
        part["required"] = [key for key in part.get("required", []) if key != "id"]
        for key, field in part["properties"].items():
            field.pop("title", None)
            items = field.get("items", {})
            if "oneOf" in items:
                choices = items.pop("oneOf")
                items["anyOf"] = (
                    [each or {"not": {"type": "object"}} for each in choices]
                    if key == "until"
                    else [*choices, {"$ref": "#/$defs/IterateStep"}]
                )
            if key in ("until", "criteria"):
                field["anyOf"] = [{"type": field.pop("type"), "items": field.pop("items")}, items]
    included = parts["FlowStep"]["properties"]["flow"]
    included["anyOf"] = [{"type": "string"}, {"$ref": included.pop("$ref")}]
    parts["Flow"]["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A Rondel flow", **schema}
