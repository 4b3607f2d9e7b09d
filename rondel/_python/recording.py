"""Recording the calls of a `@function` inside a durable function, so that a crash does not repeat them.

Outside a durable function, such a call is a plain call.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rondel_core.functions import CURRENT, RecordedCall, idempotency_key_for
from rondel_core.messages.python_values import flatten
from rondel_core.messages.refs import NewValues


def recorded_when_durable(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        with _recording(name, args, kwargs) as call:
            if not call.is_recorded:
                call.value = function(*args, **kwargs)
        return call.value

    @functools.wraps(function)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with _recording(name, args, kwargs) as call:
            if not call.is_recorded:
                call.value = await function(*args, **kwargs)
        return call.value

    if not inspect.isfunction(function):
        return function
    return awaited if inspect.iscoroutinefunction(function) else plain


@contextmanager
def _recording(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[RecordedCall]:
    invocation = CURRENT.get(None)
    if invocation is None or not invocation.recording_depth:
        yield RecordedCall("")
        return
    given = [[_identity(each) for each in args], {key: _identity(kwargs[key]) for key in sorted(kwargs)}]
    call = invocation.meter.begin_call(NewValues().add([name, *given]), invocation.recording_depth)
    if call.is_recorded:
        yield call
        return
    key = idempotency_key_for(invocation.run_id, invocation.key, call.id)
    outer = CURRENT.set(
        replace(invocation, key=key, recorded_call=call.id, recording_depth=invocation.recording_depth + 1)
    )
    try:
        yield call
    except BaseException:
        invocation.meter.end_call(call, name, None)
        raise
    finally:
        CURRENT.reset(outer)
    invocation.meter.end_call(call, name, (call.value,))


def _identity(argument: Any) -> Any:
    """Return the data that stands for an argument when a call is matched with a recorded call.

    An argument that cannot be stored, such as a client, is represented by the name of its class. Calls that
    differ only in such an argument are told apart by their order.
    """
    if isinstance(argument, set | frozenset):
        return sorted(map(repr, argument))
    try:
        return flatten(argument)[0]
    except ValueError:
        return type(argument).__qualname__
