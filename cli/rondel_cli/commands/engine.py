"""Commands about the set-up and the embedded engine."""

from __future__ import annotations

from typing import Annotated

import typer

from rondel_cli.options import Json
from rondel_cli.output import EXIT_FAILED, print_json
from rondel_client.display.terminal import say, show
from rondel_formats.settings_files import load_settings

commands = typer.Typer()


@commands.command()
def doctor(
    live: Annotated[
        bool,
        typer.Option("--live", help="Also try a stream, a tool and a schema on the model, for a few cents."),
    ] = False,
    json: Json = False,
) -> None:
    """Check the settings, the store, Temporal, the workers and the default provider. Only --live spends.

    Example: RONDEL_MODEL=claude-sonnet-5-5 rondel doctor --live
    """
    import asyncio

    from rondel_cli.doctor import examine

    checks = asyncio.run(examine(live=live))
    healthy = all(check.state != "error" for check in checks)
    if json:
        print_json({"ok": healthy, "checks": checks})
    else:
        show("\n".join(f"{check.state:<8}{check.name:<10}{check.detail}" for check in checks))
    raise typer.Exit(0 if healthy else EXIT_FAILED)


@commands.command()
def down(json: Json = False) -> None:
    """Stop the embedded engine. Unfinished runs are kept, and it starts again when needed."""
    from rondel_client.temporal.embedded.engine import EmbeddedEngine

    engine = EmbeddedEngine(load_settings(with_config=False))
    in_use, stopped = engine.in_use, engine.stop()
    if json:
        print_json({"stopped": stopped, "in_use": in_use})
    else:
        show("The embedded engine is stopped." if stopped else "The embedded engine was not running.")
    if in_use:
        say("Another Rondel process is using it and will start it again. End that process first.")
