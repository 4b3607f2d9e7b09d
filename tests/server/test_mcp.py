"""`rondel mcp`, through the official client."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from rondel.testing import Reply
from rondel_client.submit.validation import validate
from rondel_server.mcp.tools import EXAMPLE
from support import ONE_PROMPT, TAGLINE, flow, tagline_answer

COMMAND = [sys.executable, "-m", "rondel", "mcp"]


def test_validate_start_and_read(model, rondel_env):
    Path("noisy.py").write_text("print('loading')")
    model.script(tagline_answer(5, 10))
    model.when("Hello", Reply("never ends", hold=threading.Event()))

    async def main():
        server = StdioServerParameters(
            command=COMMAND[0], args=[*COMMAND[1:], "--app", "noisy.py"], env=dict(os.environ)
        )
        async with Client(server) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                return result.content[0].text if result.is_error else result.structured_content

            names = {tool.name for tool in (await client.list_tools()).tools}
            assert names == {
                "validate_flow",
                "start_run",
                "get_run",
                "get_transcript",
                "list_runs",
                "cancel_run",
            }
            assert (await call("validate_flow", flow=TAGLINE))["max_calls"] == 8
            assert (await call("validate_flow", flow=TAGLINE.replace("keep:", "keeep:")))["errors"][0][
                "line"
            ] == 12
            started = await call("start_run", flow=TAGLINE, variables={"product": "a mug"})
            run = await call("get_run", id=started["id"], wait_seconds=60)
            assert (run["stop_reason"], run["output"]) == ("passed", "draft 2")
            page = await call("get_transcript", id=run["id"], limit=3)
            assert ([turn["text"] for turn in page["turns"]], page["more"]) == (
                ["draft 1", '{"score": 5}', "draft 2"],
                True,
            )

            await call("start_run", flow=ONE_PROMPT, id="slow")
            assert (await call("get_run", id="slow", wait_seconds=0.2))["status"] == "running"
            assert (await call("cancel_run", id="slow"))["status"] == "cancelled"
            assert [each["id"] for each in (await call("list_runs"))["runs"]] == ["slow", run["id"]]
            assert "no argument `max_cost`" in await call("start_run", flow=ONE_PROMPT, max_cost=1)
            assert "RUN_NOT_FOUND" in await call("get_run", id="nothing")
            assert "--allow-shell" in await call("start_run", flow=flow({"shell": "true"}))
            assert "not a file's name" in await call("start_run", flow="noisy.py:flow")
            schema = json.loads((await client.read_resource("rondel://flow-schema")).contents[0].text)
            assert "RepeatStep" in schema["$defs"]

    asyncio.run(main())


@pytest.mark.long
def test_it_ends_on_a_signal_while_its_input_is_open(rondel_env):
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}), file=server.stdin, flush=True)
            assert json.loads(server.stdout.readline())["id"] == 1
            server.terminate()
            assert server.wait(20) == 0
        finally:
            server.kill()


def test_the_example_that_models_are_given_is_valid():
    assert validate(EXAMPLE).errors == []
