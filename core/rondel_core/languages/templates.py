"""Jinja templates over JSON values. They are rendered once, so values are never read as templates."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from minijinja import Environment, TemplateError

from rondel_core import limits
from rondel_core.errors import StepError, did_you_mean
from rondel_core.replies.parsing import json_or_none
from rondel_core.text import as_text

_LONE_VALUE = re.compile(r"\s*\{\{-?((?:(?!\{\{|\}\}).)*?)-?\}\}\s*", re.DOTALL)
_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_RAW = re.compile(r"\{%-?\s*raw\s*-?%\}.*?\{%-?\s*endraw\s*-?%\}|\{#.*?#\}", re.DOTALL)
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_FILTER = re.compile(r"\|\s*([A-Za-z_]\w*)")
_COMMON_FILTERS = "default first join last length list lower map replace sort tojson trim truncate upper"
READ_METHODS = ("items", "keys", "values", "get")
_MOST_TAGS_TRIED = 100
_FUEL = 3_000_000
_rendering = threading.local()
# Tags that only print a variable or choose by one, and so can build nothing large.
_HARMLESS = re.compile(r"\{\{-? *[\w.]+ *-?\}\}|\{%-? *(?:if (?:not )?[\w.]+|else|endif) *-?%\}")

Renderer = Callable[[str, str, Mapping[str, Any]], Any]
CONFINED: ContextVar[Renderer | None] = ContextVar("confined", default=None)
"""A renderer to use instead of `render_here`, which renders untrusted templates in a limited process.

MiniJinja's fuel is not enough for those: it limits the number of steps, but not the time that one step takes.
"""

BUILT_IN_NAMES = frozenset({"range", "dict", "namespace", "cycler", "joiner", "null"})


class _Object(dict[str, Any]):
    """A JSON object as a template sees it: its fields and four read-only methods, nothing of Python's."""

    def __getattribute__(self, name: str) -> Any:
        if name in READ_METHODS or name.startswith("__"):
            return super().__getattribute__(name)
        raise AttributeError(f"an object has no method `{name}`")

    def __missing__(self, key: str) -> None:
        # A missing field that is named like a method gives null. With a `KeyError`, `review.items` on a
        # review that has no such field would give the method.
        if key not in READ_METHODS:
            raise KeyError(key)


class _List(list[Any]):
    """A JSON list as a template sees it: with no methods."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return super().__getattribute__(name)
        raise AttributeError(f"a list has no method `{name}`")


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text or "{#" in text


def literal(text: str) -> str:
    """A template that renders as exactly this text, whatever is put before or after it."""
    return re.sub(r"\{(?=[{%#]|\Z)", '{{ "{" }}', text)


def render(source: str, variables: Mapping[str, Any]) -> str:
    if not is_template(source):
        return source
    return str(_renderer_for(source)("template", source, variables))


def render_here(kind: str, source: str, variables: Mapping[str, Any]) -> Any:
    """Render `source` in this process. `kind` says whether it is a `template` or a Jinja `expression`."""
    _rendering.size = 0
    try:
        if kind == "template":
            return _environment().render_str(source, None, **_guarded(dict(variables)))
        return _plain(_environment().eval_expr(source, **_guarded(dict(variables))))
    except (TemplateError, AttributeError, TypeError, ValueError, OverflowError) as error:
        raise _failure(error) from None


def _renderer_for(source: str) -> Renderer:
    elsewhere = CONFINED.get()
    return elsewhere if elsewhere and is_template(_HARMLESS.sub(" ", source)) else render_here


def render_value(source: Any, variables: Mapping[str, Any]) -> Any:
    """Render the text anywhere inside a value. A lone `{{ x }}` keeps the type of `x`."""
    if isinstance(source, dict):
        return {key: render_value(part, variables) for key, part in source.items()}
    if isinstance(source, list):
        return [render_value(part, variables) for part in source]
    if not isinstance(source, str):
        return source
    if not (lone := _LONE_VALUE.fullmatch(source)):
        return render(source, variables)
    return _renderer_for(source)("expression", lone[1], variables)


def is_lone_value(source: Any) -> bool:
    return isinstance(source, str) and _LONE_VALUE.fullmatch(source) is not None


def templates_in(source: Any) -> list[str]:
    """The templates anywhere inside a value."""
    if isinstance(source, dict | list):
        parts = source.values() if isinstance(source, dict) else source
        return [template for part in parts for template in templates_in(part)]
    return [source] if isinstance(source, str) and is_template(source) else []


def template_reads(source: Any) -> set[str]:
    """Dotted names read by the text anywhere inside a value. Raises `ValueError` for bad syntax."""
    return {name for template in templates_in(source) for name in _names_in(template)}


def _names_in(source: str) -> set[str]:
    try:
        names = _environment().undeclared_variables_in_str(source, nested=True)
    except TemplateError as error:
        if "end of block" in str(error) and "end of input" in str(error):
            raise ValueError("a block is never closed. Add its {% endif %} or {% endfor %}") from None
        raise ValueError(
            f"{error.detail or error.kind}, on line {error.line or 1} of the template. "
            "For literal braces, wrap them in {% raw %} and {% endraw %}"
        ) from None
    for tag in _TAG.findall(_RAW.sub("", source)):
        for name in _FILTER.findall(_STRING.sub("", tag)):
            if not _environment().eval_expr("name is filter", name=name):
                raise ValueError(f"there is no filter `{name}`.{did_you_mean(name, _COMMON_FILTERS.split())}")
    return names


def root_reads(source: Any) -> set[str]:
    """The variables that the templates inside a value read, without their fields: `a` for `a.b`."""
    return {name.partition(".")[0] for name in template_reads(source)}


@lru_cache(maxsize=512)
def constant_start(source: str, constant: frozenset[str]) -> str:
    """The longest prefix of a template that is valid by itself, and reads only names in `constant`."""
    if root_reads(source) <= constant:
        return source
    start = ""
    for tag in islice(_TAG.finditer(source), _MOST_TAGS_TRIED):
        with suppress(ValueError):
            # A prefix that ends inside a block, such as an `if`, is not a valid template. Skip it.
            if not root_reads(source[: tag.start()]) <= constant:
                break
            start = source[: tag.start()]
    return start


def _printed(value: Any) -> str:
    text = as_text(_plain(value))
    _rendering.size += len(text)
    if _rendering.size > limits.VALUE_BYTES:
        raise ValueError(f"its text is over the limit of {limits.VALUE_BYTES // limits.MEGABYTE} MB")
    return text


def _failure(error: Exception) -> StepError:
    reason = (error.detail or error.kind) if isinstance(error, TemplateError) else str(error)
    if reason == "OutOfFuel":
        return StepError(
            "A template loops too long or builds too much text. Make it smaller.", code="LIMIT_EXCEEDED"
        )
    return StepError(f"A template could not be rendered: {reason}.", code="TEMPLATE_FAILED")


def _guarded(value: Any) -> Any:
    if isinstance(value, dict):
        return _Object({key: _guarded(part) for key, part in value.items()})
    return _List(map(_guarded, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, str):
        return str(value)
    return value if isinstance(value, int | float) else None


@cache
def _environment() -> Environment:
    environment = Environment(
        undefined_behavior="chainable",
        finalizer=_printed,
        keep_trailing_newline=True,
        fuel=_FUEL,
        debug=False,
        globals={"null": None},
        # The built-in `tojson` writes `<` as \u003c, which is meant for HTML and only confuses a model.
        filters={"tojson": _to_json, "as_data": _as_data},
    )
    environment.remove_global("debug")
    return environment


def _as_data(value: Any) -> Any:
    """The JSON in a text, for reading its fields. Any other value stays as it is."""
    return _guarded(json_or_none(value)) or value if isinstance(value, str) else value


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, indent=indent and min(indent, 8))
