"""The entry point: all the commands, and how an error ends one."""

from __future__ import annotations

import gc
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rondel_cli.commands import (
    batches,
    control,
    engine,
    executing,
    flows,
    queries,
    reports,
    running,
    serving,
    working,
)
from rondel_cli.output import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, print_json
from rondel_client.display.terminal import say, until_reader_leaves
from rondel_core.errors import InputError, InvalidFlowError, RondelError

COLLECTOR_THRESHOLDS = (50_000, 20, 20)
"""They are high, since nearly every object here is either code, which lives until exit, or is freed by reference counting."""


class _Commands(TyperGroup):
    """The group of all commands, which ends quietly when the reader of its output closes the pipe.

    Typer would exit with status 1, which in Rondel means that a run failed.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with until_reader_leaves():  # --help and --version print from here.
            return super().parse_args(ctx, args)
        raise typer.Exit

    def invoke(self, ctx: Any) -> None:
        with until_reader_leaves():
            super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="Durable loops of LLM turns, with a transcript and an exact bill. Try `rondel demo` first.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (running, working, executing, queries, batches, reports, control, flows, serving, engine):
    app.add_typer(group.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"rondel {version('rondel')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(*COLLECTOR_THRESHOLDS)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    wants_json = "--json" in sys.argv
    try:
        app(prog_name="rondel")
    except RondelError as error:
        say(f"error: {error.message}")
        if wants_json:
            problems = [vars(each) for each in error.problems] if isinstance(error, InvalidFlowError) else []
            with until_reader_leaves():
                print_json({"error": {"code": error.code, "message": error.message, "problems": problems}})
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    finally:
        # Flush here, because a closed pipe during Python's own flush at exit would make the exit status 120.
        with until_reader_leaves():
            sys.stdout.flush()
        # Skip the garbage collection at exit. It would scan everything that was imported, which takes longer
        # than most commands do.
        gc.freeze()
