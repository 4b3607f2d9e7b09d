"""Commands that look at a flow without running it."""

from __future__ import annotations

from pathlib import Path

import typer

from rondel._cli.options import FlowFile, Json, Variables, variables_from
from rondel._cli.output import EXIT_BAD_INPUT, print_json
from rondel._display.terminal import show
from rondel_core.text import counted

commands = typer.Typer()


@commands.command()
def validate(flow: FlowFile, var: Variables = None, json: Json = False) -> None:
    """Report every error in a flow, and the most calls it can make. Calls nothing.

    Example: rondel validate examples/essay.yaml
    """
    from rondel._flows.report import validate

    report = validate(Path(flow), variables_from(var))
    if json:
        print_json(report)
    else:
        for label, problems in (("error", report.errors), ("warning", report.warnings)):
            for problem in problems:
                show(f"{label}: {problem}")
        if not report.valid:
            show(f"{flow} has {counted(len(report.errors), 'error')}.")
        elif report.max_calls is None:
            show(f"{flow} is valid. How many calls it makes depends on a list that is not known yet.")
        else:
            show(
                f"{flow} is valid. It makes at most {counted(report.max_calls, 'call')}, not counting retries and repairs."
            )
    raise typer.Exit(0 if report.valid else EXIT_BAD_INPUT)
