"""Messages as Temporal payloads.

They bypass the data converter: its JSON sorts keys, which would reorder variables, and a team's own
converter then cannot change them. A payload codec still applies.
"""

from __future__ import annotations

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from rondel_core.messages import Message, decode, encode


def as_payload(encoded: bytes) -> RawValue:
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=encoded))


def pack(message: object) -> RawValue:
    return as_payload(encode(message))


def unpack(kind: type[Message], raw: RawValue) -> Message:
    return decode(kind, raw.payload.data)
