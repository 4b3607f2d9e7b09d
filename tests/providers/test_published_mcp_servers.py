"""Servers that others wrote, from PyPI and npm. Opt in with `python3 dev.py test-clients`."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from providers.stand_in import MODELS, config_for

from rondel.testing import Reply
from support import eventually, free_port

pytestmark = pytest.mark.skipif(
    not os.environ.get("RONDEL_TEST_CLIENTS"), reason="opt in with `python3 dev.py test-clients`"
)
FROM_NPM = [f"@modelcontextprotocol/server-{name}" for name in ("filesystem", "everything")]


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    subprocess.run(
        ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, *FROM_NPM], check=True
    )
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", "mcp-server-time"], check=True)
    return folder


def processes_from(folder):
    commands = subprocess.run(
        ["ps", "-eww", "-o", "args="], capture_output=True, text=True
    ).stdout.splitlines()
    return [command for command in commands if str(folder) in command and "streamableHttp" not in command]


def test_three_servers_serve_an_agent_that_is_killed(installed, protocol, provider, config, cli, tmp_path):
    port, programs = free_port(), installed / "node_modules/.bin"
    (work := tmp_path / "work").mkdir()
    own_home = f'env = {{HOME = "{tmp_path}"}}'
    bare = ["env", "-i", f"PATH={os.environ['PATH']}", f"HOME={tmp_path}", f"PORT={port}"]
    cli.spawn(command=[*bare, programs / "mcp-server-everything", "streamableHttp"])
    eventually(lambda: not socket.create_connection(("127.0.0.1", port)).close(), OSError)
    config(
        f"{config_for(provider.url)}"
        f'[mcp.files]\ncommand = "{programs}/mcp-server-filesystem"\nargs = ["{work}"]\n{own_home}\n'
        f'[mcp.time]\ncommand = "{installed}/venv/bin/mcp-server-time"\n{own_home}\n'
        f'[mcp.all]\nurl = "http://127.0.0.1:{port}/mcp"\n'
    )
    calls = [
        ("write_file", {"path": str(work / "a.txt"), "content": "first"}),
        ("get_current_time", {"timezone": "UTC"}),
        ("get-sum", {"a": 2, "b": 40}),
        ("get-tiny-image", {}),
        ("read_text_file", {"path": str(work / "a.txt")}),
    ]
    replies = [Reply(tool_calls=[call]) for call in calls]
    provider.script(*replies[:4], Reply("held", hold=threading.Event()), replies[4], "done")
    step = {"prompt": "Go", "tools": ["mcp:files", "mcp:time", "mcp:all"]}
    running = cli.spawn("run", cli.file({"model": MODELS[protocol], "steps": [step]}), "--id", "job")
    provider.wait_for(5)
    assert len(processes_from(installed)) >= 2
    running.kill()
    eventually(lambda: not processes_from(installed), seconds=20)
    Path(work / "a.txt").write_text("changed since")

    assert cli.json("resume", "job")["output"] == "done"
    assert provider.requests[5].body == provider.requests[4].body
    told = [message["content"] for message in provider.requests[-1].messages if message["role"] == "tool"]
    assert (json.loads(told[1])["timezone"], "42" in told[2], told[4]) == ("UTC", True, "changed since")
    assert (provider.refused, processes_from(installed)) == ([], [])
