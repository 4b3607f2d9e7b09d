"""`FlowBuilder`: a Runtype flow, built in Python."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

_BESIDE_CONFIG = ("id", "name", "enabled", "when")


class FlowBuilder:
    """Builds a Runtype flow, one step for each method call.

    A step's fields are given as keywords, in snake_case or camelCase, or as one mapping.

    `build()` gives the flow's JSON data, which `Client.run` and `Client.validate` take.
    """

    def __init__(self) -> None:
        self._flow: dict[str, Any] = {"name": "flow", "steps": []}
        self._around: dict[str, Any] = {}

    def create_flow(self, fields: Mapping[str, Any] | str | None = None, /, **more: Any) -> Self:
        self._flow |= _camel_case({"name": fields} if isinstance(fields, str) else fields, more)
        return self

    def prompt(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        return self._add("prompt", fields, more)

    def loop(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        return self._add("loop", fields, more)

    def conditional(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        return self._add("conditional", fields, more)

    def set_variable(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        return self._add("set-variable", fields, more)

    def tool_call(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        return self._add("tool-call", fields, more)

    def when(self, expression: str) -> Self:
        """Make the step that was added last run only if `expression` holds."""
        self._flow["steps"][-1]["when"] = expression
        return self

    def with_inputs(self, inputs: Mapping[str, Any]) -> Self:
        self._around["inputs"] = dict(inputs)
        return self

    def with_messages(self, messages: Sequence[Mapping[str, Any]]) -> Self:
        self._around["messages"] = list(messages)
        return self

    def with_options(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        self._around["options"] = self._around.get("options", {}) | _camel_case(fields, more)
        return self

    def build(self) -> dict[str, Any]:
        return copy.deepcopy({"flow": self._flow, **self._around} if self._around else self._flow)

    createFlow = create_flow
    setVariable = set_variable
    toolCall = tool_call

    def _add(self, kind: str, fields: Mapping[str, Any] | None, more: dict[str, Any]) -> Self:
        config = _camel_case(fields, more)
        self._flow["steps"].append(
            {
                "type": kind,
                **{key: config.pop(key) for key in _BESIDE_CONFIG if key in config},
                "config": config,
            }
        )
        return self


def _camel_case(fields: Mapping[str, Any] | None, more: dict[str, Any]) -> dict[str, Any]:
    return {
        re.sub(r"_([a-z])", lambda found: found[1].upper(), key): value
        for key, value in {**(fields or {}), **more}.items()
    }
