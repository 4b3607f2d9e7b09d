"""Python values as JSON, and back as they went in.

A value is stored as plain JSON, which is what templates, expressions and readers see, and beside it a
*shape* that says which parts were something richer. Nothing is pickled, and no stored name is imported:
a class is found among those already loaded, or its value stays plain.
"""

from __future__ import annotations

import base64
import dataclasses
import math
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel

Shape = dict[str, Any] | None

_DEEPEST = 100
# A stored value names its class's module. So each of Rondel's classes that users can hold is stored under the
# module name with which it was first released.
_RELEASED_AS = {
    "rondel_core.messages.conversation": "rondel_core.conversation",
    "rondel_client.submit.validation": "rondel._flows.report",
    "rondel._child_runs": "rondel._children",
}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_DICTS: dict[str, tuple[Any, ...]] = {
    "Counter": (Counter,),
    "OrderedDict": (OrderedDict,),
    **{
        f"defaultdict {each.__name__}": (defaultdict, each)
        for each in (list, set, dict, int, float, str, Counter)
    },
}
"""The kinds of dict that come back as they were: each one's class, and the factory of its default if it has one."""
_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, timedelta.total_seconds, lambda seconds: timedelta(seconds=seconds)),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (PurePath, str, Path),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "float": (float, repr, float),
}


def flatten(value: Any, depth: int = 0) -> tuple[Any, Shape]:
    """Split a value into plain JSON and its shape. Raises `ValueError` for a value that has no JSON form."""
    if depth > _DEEPEST:
        raise ValueError("it contains itself, or is nested too deeply")
    if isinstance(value, Enum):
        plain, inner = flatten(value.value, depth + 1)
        return plain, {"is": "enum", "value": inner, **_class_of(value)}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value, None
    for name, (kind, write, _) in _SCALARS.items():
        if isinstance(value, kind):
            zone = getattr(getattr(value, "tzinfo", None), "key", None)
            return write(value), {"is": name} | ({"zone": zone} if zone else {})
    if isinstance(value, BaseModel):
        return _flatten_fields(dict(value), depth, {"is": "model", **_class_of(value)})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _flatten_fields(fields, depth, {"is": "dataclass", **_class_of(value)})
    if isinstance(value, dict):
        plain, keyed = _flatten_dict(value, depth)
        variety = variety_of(value)
        return plain, (keyed or {"is": "dict"}) | {"variety": variety} if variety else keyed
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            # A set is sorted, so that equal sets are stored alike in every process.
            parts = [
                flatten(part, depth + 1) for part in (sorted(value, key=repr) if "set" in name else value)
            ]
            shapes = [shape for _, shape in parts]
            shape = {"is": name, "parts": shapes if any(shapes) else None}
            shape |= _class_of(value) if hasattr(value, "_fields") else {}
            return [plain for plain, _ in parts], shape if any(shapes) or name != "list" else None
    raise ValueError(f"a {type(value).__name__} has no JSON form")


def restore(plain: Any, shape: Shape) -> Any:
    """Rebuild a value from its JSON and its shape. The result is a fresh copy, so the caller may change it."""
    shape = shape or {}
    name, found = shape.get("is"), _find_class(shape)
    if name in _SCALARS:
        value = _SCALARS[name][2](plain)
        return value.astimezone(ZoneInfo(shape["zone"])) if "zone" in shape and name == "datetime" else value
    if name == "enum":
        value = restore(plain, shape["value"])
        return found(value) if found else value
    if isinstance(plain, list):
        shapes = shape.get("parts") or [None] * len(plain)
        parts = [restore(part, inner) for part, inner in zip(plain, shapes, strict=True)]
        return found(*parts) if found else _COLLECTIONS[name or "list"](parts)
    if not isinstance(plain, dict):
        return plain
    fields = {key: restore(part, shape.get("parts", {}).get(key)) for key, part in plain.items()}
    if "keys" in shape:
        fields = dict(zip(restore(*shape["keys"]), fields.values(), strict=True))
    if "variety" in shape:
        kind, *made_with = _DICTS[shape["variety"]]
        return kind(*made_with, fields)
    if found is None:
        return fields
    # The value was valid when it was stored, so validators and __init__ are not run again.
    if name == "model":
        return found.model_construct(**fields)
    instance = object.__new__(found)
    for key, part in fields.items():
        object.__setattr__(instance, key, part)
    return instance


def flatten_exception(error: Exception) -> dict[str, Any]:
    """As much of an exception as can be stored: its class, its text, and its plain arguments and attributes."""

    def if_storable(value: Any) -> tuple[Any, Shape] | None:
        with suppress(ValueError):
            return flatten(value)
        return None

    # An OSError keeps its file's name out of `args`.
    arguments = error.__reduce__()[1] if isinstance(error, OSError) else error.args
    return {
        **_class_of(error),
        "text": str(error),
        "arguments": if_storable(arguments) or flatten((str(error),)),
        "attributes": {name: flat for name, part in vars(error).items() if (flat := if_storable(part))},
    }


def restore_exception(stored: dict[str, Any]) -> Exception | None:
    """Rebuild an exception. None if its class is not loaded, or if it would not read as it did."""
    with suppress(Exception):
        kind = _find_class(stored)
        error: Exception = kind.__new__(kind, *restore(*stored["arguments"]))
        vars(error).update({name: restore(*flat) for name, flat in stored["attributes"].items()})
        return error if str(error) == stored["text"] else None
    return None


def variety_of(value: dict[Any, Any]) -> str | None:
    made = (defaultdict, value.default_factory) if type(value) is defaultdict else (type(value),)
    return next((name for name, each in _DICTS.items() if each == made), None)


def _flatten_fields(fields: dict[str, Any], depth: int, shape: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    parts = {key: flatten(part, depth + 1) for key, part in fields.items()}
    shapes = {key: inner for key, (_, inner) in parts.items() if inner}
    return {key: plain for key, (plain, _) in parts.items()}, shape | {"parts": shapes}


def _flatten_dict(value: dict[Any, Any], depth: int) -> tuple[Any, Shape]:
    if all(type(key) is str for key in value):
        plain, shape = _flatten_fields(value, depth, {"is": "dict"})
        return plain, shape if shape["parts"] else None
    keys = flatten(list(value), depth + 1)
    as_text = {str(key): part for key, part in zip(keys[0], value.values(), strict=True)}
    if len(as_text) < len(value):
        raise ValueError("two of its keys are the same as text")
    return _flatten_fields(as_text, depth, {"is": "dict", "keys": keys})


def _class_of(value: Any) -> dict[str, Any]:
    kind = type(value)
    module = _stored_module(kind)
    _classes[module, kind.__qualname__] = kind
    return {"module": module, "class": kind.__qualname__}


def _stored_module(kind: type) -> str:
    return _RELEASED_AS.get(kind.__module__, kind.__module__)


_classes: dict[tuple[str, str], Any] = {}
APP_MODULES: set[str] = set()
"""The names of the modules that were loaded with `--app`."""


def _find_class(shape: dict[str, Any]) -> Any:
    if "class" not in shape:
        return None
    key = (shape["module"], shape["class"])
    if key not in _classes and (found := _search_for_class(*key)):
        _classes[key] = found
    return _classes.get(key)


def _search_for_class(module: str, name: str) -> Any:
    # A script is `__main__` where it is run, and has its file's name in a worker that imports it.
    script = Path(vars(sys.modules["__main__"]).get("__file__") or "").stem
    if not (module in sys.modules or module in _RELEASED_AS.values() or module == script):
        return None
    # Search all the subclasses of `object`, since a class defined inside a function has no name in its module.
    unseen, seen, namesakes = [object], set(), {}
    while unseen:
        for kind in type.__subclasses__(unseen.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                unseen.append(kind)
                if kind.__qualname__ == name:
                    namesakes[_stored_module(kind)] = kind
    aliases = APP_MODULES if module == "__main__" else {"__main__"} if module == script else set()
    renamed = [kind for home, kind in namesakes.items() if home in aliases]
    return namesakes.get(module) or (renamed[0] if len(renamed) == 1 else None)
