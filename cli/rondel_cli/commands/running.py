"""Commands that start runs, work on them, wait for them and cancel them."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rondel_cli import options as opt
from rondel_cli.foreground import Foreground
from rondel_cli.options import load_apps
from rondel_cli.output import (
    EXIT_BAD_INPUT,
    EXIT_CANCELLED,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    EXIT_UNMET,
    print_json,
)
from rondel_client.control.operations import ResumeOptions
from rondel_client.display.terminal import say, show, until_reader_leaves
from rondel_client.queries.filters import RunFilter
from rondel_core.errors import InputError
from rondel_formats import samples
from rondel_formats.pairs import pairs

if TYPE_CHECKING:
    from rondel_client.submit.preparing import RunOptions

commands = typer.Typer()


@commands.command()
def demo(json: opt.Json = False) -> None:
    """Refine a tagline until it passes, on a scripted model. Needs no key."""
    command = Foreground(json)
    command.say(
        "The model is scripted and its prices are pretend: nothing is sent or spent. The rest is real."
    )
    new = command.prepare(str(samples.DEMO), None, None, None, {})
    code = command.finish(command.run_until_done_or_signal(lambda: command.run(new)))
    if code == 0:
        command.say(f"Now try: rondel status {new.id}, then `transcript` and `cost` the same way.")
    raise typer.Exit(code)


@commands.command()
def run(
    flow: opt.FlowFile,
    input: opt.Input = None,
    var: opt.Variables = None,
    id: opt.NewId = None,
    model: opt.Model = None,
    max_usd: opt.MaxUsd = None,
    max_calls: opt.MaxCalls = None,
    max_wait: opt.MaxWait = None,
    economy: opt.Economy = None,
    limit: opt.Limit = None,
    reuse: opt.Reuse = None,
    repo: opt.RepoPath = None,
    dry_run: opt.DryRun = False,
    notify: opt.Receivers = None,
    tag: opt.Tags = None,
    dialect: opt.Dialect = None,
    app: opt.Apps = None,
    background: opt.Background = False,
    json: opt.Json = False,
    quiet: opt.Quiet = False,
    log_level: opt.LogLevel = None,
    log_format: opt.LogFormat = None,
) -> None:
    """Run a flow here, show its progress and print its output. Ctrl-C leaves it resumable.

    Example: rondel run examples/essay.yaml @examples/essay.md
    """
    command = Foreground(json, quiet, log_level, log_format)
    options: RunOptions = {
        "id": id,
        "model": model,
        "limit": limit,
        "reuse": reuse and command.queries.id_from_prefix(reuse),
        "repo": repo,
        "dialect": dialect,
        "notify": notify or (),
    }
    options |= {
        "max_usd": max_usd,
        "max_calls": max_calls,
        "max_wait": max_wait,
        "economy": economy,
        "tags": pairs(tag, "--tag"),
    }
    new = command.prepare(flow, input, var, app, options)
    command.background = [] if background else None
    raise typer.Exit(
        command.preview(new)
        if dry_run
        else command.finish(command.run_until_done_or_signal(lambda: command.run(new)))
    )


@commands.command()
def resume(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id, or the start of one.")
    ] = None,
    all: Annotated[bool, typer.Option("--all", help="Every unfinished run that has no worker.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="With --all: failed runs too.")] = False,
    flow: opt.FlowName = None,
    status: opt.Status = None,
    tag: opt.Tags = None,
    since: opt.Since = None,
    until: opt.Until = None,
    max_wait: opt.MaxWait = None,
    economy: opt.Economy = None,
    replay: opt.Replay = None,
    strict: opt.Strict = None,
    compact: Annotated[
        bool,
        typer.Option(
            "--compact", help="Summarise older messages whenever a conversation outgrows the context."
        ),
    ] = False,
    drop_last: opt.DropLast = None,
    allow_differing: Annotated[
        bool,
        typer.Option(
            "--allow-differing",
            help="Let a durable function make a side effect that differs from its record.",
        ),
    ] = False,
    allow_changed_files: Annotated[
        bool,
        typer.Option("--allow-changed-files", help="Replay although the program has changed its own files."),
    ] = False,
    detach: opt.Detach = False,
    background: opt.Background = False,
    app: opt.Apps = None,
    json: opt.Json = False,
    quiet: opt.Quiet = False,
    log_level: opt.LogLevel = None,
    log_format: opt.LogFormat = None,
) -> None:
    """Go on with an interrupted or failed run, from its last recorded step.

    Example: rondel resume 3f2a
    """
    if all == (run is not None):
        raise InputError(
            "Give a run's id, or --all. `rondel list --status waiting` shows the runs to go on with."
        )
    if detach and background:
        raise InputError(
            "--detach hands the run to the workers, and --background works on it here. Choose one."
        )
    only = RunFilter(flow=flow, status=status, tags=pairs(tag, "--tag"), since=since, until=until)
    if run is not None and (failed or any(only.values())):
        raise InputError(
            "--failed and the filters choose among runs, so they go with --all, not with a run's id."
        )
    command = Foreground(json, quiet, log_level, log_format)
    queries = command.queries
    command.resuming = ResumeOptions(
        max_wait, replay, strict, compact, drop_last, allow_differing, allow_changed_files, economy
    )
    # The paths are made absolute, since the run goes on in the folder in which it began.
    modules = [str(Path(each).absolute()) if each.endswith(".py") else each for each in app or ()]
    command.background = modules if background else None
    run_ids = (
        queries.resumable(failed, only) if run is None else [queries.id_from_prefix(run, to_change=True)]
    )
    if detach:
        raise typer.Exit(_hand_back(command, run_ids, as_list=all))
    load_apps(app)
    if all:
        raise typer.Exit(_resume_all(command, run_ids))
    raise typer.Exit(command.finish(command.run_until_done_or_signal(lambda: command.resume(run_ids[0]))))


def _hand_back(command: Foreground, run_ids: list[str], *, as_list: bool) -> int:
    async def resume_each() -> None:
        for run_id in run_ids:
            await command.service.control.resume(run_id, command.resuming)

    command.run_ids += run_ids
    return command.report_handed_over(command.run_until_done_or_signal(resume_each), as_list=as_list)


def _resume_all(command: Foreground, stranded: list[str]) -> int:
    import asyncio

    refused: list[str] = []
    one_at_a_time = asyncio.Lock()

    async def go_on(run_id: str) -> None:
        try:
            # Runs that have users' code are resumed one at a time, because each changes this process's
            # working folder.
            async with one_at_a_time if command.queries.submission(run_id).app else nullcontext():
                await command.resume(run_id, alone=False)
        except InputError as error:
            refused.append(run_id)
            say(f"error: {run_id}: {error.message}")

    runs = command.run_until_done_or_signal(lambda: asyncio.gather(*map(go_on, stranded)))
    if command.background is not None:
        return command.report_handed_over(runs, as_list=True) or (EXIT_BAD_INPUT if refused else 0)
    if command.json:
        with until_reader_leaves():
            print_json(runs)
    if not stranded:
        command.say("No run is waiting for a worker. With --failed, failed runs are taken too.")
    codes = {command.conclude(run) for run in runs if run.id not in refused} | {
        EXIT_BAD_INPUT for _ in refused
    }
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
    flow: opt.FlowFile,
    input: opt.Input = None,
    var: opt.Variables = None,
    id: opt.NewId = None,
    model: opt.Model = None,
    max_usd: opt.MaxUsd = None,
    max_calls: opt.MaxCalls = None,
    max_wait: opt.MaxWait = None,
    economy: opt.Economy = None,
    limit: opt.Limit = None,
    reuse: opt.Reuse = None,
    repo: opt.RepoPath = None,
    dry_run: opt.DryRun = False,
    notify: opt.Receivers = None,
    tag: opt.Tags = None,
    dialect: opt.Dialect = None,
    app: opt.Apps = None,
    json: opt.Json = False,
) -> None:
    """Submit a flow to the workers, print the run's id and return.

    Example: rondel start examples/plan.yaml "Move the team to a new office"
    """
    command = Foreground(json)
    options: RunOptions = {
        "id": id,
        "model": model,
        "limit": limit,
        "reuse": reuse and command.queries.id_from_prefix(reuse),
        "repo": repo,
        "dialect": dialect,
        "notify": notify or (),
    }
    options |= {
        "max_usd": max_usd,
        "max_calls": max_calls,
        "max_wait": max_wait,
        "economy": economy,
        "tags": pairs(tag, "--tag"),
    }
    new = command.prepare(flow, input, var, app, options)
    raise typer.Exit(command.preview(new) if dry_run else command.hand_over(new))


@commands.command()
def wait(run: opt.RunId, json: opt.Json = False) -> None:
    """Block until a run ends, then print its output.

    Example: rondel wait 3f2a
    """
    command = Foreground(json)
    command.run_ids.append(command.queries.id_from_prefix(run))
    if reason := command.queries.status(command.run_ids[0]).waiting_reason:
        command.say(f"Waiting. {reason}")
    raise typer.Exit(
        command.finish(
            command.run_until_done_or_signal(lambda: command.service.following.wait(command.run_ids[0]))
        )
    )


@commands.command()
def watch(
    run: opt.RunId,
    json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
) -> None:
    """Show a run's text as it is written, until the run ends.

    Example: rondel watch 3f2a
    """
    from rondel_cli.live_text import show_live

    command = Foreground(json)
    command.run_ids.append(command.queries.id_from_prefix(run))
    raise typer.Exit(
        command.conclude(
            command.run_until_done_or_signal(
                lambda: show_live(command.service, command.run_ids[0], as_json=json)
            )[0]
        )
    )


@commands.command()
def fork(
    run: opt.RunId,
    after_iteration: Annotated[
        int | None, typer.Option(min=0, help="Reuse no iteration past this one.")
    ] = None,
    max_iterations: Annotated[int | None, typer.Option(min=1, help="The loop's new cap.")] = None,
    loop: opt.LoopId = None,
    redo: Annotated[
        str | None, typer.Option(metavar="failed|INDEXES", help="The items to do again, such as 3,17-20.")
    ] = None,
    limit: opt.Limit = None,
    max_usd: opt.MaxUsd = None,
    max_calls: opt.MaxCalls = None,
    max_wait: opt.MaxWait = None,
    economy: opt.Economy = None,
    loop_max_usd: Annotated[float | None, typer.Option(help="A new limit for the loop's own budget.")] = None,
    loop_max_calls: Annotated[int | None, typer.Option(help="The same, in requests.")] = None,
    drop_last: opt.DropLast = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be reused and paid for.")
    ] = False,
    model: Annotated[str | None, typer.Option(help="The model for the turns that are not reused.")] = None,
    flow: Annotated[Path | None, typer.Option(metavar="FILE", help="An edited flow.")] = None,
    id: opt.NewId = None,
    tag: opt.Tags = None,
    notify: opt.Receivers = None,
    detach: opt.Detach = False,
    json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Go on from a run as a new one. Shared turns are reused, and not billed again.

    Example: rondel fork 3f2a --max-iterations 8
    """
    from rondel_client.submit.forking import ForkOptions

    command = Foreground(json, quiet)
    run_id = command.queries.id_from_prefix(run, to_change=not dry_run)
    options = ForkOptions(
        after_iteration=after_iteration,
        max_iterations=max_iterations,
        loop=loop,
        redo=redo,
        limit=limit,
        max_usd=max_usd,
        max_calls=max_calls,
        max_wait=max_wait,
        economy=economy,
        loop_max_usd=loop_max_usd,
        loop_max_calls=loop_max_calls,
        drop_last=drop_last,
        model=model,
        flow=flow,
        id=id,
        tags=pairs(tag, "--tag"),
        notify=notify or None,
    )
    if dry_run:
        preview = command.service.submit.preview_fork(run_id, options)
        print_json(preview) if json else show("\n".join([preview.explanation, *preview.warnings]))
        return
    new = command.service.submit.prepare_fork(run_id, options)
    if detach:
        raise typer.Exit(command.hand_over(new))
    command.adopt(run_id)
    raise typer.Exit(command.finish(command.run_until_done_or_signal(lambda: command.run(new))))
