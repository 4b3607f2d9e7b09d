"""Recording the calls of a `@function` inside a durable function, so that a crash does not repeat them.

Outside a durable function, such a call is a plain call.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import reprlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rondel._python.call_arguments import Identities, captured_by, sets_a_nonlocal
from rondel._python.call_changes import Snapshot, replay_changes, shared_parts
from rondel_core.errors import StepError
from rondel_core.functions import (
    CURRENT,
    CallEnding,
    Invocation,
    MarkedCall,
    RecordedCall,
    idempotency_key_for,
    step_that_started_this_thread,
)
from rondel_core.messages.refs import NewValues
from rondel_core.strands import Strand
from rondel_core.text import excerpt


def recorded_when_durable(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    if not inspect.isfunction(function):
        return function
    # Closures of one function share its name, so what they hold has to tell their calls apart. One that a durable
    # function defines is made anew in each pass, and what it holds counts as its arguments do. Any other may hold
    # state that outlives a pass, so only what it held at first counts.
    is_made_in_a_pass = bool((around := CURRENT.get()) and around.is_durable)
    held_at_first = [] if is_made_in_a_pass else [Identities().of(each) for each in captured_by(function)]

    def recording(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Recording | None:
        if (invocation := CURRENT.get()) and invocation.is_durable:
            held = captured_by(function) if is_made_in_a_pass else []
            # So that `mail("a")` and `mail(to="a")` are one call.
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
            return _Recording(invocation, function, name, (bound.args, bound.kwargs, held), held_at_first)
        if (starter := step_that_started_this_thread()) and starter.is_durable:
            starter.meter.warn(
                f"`{name}` was called in a thread with no context, so the call is not recorded, and a crash would "
                "repeat it. Use a ThreadPoolExecutor or asyncio.to_thread."
            )
        return None

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        if (call := recording(args, kwargs)) is None:
            return function(*args, **kwargs)
        if (begun := call.begin(is_awaited=False).result()).ending:
            return call.replay(begun.ending)
        with call.making(begun) as ending:
            ending.value = function(*args, **kwargs)
        call.end(begun, ending).result()
        return _value_of(ending)

    @functools.wraps(function)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if (call := recording(args, kwargs)) is None:
            return await function(*args, **kwargs)
        if (begun := await asyncio.wrap_future(call.begin(is_awaited=True))).ending:
            return call.replay(begun.ending)
        with call.making(begun) as ending:
            ending.value = await function(*args, **kwargs)
        await asyncio.shield(asyncio.wrap_future(call.end(begun, ending)))
        return _value_of(ending)

    return awaited if inspect.iscoroutinefunction(function) else plain


class _Recording:
    def __init__(
        self,
        invocation: Invocation,
        function: Callable[..., Any],
        name: str,
        given: tuple[tuple[Any, ...], dict[str, Any], list[Any]],
        held_at_first: list[Any],
    ) -> None:
        args, kwargs, held = given
        self._invocation, self._identities = invocation, Identities()
        self._given = (*args, *(kwargs[key] for key in sorted(kwargs)), *held)
        self._sets_a_nonlocal = bool(held) and sets_a_nonlocal(function)
        identity = self._identities.of
        parts = [
            name,
            [identity(each) for each in args],
            {key: identity(kwargs[key]) for key in sorted(kwargs)},
        ]
        shown = [*map(reprlib.repr, args), *(f"{key}={reprlib.repr(part)}" for key, part in kwargs.items())]
        digest = NewValues().add([*parts, *held_at_first, *map(identity, held)])
        self._call = MarkedCall(digest, name, f"`{name}({excerpt(', '.join(shown), 120)})`")

    def begin(self, *, is_awaited: bool) -> Future[RecordedCall]:
        return self._invocation.meter.begin_call(self._call, is_awaited=is_awaited)

    def replay(self, ending: CallEnding) -> Any:
        if ending.edits and self._invocation.files:
            self._invocation.files.redo(*ending.edits)
        ending.value = replay_changes(self._given, ending.changes, ending.value, ending.shared)
        return _value_of(ending)

    @contextmanager
    def making(self, begun: RecordedCall) -> Iterator[CallEnding]:
        """Give the function's body a context of its own, and yield the ending for it to fill in."""
        around, ending, before = self._invocation, CallEnding(), Snapshot.of(self._given)
        inner = replace(
            around,
            key=idempotency_key_for(around.run_id, around.key, begun.key),
            recorded_calls=(*around.recorded_calls, begun.id),
            strand=Strand((begun.id,)),
        )
        tree = around.files and around.files.tree_now()
        outer = CURRENT.set(inner)
        try:
            yield ending
        except Exception as error:
            ending.error = error
        except BaseException:
            around.meter.abandon_call(begun)
            raise
        finally:
            CURRENT.reset(outer)
        if tree and around.files and (after := around.files.tree_now()) != tree:
            ending.edits = tree, after
        try:
            ending.changes, ending.shared = before.changes(), shared_parts(before, ending.value)
        except ValueError as what:
            ending.obstacle = (
                f"It changes {what}, which a replay cannot do. Have it return what it has made instead."
            )
        if self._sets_a_nonlocal:
            ending.obstacle = (
                "It sets a `nonlocal` variable, which a replay cannot do. Have it return the value instead."
            )
        if kind := self._identities.unreadable:
            ending.obstacle = (
                f"It is given a {kind}, which cannot be told from another. Pass it plain data instead."
            )

    def end(self, begun: RecordedCall, ending: CallEnding) -> Future[None]:
        meter = self._invocation.meter
        try:
            return meter.end_call(begun, ending)
        except StepError as unstorable:
            # The side effect has happened, so the call must be on record, though its result cannot be.
            ending.value, ending.error = None, unstorable
            ending.obstacle = f"It has been made, but its result was not kept: {unstorable.message}"
            return meter.end_call(begun, CallEnding(obstacle=ending.obstacle))


def _value_of(ending: CallEnding) -> Any:
    if ending.error:
        raise ending.error
    return ending.value
