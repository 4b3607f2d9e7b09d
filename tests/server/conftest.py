import asyncio
import re
import shutil
import socket
from contextlib import ExitStack

import httpx2
import pytest
from playwright.sync_api import sync_playwright

from rondel._portal import Portal
from rondel_client.submit.readiness import RemoteCallers
from rondel_formats.settings_files import load_settings
from rondel_server.http.app import serve_http
from rondel_worker.runner import Runner
from support import lacking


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


@pytest.fixture
def open_page():
    """Opens a signed-in page of a server. Any error in it, and any request to another place, fails the test."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        lacking("Chromium is not installed")
    faults = []

    def open_at(url, view=""):
        ours, page = re.compile(rf"(blob:.*)|{url}/(v1/|page/|help/|\?|#|$)"), browser.new_page(base_url=url)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: said.text.startswith("Failed to load") or faults.append(said.text))
        page.on("request", lambda sent: ours.match(sent.url) or faults.append(sent.url))
        page.on("response", lambda reply: reply.status < 500 or faults.append(reply.url))
        page.goto(f"/?token=the-token{view}")
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield open_at
        browser.close()
    assert faults == []


@pytest.fixture
def page(serve, open_page):
    """A page of a server in this process. Its HTTP client is `page.api`."""
    api = serve(allow_shell=True)
    page = open_page(str(api.base_url))
    page.api = api
    yield page
    page.close()
