"""Commands about workers and the embedded engine."""

from __future__ import annotations

from typing import Annotated

import typer

from rondel._cli.options import Apps, Json, LogFormat, LogLevel, load_apps
from rondel._cli.output import EXIT_FAILED, print_json
from rondel._display.terminal import say, show
from rondel._settings import load_settings

commands = typer.Typer()


@commands.command()
def worker(
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="The most calls at once; 1000 unless set.")
    ] = None,
    app: Apps = None,
    allow_shell: Annotated[
        bool, typer.Option("--allow-shell", help="Let flows run commands and use file tools here.")
    ] = False,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Serve the runs submitted with `start`. SIGTERM lets the calls in flight finish.

    Example: rondel worker --concurrency 16
    """
    import asyncio

    from rondel._cli.lifecycle import run_with
    from rondel._cli.logs import set_up_logs
    from rondel._session import Session
    from rondel_core.logs import log

    session = Session(load_settings())
    set_up_logs(session.settings, log_level, log_format, default_level="info")
    load_apps(app)

    async def serve() -> None:
        host, queue = await session.serve(concurrency, allow_shell=allow_shell), session.settings.task_queue
        log.info("worker ready", worker=host.id, queue=queue, store=session.store.driver.place)
        while host.serves(queue):
            await asyncio.sleep(0.5)

    run_with(session, serve, gentle=True)


@commands.command()
def doctor(json: Json = False) -> None:
    """Check the settings, the store, Temporal and the default model. Calls no model."""
    import asyncio

    from rondel._doctor import examine

    checks = asyncio.run(examine())
    healthy = all(check.state != "error" for check in checks)
    if json:
        print_json({"ok": healthy, "checks": checks})
    else:
        show("\n".join(f"{check.state:<8}{check.name:<10}{check.detail}" for check in checks))
    raise typer.Exit(0 if healthy else EXIT_FAILED)


@commands.command()
def down(json: Json = False) -> None:
    """Stop the embedded engine. Unfinished runs are kept, and it starts again when needed."""
    from rondel_worker.embedded import EmbeddedEngine

    engine = EmbeddedEngine(load_settings())
    in_use, stopped = engine.in_use, engine.stop()
    if json:
        print_json({"stopped": stopped, "in_use": in_use})
    else:
        show("The embedded engine is stopped." if stopped else "The embedded engine was not running.")
    if in_use:
        say("Another Rondel process is using it and will start it again. End that process first.")
