"""Commands that look at a flow without running it."""

from __future__ import annotations

from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from rondel_cli.options import (
    Apps,
    Dialect,
    FlowFile,
    Json,
    Variables,
    load_apps,
    open_service,
    variables_from,
)
from rondel_cli.output import EXIT_BAD_INPUT, print_json
from rondel_client.display.terminal import show
from rondel_core.errors import InputError
from rondel_core.text import counted
from rondel_formats import samples

commands = typer.Typer()


@commands.command()
def validate(
    flow: FlowFile, var: Variables = None, app: Apps = None, dialect: Dialect = None, json: Json = False
) -> None:
    """Report every error in a flow, and the most calls it can make. Calls nothing.

    Example: rondel validate examples/essay.yaml
    """
    load_apps(app)
    report = open_service().submit.validate(
        Path(flow), variables_from(var), dialect, check_functions=bool(app)
    )
    if json:
        print_json(report)
    else:
        for label, problems in (("error", report.errors), ("warning", report.warnings)):
            for problem in problems:
                show(f"{label}: {problem}")
        if not report.valid:
            show(f"{flow} has {counted(len(report.errors), 'error')}.")
        elif report.max_calls is None:
            show(
                f"{flow} is valid. How many calls it makes depends on a list that is not known yet, or on your own code."
            )
        else:
            most, more = (
                counted(report.max_calls, "call"),
                " Your functions may make more." * report.calls_functions,
            )
            show(f"{flow} is valid. It makes at most {most}, not counting retries and repairs.{more}")
    raise typer.Exit(0 if report.valid else EXIT_BAD_INPUT)


@commands.command()
def convert(flow: FlowFile, dialect: Dialect = None, json: Json = False) -> None:
    """Print a flow of any dialect as native YAML.

    Example: rondel convert theirs.json > ours.yaml
    """
    from rondel_formats.flows.writing import native_yaml

    native = open_service().submit.convert(Path(flow), dialect)
    print_json(native.to_data()) if json else print(native_yaml(native), end="")


@commands.command()
def schema(json: Json = False) -> None:
    """Print the JSON Schema of native flows, for an editor.

    Example: rondel schema > flow.schema.json
    """
    from rondel_formats.flows.writing import flow_schema

    print_json(flow_schema())


@commands.command()
def init(
    file: Annotated[Path, typer.Argument(help="The file to write.")] = Path("flow.yaml"), json: Json = False
) -> None:
    """Write a starter flow, and beside it the schema that editors check it against.

    Example: rondel init tagline.yaml
    """
    from rondel_formats.flows.writing import flow_schema

    schema_file = file.with_name("flow.schema.json")
    try:
        with file.open("x", encoding="utf-8") as starter:
            starter.write(samples.STARTER.read_text(encoding="utf-8"))
        if not schema_file.exists():
            schema_file.write_text(dumps(flow_schema(), indent=2) + "\n")
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be written: {error.strerror}. Give another name."
        ) from None
    if json:
        print_json({"flow": str(file), "schema": str(schema_file)})
    else:
        show(f'Wrote {file}. Run it with: rondel run {file} --var topic="why tea beats coffee"')
