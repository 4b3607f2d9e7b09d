"""Commands that start runs, work on them, wait for them and cancel them."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from rondel._cli.job import Job
from rondel._cli.options import (
    Apps,
    Detach,
    Dialect,
    FlowFile,
    Input,
    Json,
    Limit,
    LogFormat,
    LogLevel,
    LoopId,
    MaxCalls,
    MaxUsd,
    Model,
    NewId,
    Quiet,
    Receivers,
    RunId,
    Tags,
    Variables,
    load_apps,
)
from rondel._cli.output import (
    EXIT_BAD_INPUT,
    EXIT_CANCELLED,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    EXIT_UNMET,
    print_json,
)
from rondel._display.terminal import say
from rondel._pairs import pairs
from rondel_core.errors import InputError

commands = typer.Typer()


@commands.command()
def demo(json: Json = False) -> None:
    """Refine a tagline until it passes, on a scripted model. Needs no key."""
    from rondel._demo import FLOW

    job = Job(json)
    job.say("The model is scripted and its prices are pretend: nothing is sent or spent. The rest is real.")
    new = job.prepare(str(FLOW))
    code = job.finish(job.carry_out(lambda: job.run(new)))
    if code == 0:
        job.say(f"Now try: rondel status {new.id}, then `transcript` and `cost` the same way.")
    raise typer.Exit(code)


@commands.command()
def run(
    flow: FlowFile,
    input: Input = None,
    var: Variables = None,
    id: NewId = None,
    model: Model = None,
    max_usd: MaxUsd = None,
    max_calls: MaxCalls = None,
    limit: Limit = None,
    notify: Receivers = None,
    tag: Tags = None,
    dialect: Dialect = None,
    app: Apps = None,
    json: Json = False,
    quiet: Quiet = False,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Run a flow here, show its progress and print its output. Ctrl-C leaves it resumable.

    Example: rondel run examples/essay.yaml @examples/essay.md
    """
    job = Job(json, quiet, log_level, log_format)
    new = job.prepare(flow, input, var, tag, id, model, app, dialect, max_usd, max_calls, limit, notify)
    raise typer.Exit(job.finish(job.carry_out(lambda: job.run(new))))


@commands.command()
def resume(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id, or the start of one.")
    ] = None,
    all: Annotated[bool, typer.Option("--all", help="Every unfinished run that has no worker.")] = False,
    detach: Detach = False,
    app: Apps = None,
    json: Json = False,
    quiet: Quiet = False,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Go on with an interrupted or failed run, from its last recorded step.

    Example: rondel resume 3f2a
    """
    if all == (run is not None):
        raise InputError(
            "Give a run's id, or --all. `rondel list --status waiting` shows the runs to go on with."
        )
    job = Job(json, quiet, log_level, log_format)
    if detach:
        raise typer.Exit(_requeue(job, run))
    load_apps(app)
    if run is None:
        raise typer.Exit(_resume_all(job))
    run_id = job.session.reader.id_from_prefix(run)

    job.adopt(run_id)

    async def go_on() -> None:
        await job.session.revive(run_id)
        await job.work(run_id)

    raise typer.Exit(job.finish(job.carry_out(go_on)))


def _stranded(job: Job) -> list[str]:
    return [run.id for run in job.session.reader.runs(status="waiting") if run.waiting_for == "worker"]


def _requeue(job: Job, prefix: str | None) -> int:
    job.run_ids += _stranded(job) if prefix is None else [job.session.reader.id_from_prefix(prefix)]

    async def requeue() -> None:
        for run_id in job.run_ids:
            await job.session.requeue(run_id)

    return job.report_handed_over(job.carry_out(requeue), as_list=prefix is None)


def _resume_all(job: Job) -> int:
    import asyncio

    stranded = _stranded(job)
    refused: list[str] = []
    one_at_a_time = asyncio.Lock()

    async def go_on(run_id: str) -> None:
        try:
            # Runs with code take turns, since each needs the process's folder to itself.
            async with one_at_a_time if job.app_of(run_id) else nullcontext():
                job.adopt(run_id)
                await job.work(run_id, alone=False)
        except InputError as error:
            refused.append(run_id)
            say(f"error: {run_id}: {error.message}")

    runs = job.carry_out(lambda: asyncio.gather(*map(go_on, stranded)))
    if job.json:
        print_json(runs)
    if not stranded:
        job.say("No run is waiting for a worker.")
    codes = {EXIT_BAD_INPUT if run.id in refused else job.conclude(run) for run in runs}
    return next(
        (
            code
            for code in (EXIT_INTERRUPTED, EXIT_FAILED, EXIT_BAD_INPUT, EXIT_CANCELLED, EXIT_UNMET)
            if code in codes
        ),
        0,
    )


@commands.command()
def start(
    flow: FlowFile,
    input: Input = None,
    var: Variables = None,
    id: NewId = None,
    model: Model = None,
    max_usd: MaxUsd = None,
    max_calls: MaxCalls = None,
    limit: Limit = None,
    notify: Receivers = None,
    tag: Tags = None,
    dialect: Dialect = None,
    app: Apps = None,
    json: Json = False,
) -> None:
    """Submit a flow to the workers, print the run's id and return.

    Example: rondel start examples/plan.yaml "Move the team to a new office"
    """
    job = Job(json)
    new = job.prepare(flow, input, var, tag, id, model, app, dialect, max_usd, max_calls, limit, notify)
    raise typer.Exit(job.hand_over(new))


@commands.command()
def wait(run: RunId, json: Json = False) -> None:
    """Block until a run ends, then print its output.

    Example: rondel wait 3f2a
    """
    job = Job(json)
    job.run_ids.append(job.session.reader.id_from_prefix(run))
    if reason := job.session.reader.status(job.run_ids[0]).waiting_reason:
        job.say(f"Waiting. {reason}")
    raise typer.Exit(job.finish(job.carry_out(lambda: job.session.wait(job.run_ids[0]))))


@commands.command()
def watch(
    run: RunId,
    json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
) -> None:
    """Show a run's text as it is written, until the run ends.

    Example: rondel watch 3f2a
    """
    from rondel._display.live import show_live

    job = Job(json)
    job.run_ids.append(job.session.reader.id_from_prefix(run))
    raise typer.Exit(
        job.conclude(job.carry_out(lambda: show_live(job.session, job.run_ids[0], as_json=json))[0])
    )


@commands.command()
def fork(
    run: RunId,
    after_iteration: Annotated[
        int | None, typer.Option(min=0, help="Reuse no iteration past this one.")
    ] = None,
    max_iterations: Annotated[int | None, typer.Option(min=1, help="The loop's new cap.")] = None,
    loop: LoopId = None,
    redo: Annotated[
        str | None, typer.Option(metavar="failed|INDEXES", help="The items to do again, such as 3,17-20.")
    ] = None,
    limit: Limit = None,
    max_usd: MaxUsd = None,
    max_calls: MaxCalls = None,
    model: Annotated[str | None, typer.Option(help="The model for the turns that are not reused.")] = None,
    flow: Annotated[Path | None, typer.Option(metavar="FILE", help="An edited flow.")] = None,
    id: NewId = None,
    tag: Tags = None,
    notify: Receivers = None,
    detach: Detach = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Go on from a run as a new one. Shared turns are reused, and not billed again.

    Example: rondel fork 3f2a --max-iterations 8
    """
    from rondel._flows.forking import ForkOptions, prepare_fork

    job = Job(json, quiet)
    run_id = job.session.reader.id_from_prefix(run)
    options = ForkOptions(
        after_iteration=after_iteration,
        max_iterations=max_iterations,
        loop=loop,
        redo=redo,
        limit=limit,
        max_usd=max_usd,
        max_calls=max_calls,
        model=model,
        flow=flow,
        id=id,
        tags=pairs(tag, "--tag"),
        notify=notify or None,
    )
    new = prepare_fork(job.session.store, job.session.settings, run_id, options)
    if detach:
        raise typer.Exit(job.hand_over(new))
    job.adopt(run_id)
    raise typer.Exit(job.finish(job.carry_out(lambda: job.run(new))))
