"""What a step's own code can ask of its worker, from the start of one pass to its end."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.gateway.child_runs import ChildRuns
from rondel_activities.gateway.metered_calls import MeteredCalls
from rondel_activities.gateway.recorded_functions import RecordedFunctions, storable
from rondel_activities.gateway.recorder import InterruptedPassError, Recorder
from rondel_activities.gateway.replays import Origin, Replays
from rondel_activities.gateway.routing import route_request
from rondel_activities.gateway.server import Gateway, Incoming, Responder
from rondel_activities.gateway.waits import Waits
from rondel_activities.protocols.transport import Endpoints
from rondel_core.errors import InputError, UnavailableError
from rondel_core.functions import CURRENT, CallEnding, MarkedCall, Parent, RecordedCall
from rondel_core.messages.refs import NewValues
from rondel_core.messages.tasks import FunctionTask
from rondel_core.strands import Strand, current_strand
from rondel_store.db.transaction import Transaction
from rondel_store.runs import bill_notes, events, exchanges

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Pass:
    recorder: Recorder
    calls: MeteredCalls
    functions: RecordedFunctions
    waits: Waits


def origin_here(*, is_awaited: bool) -> Origin:
    """Describe the task or thread of the user's code that is running now."""
    invocation, is_on_a_loop = CURRENT.get(), False
    assert invocation is not None
    with suppress(RuntimeError):
        is_on_a_loop = asyncio.get_running_loop() is not None
    strand = current_strand(invocation.strand or Strand(("main",)))
    return Origin(strand, invocation.recorded_calls, may_wait=is_awaited or not is_on_a_loop)


class StepMeter:
    """Serves the requests of one step's own code, and meters its model calls.

    Nothing is read from the store until the code asks for something. The code calls the methods that are not
    coroutines from its own threads.
    """

    def __init__(
        self,
        context: WorkerContext,
        gateway: Gateway,
        endpoints: Endpoints,
        task: FunctionTask,
        run: StoredRun,
    ) -> None:
        self._context, self._gateway, self._endpoints = context, gateway, endpoints
        self._task, self._run, self.settings = task, run, context.settings
        self._loop, self._engines_context = asyncio.get_running_loop(), copy_context()
        self._stopped: asyncio.Future[Fault | InterruptedPassError] = self._loop.create_future()
        self._opening: asyncio.Task[_Pass] | None = None
        self._pass: _Pass | None = None
        self._issuing: asyncio.Task[str] | None = None
        self._children = ChildRuns(task, run)
        self._flags: set[str] = set()
        self._summary: dict[str, Any] | None = None
        self._skipped_effect: str | None = None
        self.on_progress: Callable[[], Coroutine[Any, Any, object]] = lambda: asyncio.sleep(0)
        self.is_closed = self.has_returned = self.ran_out_of_time = False
        self.failure: BaseException | None = None
        """The exception with which the user's function ended, if it did."""

    def access(self) -> tuple[str, str]:
        async def issue(_: _Pass) -> str:
            self._issuing = self._issuing or asyncio.create_task(self._gateway.issue_key(self.handle))
            return await asyncio.shield(self._issuing)

        key = self._in_the_pass(issue).result()
        return self._gateway.url, key

    @property
    def gateway_url(self) -> str:
        return self._gateway.url

    def owns_key(self, key: str) -> bool:
        return bool(self._issuing and self._issuing.done() and self._issuing.result() == key)

    def begin_call(self, call: MarkedCall, *, is_awaited: bool) -> Future[RecordedCall]:
        origin = origin_here(is_awaited=is_awaited)
        return self._in_the_pass(lambda this: this.functions.begin(call, origin))

    def end_call(self, call: RecordedCall, ending: CallEnding) -> Future[None]:
        assert self._pass is not None
        new, recorder, functions = NewValues(), self._pass.recorder, self._pass.functions
        stored = storable(ending, functions.name_of(call), new)

        # The ending is recorded even if the pass is over, or the caller is cancelled: the side effect has happened.
        async def record() -> None:
            ends = self._stopping_on_faults(functions.end(call, stored, new, ending.error))
            await asyncio.shield(recorder.in_background(ends))

        return self.on_the_loop(record())

    def abandon_call(self, call: RecordedCall) -> None:
        assert self._pass is not None
        with suppress(RuntimeError):  # The worker's loop has been closed.
            self._loop.call_soon_threadsafe(self._pass.functions.abandon, call)

    def ask(self, question: dict[str, Any], timeout: float | None) -> Future[dict[str, Any]]:
        origin = origin_here(is_awaited=True)
        return self._in_the_pass(lambda this: this.waits.ask(question, timeout, origin))

    def sleep(self, seconds: float) -> Future[None]:
        origin = origin_here(is_awaited=True)
        return self._in_the_pass(lambda this: this.waits.sleep(seconds, origin))

    def as_parent(self, digest: str) -> Parent:
        if self.ran_out_of_time:
            raise InputError("This step has run out of time, so it can start no run.", code="STEP_ENDED")
        with self._context.store.read() as tx:
            return self._children.parent_for(tx, digest)

    def flag_bill(self, reason: str) -> None:
        # This is committed before the call that it is about, so that no crash can leave the bill looking whole.
        if reason not in self._flags:
            with self._context.store.write() as tx:
                if not self._context.run_row(tx, self._task, lock=True).deleted:
                    self._warn(tx, reason)
                bill_notes.note_unmetered(tx, self._task.run)
            self._flags.add(reason)

    def warn(self, message: str) -> None:
        with suppress(UnavailableError), self._context.store.write() as tx:
            if not self._context.run_row(tx, self._task, lock=True).deleted:
                self._warn(tx, message)

    def on_the_loop(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Run `work` on the worker's loop, and outside the context of the user's code."""
        return self._engines_context.copy().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    async def handle(self, incoming: Incoming, responder: Responder) -> None:
        """Answer an HTTP request of the step's code."""
        if self._stopped.done() and isinstance(fault := self._stopped.result(), Fault):
            return await responder.error(400, fault.message, fault.code)
        if self._is_over():
            return await responder.error(401, "This step has ended.", "AUTHENTICATION_FAILED")
        if incoming.path == "/parent":
            data = json.dumps(asdict(await asyncio.to_thread(self.as_parent, incoming.query))).encode()
            return await responder.whole(200, {"content-type": "application/json"}, data)
        return await route_request(
            incoming, responder, (await self._opened()).calls, self._endpoints, self.settings
        )

    async def result_after_calls_end(self, work: Awaitable[Result]) -> Result:
        """Await the step's code and then its open calls, and give the code's result.

        If a call had to stop the step, as when a budget runs out, that call's fault is raised instead.
        """
        job = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [job, self._stopped]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            self.is_closed = True
            if self._stopped.done():
                job.cancel()
            if self._pass:
                await self._pass.recorder.drain()
        finally:
            self.is_closed = True
            job.cancel()
            await asyncio.gather(job, return_exceptions=True)
        if self._stopped.done():
            raise self._stopped.result()
        if self._children and (
            fault := await self._context.writer.write(self._task.run, self._children.budget_fault)
        ):
            raise fault
        result, self.has_returned = job.result(), True
        return result

    async def close(self, reason: str) -> None:
        """Revoke the step's gateway key, and cut any call that is still open."""
        self.is_closed = True
        if self._issuing:
            self._gateway.revoke(await self._issuing)
        # A durable function's record is looked at even if this pass has made no call.
        if self._opening or (self.has_returned and self._run.submission.own_code):
            this = await self._opened()
            this.calls.cut(reason)
            await this.recorder.drain()
            self._summary = await this.calls.summary()
            skipped = next((each for each in this.recorder.replays.expected.values() if each.is_effect), None)
            self._skipped_effect = (
                await this.functions.shown(skipped) if skipped and self.has_returned else None
            )

    @property
    def made_calls(self) -> bool:
        return bool(self._children or (self._pass and self._pass.calls.count))

    def note_end(self, tx: Transaction, **of_program: Any) -> None:
        """Store how the pass ended. `of_program` is what there is to say of a command."""
        task = self._task
        if self._children:
            self._children.note_end(tx, ran_out_of_time=self.ran_out_of_time)
        if self._pass is None or self._summary is None:
            return
        if self.has_returned:
            self._pass.waits.withdraw_the_rest(tx)
        elif self.failure and not self._stopped.done():
            self._pass.functions.call_again_after(tx, self.failure)
        if self._skipped_effect:
            self._warn(
                tx,
                f"Before it was started again, the code called {self._skipped_effect}. This time it did not.",
            )
        ended = {
            "exit_code": None,
            "output": None,
            "runs": len(self._children),
            **self._summary,
            **of_program,
        }
        events.add(tx, task.run, "program_ended", self._run.step(task.node).label, task.path, **ended)

    def _warn(self, tx: Transaction, message: str) -> None:
        events.warn(tx, self._task.run, self._run.step(self._task.node).label, self._task.path, message)

    def _is_over(self) -> bool:
        return self.is_closed or self._stopped.done()

    def _in_the_pass(self, work: Callable[[_Pass], Coroutine[Any, Any, Result]]) -> Future[Result]:
        async def once_opened() -> Result:
            if self._is_over():
                raise _step_ended()
            return await self._stopping_on_faults(work(await self._opened()))

        return self.on_the_loop(once_opened())

    async def _stopping_on_faults(self, work: Awaitable[Result]) -> Result:
        """Await `work`. If it ends the pass, the step ends whatever the code does with the exception."""
        try:
            return await work
        except (Fault, InterruptedPassError) as reason:
            if not self.is_closed:
                self._stop(reason)
            raise _step_ended() from None

    async def _opened(self) -> _Pass:
        self._opening = self._opening or asyncio.create_task(self._open())
        return self._pass or await asyncio.shield(self._opening)

    async def _open(self) -> _Pass:
        context, task = self._context, self._task

        def load(tx: Transaction) -> tuple[Replays, bool]:
            mode = context.run_row(tx, task, lock=True).replay
            if not self._run.replays(task.node, mode):
                exchanges.set_state(tx, task.run, exchanges.in_order(tx, task.run, task.address), "dropped")
            return Replays(*exchanges.of_step(tx, task.run, task.address)), mode == "strict"

        replays, is_strict = await context.writer.write(task.run, load)
        recorder = Recorder(
            context=context,
            task=task,
            run=self._run,
            replays=replays,
            stop=self._stop,
            is_over=self._is_over,
            on_progress=self.on_progress,
        )
        functions = RecordedFunctions(recorder)
        calls = MeteredCalls(recorder, self._endpoints, functions.note_inner_call, is_strict=is_strict)
        self._pass = _Pass(recorder, calls, functions, Waits(recorder, functions, self._children))
        return self._pass

    def _stop(self, reason: Fault | InterruptedPassError) -> None:
        if not self._stopped.done():
            self._stopped.set_result(reason)


def _step_ended() -> InputError:
    return InputError("This step has ended, so it can make no more calls.", code="STEP_ENDED")
