"""The activities that the workflow calls.

A step's failure is a result like any other. An activity raises only to be started again.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from structlog.contextvars import bind_contextvars
from temporalio import activity

from rondel_activities.evaluation import judge, work_out
from rondel_activities.execution import claims
from rondel_activities.execution.boundary import define_activity
from rondel_activities.execution.context import Services, StoredRun
from rondel_activities.execution.in_flight import Flight, Flights, Later
from rondel_activities.failures import Fault, failed, out_of_time, seconds_left
from rondel_activities.functions.calls import run_call
from rondel_activities.observing import Observer
from rondel_activities.protocols.chat import Completions
from rondel_activities.turns.building import Request, build_request
from rondel_activities.turns.turn import Turn
from rondel_core.billing.budgets import BUDGET
from rondel_core.errors import UnavailableError
from rondel_core.messages import activities, refs
from rondel_core.messages.activities import Finish, Outcome, Record, Task
from rondel_core.messages.refs import NewValues
from rondel_core.messages.skeleton import ROOT
from rondel_store import Transaction
from rondel_store.coordination import leases
from rondel_store.runs import approvals, events, forks, results, runs, steers, values
from rondel_store.runs.values import Values


class Activities:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._completions = Completions()
        self.flights = Flights()

    def definitions(self) -> list[Callable[..., Any]]:
        return [
            define_activity(self._services, activities.TURN, Task, self._turn),
            define_activity(self._services, activities.CALL, Task, self._call),
            define_activity(self._services, activities.RECALL, Task, self._recall),
            define_activity(self._services, activities.EVALUATE, Task, self._evaluate),
            define_activity(self._services, activities.RECORD, Record, self._record),
            define_activity(self._services, activities.FINISH, Finish, self._finish),
        ]

    async def close(self) -> None:
        await self.flights.close()
        await self._completions.close()

    async def _turn(self, task: Task) -> Outcome | Later:
        self._note_arrival()
        ended = await self._refusal(task) or await self.flights.join(task, self._take_turn)
        return await self._with_verdict(task, ended) if isinstance(ended, Outcome) else ended

    async def _call(self, task: Task) -> Outcome | Later:
        self._note_arrival()
        return await self._refusal(task) or await self.flights.join(task, partial(run_call, self._services))

    def _note_arrival(self) -> None:
        def tell(observer: Observer) -> None:
            info = activity.info()
            observer.work_arrived(
                max(0, (info.started_time - info.current_attempt_scheduled_time).total_seconds())
            )

        self._services.tell_observers(tell)

    async def _refusal(self, task: Task) -> Outcome | Later | None:
        """A flow that touches files gets no work at all without permission, so nothing is spent on it."""
        services, queue, step = self._services, activity.info().task_queue, await self._name_step(task)
        if queue in services.shell_queues or not (await services.run_of(task)).submission.host:
            return None
        if await services.read(task, lambda _, stored: leases.is_served(stored.tx, leases.shell_mark(queue))):
            return Later("SHELL_NOT_ALLOWED", 0.2)
        message = "The flow has shell steps or file tools, and no worker here was started with --allow-shell."
        new = NewValues()
        return await self._commit(task, failed(task, step, Fault(message, "SHELL_NOT_ALLOWED"), new), new)

    async def _take_turn(self, flight: Flight) -> Outcome | Later:
        services, task = self._services, flight.task
        # A judge, a repair and a tool round are no place for a steer, and nor is a turn that a fork may reuse.
        opens = task.role == "step" and task.thread is None

        def build(run: StoredRun, stored: Values) -> Request:
            return build_request(task, run, stored, services.settings)

        def build_unless_steered(run: StoredRun, stored: Values) -> Request | None:
            return None if opens and steers.waiting(stored.tx, task.run) else build(run, stored)

        try:
            if (request := await services.read(task, build_unless_steered)) is None:
                await services.writer.write(
                    task.run, partial(self._take_steers, task, await self._name_step(task))
                )
                request = await services.read(task, build)
        except UnavailableError:
            raise
        except Exception as error:
            new = NewValues()
            return await self._commit(task, failed(task, await self._name_step(task), error, new), new)
        return await Turn(services, self._completions, flight, await services.run_of(task), request).run()

    def _take_steers(self, task: Task, step: str | None, tx: Transaction) -> None:
        if self._services.admit(tx, task) or results.get(tx, task.run, task.address):
            return
        holder = results.claim_of(tx, task.run, task.address).worker_id
        run = runs.get(tx, task.run)
        inherited = task.may_reuse and forks.has(tx, task.run, task.address)
        if holder not in leases.live_workers(tx) and run and not run.paused and not inherited:
            steers.bind(tx, task.run, task.address, step=step, path=task.path, iteration=task.iteration)

    async def _recall(self, task: Task) -> Outcome:
        return await self._with_verdict(task, await self._commit(task, Outcome(missing=True), NewValues()))

    async def _evaluate(self, task: Task) -> Outcome:
        step, new = await self._name_step(task), NewValues()
        try:
            if seconds_left(task) <= 0:
                raise out_of_time(task)
            outcome = await self._services.read(task, lambda run, stored: work_out(task, run, stored, new))
        except UnavailableError:
            raise
        except Exception as error:
            outcome = failed(task, step, error, new)
        return await self._commit(task, outcome, new)

    async def _commit(self, task: Task, outcome: Outcome, new: NewValues) -> Outcome:
        """What is recorded wins. Of new outcomes only failures are recorded: the rest can be worked out again."""

        def change(tx: Transaction) -> Outcome:
            if known := self._services.admit(tx, task) or results.get(tx, task.run, task.address):
                return known
            if outcome.failure:
                return claims.record(tx, task, outcome, new)
            values.save(tx, task.run, new)
            return outcome

        return await self._services.writer.write(task.run, change)

    async def _with_verdict(self, task: Task, outcome: Outcome) -> Outcome:
        check = task.check
        if (
            check is None
            or outcome.failure
            or outcome.halt
            or outcome.unreadable
            or outcome.missing
            or outcome.count
        ):
            return outcome
        # With no verdict the workflow asks for one by itself, and the error is then the loop's, not the turn's.
        with suppress(Exception):
            verdict = await self._services.read(
                task, lambda run, stored: judge(check, run, stored, outcome.value)
            )
            return replace(outcome, verdict=verdict)
        return outcome

    async def _record(self, order: Record) -> Outcome:
        def change(tx: Transaction) -> Outcome:
            if halt := self._services.admit(tx, order):
                return halt
            if order.keep_failures is not None:
                for failure in results.keep_failures(tx, order.run, order.keep_failures):
                    if failure.code != BUDGET:
                        error = values.Values(tx, order.run).resolve(failure.message)
                        events.add(
                            tx,
                            order.run,
                            "failure_passed_over",
                            failure.step,
                            failure.path,
                            code=failure.code,
                            error=error,
                        )
            if order.forget_failures is not None:
                results.forget_failures(tx, order.run, order.forget_failures)
            if order.waiting is not None:
                approvals.mark_awaited(tx, order.run, order.waiting)
            if order.collect is None:
                return Outcome()
            new = NewValues()
            key = new.add(values.iteration_refs(tx, order.run, *order.collect))
            values.save(tx, order.run, new)
            return Outcome(value=[refs.LIST, key])

        return await self._services.writer.write(order.run, change)

    async def _finish(self, order: Finish) -> Outcome:
        def change(tx: Transaction) -> runs.RunRow | None:
            if halt := self._services.admit(tx, order):
                return runs.get(tx, order.run) if halt.halt == "cancelled" else None
            if not order.early:
                runs.set_output(tx, order.run, order.output)
            runs.end(tx, order.run, order.stop_reason, early=order.early, failure=order.failure)
            return runs.get(tx, order.run)

        if ended := await self._services.writer.write(order.run, change):
            self._services.tell_observers(lambda observer: observer.run_ended(ended))
        return Outcome()

    async def _name_step(self, task: Task) -> str | None:
        step = None if task.node == ROOT else (await self._services.run_of(task)).step(task.node).label
        bind_contextvars(step=step, iteration=task.iteration)
        return step
