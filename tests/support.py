"""Helpers that the tests share."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_formats.settings_files import load_settings

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"

TAGLINE = """
name: tagline
model: gpt-4o-mini
inputs:
  product: a kettle
steps:
  - id: refine
    repeat:
      max_iterations: 4
      until: review.score >= 10
      score: review.score
      keep: draft
      steps:
        - id: draft
          prompt: "Write {{ iteration }} for {{ product }}{% if previous %} after {{ previous.draft }}{% endif %}"
        - id: review
          prompt: Rate {{ draft }}
          schema: {score: integer}
"""
ONE_PROMPT = {"model": "gpt-4o-mini", "steps": [{"id": "ask", "prompt": "Hello"}]}


def tagline_answer(*scores):
    """Answers that depend on the request alone, so a repeated request gets the same one."""

    def answer(request):
        word, number = request.prompt.replace("draft ", "").split()[:2]
        return f"draft {number}" if word == "Write" else json.dumps({"score": scores[int(number) - 1]})

    return answer


def in_bash(script, **env):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script], capture_output=True, text=True, env=os.environ | env | {"PATH": path}
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def echo(request):
    return request.prompt


def flow(*steps, **top):
    return {"model": "gpt-4o-mini", "steps": list(steps), **top}


def eventually(condition, tolerated=(), seconds=90):
    give_up = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except tolerated:
            pass
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.03)


def sized(usual, full):
    """RONDEL_TEST_FULL=1 runs the slow tests at the sizes that the docs report."""
    return full if os.environ.get("RONDEL_TEST_FULL") else usual


def lacking(reason):
    """Skip for want of a program, unless this is a run that was given them all."""
    (pytest.fail if os.environ.get("RONDEL_TEST_ALL_PROGRAMS") else pytest.skip)(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_alive(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def with_temporal(use):
    """Run `use(client)` against the embedded server, as Temporal's own tools would."""
    from temporalio.client import Client

    async def main():
        return await use(
            await Client.connect(os.environ["TEMPORAL_ADDRESS"] or EmbeddedEngine(load_settings()).address)
        )

    return asyncio.run(main())


def histories_of(run_row):
    """Every history of the run's current epoch, oldest first."""

    async def fetch(temporal):
        found, run_id = [], None
        while True:
            found.append(
                await temporal.get_workflow_handle(run_row.workflow_id, run_id=run_id).fetch_history()
            )
            if not (
                run_id := found[-1]
                .events[0]
                .workflow_execution_started_event_attributes.continued_execution_run_id
            ):
                return found[::-1]

    return with_temporal(fetch)


def history_bytes(histories):
    return b"".join(event.SerializeToString() for history in histories for event in history.events)


class Cli:
    """The real command, in processes of its own."""

    def __init__(self, folder, env=None, processes=None):
        self.folder = folder
        self.env = env or {}
        self.processes = [] if processes is None else processes

    def but(self, **env):
        """The same, with other variables."""
        return Cli(self.folder, self.env | env, self.processes)

    def file(self, content, name="flow.yaml"):
        path = self.folder / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def __call__(self, *arguments, status=0, stdin="", timeout=120):
        done = subprocess.run(
            self._command(arguments),
            input=stdin,
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=os.environ | self.env,
            timeout=timeout,
        )
        assert done.returncode in (status if isinstance(status, tuple) else (status,)), (
            done.stderr + done.stdout
        )
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def spawn(self, *arguments, command=None):
        log = self.folder / f"process-{len(self.processes)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                command or self._command(arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                cwd=self.folder,
                env=os.environ | self.env,
            )
        process.log = log
        self.processes.append(process)
        return process

    def worker(self, *arguments):
        process = self.spawn("worker", *arguments)
        eventually(lambda: "worker ready" in process.log.read_text() or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()
        return process

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()

    def _command(self, arguments):
        return [sys.executable, "-m", "rondel", *map(str, arguments)]
