"""Messages as JSON. A field at its default is left out, and an unknown one is passed over."""

from __future__ import annotations

import threading
from typing import Any, TypeVar

from pydantic import TypeAdapter

Message = TypeVar("Message")


def encode(message: object) -> bytes:
    return _adapter(type(message)).dump_json(message, exclude_defaults=True, by_alias=True)


def decode(kind: type[Message], data: bytes | str) -> Message:
    message: Message = _adapter(kind).validate_json(data)
    return message


def to_data(message: object) -> Any:
    return _adapter(type(message)).dump_python(message, mode="json", exclude_defaults=True, by_alias=True)


def from_data(kind: type[Message], data: Any) -> Message:
    message: Message = _adapter(kind).validate_python(data)
    return message


_adapters: dict[type, TypeAdapter[Any]] = {}


_building = threading.Lock()


def _adapter(kind: type) -> TypeAdapter[Any]:
    if kind not in _adapters:
        with _building:
            # Without the lock, a worker that starts with a backlog would build the same adapter on every
            # thread.
            _adapters[kind] = _adapters.get(kind) or TypeAdapter(kind)
    return _adapters[kind]
