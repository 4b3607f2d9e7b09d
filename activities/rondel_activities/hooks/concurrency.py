"""Hooks on the ways in which a function starts other work: tasks, threads and processes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextvars import Context, copy_context
from functools import partial
from pathlib import PurePath
from typing import Any

from rondel_activities.gateway.meter import StepMeter
from rondel_activities.hooks.watching import meter_here
from rondel_core.config.secrets import holds_a_models_key
from rondel_core.functions import CURRENT, STARTED_BY
from rondel_core.strands import current_strand, name_task, naming_thread

_CALL_NO_MODEL = {"git", "uname", "lsb_release", "file", "ldconfig", "sysctl"}
"""Programs that Rondel, Python or the providers' SDKs run to learn about the machine."""
_STARTS_A_PROCESS = frozenset({"subprocess.Popen", "os.posix_spawn", "os.system", "os.fork", "os.forkpty"})
_OWN_PROCESS = (
    "A function started a process with `multiprocessing` or `fork`, and any call made there is not on the bill. "
    "Call models from threads or tasks."
)


def create_task(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    task = original(*args, **kwargs)
    if (invocation := CURRENT.get()) and (root := invocation.strand) and not task.done():
        name_task(task, root, current_strand(root).branch(_name_of(task.get_coro())))
    return task


def submit_to_pool(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Give a pool's job the context of the step that submits it, as `asyncio.to_thread` does."""
    invocation = CURRENT.get()
    if not (invocation and (root := invocation.strand) and args):
        return original(*args, **kwargs)
    job: Callable[[], Any] = partial(*args, **kwargs)
    strand = current_strand(root).branch(_name_of(job))

    def run() -> Any:
        with naming_thread(root, strand):
            return job()

    # The pool may start a thread for the job. That thread will serve others too, so it is not the step's.
    return Context().run(original, copy_context().run, run)


def start_thread(original: Any, thread: Any, args: Any, kwargs: Any) -> Any:
    if (invocation := CURRENT.get()) and invocation.strand:
        STARTED_BY[thread] = invocation
    return original(*args, **kwargs)


def _name_of(work: Any) -> str:
    while isinstance(work, partial):
        # `asyncio.to_thread` wraps the function in `Context.run`, which would give all such jobs one name.
        is_wrapped = isinstance(getattr(work.func, "__self__", None), Context) and work.args
        work = work.args[0] if is_wrapped else work.func
    return str(getattr(work, "__name__", type(work).__name__))


def audit(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. It sees a process start even if the function that starts it was imported before the hooks."""
    if event in _STARTS_A_PROCESS and (meter := meter_here()) and not meter.is_closed:
        if event == "os.system":
            _flag_program(meter, arguments[0], None)
        elif event in ("os.fork", "os.forkpty"):
            meter.flag_bill(_OWN_PROCESS)
        else:
            _flag_program(meter, arguments[1], arguments[-1])


def _flag_program(meter: StepMeter, command: Any, env: Mapping[Any, Any] | None) -> None:
    first = command if isinstance(command, str | bytes | os.PathLike) else next(iter(command), "")
    program = PurePath(next(iter(os.fsdecode(first).split()), "")).name
    variables = (
        (os.fsdecode(name), os.fsdecode(value))
        for name, value in (os.environ if env is None else env).items()
    )
    keys = (
        name
        for name, value in variables
        if holds_a_models_key(name, value, meter.settings) and not meter.owns_key(value)
    )
    if program not in _CALL_NO_MODEL and (key := next(keys, None)):
        meter.flag_bill(
            f"A function ran `{program}` with {key} in its environment, and any call that it made is not on the "
            "bill. Give it an `env` without that key, or run it in a `shell` step with `metered: true`."
        )


def start_process(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if meter := meter_here():
        meter.flag_bill(_OWN_PROCESS)
    return original(*args, **kwargs)
