"""Commands that start runs, work on them, wait for them and cancel them."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from rondel_cli.foreground import Job
from rondel_cli.options import (
    Apps,
    Detach,
    Dialect,
    FlowFile,
    FlowName,
    Input,
    Json,
    Limit,
    LogFormat,
    LogLevel,
    LoopId,
    MaxCalls,
    MaxUsd,
    MaxWait,
    Model,
    NewId,
    Quiet,
    Receivers,
    RunId,
    Since,
    Status,
    Tags,
    Until,
    Variables,
    load_apps,
)
from rondel_cli.output import (
    EXIT_BAD_INPUT,
    EXIT_CANCELLED,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    EXIT_UNMET,
    print_json,
)
from rondel_client.control import operations
from rondel_client.display.terminal import say, show, until_reader_leaves
from rondel_client.queries.filters import RunFilter
from rondel_core.errors import InputError
from rondel_formats import samples
from rondel_formats.pairs import pairs

commands = typer.Typer()


@commands.command()
def demo(json: Json = False) -> None:
    """Refine a tagline until it passes, on a scripted model. Needs no key."""
    job = Job(json)
    job.say("The model is scripted and its prices are pretend: nothing is sent or spent. The rest is real.")
    new = job.prepare(str(samples.DEMO))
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
    max_wait: MaxWait = None,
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
    new = job.prepare(
        flow, input, var, tag, id, model, app, dialect, max_usd, max_calls, limit, notify, max_wait
    )
    raise typer.Exit(job.finish(job.carry_out(lambda: job.run(new))))


@commands.command()
def resume(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id, or the start of one.")
    ] = None,
    all: Annotated[bool, typer.Option("--all", help="Every unfinished run that has no worker.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="With --all: failed runs too.")] = False,
    flow: FlowName = None,
    status: Status = None,
    tag: Tags = None,
    since: Since = None,
    until: Until = None,
    max_wait: MaxWait = None,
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
    only = RunFilter(flow=flow, status=status, tags=pairs(tag, "--tag"), since=since, until=until)
    if run is not None and (failed or any(only.values())):
        raise InputError(
            "--failed and the filters choose among runs, so they go with --all, not with a run's id."
        )
    job = Job(json, quiet, log_level, log_format)
    reader = job.session.reader
    run_ids = reader.resumable(failed, only) if run is None else [reader.id_from_prefix(run, to_change=True)]
    for run_id in run_ids:
        operations.set_max_wait(job.session.store, run_id, max_wait)
    if detach:
        raise typer.Exit(_requeue(job, run_ids, as_list=all))
    load_apps(app)
    if all:
        raise typer.Exit(_resume_all(job, run_ids))
    run_id = run_ids[0]
    job.adopt(run_id)

    async def go_on() -> None:
        await job.session.revive(run_id)
        await job.work(run_id)

    raise typer.Exit(job.finish(job.carry_out(go_on)))


def _requeue(job: Job, run_ids: list[str], *, as_list: bool) -> int:
    job.run_ids += run_ids

    async def requeue() -> None:
        for run_id in job.run_ids:
            await job.session.requeue(run_id)

    return job.report_handed_over(job.carry_out(requeue), as_list=as_list)


def _resume_all(job: Job, stranded: list[str]) -> int:
    import asyncio

    refused: list[str] = []
    one_at_a_time = asyncio.Lock()

    async def go_on(run_id: str) -> None:
        try:
            # Runs with code take turns, since each needs the process's folder to itself.
            async with one_at_a_time if job.app_of(run_id) else nullcontext():
                job.adopt(run_id)
                await job.session.revive(run_id)
                await job.work(run_id, alone=False)
        except InputError as error:
            refused.append(run_id)
            say(f"error: {run_id}: {error.message}")

    runs = job.carry_out(lambda: asyncio.gather(*map(go_on, stranded)))
    if job.json:
        with until_reader_leaves():
            print_json(runs)
    if not stranded:
        job.say("No run is waiting for a worker. With --failed, failed runs are taken too.")
    codes = {job.conclude(run) for run in runs if run.id not in refused} | {EXIT_BAD_INPUT for _ in refused}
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
    max_wait: MaxWait = None,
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
    new = job.prepare(
        flow, input, var, tag, id, model, app, dialect, max_usd, max_calls, limit, notify, max_wait
    )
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
    from rondel_cli.live_text import show_live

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
    max_wait: MaxWait = None,
    loop_max_usd: Annotated[float | None, typer.Option(help="A new limit for the loop's own budget.")] = None,
    loop_max_calls: Annotated[int | None, typer.Option(help="The same, in requests.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be reused and paid for.")
    ] = False,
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
    from rondel_client.submit.fork_preview import preview_fork
    from rondel_client.submit.forking import ForkOptions, prepare_fork

    job = Job(json, quiet)
    run_id = job.session.reader.id_from_prefix(run, to_change=not dry_run)
    options = ForkOptions(
        after_iteration=after_iteration,
        max_iterations=max_iterations,
        loop=loop,
        redo=redo,
        limit=limit,
        max_usd=max_usd,
        max_calls=max_calls,
        max_wait=max_wait,
        loop_max_usd=loop_max_usd,
        loop_max_calls=loop_max_calls,
        model=model,
        flow=flow,
        id=id,
        tags=pairs(tag, "--tag"),
        notify=notify or None,
    )
    new = prepare_fork(job.session.store, job.session.settings, run_id, options)
    if dry_run:
        preview = preview_fork(job.session.store, new)
        print_json(preview) if json else show("\n".join([preview.explanation, *preview.warnings]))
        return
    if detach:
        raise typer.Exit(job.hand_over(new))
    job.adopt(run_id)
    raise typer.Exit(job.finish(job.carry_out(lambda: job.run(new))))
