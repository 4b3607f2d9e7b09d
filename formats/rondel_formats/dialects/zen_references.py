"""Z.E.N.'s `$name.field` references and `{{#name}}` sections, as native templates."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from rondel_core.errors import did_you_mean
from rondel_core.languages.templates import literal
from rondel_formats.dialects.source import Source, fields_of
from rondel_formats.document import Span, Table

_PATH = r"[A-Za-z_][\w-]*(?:\.\w[\w-]*)*"
REFERENCE = re.compile(rf"\$(?:\{{({_PATH})\}}|({_PATH}))", re.ASCII)
_SECTION = re.compile(
    rf"^[ \t]*\{{\{{([#^/])\s*\$?({_PATH})\s*\}}\}}[ \t]*\n|\{{\{{([#^/])\s*\$?({_PATH})\s*\}}\}}",
    re.ASCII | re.MULTILINE,
)


@dataclass(frozen=True)
class Surroundings:
    """A node's place in the loops around it, which defines `$item`, `$previous` and `$iteration`."""

    body: dict[str, str] | None = None
    """The variable of each node in the innermost loop, by node id and in order. None outside a loop."""
    previous: str = "previous"
    has_item: bool = False
    has_judge: bool = False
    is_first: bool = False
    used_previous: list[Span] = field(default_factory=list)


class References:
    def __init__(self, source: Source, inputs: Table, nodes: dict[str, str]) -> None:
        self._source = source
        self.inputs = inputs
        self.nodes = nodes

    def template(self, text: str, span: Span, around: Surroundings) -> str:
        parts, opened, position = [], [], 0
        for tag in _SECTION.finditer(text):
            parts.append(self._between_sections(text[position : tag.start()], span, around))
            mark, name, position = tag[1] or tag[3], tag[2] or tag[4], tag.end()
            if mark != "/":
                opened.append(name)
                value = self.resolve(name, span, around, optional=True)[0]
                value = around.previous if name == "previous" and around.body else value
                parts.append(f"{{% if {'not ' if mark == '^' else ''}({value}) %}}")
            elif opened and opened[-1] == name:
                opened.pop()
                parts.append("{% endif %}")
            else:
                self._source.error(
                    "INVALID_TEMPLATE",
                    f"`{{{{/{name}}}}}` closes no section. Open it with `{{{{#{name}}}}}`.",
                    span,
                )
        for name in opened:
            self._source.error(
                "INVALID_TEMPLATE",
                f"The section `{{{{#{name}}}}}` is never closed. Add `{{{{/{name}}}}}`.",
                span,
            )
        return (
            "".join(parts)
            + self._between_sections(text[position:], span, around)
            + "{% endif %}" * len(opened)
        )

    def is_known(self, written: str, around: Surroundings) -> bool:
        name = self._name_in(written, around)
        in_loop = around.body is not None and (
            name in ("iteration", "previous") or (name == "item" and around.has_item)
        )
        return (
            in_loop
            or name in self.nodes
            or name.replace("-", "_") in self.inputs
            or written.startswith(f"{name}.output")
        )

    def resolve(
        self, written: str, span: Span, around: Surroundings, optional: bool = False
    ) -> tuple[str, str]:
        """Translate a reference to a template expression.

        Returns the expression, and any end of `written` that is plain text and no part of the reference, such
        as `-based` in `$TOPIC-based`.
        """
        name = self._name_in(written, around)
        rest = written[len(name) :]
        fields = rest.split(".")[1:] if rest.startswith(".") else []
        tail = "" if fields else rest
        if around.body is not None and name == "iteration":
            if fields[:1] != ["output"]:
                return "iteration", "" if fields == ["index"] else rest
            return "none" if around.is_first else fields_of("previous_result", _after_output(fields)), tail
        if around.body is not None and name == "previous":
            return self._previous(fields, span, around), tail
        if around.has_item and name == "item":
            return fields_of("item", fields), tail
        if name in self.nodes:
            return fields_of(self.nodes[name], _after_output(fields)), tail
        if name in ("iteration", "previous", "item"):
            self._source.error(
                "UNKNOWN_NAME",
                f"`${name}` exists only inside a loop{' with `over`' if name == 'item' else ''}.",
                span,
            )
            return "none", tail
        variable = self._input(name, span, optional)
        has_fields = fields[:1] == ["output"] or isinstance(self.inputs.get(variable), dict | list)
        return (fields_of(variable, _after_output(fields)), tail) if has_fields else (variable, rest)

    def _between_sections(self, text: str, span: Span, around: Surroundings) -> str:
        parts, position = [], 0
        for found in REFERENCE.finditer(text):
            value, tail = self.resolve(found[1] or found[2], span, around)
            parts.append(f"{literal(text[position : found.start()])}{{{{ {value} }}}}{tail}")
            position = found.end()
        return "".join(parts) + literal(text[position:])

    def _name_in(self, written: str, around: Surroundings) -> str:
        """Return the name that the reference `written` starts with.

        A hyphen belongs to the name if a node or an input has that name (`$write-draft`), or if `.output`
        follows the name. Otherwise the hyphen ends the name (`$TOPIC-based`).
        """
        name = written.partition(".")[0]
        if written.startswith(f"{name}.output"):
            return name
        while "-" in name and name not in self.nodes and name.replace("-", "_") not in self.inputs:
            name = name.rpartition("-")[0]
        return name

    def _input(self, name: str, span: Span, optional: bool) -> str:
        variable = name.replace("-", "_")
        if variable != "input" and variable not in self.inputs:
            hint = did_you_mean(name, [*self.nodes, *self.inputs], cutoff=0.8)
            self.inputs.put(variable, "" if optional else None, span)
            if not optional:
                message = f"Nothing defines `${name}`, so it is a required input: --var {name}=VALUE.{hint}"
                self._source.warn("REQUIRED_INPUT", message, span, name)
        return variable

    def _previous(self, fields: list[str], span: Span, around: Surroundings) -> str:
        around.used_previous.append(span)
        body = around.body or {}
        if fields and fields[0] in body:
            return fields_of(f"{around.previous}.{body[fields[0]]}", _after_output(fields[1:]))
        last = f"{around.previous}.{next(reversed(body.values()))}" if body else "none"
        if not (fields := _after_output(fields)):
            return last
        field_value, is_json = fields_of(last, fields), f"({last} | as_data) is mapping"
        if fields == ["feedback"] and around.has_judge:
            return f'({field_value} if {is_json} and "feedback" in ({last} | as_data) else feedback)'
        message = f"`$previous.{fields[0]}` reads a JSON field. If the body's output is plain text, it gives the whole text."
        self._source.warn("PLAIN_TEXT_FIELD", message, span, "previous")
        return f"({field_value} if {is_json} else {last})"


def _after_output(fields: list[str]) -> list[str]:
    return fields[1:] if fields[:1] == ["output"] else fields
