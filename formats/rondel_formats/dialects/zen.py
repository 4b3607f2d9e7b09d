"""Z.E.N.'s YAML: nodes that read each other's output."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rondel_core.errors import did_you_mean
from rondel_formats.dialects.source import At, Source, at, native, note_paths, quoted
from rondel_formats.dialects.zen_bash import script_and_env
from rondel_formats.dialects.zen_references import REFERENCE, References, Surroundings
from rondel_formats.document import Rows, Span, Table

_ARCHON_KEYS = {"loop", "command", "script", "cancel", "trigger_rule"}
_COMMON = ("id", "type", "name", "depends_on", "on_failure", "timeout", "retries")
_MODEL_KEYS = ("model", "temperature", "max_tokens")
_KEYS = {
    "prompt": ("prompt", "system", *_MODEL_KEYS),
    "loop": ("body", "until", "max_iterations", "iterations", "over", "concurrency"),
    "bash": ("bash", "command", "script", "run", "cwd"),
    "approval": ("message", "prompt", "approval"),
}
_GLUE = {"aside": True, "listed": False}


def read_zen(data: Table | Rows, source: Source) -> Any:
    note_paths(data)
    if not isinstance(data, Table):
        source.invalid("A Z.E.N. file is a mapping. Put these nodes under `nodes:`.", data.span)
        return native({"steps": [{"set": "null"}]}, data.span)
    source.check_keys(data, ("name", "model", "vars", "nodes"), lenient=True)
    given, inputs = source.take(data, "vars", Table) or Table(data.span), Table(data.span)
    for name, default in given.items():
        inputs.put(name.replace("-", "_"), default, given.spans[name])
    nodes = source.take(data, "nodes", Rows, required="The file")
    reader = _Reader(source, inputs, nodes)
    steps = reader.steps(reader.in_order(source.tables(nodes, "node")), Surroundings())
    return native(
        {"name": at(data, "name"), "model": at(data, "model"), "inputs": inputs or None, "steps": steps},
        data.span,
    )


def _all_nodes(rows: Any) -> Iterator[Table]:
    for node in rows if isinstance(rows, Rows) else ():
        if isinstance(node, Table):
            yield node
            yield from _all_nodes(node.get("body"))


class _Reader:
    def __init__(self, source: Source, inputs: Table, nodes: Rows | None) -> None:
        self._source = source
        source.reserve(inputs)
        self._variables: dict[str, str] = {}
        first_seen: dict[str, Span] = {}
        for node in _all_nodes(nodes):
            if (name := source.take(node, "id", str, required="A node")) in first_seen:
                message = f"The id `{name}` is already used on line {first_seen[name].first}. Rename one."
                source.error("DUPLICATE_STEP_ID", message, node.spans["id"])
            elif name:
                first_seen[name], self._variables[name] = node.spans["id"], source.fresh_name(name)
        self._references = References(source, inputs, self._variables)
        self._done: set[str] = set()

    def steps(self, nodes: list[Table], around: Surroundings) -> list[Any]:
        steps: list[Any] = []
        for position, node in enumerate(nodes):
            if str(node.get("id")) not in self._done:
                steps += [
                    At(step, node.span) for step in self._node(node, replace(around, is_first=position == 0))
                ]
            self._done.add(str(node.get("id")))
        return steps or [{"id": self._source.fresh_name("nothing"), "set": "null"}]

    def in_order(self, nodes: list[Table]) -> list[Table]:
        """Return `nodes` in file order, except that each comes after the nodes in its `depends_on`."""
        here = {str(node.get("id")) for node in nodes}
        waiting = []
        for node in nodes:
            needs = node.get("depends_on") or []
            needs = {str(each) for each in (needs if isinstance(needs, list) else [needs])}
            for name in sorted(needs - here - self._done):
                message = f"`depends_on` names `{name}`, which is not a node before or beside this one.{did_you_mean(name, here)}"
                self._source.error("UNKNOWN_NAME", message, node.spans["depends_on"])
            waiting.append((node, needs & here))
        ordered: list[Table] = []
        placed: set[str] = set()
        while waiting:
            ready = next((n for n, (_, needs) in enumerate(waiting) if needs <= placed), None)
            if ready is None:
                message = f"These nodes wait for each other: {', '.join(str(node.get('id')) for node, _ in waiting[:8])}."
                self._source.error("CIRCULAR_DEPENDENCY", message, at(waiting[0][0], "depends_on").span)
                return ordered + [node for node, _ in waiting]
            ordered.append(waiting.pop(ready)[0])
            placed.add(str(ordered[-1].get("id")))
        return ordered

    def _node(self, node: Table, around: Surroundings) -> list[dict[str, Any]]:
        source, name = self._source, str(node.get("id"))
        variable = self._variables.get(name) or source.fresh_name("node")
        implied = next(
            (kind for kind in ("prompt", "bash", "approval") if kind in node and "type" not in node), None
        )
        if not implied and "type" not in node and (archon := sorted(_ARCHON_KEYS & node.keys())):
            message = (
                f"A node with `{archon[0]}` and no `type` looks like Archon's, which is not a format that Rondel "
                "reads. Write it as a native flow, or give each node a Z.E.N. `type`."
            )
            source.error("UNSUPPORTED_FORMAT", message, node.span)
            return []
        kind = implied or source.step_type(node, _KEYS, "A node")
        step: dict[str, Any] = (
            {"id": name, "save_as": variable}
            if name.replace("-", "_") == variable != name
            else {"id": variable}
        )
        step["name"] = None if step["id"] == name else name[:200] or None
        if not kind:
            return [step | {"set": "null"}]
        source.check_keys(node, (*_COMMON, *_KEYS[kind]))
        step |= {key: at(node, key) for key in ("timeout", "retries")}
        if source.choice(node, "on_failure", ("fail", "stop", "continue")) == "continue":
            step["on_error"] = "continue"
        if kind == "loop":
            return self._loop(node, step, around)
        if kind == "prompt":
            step |= {key: at(node, key) for key in _MODEL_KEYS}
            step |= {key: self._template(node, key, around) for key in ("model", "system")}
            return [step | {"prompt": self._template(node, "prompt", around, "A prompt node") or "?"}]
        key = next((key for key in _KEYS[kind] if key in node and key != "cwd"), _KEYS[kind][0])
        text = (
            source.take(node, key, str, required=f"{'An' if kind == 'approval' else 'A'} {kind} node") or "?"
        )
        span = at(node, key).span
        if kind == "approval":
            return [
                step | {"approval": At(self._references.template(text, span, around), span), "required": True}
            ]
        script, env = script_and_env(text, span, around, self._references, source)
        cwd = self._template(node, "cwd", around)
        return [step | {"shell": At(script, span), "env": At(env or None, span), "cwd": cwd, "as_text": True}]

    def _template(
        self, node: Table, key: str, around: Surroundings, required: str | None = None
    ) -> At | None:
        text = self._source.take(node, key, str, required=required)
        return (
            None if text is None else at(node, key, self._references.template(text, node.spans[key], around))
        )

    def _loop(self, node: Table, step: dict[str, Any], around: Surroundings) -> list[dict[str, Any]]:
        source = self._source
        styles = [key for key in ("until", "iterations", "over") if node.get(key) is not None]
        if len(styles) > 1 or not (styles or "max_iterations" in node):
            source.error(
                "CONFLICTING_KEYS" if styles else "MISSING_KEY",
                "A loop takes exactly one of `until`, `iterations` and `over`.",
                node.span,
            )
        for key, needs in (("concurrency", ["over"]), ("max_iterations", ["until"] if styles else [])):
            if key in node and needs and styles != needs:
                source.warn(
                    "NO_EFFECT", f"`{key}` has no effect on a loop without `{needs[0]}`.", node.spans[key]
                )
        rows = source.take(node, "body", Rows, required="A loop node")
        nodes = self.in_order(source.tables(rows, "node"))
        body = {
            name: self._variables[name] for each in nodes if (name := str(each.get("id"))) in self._variables
        }
        inside = Surroundings(body, has_item=around.has_item, has_judge="until" in styles)
        if "over" in styles:
            inside = replace(inside, has_item=True, previous=source.fresh_name("earlier"))
            return [step | {"for_each": self._for_each(node, nodes, around, inside)}]
        repeat: dict[str, Any] = {"collect": True, "steps": self.steps(nodes, inside)}
        if "iterations" in styles:
            return [step | {"repeat": {"times": at(node, "iterations"), **repeat}}]
        if isinstance(node.get("until"), str):
            node["until"] = native({"prompt": at(node, "until")}, node.spans["until"])
        if (until := source.take(node, "until", Table)) is not None:
            source.check_keys(until, ("type", "prompt", *_MODEL_KEYS))
            source.choice(until, "type", ("prompt",))
            judge = {key: at(until, key) for key in _MODEL_KEYS} | {
                "ask": self._template(until, "prompt", inside, "`until`") or "?"
            }
            repeat["until"] = at(node, "until", {"judge": judge})
        return [step | {"repeat": {"max_iterations": at(node, "max_iterations"), **repeat}}]

    def _for_each(
        self, node: Table, nodes: list[Table], around: Surroundings, inside: Surroundings
    ) -> dict[str, Any]:
        source, over, span = self._source, node["over"], node.spans["over"]
        if isinstance(over, str) and (whole := REFERENCE.fullmatch(over.strip())):
            value = self._references.resolve(whole[1] or whole[2], span, around)[0]
            items = At(f"toList({_as_expression(value)})", span)
        elif isinstance(over, str) and REFERENCE.search(over):
            source.invalid("`over` takes a list, or one reference such as `$items.output`.", span)
            items = At("[]", span)
        else:
            items = At(over if isinstance(over, list) else f"toList({quoted(over)})", span)
        each: dict[str, Any] = {
            "over": items,
            "concurrency": at(node, "concurrency"),
            "steps": self.steps(nodes, inside),
        }
        if inside.used_previous and node.get("concurrency") not in (None, 1):
            source.error(
                "CONFLICTING_KEYS",
                "`$previous` needs the items in order. Remove `concurrency`.",
                inside.used_previous[0],
            )
        elif inside.used_previous:
            fields = ", ".join(f"{name}: {name}" for name in (inside.body or {}).values())
            each["steps"].insert(
                0, {"id": inside.previous, "set": f"iteration > 1 ? {{{fields}}} : null", **_GLUE}
            )
            each["share_variables"] = True
        return each


def _as_expression(template_value: str) -> str:
    """Translate a resolved reference from the template language to the expression language."""
    if found := re.match(r"\(?\(([\w.]+) \| as_data\)(\S*)", template_value):
        return f"(JSON.read({found[1]}) ?? {found[1]}){found[2]}"
    return "null" if template_value == "none" else template_value
