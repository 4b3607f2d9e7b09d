"""Handing the interpreter's position from one history to the next.

A small position travels in the next history's start. Temporal refuses a payload of 2 MB, so a large one, such
as that of a wide fan-out, is compressed and parked in the store in pieces.
"""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from dataclasses import replace

from rondel_core.limits import MEGABYTE
from rondel_core.messages.codec import decode, encode, from_data
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import word
from rondel_core.messages.workflow import WorkflowInput
from rondel_workflows.interpreter.effects import Effects
from rondel_workflows.interpreter.interruptions import Failed, Halted
from rondel_workflows.interpreter.state import Frame

_PIECE_BYTES = MEGABYTE // 2
# The pieces are read into the next history, which may hold 50 MB in all.
_MOST_PIECES = 48


async def next_start(start: WorkflowInput, root: Frame, effects: Effects) -> WorkflowInput:
    start = replace(start, state=None, parked=None)
    if len(position := encode(root)) <= _PIECE_BYTES:
        start.state = json.loads(position)
    else:
        packed = base64.b64encode(zlib.compress(position, 1)).decode()
        pieces = [packed[at : at + _PIECE_BYTES] for at in range(0, len(packed), _PIECE_BYTES)]
        if len(pieces) > _MOST_PIECES:
            message = "The items that are open at once hold too many variables. Fork the run with a lower `concurrency`."
            raise Failed(Failure("LIMIT_EXCEEDED", word(message)))
        for number, piece in enumerate(pieces):
            await effects.save_piece(number, piece)
        start.parked = len(pieces), _digest(packed)
    return replace(start, recorded=effects.recorded, tasks=effects.tasks, batch_round=effects.batch_round)


async def position_of(start: WorkflowInput, effects: Effects) -> Frame:
    if start.parked is None:
        return from_data(Frame, start.state or {})
    count, digest = start.parked
    packed = "".join([await effects.load_piece(number) for number in range(count)])
    if _digest(packed) != digest:  # Temporal was set back to an earlier history than the store remembers.
        raise Halted("stale")
    return decode(Frame, zlib.decompress(base64.b64decode(packed)))


def _digest(packed: str) -> str:
    return hashlib.sha256(packed.encode()).hexdigest()
