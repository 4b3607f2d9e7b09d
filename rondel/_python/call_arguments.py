"""Telling the calls of a marked function apart by their arguments, and noting what a call changed in them."""

from __future__ import annotations

import dis
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from rondel_core.messages.python_values import flatten, restore

_DEEPEST = 30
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
                return flatten(value)[0]
        if _is_a_librarys(kind) and (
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


def _is_a_librarys(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or getattr(
        sys.modules.get(kind.__module__), "__file__", None
    )
    return (
        package in sys.stdlib_module_names
        or package == "rondel"
        or bool(re.search("(site|dist)-packages", file or ""))
    )


@dataclass
class Snapshot:
    """A value as it was before a call, so that a replay can change it as the call did."""

    value: Any
    parts: dict[Any, Snapshot] | None
    identity: Any = None

    @classmethod
    def of(cls, value: Any, around: tuple[int, ...] = ()) -> Snapshot:
        if id(value) in around:
            return _CYCLE
        if (parts := _parts_of(value) if len(around) < _DEEPEST else None) is None:
            return cls(value, None, value if isinstance(value, str | int) else Identities().of(value))
        return cls(value, {key: cls.of(part, (*around, id(value))) for key, part in parts.items()})

    def changes(self) -> Any:
        """How the value has changed since, or None if it has not. Raises `ValueError` if that cannot be stored."""
        if self.parts is None:
            if isinstance(self.value, str | int) or Identities().of(self.value) == self.identity:
                return None
            if isinstance(self.value, set):
                return {"members": flatten(self.value)}
            raise ValueError(f"a {type(self.value).__name__}")
        if (now := _parts_of(self.value)) is None:
            raise ValueError("the keys of a dict")
        places = {id(each.value): key for key, each in self.parts.items()}
        entries: list[dict[str, Any]] = []
        for key, part in now.items():
            was = self.parts.get(key)
            stayed = was and (was.value is part or was is _CYCLE)
            if (old := key if stayed else places.get(id(part))) is None:
                entries.append({"key": key, "new": _storable(part)})
            else:
                entries.append({"key": key, "old": old, "changes": self.parts[old].changes()})
        is_same = entries == [{"key": key, "old": key, "changes": None} for key in self.parts]
        return None if is_same else {"entries": entries}


_CYCLE = Snapshot("itself", None)
"""Stands for a part that leads back to a value around it."""


def _storable(value: Any) -> Any:
    try:
        return flatten(value)
    except ValueError:
        raise ValueError(f"what it was given, by adding a {type(value).__name__}") from None


def _parts_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value) if all(type(key) in (str, int) for key in value) else None
    is_the_users = not (_is_a_librarys(type(value)) or isinstance(value, type))
    return dict(vars(value)) if is_the_users and hasattr(value, "__dict__") else None


def make_changes(value: Any, changes: Any) -> None:
    """Change a value in place, as `Snapshot.changes` says that a call did."""
    if changes is None:
        return
    if "members" in changes:
        value.clear()
        value.update(restore(*changes["members"]))
        return
    before, after = _parts_of(value) or {}, {}
    for entry in changes["entries"]:
        after[entry["key"]] = part = restore(*entry["new"]) if "new" in entry else before[entry["old"]]
        make_changes(part, entry.get("changes"))
    if isinstance(value, list):
        value[:] = after.values()
    elif not isinstance(value, tuple):
        fields = value if isinstance(value, dict) else vars(value)
        fields.clear()
        for key, part in after.items():
            fields[key] = part
