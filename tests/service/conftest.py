import asyncio
import socket
from contextlib import ExitStack

import httpx2
import pytest

from rondel._portal import Portal
from rondel_formats.settings_files import load_settings
from rondel_server.http.app import serve_http
from rondel_server.remote import Desk
from rondel_worker.runner import Runner


@pytest.fixture
def serve(rondel_env):
    """What `rondel serve` runs, on a real port but in this process. Gives an HTTP client that has the token."""

    def start(allow_shell=False, aliases=()):
        portal, session, listener = Portal(), Runner(load_settings()), socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        async def begin():
            await session.serve(allow_shell=allow_shell)
            desk = Desk(session, allow_shell=allow_shell)
            return asyncio.create_task(serve_http(desk, listener, "the-token", "127.0.0.1", aliases))

        async def end():
            serving.cancel()
            await asyncio.wait([serving])
            await session.close()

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
