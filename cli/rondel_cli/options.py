"""Arguments and options that several commands share, and reading them."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from rondel_client.service import Service
from rondel_core import limits
from rondel_core.errors import InputError
from rondel_core.home_paths import expand_home
from rondel_formats.decoding import decode, read_text
from rondel_formats.pairs import pairs
from rondel_formats.settings_files import load_settings

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or the start of one.")]
FlowFile = Annotated[str, typer.Argument(metavar="FLOW", help="A flow file, or file.py:name.")]
Input = Annotated[str | None, typer.Argument(metavar="[INPUT]", help="Text, @file, or - for standard input.")]
Variables = Annotated[
    list[str] | None,
    typer.Option("--var", metavar="NAME=VALUE", help="Set an input. NAME=@file reads a file."),
]
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="A label on the run.")]
NewId = Annotated[
    str | None, typer.Option("--id", help="The run's id. The same id and inputs give the same run.")
]
Model = Annotated[str | None, typer.Option("--model", help="Use this model for every step.")]
FlowName = Annotated[str | None, typer.Option("--flow", help="Only runs of the flow with this name.")]
Apps = Annotated[
    list[str] | None,
    typer.Option("--app", metavar="MODULE", help="A module or .py file with functions, tools and flows."),
]
Dialect = Annotated[
    str | None, typer.Option(help="native, zen, runtype or iterate; by default the content decides.")
]
MaxUsd = Annotated[float | None, typer.Option("--max-usd", help="Stop before spending more than this.")]
MaxCalls = Annotated[int | None, typer.Option("--max-calls", help="Stop after this many requests.")]
MaxWait = Annotated[
    str | None,
    typer.Option(
        "--max-wait", metavar="DURATION", help="Wait this long for an outage or a quota to pass, such as 8h."
    ),
]
Economy = Annotated[
    str | None,
    typer.Option(
        "--economy", metavar="8h|07:00|off", help="Let answers take until then, at about half the price."
    ),
]
LoopId = Annotated[
    str | None, typer.Option("--loop", metavar="ID", help="Which loop, if the flow has several.")
]
Limit = Annotated[
    int | None, typer.Option("--limit", min=1, help="Run only the first items, and project the cost of all.")
]
Receivers = Annotated[
    list[str] | None, typer.Option("--notify", metavar="NAME", help="A [notify.NAME] in config.toml.")
]
Status = Annotated[
    str | None, typer.Option("--status", help="running, waiting, completed, failed or cancelled.")
]
Since = Annotated[
    str | None, typer.Option("--since", help="A UTC date, a time, or a span before now such as 7d.")
]
Until = Annotated[str | None, typer.Option("--until", help="The same. A date includes its whole day.")]
Detach = Annotated[bool, typer.Option("--detach", help="Hand it to the workers, print its id and return.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Replay = Annotated[
    bool | None,
    typer.Option(
        "--replay/--no-replay", help="--no-replay only bills, for a program that keeps its own progress."
    ),
]
Strict = Annotated[
    bool | None,
    typer.Option("--strict/--no-strict", help="Stop at the first request that differs from the record."),
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
LogLevel = Annotated[str | None, typer.Option("--log-level", help="debug, info, warning or error.")]
LogFormat = Annotated[str | None, typer.Option("--log-format", help="text or json.")]


def open_service() -> Service:
    return Service(load_settings())


def variables_from(written: list[str] | None) -> dict[str, str]:
    return {name: _text_or_file(value) for name, value in pairs(written, "--var").items()}


def input_from(written: str | None) -> str | None:
    if written == "-":
        return decode(sys.stdin.buffer.read(limits.VALUE_BYTES + 4), "Standard input").removesuffix("\n")
    return None if written is None else _text_or_file(written)


def note_from(written: str) -> str:
    """Return the text of a comment or a steer, reading it from a file if it is written as `@PATH`.

    If there is no such file, the text is kept as it is, since it may be a mention: `@sam please check`.
    """
    try:
        names_file = written.startswith("@") and expand_home(written.lstrip("@")).is_file()
    except (OSError, RuntimeError):  # The text is too long for a path, or `~name` names no user.
        names_file = False
    return _text_or_file(written) if names_file else written


def _text_or_file(written: str) -> str:
    if not written.startswith("@") or written.startswith("@@"):
        return written.removeprefix("@")
    try:
        return read_text(expand_home(written[1:]), "file", limits.VALUE_BYTES).removesuffix("\n")
    except InputError as error:
        literal = " For text that starts with @, write @@." if error.code == "FILE_NOT_FOUND" else ""
        raise InputError(error.message + literal, code=error.code) from None


def load_apps(modules: list[str] | None) -> None:
    for module in modules or ():
        from rondel_client.submit.user_code import load_module

        load_module(module, Path.cwd())


Reuse = Annotated[
    str | None, typer.Option(metavar="RUN", help="Do not pay again for what this run has the answer to.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only read the items, and show the first and the last.")
]


Background = Annotated[
    bool,
    typer.Option(
        "--background",
        help="Print the id and return. The run outlives this terminal, and restarts if killed.",
    ),
]
DropLast = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Ask again for the last N replies that your own code was given."),
]
RepoPath = Annotated[
    str | None,
    typer.Option(
        "--repo", metavar="PATH", help="Work in a private copy of this git repository, and leave a branch."
    ),
]
Protect = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Files that must not change, such as tests/.")
]
Link = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH", help="An untracked path to read. By default: virtual environments and node_modules."
    ),
]
Setup = Annotated[str | None, typer.Option(metavar="COMMAND", help="Prepares the copy, such as `npm ci`.")]
Writable = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="A path outside the copy that commands may write.")
]
PassEnv = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A secret variable that commands may read.")
]
