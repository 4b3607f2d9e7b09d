"""Telling a file's dialect from its content, and choosing its reader."""

from __future__ import annotations

from typing import Any

from rondel_core.errors import InputError
from rondel_formats.dialects.iterate import read_iterate
from rondel_formats.dialects.runtype import read_runtype
from rondel_formats.dialects.runtype_options import is_dispatch
from rondel_formats.dialects.source import Source
from rondel_formats.dialects.zen import read_zen
from rondel_formats.document import Rows, Table

_READERS = {"zen": read_zen, "runtype": read_runtype, "iterate": read_iterate}


def dialect_of(data: Any) -> str:
    if isinstance(data, Rows) and any(
        isinstance(node, Table) and "type" in node and {"body", "prompt"} & node.keys() for node in data
    ):
        return "zen"
    if not isinstance(data, Table):
        return "runtype" if isinstance(data, Rows) and any(map(_is_typed, data)) else "native"
    if is_dispatch(data):
        return "runtype"
    if "nodes" in data:
        return "zen"
    if data.get("type") == "iterate" or ("steps" not in data and "parties" in map(str.lower, data)):
        return "iterate"
    steps = data.get("steps")
    return "runtype" if any(map(_is_typed, steps if isinstance(steps, Rows) else [data])) else "native"


def to_native(data: Any, dialect: str | None, source: Source) -> Any:
    if dialect not in (None, "native", *_READERS):
        raise InputError(f"`{dialect}` is not a dialect. Use one of: native, {', '.join(_READERS)}.")
    reader = _READERS.get(dialect or dialect_of(data))
    return reader(data, source) if reader and isinstance(data, Table | Rows) else data


def _is_typed(step: Any) -> bool:
    return isinstance(step, Table) and (
        "config" in step or ("type" in step and not {"prompt", "set"} & step.keys())
    )
