"""Messages as Temporal payloads.

They bypass the data converter: its JSON sorts keys, which would reorder variables, and a team's own
converter then cannot change them. A payload codec still applies.
"""

from __future__ import annotations

import json

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

_SUMMARY_BYTES = 360  # Of 400, with the payload's own fields.


def as_payload(encoded: bytes) -> RawValue:
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=encoded))


def as_summary(text: str) -> str:
    """For Temporal's UI, which takes one line. The server's limit counts the bytes of its JSON."""
    line = " ".join(text.split())[:200]
    while len(json.dumps(line)) > _SUMMARY_BYTES:
        line = line[:-4]
    return line
