"""`rondel exec`: running any program as a run.

The program's model calls are billed, are kept within a budget, and are replayed after a crash.
"""

from __future__ import annotations

import select
import sys
from typing import Annotated

import typer

from rondel_cli import options as opt
from rondel_cli.foreground import Foreground
from rondel_client.control.operations import ResumeOptions, replay_mode
from rondel_client.display.terminal import say
from rondel_core.errors import InputError
from rondel_formats.pairs import pairs

commands = typer.Typer()


@commands.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    program: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    id: opt.NewId = None,
    max_usd: opt.MaxUsd = None,
    max_calls: opt.MaxCalls = None,
    replay: opt.Replay = None,
    strict: opt.Strict = None,
    restarts: Annotated[
        int,
        typer.Option(
            min=0, max=1000, metavar="N", help="Start the program again if it fails, up to N times."
        ),
    ] = 0,
    repo: opt.RepoPath = None,
    protect: opt.Protect = None,
    link: opt.Link = None,
    setup: opt.Setup = None,
    writable: opt.Writable = None,
    pass_env: opt.PassEnv = None,
    background: opt.Background = False,
    notify: opt.Receivers = None,
    tag: opt.Tags = None,
    quiet: opt.Quiet = False,
    log_level: opt.LogLevel = None,
    log_format: opt.LogFormat = None,
) -> None:
    """Run your own program as a run. Its model calls are billed, capped, and not paid for again after a crash.

    Example: rondel exec --id job --max-usd 5 -- python my_loop.py
    """
    from dataclasses import replace

    from rondel_client.submit.preparing import RunOptions
    from rondel_client.submit.programs import LARGEST_INPUT, open_program, with_input
    from rondel_client.submit.work_flow import repo_with

    if repo is None and (protect or link or setup or writable or pass_env):
        raise InputError("--protect, --link, --setup, --writable and --pass-env go with --repo.")
    rules = (
        None
        if repo is None
        else repo_with(repo, protect=protect, link=link, setup=setup, writable=writable, pass_env=pass_env)
    )
    command, opened = Foreground(False, quiet, log_level, log_format), open_program(program, restarts, rules)
    command.background = [] if background else None
    options = RunOptions(
        id=id, max_usd=max_usd, max_calls=max_calls, notify=notify or (), tags=pairs(tag, "--tag")
    )
    new = with_input(command.service.submit.prepare(opened, None, options), _piped_input(LARGEST_INPUT))
    command.resuming = ResumeOptions(replay=replay, strict=strict)
    new = replace(new, replay=replay_mode(replay, strict))
    raise typer.Exit(
        command.finish(
            command.run_until_done_or_signal(lambda: command.run(new, or_resume=True)),
            needs_whole_output=True,
        )
    )


def _piped_input(most: int) -> bytes | None:
    """Read standard input, up to one byte more than `most`. Returns None if it is a terminal or is closed.

    The input is read whole before the program starts, so that a resumed run can be given the same input.
    """
    if sys.stdin is None or sys.stdin.isatty():
        return None
    if not select.select([sys.stdin], [], [], 2)[0]:
        say("Waiting for the end of standard input. If the program reads none, add `< /dev/null`.")
    return sys.stdin.buffer.read(most + 1)
