"""Runtype's JSON: typed steps that read and write the flow's variables."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from rondel_core.languages.expressions import expression_reads
from rondel_core.languages.templates import literal
from rondel_core.planning.names import RESERVED
from rondel_formats.dialects.runtype_options import (
    MODEL_KEYS,
    Dispatch,
    ErrorHandling,
    error_handling,
    is_dispatch,
    model_settings,
    read_dispatch,
)
from rondel_formats.dialects.source import At, Source, at, native, note_paths, quoted, subscripts
from rondel_formats.document import Rows, Span, Table

_STEP_KEYS = ("id", "type", "name", "enabled", "when", "config", "errorHandling", "order")
_CONFIG_KEYS = {
    "prompt": (
        "model",
        "systemPrompt",
        "userPrompt",
        "responseFormat",
        "outputVariable",
        "previousMessages",
        "text",
        "streamOutput",
        *MODEL_KEYS,
    ),
    "loop": ("steps", "until", "maxIterations", "iterationVariable"),
    "conditional": ("condition", "trueSteps", "falseSteps"),
    "set-variable": ("variableName", "value"),
    "tool-call": ("toolId", "parameters", "outputVariable"),
}
_PLACEHOLDER = re.compile(r"\{\{\s*([^\W\d]\w*(?:\.[\w-]+|\[[0-9]+\])*)\s*\}\}")
_MOST_ITERATIONS = 10
_ROUND = "__round"
_GLUE = {"aside": True, "save_as": False}
_HIDDEN = {"listed": False, **_GLUE}


def read_runtype(data: Table | Rows, source: Source) -> Any:
    note_paths(data)
    dispatch, name = Dispatch(), None
    if isinstance(data, Table) and is_dispatch(data):
        dispatch, data = read_dispatch(data, source), data["flow"]
    reader = _Reader(source, dispatch)
    if isinstance(data, Rows):
        steps = source.tables(data, "step")
    elif "type" in data and "steps" not in data:
        steps = [data]
    else:
        source.check_keys(data, ("id", "name", "steps", "$schema"), lenient=True)
        name = at(data, "name")
        steps = source.tables(source.take(data, "steps", Rows, required="The flow"), "step")
    compiled = reader.steps(steps, in_loop=False) or [{"id": "nothing", "set": "null", "listed": False}]
    if dispatch.flow_seconds:
        whole = {"id": source.fresh_name("flow"), "timeout": dispatch.flow_seconds, **_HIDDEN}
        compiled = [whole | {"if": True, "then": compiled}]
    return native({"name": name, **reader.declarations(data.span), "steps": compiled}, data.span)


class _Reader:
    def __init__(self, source: Source, dispatch: Dispatch) -> None:
        self._source, self._dispatch = source, dispatch
        self._ids: dict[str, Span] = {}
        self._written: dict[str, None] = {}
        self._read_early: dict[str, Span] = {}

    def declarations(self, span: Span) -> dict[str, Any]:
        """Build the native flow's `inputs` and `optional` from the variables that the steps read and write.

        The user may give any variable a first value. A variable that is read but never written is a required
        input.
        """
        given = self._dispatch.inputs
        inputs, optional = Table(span), [name for name in self._written if name not in given]
        for name, value in given.items():
            inputs.put(name, value, span)
        for name, where in self._read_early.items():
            if name in given:
                continue
            if name in self._written:
                message = f"`{name}` is read before any step writes it, so it is empty at first unless given: --var {name}=VALUE."
                self._source.warn("READ_BEFORE_WRITE", message, where, name)
            elif name in RESERVED:
                optional.append(name)
            else:
                inputs.put(name, None, where)
                self._source.warn(
                    "REQUIRED_INPUT",
                    f"No step writes `{name}`, so it is a required input: --var {name}=VALUE.",
                    where,
                    name,
                )
        return {"inputs": inputs or None, "optional": optional or None}

    def steps(self, steps: list[Table], in_loop: bool) -> list[Any]:
        return [At(compiled, step.span) for step in steps if (compiled := self._step(step, in_loop))]

    def _step(self, step: Table, in_loop: bool) -> dict[str, Any] | None:
        source = self._source
        source.check_keys(step, _STEP_KEYS, lenient=True)
        if (given_id := source.take(step, "id", str)) in self._ids:
            message = f"The id `{given_id}` is already used on line {self._ids[given_id].first}. Ids are unique across the flow."
            source.error("DUPLICATE_STEP_ID", message, step.spans["id"])
        elif given_id:
            self._ids[given_id] = step.spans["id"]
        if source.take(step, "enabled", bool) is False:
            return None
        kind = source.step_type(step, _CONFIG_KEYS, "A step")
        if not kind or (config := source.take(step, "config", Table, required=f"A {kind} step")) is None:
            return None
        source.check_keys(config, (*_CONFIG_KEYS[kind], "errorHandling"), lenient=True)
        name = source.take(step, "name", str) or given_id or kind
        compiled: dict[str, Any] = {
            "id": source.fresh_name(given_id or name.lower()),
            "name": at(step, "name", name[:200]),
        }
        compiled["when"] = self._expression(step, "when")
        handling = error_handling(config, source) or error_handling(step, source) or ErrorHandling()
        by_default = in_loop and kind in ("prompt", "set-variable")
        goes_on = by_default if handling.goes_on is None else handling.goes_on
        compiled["retries"] = handling.retries
        if kind == "loop":
            if in_loop:
                message = "A loop's body cannot hold another loop. Put the inner steps in the same body."
                source.error("NESTED_LOOP_UNSUPPORTED", message, step.spans["type"])
            compiled |= {"repeat": self._loop(config, name[:150]), "save_as": False}
            # `on_error` on a loop skips only the failed iteration. To go on after a failure of the whole
            # loop, put the loop inside a wrapper step that has the `on_error`.
            wrapper = {"id": source.fresh_name("guarded"), "on_error": "keep", **_HIDDEN}
            return wrapper | {"if": True, "then": [compiled]} if goes_on else compiled
        own = self._conditional(config, in_loop) if kind == "conditional" else self._action(kind, config)
        if kind in ("prompt", "tool-call"):
            own["timeout"] = self._dispatch.step_seconds
        if kind == "prompt":
            own["fallback"] = handling.models or None
        if handling.message and kind != "conditional":
            return self._or_else(compiled | own, handling.message)
        return compiled | own | {"on_error": "keep" if goes_on else None}

    def _or_else(self, step: dict[str, Any], message: At) -> dict[str, Any]:
        fresh_name, when = self._source.fresh_name, step.pop("when")
        instead = {
            "id": fresh_name("fallback"),
            "when": "previous_result == null",
            "set": self._value_expression(message.value, message.span),
            "save_as": step["save_as"],
        }
        both = [step | {"on_error": "continue"}, instead]
        return {"id": fresh_name("guarded"), "when": when, "if": True, "then": both, **_HIDDEN}

    def _action(self, kind: str, config: Table) -> dict[str, Any]:
        take, needs = self._source.take, f"A {kind} step"
        if kind == "set-variable":
            value = at(config, "value", self._value_expression(config.get("value"), at(config, "value").span))
            return {"set": value, "save_as": self._variable(config, "variableName", needs)}
        if kind == "tool-call":
            has_parameters = take(config, "parameters", Table) is not None
            return {
                "call": at(config, "toolId", take(config, "toolId", str, required=needs) or "?"),
                "with": self._template(config, "parameters") if has_parameters else None,
                "save_as": self._variable(config, "outputVariable"),
            }
        form = self._source.choice(config, "responseFormat", ("text", "json", "markdown", "html", "xml"))
        prompt_key = "text" if "text" in config and "userPrompt" not in config else "userPrompt"
        has_prompt = take(config, prompt_key, str, required=needs)
        return {
            "model": literal(self._dispatch.model or "") or self._template(config, "model"),
            "earlier": self._earlier_messages(config),
            "system": self._template(config, "systemPrompt"),
            "prompt": self._template(config, prompt_key) if has_prompt else "?",
            "json": form == "json" or None,
            **model_settings(config, self._source),
            "save_as": self._variable(config, "outputVariable"),
        }

    def _conditional(self, config: Table, in_loop: bool) -> dict[str, Any]:
        test = self._expression(config, "condition", "A conditional step")
        then, otherwise = (
            self.steps(self._source.tables(self._source.take(config, key, Rows), "step"), in_loop)
            for key in ("trueSteps", "falseSteps")
        )
        nothing = [{"id": self._source.fresh_name("nothing"), "set": "null", **_HIDDEN}]
        return {"if": test or "false", "then": then or nothing, "else": otherwise or None, **_GLUE}

    def _loop(self, config: Table, name: str) -> dict[str, Any]:
        source = self._source
        cap = source.number(config, "maxIterations", 1, _MOST_ITERATIONS, required="A loop step")
        later_round = {
            "id": source.fresh_name("continued"),
            "name": f"{name}: continue after iteration {{previous_iteration}}",
            "set": "null",
            **_GLUE,
        }
        body: list[Any] = [
            {"id": source.fresh_name("round"), "if": f"{_ROUND} > 0", "then": [later_round], **_HIDDEN}
        ]
        if (counter := self._variable(config, "iterationVariable")).value:
            if counter.value.startswith("_"):
                source.error(
                    "RESERVED_NAME",
                    "`iterationVariable` cannot start with `_`, which is for system variables.",
                    counter.span,
                )
            count = {
                "id": source.fresh_name("counter"),
                "name": f"{name}: iteration {{iteration}}",
                "set": f"{_ROUND} + 1",
            }
            body.append(count | {"aside": True, "save_as": counter})
        body += self.steps(
            source.tables(source.take(config, "steps", Rows, required="A loop step"), "step"), in_loop=True
        )
        return {
            "max_iterations": cap,
            "until": self._expression(config, "until", "A loop step"),
            "index_as": _ROUND,
            "steps": body,
        }

    def _earlier_messages(self, config: Table) -> At | None:
        """Compile `previousMessages` to an expression.

        The setting is a list of messages, or the name of a variable that holds such a list.
        """
        if not (given := config.get("previousMessages")):
            return None
        written = f"{{{{{given.strip('{} ')}}}}}" if isinstance(given, str) else given
        return at(
            config, "previousMessages", self._value_expression(written, config.spans["previousMessages"])
        )

    def _variable(self, config: Table, key: str, required: str | None = None) -> At:
        name = self._source.take(config, key, str, required=required)
        if name:
            self._written[name] = None
        return at(config, key, name or False)

    def _expression(self, holder: Table, key: str, required: str | None = None) -> At | None:
        if (text := self._source.take(holder, key, str, required=required)) in (None, ""):
            return None
        # An invalid expression is reported later, with its line, when the native flow is checked.
        with suppress(ValueError):
            for dotted in sorted(expression_reads(text)):
                self._note_read(dotted.partition(".")[0], holder.spans[key])
        return at(holder, key, text)

    def _template(self, holder: Table, key: str) -> At:
        def convert(value: Any) -> Any:
            if isinstance(value, Table):
                copy = Table(value.span)
                for name, part in value.items():
                    copy.put(name, convert(part), value.spans[name])
                return copy
            if not isinstance(value, str):
                return [convert(part) for part in value] if isinstance(value, list) else value
            pieces = _PLACEHOLDER.split(value)
            return "".join(
                f"{{{{ {self._path(piece, holder.spans[key])} }}}}" if n % 2 else literal(piece)
                for n, piece in enumerate(pieces)
            )

        return at(holder, key, convert(holder.get(key)))

    def _value_expression(self, value: Any, span: Span) -> str:
        if isinstance(value, dict):
            pairs = (f"{quoted(key)}: {self._value_expression(part, span)}" for key, part in value.items())
            return "{" + ", ".join(pairs) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(self._value_expression(part, span) for part in value) + "]"
        pieces = _PLACEHOLDER.split(value) if isinstance(value, str) else [value]
        if len(pieces) == 1:
            return quoted(value)
        if pieces[::2] == ["", ""]:
            return self._path(pieces[1], span)
        parts = (
            f"toText({self._path(piece, span)})" if n % 2 else quoted(piece)
            for n, piece in enumerate(pieces)
            if piece
        )
        return f"[{', '.join(parts)}].join('')"

    def _path(self, written: str, span: Span) -> str:
        name, *fields = re.findall(r"[^.\[\]]+", written)
        self._note_read(name, span)
        return f"{name}{subscripts(fields)}"

    def _note_read(self, name: str, span: Span) -> None:
        if name not in self._written:
            self._read_early.setdefault(name, span)
