"""Recording the calls of marked functions inside a durable function. A call that has returned is not made
again.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rondel_activities.gateway.metered_calls import MeteredCalls
from rondel_core.functions import RecordedCall
from rondel_core.messages.refs import NewValues, Ref
from rondel_store.db.transaction import Transaction
from rondel_store.runs import exchanges, values
from rondel_store.runs.exchanges import Slot


@dataclass
class _Open:
    slot: Slot
    depth: int
    meanwhile: dict[Slot, bool] = field(default_factory=dict)
    """The calls made while this function ran. True marks a call that this function certainly made itself."""


class RecordedFunctions:
    """Records and replays the calls of marked functions.

    A replayed function does not run, so it makes none of its inner calls. The records of those calls are
    passed over, so that a later, identical call does not take them.
    """

    def __init__(self, calls: MeteredCalls, run_id: str, restore: Callable[[Ref], Awaitable[Any]]) -> None:
        self._calls, self._replays, self._run_id, self._restore = calls, calls.replays, run_id, restore
        self._open: dict[str, _Open] = {}
        calls.on_request = self._note

    def _note(self, slot: Slot) -> None:
        is_one_line = len({each.depth for each in self._open.values()}) == len(self._open)
        for each in self._open.values():
            each.meanwhile[slot] = is_one_line

    async def begin(self, digest: str, depth: int) -> RecordedCall:
        self._note(slot := self._replays.take(digest))
        if (recorded := self._replays.recorded.get(slot)) is None:
            self._open[str(slot)] = _Open(slot, depth)
            return RecordedCall(str(slot))
        reply = await self._restore(recorded.reply_key)
        for name, occurrence, is_own in reply["meanwhile"]:
            self._replays.pass_over([Slot(name, occurrence)], as_taken=is_own)
        self._calls.note_replay(recorded)
        return RecordedCall(str(slot), is_recorded=True, value=await self._restore(reply["value"]))

    async def end(self, call: RecordedCall, returned: tuple[Ref, NewValues] | None) -> None:
        """Record the value that a function returned. If the function raised, `returned` is None and nothing
        is recorded.
        """
        ended = self._open.pop(call.id)
        if returned is None:
            self._replays.give_back(ended.slot)
            return
        value, new = returned
        meanwhile = [
            [*slot, is_own or self._replays.has_twins(slot)] for slot, is_own in ended.meanwhile.items()
        ]
        reply_key = new.add({"value": value, "meanwhile": meanwhile})
        exchange = replace(self._calls.new_exchange(ended.slot), reply_key=reply_key)

        def change(tx: Transaction) -> None:
            if exchanges.add(tx, self._run_id, exchange):
                values.save(tx, self._run_id, new)

        await self._calls.write(change)
