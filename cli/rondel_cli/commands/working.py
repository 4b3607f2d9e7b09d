"""`rondel work`: taking a plan through its tasks, with one checked commit for each."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from rondel_cli import options as opt
from rondel_cli.foreground import Foreground
from rondel_client.display.terminal import show
from rondel_core.errors import InputError
from rondel_formats.pairs import pairs

commands = typer.Typer()


@commands.command()
def work(
    plan: Annotated[
        Path,
        typer.Argument(metavar="PLAN", help="A Markdown checklist, sections headed `Task N`, or a prd.json."),
    ],
    check: Annotated[str, typer.Option(metavar="COMMAND", help="Must pass for a task to be committed.")],
    with_: Annotated[
        str | None,
        typer.Option("--with", metavar="claude|codex", help="Have this coding agent do the tasks."),
    ] = None,
    login: Annotated[
        bool, typer.Option("--login", help="The agent uses its own sign-in, and no key.")
    ] = False,
    attempts: Annotated[int, typer.Option(min=1, max=100, help="How often to try each task.")] = 3,
    repo: opt.RepoPath = None,
    protect: opt.Protect = None,
    link: opt.Link = None,
    setup: opt.Setup = None,
    writable: opt.Writable = None,
    pass_env: opt.PassEnv = None,
    only_print: Annotated[bool, typer.Option("--print", help="Only print the flow, to edit.")] = False,
    id: opt.NewId = None,
    model: opt.Model = None,
    max_usd: opt.MaxUsd = None,
    max_calls: opt.MaxCalls = None,
    max_wait: opt.MaxWait = None,
    economy: opt.Economy = None,
    limit: opt.Limit = None,
    dry_run: opt.DryRun = False,
    notify: opt.Receivers = None,
    tag: opt.Tags = None,
    background: opt.Background = False,
    json: opt.Json = False,
    quiet: opt.Quiet = False,
    log_level: opt.LogLevel = None,
    log_format: opt.LogFormat = None,
) -> None:
    """Work through a plan in a private copy of this repository. Each task that passes is a commit on a branch.

    Example: rondel work PLAN.md --check "pytest -q"
    """
    from rondel_client.submit.preparing import RunOptions
    from rondel_client.submit.work_flow import repo_with, work_flow
    from rondel_formats.flows.loading import load_flow
    from rondel_formats.flows.writing import native_yaml

    if with_ not in (None, "claude", "codex") or (login and not with_):
        raise InputError("--with is claude or codex, and --login goes with one of them.")
    if not check.strip():
        raise InputError('--check needs a command, such as "pytest -q".')
    rules = repo_with(
        repo or ".", protect=protect, link=link, setup=setup, writable=writable, pass_env=pass_env
    )
    in_repo = os.path.relpath(plan, repo or ".") if plan.exists() else str(plan)
    flow = work_flow(
        in_repo,
        check,
        attempts,
        rules,
        {"use": with_, **({"login": True} if login else {})} if with_ else None,
    )
    if only_print:
        return show(native_yaml(load_flow(flow, "native").flow).rstrip())
    command = Foreground(json, quiet, log_level, log_format)
    options = RunOptions(
        id=id,
        model=model,
        max_usd=max_usd,
        max_calls=max_calls,
        max_wait=max_wait,
        economy=economy,
        limit=limit,
    )
    new = command.service.submit.prepare(
        flow, None, options | {"notify": notify or (), "tags": pairs(tag, "--tag")}
    )
    command.background = [] if background else None
    raise typer.Exit(
        command.preview(new)
        if dry_run
        else command.finish(command.run_until_done_or_signal(lambda: command.run(new, or_resume=True)))
    )
