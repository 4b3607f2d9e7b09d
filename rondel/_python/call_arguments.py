"""Telling the calls of a marked function apart by their arguments."""

from __future__ import annotations

import dis
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from rondel_core.messages.python_values import Shape, flatten

_DEEPEST = 30
_MODULES_OF_MESSAGES = ("langchain_core.messages", "pydantic_ai.messages")
_FRESH_IN_MESSAGES = ("id", "timestamp", "run_id", "conversation_id", "provider_details")
_A_CONNECTION = re.compile(
    r"(?:Client|Connection|Session|Engine|Pool|Cursor|[Ll]ock|Semaphore|Condition|Event|Executor|Loop|Logger|Console"
    r"|OpenAI|Anthropic\w*|Agent|Graph|Redis|SMTP\w*|Channel|Manager|[Ss]ocket|tqdm)$"
)
"""Matches the names of libraries' classes whose objects are a means to do work, and are not what it is done on."""


class Identities:
    """Gives the data that stands for a value when a call is matched with a recorded call."""

    def __init__(self) -> None:
        self.unreadable: str | None = None
        """The class of a value that could not be looked into, so that it cannot be told from another."""

    def of(self, value: Any, around: tuple[int, ...] = ()) -> Any:
        kind = type(value)
        if id(value) in around:
            return "itself"
        if not isinstance(value, set | frozenset):
            with suppress(ValueError):
                return _without_fresh_ids(*flatten(value))
        if is_a_librarys(kind) and (
            _A_CONNECTION.search(kind.__name__) or kind.__module__.startswith("rondel.")
        ):
            return kind.__qualname__
        if (parts := _inside(value) if len(around) < _DEEPEST else None) is None:
            self.unreadable = kind.__qualname__
            return kind.__qualname__
        described = [self.of(part, (*around, id(value))) for part in parts]
        return (
            sorted(map(repr, described))
            if isinstance(value, set | frozenset)
            else [kind.__qualname__, described]
        )


def _without_fresh_ids(plain: Any, shape: Shape) -> Any:
    """Leave out the ids and times that agent libraries make up for each message, which differ in every pass."""
    parts = (shape or {}).get("parts")
    if isinstance(plain, list) and parts:
        return [_without_fresh_ids(*pair) for pair in zip(plain, parts, strict=True)]
    if not (shape and isinstance(plain, dict)):
        return plain
    fresh = _FRESH_IN_MESSAGES if shape.get("module", "").startswith(_MODULES_OF_MESSAGES) else ()
    return {
        key: _without_fresh_ids(part, (parts or {}).get(key))
        for key, part in plain.items()
        if key not in fresh
    }


def _inside(value: Any) -> list[Any] | None:
    """What a value that has no JSON form is made of. None if it does not say."""
    match value:
        case dict():
            return [part for pair in value.items() for part in pair]
        case list() | tuple() | set() | frozenset():
            return list(value)
        case type() | ModuleType() | BuiltinFunctionType():
            return [value.__name__]
        case FunctionType():
            return [value.__qualname__, *captured_by(value)]
        case MethodType():
            return [value.__name__, value.__self__]
        case io.BytesIO() | io.StringIO():
            return [value.getvalue()]
        case io.IOBase() if isinstance(name := getattr(value, "name", None), str):
            return [name]
        case bytearray() | memoryview():
            return [bytes(value)]
    # An object says what it is made of to `copy` and `pickle`. Nothing is pickled here.
    with suppress(Exception):
        reduced = value.__reduce_ex__(2)
        return (
            [reduced]
            if isinstance(reduced, str)
            else [list(each) if isinstance(each, Iterator) else each for each in reduced[1:]]
        )
    return [vars(value)] if getattr(value, "__dict__", None) else None


def captured_by(function: Any) -> list[Any]:
    """What a function that was defined inside another holds from there: its closure and its defaults."""
    if "<locals>" not in function.__qualname__:
        return []
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            cells.append(cell.cell_contents)
    return [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def sets_a_nonlocal(function: Any) -> bool:
    outer = function.__code__.co_freevars
    return any(
        each.opname == "STORE_DEREF" and each.argval in outer for each in dis.get_instructions(function)
    )


def is_a_librarys(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or getattr(
        sys.modules.get(kind.__module__), "__file__", None
    )
    return (
        package in sys.stdlib_module_names
        or package == "rondel"
        or bool(re.search("(site|dist)-packages", file or ""))
    )
