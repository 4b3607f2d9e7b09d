"""Which step, if any, the code that is running now belongs to."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rondel_activities.gateway.meter import StepMeter
from rondel_core.functions import CURRENT, Invocation
from rondel_core.strands import Strand

_running: set[StepMeter] = set()


@contextmanager
def watching(invocation: Invocation) -> Iterator[None]:
    """Have the hooks act on the user's function that is called inside this block."""
    meter = invocation.meter
    assert isinstance(meter, StepMeter)
    invocation.strand = Strand(("main",))
    _running.add(meter)
    try:
        yield
    except BaseException as error:
        meter.failure = error
        raise
    finally:
        _running.discard(meter)


def meter_here() -> StepMeter | None:
    """The meter of the step whose function, or a task or pool thread that it started, is running now."""
    invocation = CURRENT.get()
    return (
        invocation.meter
        if invocation and invocation.strand and isinstance(invocation.meter, StepMeter)
        else None
    )


def meters_of_a_stray() -> list[StepMeter]:
    """The steps that a thread with no context may be working for. The main thread works for none."""
    if threading.current_thread() is threading.main_thread():
        return []
    return [meter for meter in list(_running) if not meter.is_closed]


def _forget_steps() -> None:
    """In a forked process, which has none of the worker's threads: no step can be served there."""
    _running.clear()
    CURRENT.set(None)


os.register_at_fork(after_in_child=_forget_steps)
