import asyncio
import socket
from contextlib import ExitStack

import httpx2
import pytest

from rondel._portal import Portal
from rondel_client.submit.readiness import RemoteCallers
from rondel_formats.settings_files import load_settings
from rondel_server.http.app import serve_http
from rondel_worker.runner import Runner


@pytest.fixture
def serve(rondel_env):
    """What `rondel serve` runs, on a real port but in this process. Gives an HTTP client that has the token."""

    def start(allow_shell=False, aliases=(), allow_mcp=()):
        portal, runner, listener = (
            Portal(),
            Runner(load_settings(), remote=RemoteCallers(allow_shell, allow_mcp)),
            socket.create_server(("127.0.0.1", 0)),
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        async def begin():
            host = await runner.serve(allow_shell=allow_shell)
            return asyncio.create_task(
                serve_http(runner.service, host.troubles, listener, "the-token", "127.0.0.1", aliases)
            )

        async def end():
            serving.cancel()
            await asyncio.wait([serving])
            await runner.close()

        serving = portal.call(begin())
        stack.callback(portal.close)
        stack.callback(lambda: portal.call(end()))
        return stack.enter_context(
            httpx2.Client(base_url=url, headers={"Authorization": "Bearer the-token"}, timeout=90)
        )

    with ExitStack() as stack:
        yield start


@pytest.fixture
def api(serve):
    return serve()
