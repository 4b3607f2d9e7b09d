"""The engine behind `start()` and `agent.run()`: made on first use, on a thread of its own, closed at exit."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rondel._client import warn_of
from rondel._portal import Portal, at_exit
from rondel._python.adapters import caller_loops
from rondel_client.display.progress import showing_progress
from rondel_client.display.terminal import say
from rondel_client.submit import user_code
from rondel_client.submit.new_run import NewRun
from rondel_client.submit.preparing import OpenedFlow, RunOptions
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.billing.budgets import BUDGET
from rondel_core.errors import RondelError, RunNotFoundError
from rondel_core.functions import CURRENT, NESTED_RUNS
from rondel_core.messages.submission import App, Submission
from rondel_core.registry import REGISTRY
from rondel_formats.settings_files import load_settings
from rondel_worker.runner import Runner

Result = TypeVar("Result")


class Runtime:
    def __init__(self) -> None:
        self.runner = Runner(load_settings())
        self.service = self.runner.service
        self.portal = Portal()
        self.surroundings = _settings_snapshot()
        self._busy: Counter[str] = Counter()
        self._callers = 0

    def stored(self, run_id: str | None) -> Submission | None:
        with suppress(RunNotFoundError):
            return self.service.queries.submission(run_id) if isinstance(run_id, str) else None
        return None

    def as_begun(self, compiled: CompiledFlow, run_id: str | None) -> CompiledFlow:
        return compiled.as_begun(stored) if (stored := self.stored(run_id)) else compiled

    def prepare(
        self, compiled: CompiledFlow, input: Any, run_id: str | None, tags: Mapping[str, str] | None
    ) -> NewRun:
        app = compiled.named_in(user_code.this_script() or App(str(Path.cwd())))
        opened = OpenedFlow(
            compiled.checked, compiled.variables, app if app.script or app.flow_name else None, compiled
        )
        new = self.service.submit.prepare(opened, input, RunOptions(id=run_id, tags=tags))
        user_code.intercept(compiled, new, named=run_id is not None)
        warn_of(new)
        if CURRENT.get():
            NESTED_RUNS.add(new.id)
        return new

    async def start_or_resume(self, new: NewRun) -> None:
        if not await self.runner.start(new):
            await self.runner.resume(new.id)

    async def work(
        self, compiled: CompiledFlow, run_id: str, *, shown: bool = False, until_asked: bool = False
    ) -> None:
        REGISTRY.use(run_id, compiled)
        self._busy[run_id] += 1
        try:
            async with showing_progress(self.service, run_id) if shown else nullcontext():
                await self.runner.work(run_id, until_asked=until_asked)
        finally:
            self._busy -= Counter([run_id])
            if run_id not in self._busy:
                REGISTRY.use(run_id, None)
                NESTED_RUNS.discard(run_id)
        # If the parent run's budget stopped this run, raise an error. Otherwise the calling code would take a
        # partial result for a complete one.
        if await asyncio.to_thread(self.service.queries.stopped_by_parents_budget, run_id):
            raise RondelError(
                f"The run {run_id} was stopped by the budget of the run that started it.", code=BUDGET
            )

    async def work_in_background(self, compiled: CompiledFlow, run_id: str) -> None:
        self.runner.work_in_background(run_id, partial(self.work, compiled))

    def block_on(self, run_id: str, work: Awaitable[Result]) -> Result:
        with self._saying_how_to_go_on(run_id):
            return self.portal.call(work)

    async def await_on(self, run_id: str, work: Awaitable[Result]) -> Result:
        caller_loops[run_id] = asyncio.get_running_loop()
        try:
            with self._saying_how_to_go_on(run_id):
                return await self.portal.call_async(work)
        finally:
            caller_loops.pop(run_id, None)

    @property
    def idle(self) -> bool:
        return not self._busy and not self._callers

    def close(self) -> None:
        self.portal.call(self.runner.close())
        self.portal.close()

    @contextmanager
    def _saying_how_to_go_on(self, run_id: str) -> Iterator[None]:
        self._callers += 1
        try:
            yield
        except (KeyboardInterrupt, asyncio.CancelledError) as interruption:
            with suppress(Exception):
                if not self.service.queries.has_ended(run_id):
                    command = f", or run: rondel resume {run_id}" if user_code.this_script() else "."
                    say(
                        f'Interrupted. Nothing recorded is lost. To go on, start it again with run_id="{run_id}"{command}'
                    )
            # Drop the traceback, whose frames inside Rondel would bury the message above.
            raise interruption.with_traceback(None) from None
        finally:
            self._callers -= 1


_runtimes: list[Runtime] = []
_lock = threading.Lock()


def runtime() -> Runtime:
    """Return the `Runtime` for the current settings, making a new one if the settings have changed.

    A notebook or a test may change the settings between runs.
    """
    with _lock:
        if not _runtimes or _runtimes[-1].surroundings != _settings_snapshot():
            for stale in [each for each in _runtimes if each.idle]:
                _runtimes.remove(stale)
                stale.close()
            _runtimes.append(Runtime())
        return _runtimes[-1]


def close_runtimes() -> None:
    while _runtimes:
        _runtimes.pop().close()


def _settings_snapshot() -> tuple[Mapping[str, str], object]:
    settings = load_settings()
    ours = ("RONDEL_", "TEMPORAL_", "OPENAI_", "AZURE_")
    return {
        name: value for name, value in settings.env.items() if name.startswith(ours) or name.endswith("KEY")
    }, settings.config


at_exit(close_runtimes)
