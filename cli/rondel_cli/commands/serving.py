"""Commands that run until they are stopped. Each has a worker."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from rondel_cli.listening import LOOPBACK, host_and_port, listen_on
from rondel_cli.options import Apps, Json, LogFormat, LogLevel, load_apps
from rondel_cli.output import print_json
from rondel_core.errors import InputError
from rondel_formats.settings_files import load_settings

if TYPE_CHECKING:
    from rondel_worker.host import WorkerHost
    from rondel_worker.runner import Runner

commands = typer.Typer()

Concurrency = Annotated[
    int | None, typer.Option(min=1, max=100_000, help="The most calls at once; 1000 unless set.")
]
AllowShell = Annotated[
    bool, typer.Option("--allow-shell", help="Let flows run commands and use file tools here.")
]
AllowMcp = Annotated[
    list[str] | None,
    typer.Option("--allow-mcp", metavar="NAME", help="Let the flows that are sent here use this MCP server."),
]
Monitor = Annotated[
    str | None,
    typer.Option(metavar="[HOST:]PORT", help="Serve /metrics and /healthz there; also RONDEL_MONITOR."),
]


@commands.command()
def worker(
    concurrency: Concurrency = None,
    app: Apps = None,
    allow_shell: AllowShell = False,
    monitor: Monitor = None,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Serve the runs submitted with `start`. SIGTERM lets the calls in flight finish.

    Example: rondel worker --concurrency 16 --monitor 9464
    """
    _work(_open(app, allow_shell, log_level, log_format, "info"), concurrency, allow_shell, monitor)


@commands.command()
def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8765,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name that this server is also reached by.")
    ] = None,
    concurrency: Concurrency = None,
    app: Apps = None,
    allow_shell: AllowShell = False,
    allow_mcp: AllowMcp = None,
    monitor: Monitor = None,
    json: Json = False,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Serve the web page and the HTTP API, with a worker. Prints a link that signs a browser in.

    Example: rondel serve --port 8765
    """
    from urllib.parse import quote

    from rondel_server.http.guard import api_token

    runner = _open(app, allow_shell, log_level, log_format, "warning", allow_mcp or ())
    listener, token = listen_on(host, port, "--port"), api_token(runner.service.settings)
    shown = LOOPBACK if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    url = f"http://{shown}:{listener.getsockname()[1]}"
    link = f"{url}/?token={quote(token, safe='')}"

    async def http() -> None:
        from rondel_server.http.app import serve_http

        print_json({"url": url, "token": token, "link": link}) if json else print(f"Open {link}", flush=True)
        await serve_http(
            runner.service, (await runner.host()).troubles, listener, token, host, allow_host or ()
        )

    _work(runner, concurrency, allow_shell, monitor, http)


@commands.command()
def mcp(
    concurrency: Concurrency = None,
    app: Apps = None,
    allow_shell: AllowShell = False,
    allow_mcp: AllowMcp = None,
    monitor: Monitor = None,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Serve MCP over standard input and output, with a worker."""
    with redirect_stdout(sys.stderr):  # A module that prints as it loads would garble the protocol.
        runner = _open(app, allow_shell, log_level, log_format, "warning", allow_mcp or ())

    async def stdio() -> None:
        from rondel_server.mcp.tools import serve_stdio

        await serve_stdio(runner.service)

    _work(runner, concurrency, allow_shell, monitor, stdio)


def _open(
    app: list[str] | None,
    allow_shell: bool,
    log_level: str | None,
    log_format: str | None,
    default_level: str,
    allow_mcp: Sequence[str] = (),
) -> Runner:
    from rondel_cli.logs import set_up_logs
    from rondel_client.submit.readiness import RemoteCallers
    from rondel_worker.runner import Runner

    runner = Runner(load_settings(), remote=RemoteCallers(allow_shell, allow_mcp))
    for name in set(allow_mcp) - runner.service.settings.config.mcp.keys():
        raise InputError(f"--allow-mcp: there is no [mcp.{name}] in {runner.service.settings.config_path}.")
    set_up_logs(runner.service.settings, log_level, log_format, default_level)
    load_apps(app)
    return runner


def _work(
    runner: Runner,
    concurrency: int | None,
    allow_shell: bool,
    monitor: str | None,
    beside: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Run a worker until a signal stops it.

    `beside` is a server to run alongside the worker. When it returns, the worker stops too.
    """
    import asyncio

    from rondel_cli.signals import run_with
    from rondel_core.logs import log

    address = monitor or runner.service.settings.get("RONDEL_MONITOR")
    queue = runner.service.settings.task_queue
    flag = "--monitor" if monitor else "RONDEL_MONITOR"
    listener = listen_on(*host_and_port(address, flag), flag) if address else None

    async def work() -> None:
        with ExitStack() as stack:
            attach = None
            if listener:
                from rondel_worker.monitor import monitoring

                attach = stack.enter_context(monitoring(listener))

            async def start() -> WorkerHost:
                if attach:
                    attach(await runner.host())
                return await runner.serve(concurrency, allow_shell=allow_shell)

            host = await runner.retry_while_unavailable(start)
            log.info("worker ready", worker=host.id, queue=queue, store=host.store_place)
            other = asyncio.ensure_future(beside() if beside else asyncio.Event().wait())
            try:
                while host.serves(queue) and not other.done():
                    await asyncio.wait([other], timeout=0.5)
                other.result()
                await runner.drain()
            finally:
                other.cancel()
                await asyncio.wait([other], timeout=5)

    run_with(runner, work, gentle=True)
