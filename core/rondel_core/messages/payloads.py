"""Messages as Temporal payloads.

Messages bypass Temporal's data converter, for two reasons: its JSON sorts keys, which would reorder
variables, and a team's custom converter could change the messages. A payload codec still applies.
"""

from __future__ import annotations

import json

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

# Temporal allows a summary 400 bytes, which include the payload's own fields.
_SUMMARY_BYTES = 360


def as_payload(encoded: bytes) -> RawValue:
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=encoded))


def as_summary(text: str) -> str:
    """The text as one short line for Temporal's UI, cut so that its JSON is within the server's limit."""
    line = " ".join(text.split())[:200]
    while len(json.dumps(line)) > _SUMMARY_BYTES:
        line = line[:-4]
    return line
