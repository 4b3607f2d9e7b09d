"""Noting what the call of a marked function did to its arguments, so that its replay can do the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from rondel._python.call_arguments import Identities, is_a_librarys
from rondel_core.messages.python_values import flatten, restore, variety_of

_DEEPEST = 30
Path = tuple[str | int, ...]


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

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, Snapshot]]:
        yield path, self
        for key, part in (self.parts or {}).items():
            yield from part.walk((*path, key))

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
    is_the_users = not (is_a_librarys(type(value)) or isinstance(value, type))
    return dict(vars(value)) if is_the_users and hasattr(value, "__dict__") else None


def shared_parts(before: Snapshot, result: Any) -> list[dict[str, Any]]:
    """Find the objects of which a replay would make a copy, although the caller holds the original.

    These are an argument's items that the call returned or moved, and new objects that it put in two places.
    Raises `ValueError` for a container that a replay would give as a plain one, with other behaviour.
    """
    was = {id(each.value): (path, each) for path, each in before.walk()}
    held = {
        (id(each.value), id(part.value)) for _, each in was.values() for part in (each.parts or {}).values()
    }
    first_seen: dict[int, Path] = {}

    def visit(value: Any, holder: Any, path: Path) -> Iterator[dict[str, Any]]:
        parts = _parts_of(value) if len(path) < _DEEPEST and not isinstance(value, Enum) else None
        if not isinstance(value, tuple) and (parts is not None or isinstance(value, set | dict)):
            if id(value) in was and (id(holder), id(value)) not in held:
                yield {"at": path, "was": was[id(value)][0], "changes": was[id(value)][1].changes()}
            elif id(value) in first_seen and id(value) not in was:
                yield {"at": path, "also_at": first_seen[id(value)]}
            elif id(value) not in was and _loses_its_class(value):
                raise ValueError(f"its result, by putting a {type(value).__name__} there")
            if first_seen.setdefault(id(value), path) != path:
                return
        for key, part in (parts or {}).items():
            yield from visit(part, value, (*path, key))

    return list(visit((before.value, result), None, ()))


def _loses_its_class(value: Any) -> bool:
    kind = type(value)
    if (
        not isinstance(value, dict | list | set)
        or kind in (dict, list, set)
        or (isinstance(value, dict) and variety_of(value))
    ):
        return False
    return kind.__module__ == "collections" or not is_a_librarys(kind)


def replay_changes(given: tuple[Any, ...], changes: Any, result: Any, shared: list[dict[str, Any]]) -> Any:
    """Do to the arguments what the call did, and give its result with the caller's own objects in it."""
    originals = [_part_at(given, each["was"]) if "was" in each else None for each in shared]
    changed: set[int] = set()
    _make_changes(given, changes, changed)
    both = (given, result)
    for each, original in zip(shared, originals, strict=True):
        _make_changes(original, each.get("changes"), changed)
        both = _with_part(both, each["at"], original if "was" in each else _part_at(both, each["also_at"]))
    return both[1]


def _part_at(value: Any, path: Path) -> Any:
    for key in path:
        holder: Any = value if isinstance(value, list | tuple | dict) else vars(value)
        value = holder[key]
    return value


def _with_part(value: Any, path: Path, part: Any) -> Any:
    """Put `part` at `path` inside `value`. Only a tuple has to be made anew."""
    if not path:
        return part
    key, *rest = path
    if (inner := _with_part(old := _part_at(value, (key,)), tuple(rest), part)) is old:
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (inner if n == key else each for n, each in enumerate(value)))
    holder: Any = value if isinstance(value, list | dict) else vars(value)
    holder[key] = inner
    return value


def _make_changes(value: Any, changes: Any, changed: set[int]) -> None:
    """Change a value in place, as `Snapshot.changes` says that a call did, unless it is among those `changed`."""
    if changes is None or id(value) in changed:
        return
    changed.add(id(value))
    if "members" in changes:
        value.clear()
        value.update(restore(*changes["members"]))
        return
    before, after = _parts_of(value) or {}, {}
    for entry in changes["entries"]:
        after[entry["key"]] = part = restore(*entry["new"]) if "new" in entry else before[entry["old"]]
        _make_changes(part, entry.get("changes"), changed)
    if isinstance(value, list):
        value[:] = after.values()
    elif not isinstance(value, tuple):
        fields = value if isinstance(value, dict) else vars(value)
        fields.clear()
        for key, part in after.items():
            fields[key] = part
