"""Giving a person's steers to the next turn that can take them."""

from __future__ import annotations

from functools import partial

from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.protocols.request import ModelRequest
from rondel_activities.turns.building import build_request
from rondel_core.flow.model import PromptStep
from rondel_core.messages.results import TurnResult
from rondel_core.messages.tasks import TurnTask
from rondel_store import Transaction
from rondel_store.billing import batch_lines
from rondel_store.coordination import claims, leases
from rondel_store.runs import forks, results, runs, steers
from rondel_store.runs.values import Values


async def request_for(context: WorkerContext, task: TurnTask, step: str | None) -> ModelRequest:
    def build(run: StoredRun, stored: Values) -> ModelRequest:
        return build_request(task, run, stored, context.settings)

    def build_unless_steered(run: StoredRun, stored: Values) -> ModelRequest | None:
        return (
            None if _takes_steers(task, run) and steers.waiting(stored.tx, task.run) else build(run, stored)
        )

    if (request := await context.read(task, build_unless_steered)) is not None:
        return request
    await context.writer.write(task.run, partial(_bind_steers, context, task, step))
    return await context.read(task, build)


def _takes_steers(task: TurnTask, run: StoredRun) -> bool:
    """Whether a steer may be added to this turn.

    A step's first turn takes steers, and a judge or a repair does not. A turn after a tool round does if its
    step compacts, since such a step may last all night.
    """
    step = run.step(task.node)
    is_long_agent = bool(task.tool_results) and isinstance(step, PromptStep) and step.compact is not None
    return task.role == "step" and (task.thread is None or is_long_agent)


def _bind_steers(context: WorkerContext, task: TurnTask, step: str | None, tx: Transaction) -> None:
    """Bind the waiting steers to this turn.

    Nothing is bound if the run is paused, or if the turn is answered, in flight, in a batch, or reusable from a fork's
    original.
    """
    if context.admit(tx, task) is not None or results.get(tx, task.run, task.address, TurnResult) is not None:
        return
    holder = claims.get(tx, task.run, task.address).worker_id
    run = runs.get(tx, task.run)
    inherited = task.may_reuse and forks.has(tx, task.run, task.address)
    if batch_lines.at(tx, task.run, task.address):
        return
    if holder not in leases.live_workers(tx) and run and not run.paused and not inherited:
        steers.bind(tx, task.run, task.address, step, task.iteration)
