"""Recording the calls of marked functions inside a durable function, where a program has its side effects.

A call is recorded before it begins and again when it ends. So a replay knows of a call that a crash cut short,
and can stop before it makes a different one.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rondel_activities.failures import Fault
from rondel_activities.gateway.recorder import InterruptedPassError, Recorder
from rondel_activities.gateway.replays import Origin
from rondel_core.functions import CallEnding, MarkedCall, RecordedCall
from rondel_core.messages.python_values import flatten_exception, restore_exception
from rondel_core.messages.refs import NewValues
from rondel_core.redaction import redact
from rondel_core.rehearsal import REHEARSAL
from rondel_store.db.transaction import Transaction
from rondel_store.runs import exchanges, values
from rondel_store.runs.exchanges import EXCUSED, Exchange, Slot

_REPLAYED_ERROR = "Rondel replayed this exception. To call the function again, resume with --allow-differing."


@dataclass
class _Open:
    call: MarkedCall
    slot: Slot
    origin: Origin
    record: Exchange
    began: float = field(default_factory=time.monotonic)
    meanwhile: dict[Slot, bool] = field(default_factory=dict)
    """The calls made while this function ran. True marks a call that this function certainly made itself."""
    has_inner_effects: bool = False


@dataclass(frozen=True)
class _Raised:
    error: Exception
    record: Exchange
    has_inner_effects: bool


def storable(ending: CallEnding, name: str, new: NewValues) -> dict[str, Any]:
    """Put an ending into `new`, on the caller's thread, before the caller can change what was returned."""
    return {
        "value": new.add_typed(ending.value, f"The result of `{name}`"),
        "error": ending.error and flatten_exception(ending.error),
        "changes": ending.changes,
        "shared": ending.shared,
        "edits": ending.edits,
        "obstacle": ending.obstacle,
    }


class RecordedFunctions:
    """A replayed function does not run, so it makes none of its inner calls.

    The records of those calls are passed over, so that a later, identical call does not take them.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._replays, self._run_id = recorder, recorder.replays, recorder.task.run
        self._open: dict[str, _Open] = {}
        self._raised: list[_Raised] = []
        self._keys_of_failed: dict[tuple[str, str], str] = {}
        self._last_effect = 0
        """The position of the last side effect that this pass has made or replayed."""

    @property
    def are_running(self) -> bool:
        return bool(self._open)

    def name_of(self, call: RecordedCall) -> str:
        return self._open[call.id].call.name

    def note_inner_call(self, slot: Slot, origin: Origin | None) -> None:
        """Note a call with the functions that it is made inside. With no `origin`, that has to be guessed."""
        is_one_line = len({len(each.origin.within) for each in self._open.values()}) == len(self._open)
        for call_id, each in self._open.items():
            if origin is None or call_id in origin.within:
                each.meanwhile[slot] = origin is not None or is_one_line or self._replays.has_twins(slot)

    async def begin(self, call: MarkedCall, origin: Origin) -> RecordedCall:
        slot = await self._replays.take(call.digest, origin)
        self.note_inner_call(slot, origin)
        for outer in self._open.keys() & origin.within:
            self._open[outer].has_inner_effects = True
        begun = RecordedCall(
            str(slot), self._keys_of_failed.pop((call.digest, origin.strand.name), str(slot))
        )
        if (recorded := self._replays.recorded.get(slot)) is None:
            await self.require_no_effect_left_behind(origin, f"call {call.shown}")
        elif recorded.gave_up_after is not None and origin.may_wait:
            await self._replays.turn_of(recorded, origin)
            await self._replays.hold_back(recorded)
            await self.require_no_effect_left_behind(origin, f"call {call.shown}")
        elif ending := await self._replay(call, recorded, origin):
            self._note_ending(begun, recorded, origin, ending.error, has_inner_effects=False)
            return replace(begun, ending=ending)
        new = NewValues()
        record = replace(
            self._recorder.new_exchange(slot, origin),
            state="begun",
            reply_key=new.add({"shown": redact(call.shown)}),
        )
        self._open[begun.id] = _Open(call, slot, origin, record)
        await self._recorder.write_if_wanted(lambda tx: self._put(tx, record, new))
        return begun

    async def end(
        self, call: RecordedCall, stored: dict[str, Any], new: NewValues, error: Exception | None
    ) -> None:
        ended, recorder = self._open.pop(call.id), self._recorder
        crash = REHEARSAL.crash_after(ended.call.name)
        # An exception after the pass has ended is most likely Rondel's own refusal, which must not be replayed.
        if not ((error and recorder.is_over()) or (crash and not crash.is_recorded)):
            meanwhile = [[*slot, is_own] for slot, is_own in ended.meanwhile.items()]
            record = replace(
                recorder.new_exchange(ended.slot, ended.origin),
                state="raised" if error else "done",
                reply_key=new.add(stored | {"shown": redact(ended.call.shown), "meanwhile": meanwhile}),
            )

            def change(tx: Transaction) -> None:
                self._put(tx, record, new)
                if stored["obstacle"]:
                    recorder.warn(
                        tx, f"After a crash this run would stop at `{ended.call.name}`. {stored['obstacle']}"
                    )

            await recorder.write(change)
            self._note_ending(call, record, ended.origin, error, has_inner_effects=ended.has_inner_effects)
            recorder.note_progress()
            if not recorder.is_over():
                await self._replays.hand_over(record, ended.origin)
        if crash:
            raise InterruptedPassError

    def abandon(self, call: RecordedCall) -> None:
        cut, recorder = self._open.pop(call.id), self._recorder
        if not recorder.is_over():
            record = replace(cut.record, gave_up_after=time.monotonic() - cut.began)
            recorder.in_background(recorder.write(lambda tx: exchanges.set_gave_up(tx, self._run_id, record)))

    async def require_no_effect_left_behind(self, origin: Origin, doing: str) -> list[Exchange]:
        """Stop if the code has gone past a recorded side effect. Otherwise give the waits that it has gone past."""
        behind = await self._replays.left_behind(origin)
        if effect := next((each for each in behind if each.is_effect), None):
            raise _differs(
                f"The code was about to {doing}, but the record has {await self.shown(effect)} there, "
                "so it no longer does what it did before. Nothing was done. Restore what has changed, such as its "
                "code, its prompts or what it reads. To let it go on all the same, resume with --allow-differing."
            )
        return behind

    async def shown(self, record: Exchange) -> str:
        return str(
            (await self._recorder.restore(record.reply_key)).get("shown", "the call of another function")
        )

    def call_again_after(self, tx: Transaction, failure: BaseException) -> None:
        """Mark the exceptions that a resume should not replay, now that `failure` has ended the code.

        These are the exceptions that led to the failure, and those after which no side effect was made.
        """
        causes = {id(each) for each in _causes(failure)}
        for raised in self._raised:
            if id(raised.error) in causes or raised.record.position > self._last_effect:
                # A call with side effects inside it stays expected, so that a different call is not made instead.
                exchanges.set_state(
                    tx, self._run_id, [raised.record], "begun" if raised.has_inner_effects else "again"
                )

    async def _replay(self, call: MarkedCall, recorded: Exchange, origin: Origin) -> CallEnding | None:
        """Give the recorded ending, in its turn. None if the function has to be called again."""
        ending = None
        if recorded.state in ("done", "raised"):
            reply = await self._recorder.restore(recorded.reply_key)
            if reply.get("obstacle") and recorded.used_in != EXCUSED:
                raise _differs(
                    f"The call {call.shown} cannot be replayed safely. {reply['obstacle']} "
                    "To take its recorded result all the same, resume with --allow-differing."
                )
            if error := reply.get("error") and restore_exception(reply["error"]):
                error.add_note(_REPLAYED_ERROR)
            if error or recorded.state == "done":
                for digest, occurrence, is_own in reply["meanwhile"]:
                    self._replays.pass_over(Slot(digest, occurrence), as_taken=is_own)
                self._recorder.note_replay(recorded)
                ending = CallEnding(await self._recorder.restore(reply["value"]), error, reply.get("changes"))
                ending.shared, ending.edits = reply.get("shared", []), reply.get("edits")
        await (self._replays.hand_over if ending else self._replays.turn_of)(recorded, origin)
        self._replays.played(recorded.slot)
        return ending

    def _note_ending(
        self,
        call: RecordedCall,
        record: Exchange,
        origin: Origin,
        error: Exception | None,
        *,
        has_inner_effects: bool,
    ) -> None:
        if error:
            self._raised.append(_Raised(error, record, has_inner_effects))
            self._keys_of_failed[record.slot.digest, origin.strand.name] = call.key
        else:
            self._last_effect = max(self._last_effect, record.position)

    def _put(self, tx: Transaction, record: Exchange, new: NewValues) -> None:
        exchanges.put(tx, self._run_id, record)
        values.save(tx, self._run_id, new)


def _differs(message: str) -> Fault:
    return Fault(message, "REPLAY_DIFFERS", "never", of_run=True)


def _causes(error: BaseException, depth: int = 0) -> Iterator[BaseException]:
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for cause in filter(None, (error.__cause__ or error.__context__, *members) if depth < 50 else ()):
        yield from _causes(cause, depth + 1)
