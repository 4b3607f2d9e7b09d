"""What a step's own code can ask of its worker: an endpoint, a record of a function's call, a place for a child run."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar

from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.gateway import relay
from rondel_activities.gateway.metered_calls import MeteredCalls
from rondel_activities.gateway.recorded_functions import RecordedFunctions
from rondel_activities.gateway.replays import Replays
from rondel_activities.gateway.requests import BILLED, FREE, ProgramRequest
from rondel_activities.gateway.server import Gateway, Incoming, Responder
from rondel_activities.paid_calls.budget_scopes import BudgetScope, scopes_of
from rondel_activities.protocols.transport import PROVIDER_HEADER, STORE_HEADER, Endpoints
from rondel_core.billing.budgets import BUDGET
from rondel_core.config.providers import route_for_program
from rondel_core.config.settings import ProtocolName
from rondel_core.errors import InputError, StepError
from rondel_core.flow.parts import Budget
from rondel_core.functions import Parent, RecordedCall
from rondel_core.logs import log
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import NewValues, word
from rondel_core.messages.tasks import FunctionTask
from rondel_core.text import counted
from rondel_store.billing import spending
from rondel_store.db.transaction import Transaction
from rondel_store.runs import bill_notes, events, exchanges, family, runs
from rondel_store.runs.values import Values

Result = TypeVar("Result")


class StepMeter:
    """Serves the requests of one step's own code, and meters its model calls.

    No gateway key is issued until the code asks for something. The code calls the synchronous methods from
    its own threads.
    """

    def __init__(
        self,
        context: WorkerContext,
        gateway: Gateway,
        endpoints: Endpoints,
        task: FunctionTask,
        run: StoredRun,
    ) -> None:
        self._context, self._gateway, self._endpoints, self._task, self._run = (
            context,
            gateway,
            endpoints,
            task,
            run,
        )
        self._loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[Fault] = self._loop.create_future()
        self._opening: asyncio.Task[tuple[str, MeteredCalls, RecordedFunctions]] | None = None
        self._calls: MeteredCalls | None = None
        self._children: Counter[str] = Counter()
        self._is_closed = False
        self._summary: dict[str, Any] | None = None
        self.exit_code: int | None = None
        self.output: str | None = None
        self.has_unmetered_key = False
        self.ran_out_of_time = False

    def access(self) -> tuple[str, str]:
        key, _, _ = self._on_the_loop(self._opened())
        return self._gateway.url, key

    def begin_call(self, digest: str, depth: int) -> RecordedCall:
        return self._on_the_loop(self._on_the_loop(self._opened())[2].begin(digest, depth))

    def end_call(self, call: RecordedCall, name: str, returned: tuple[Any] | None) -> None:
        new = NewValues()
        stored = returned and (new.add_typed(returned[0], f"The result of `{name}`"), new)
        self._on_the_loop(self._on_the_loop(self._opened())[2].end(call, stored))

    def as_parent(self, digest: str) -> Parent:
        """Describe this step as the parent of a child run that its code starts.

        The description is the same after a crash. So a child with no id of its own gets the same id again,
        and continues instead of starting anew.
        """
        task = self._task
        if self.ran_out_of_time:
            raise InputError("This step has run out of time, so it can start no run.", code="STEP_ENDED")
        self._children[digest] += 1
        place = f"{task.address} {digest} {self._children[digest]}"
        with self._context.store.read() as tx:
            scopes = scopes_of(task, self._run, family.resumer_of(tx, task.run))
        budgets = [(scope.key, scope.budget.model_dump(exclude_none=True)) for scope in scopes]
        return Parent(task.run, task.stamp, task.address, budgets, place)

    async def result_after_calls_end(self, work: Awaitable[Result]) -> Result:
        """Await the step's code and then its open calls, and give the code's result.

        If a call had to stop the step, as when a budget runs out, that call's fault is raised instead.
        """
        job = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [job, self._stopped]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            self._is_closed = True
            if self._stopped.done():
                job.cancel()
            if self._calls:
                await self._calls.drain()
        finally:
            job.cancel()
            await asyncio.gather(job, return_exceptions=True)
        if self._stopped.done():
            raise self._stopped.result()
        if self._children and (
            fault := await self._context.writer.write(self._task.run, self._fault_of_a_child)
        ):
            raise fault
        return job.result()

    async def close(self, reason: str) -> None:
        """Revoke the step's gateway key, and cut any call that is still open."""
        self._is_closed = True
        if self._opening:
            key, calls, _ = await self._opening
            self._gateway.revoke(key)
            calls.cut(reason)
            await calls.drain()
            self._summary = await calls.summary()

    def note_end(self, tx: Transaction) -> None:
        task = self._task
        if self.has_unmetered_key:
            bill_notes.note_unmetered(tx, task.run)
        if self._children and self.ran_out_of_time:
            # They fail, and are not cancelled, so that they can go on if the step is tried again.
            late = Failure(family.PARENT_TIMED_OUT, word("The step that it worked for ran out of time."))
            for child in family.working_for_step(tx, task.run, task.address):
                runs.end(tx, child, "failed", early=True, failure=late)
        if self._children and (short := family.children_that_fell_short(tx, task.run, task.address)):
            label = self._run.step(task.node).label
            message = (
                f"`{label}` started {counted(len(short), 'run')} that did not pass, such as `{short[0]}`."
            )
            events.warn(tx, task.run, label, task.path, message)
        if self._summary is not None:
            step, more = (
                self._run.step(task.node).label,
                {"exit_code": self.exit_code, "runs": self._children.total(), "output": self.output},
            )
            events.add(tx, task.run, "program_ended", step, task.path, **self._summary, **more)

    def _on_the_loop(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _opened(self) -> tuple[str, MeteredCalls, RecordedFunctions]:
        if self._is_closed:
            raise InputError("This step has ended, so it can make no more calls.", code="STEP_ENDED")
        self._opening = self._opening or asyncio.create_task(self._open())
        return await asyncio.shield(self._opening)

    async def _open(self) -> tuple[str, MeteredCalls, RecordedFunctions]:
        context, task = self._context, self._task

        def load(run: StoredRun, stored: Values) -> tuple[Replays, bool]:
            mode = context.run_row(stored.tx, task).replay
            replaying = mode != "off" and (mode is not None or getattr(run.step(task.node), "replay", True))
            recorded, sent = exchanges.of_step(stored.tx, task.run, task.address)
            return Replays(recorded, sent, replaying=replaying), mode == "strict"

        replays, is_strict = await context.read(task, load)
        self._calls = MeteredCalls(
            context, self._endpoints, task, self._run, replays, self._stop, is_strict=is_strict
        )
        functions = RecordedFunctions(
            self._calls, task.run, lambda ref: context.read(task, lambda _, stored: stored.restored(ref))
        )
        return await self._gateway.issue_key(self._handle), self._calls, functions

    def _stop(self, fault: Fault) -> None:
        if not self._stopped.done():
            self._stopped.set_result(fault)

    def _fault_of_a_child(self, tx: Transaction) -> Fault | None:
        """Give a budget fault if a child run was stopped by one of this step's budgets.

        Such a child did less than was asked of it, so the step has not succeeded.
        """
        task = self._task
        spent = family.budgets_that_stopped_children(tx, task.run, task.address)
        scopes = scopes_of(task, self._run, family.resumer_of(tx, task.run))
        scopes += [
            BudgetScope(key, "The daily cap", "", Budget(), is_shared=True)
            for key in spent
            if spending.is_a_day(key)
        ]
        for scope in (each for each in scopes if each.key in spent):
            if scope.is_shared:
                family.note_stopped_by(tx, task.run, scope.key)
            return Fault(
                f"{scope.name} ran out in the run `{spent[scope.key]}`, which this step started.",
                BUDGET,
                "never",
                scope.owner,
            )
        return None

    async def _handle(self, incoming: Incoming, responder: Responder) -> None:
        assert self._calls is not None
        if self._stopped.done():
            return await responder.error(400, self._stopped.result().message, self._stopped.result().code)
        if self._is_closed:
            return await responder.error(401, "This step has ended.", "AUTHENTICATION_FAILED")
        if incoming.path == "/parent":
            data = json.dumps(asdict(await asyncio.to_thread(self.as_parent, incoming.query))).encode()
            return await responder.whole(200, {"content-type": "application/json"}, data)
        try:
            if incoming.method == "GET" and incoming.path == "/models":
                protocol: ProtocolName = "messages" if "anthropic-version" in incoming.headers else "chat"
                return await self._pass_through(incoming, None, protocol, responder)
            body = _body_of(incoming)
            # A child run that shares this store keeps its own ledger, against the same budgets.
            if incoming.path in FREE or incoming.headers.get(STORE_HEADER) == self._endpoints.store_id:
                return await self._pass_through(incoming, body, (FREE | BILLED)[incoming.path], responder)
        except StepError as error:
            log.warning("the gateway refused a request", reason=error.message)
            return await responder.error(400, error.message, error.code)
        return await self._calls.answer(ProgramRequest(incoming, body), responder)

    async def _pass_through(
        self, incoming: Incoming, body: dict[str, Any] | None, protocol: ProtocolName, responder: Responder
    ) -> None:
        provider = incoming.headers.get(PROVIDER_HEADER)
        route = route_for_program(body["model"] if body else "", protocol, self._context.settings, provider)
        route.require_usable()
        await relay.pass_through(
            await self._endpoints.of(route), incoming, body and body | {"model": route.model}, responder
        )


def _body_of(incoming: Incoming) -> dict[str, Any]:
    if incoming.method != "POST" or incoming.path not in FREE | BILLED:
        message = f"{incoming.method} {incoming.path} cannot be priced, so it is refused. These can: {', '.join(BILLED)}."
        raise StepError(message, code="REQUEST_REJECTED")
    body = None
    with suppress(ValueError, RecursionError):
        body = json.loads(incoming.body)
    if (
        not isinstance(body, dict)
        or not isinstance(body.get("model"), str)
        or not body["model"].isprintable()
    ):
        raise StepError(
            "A request must be a JSON object with a `model`, and not compressed.", code="REQUEST_REJECTED"
        )
    if body.get("background"):
        raise StepError(
            "A `background` response cannot be priced. Wait for it, or stream it.", code="REQUEST_REJECTED"
        )
    return body
