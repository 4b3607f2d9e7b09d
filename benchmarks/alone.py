"""What has no peer to stand beside: many open calls, long runs, and the commands' own time."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any

import psutil

from benchmarks.rig import MODEL, RONDEL, Rig, chain_of, spread
from rondel import Client, RunStatus

_BARE_SCRIPT = f"""from openai import OpenAI
OpenAI().chat.completions.create(model="{MODEL}", messages=[{{"role": "user", "content": "Hello"}}])
"""


def streams(rig: Rig) -> None:
    """1,000 streamed calls of 30 s, open at once on one worker; one run"""
    rig.requests(delay=30)
    run, seconds, megabytes = _on_a_fresh_worker(rig, _items(1000, concurrency=1000))
    requests = rig.requests()
    twice = sum(count - 1 for count in Counter(prompt for _, prompt in requests).values())
    most_open = max(sum(at - 30 < other <= at for other, _ in requests) for at, _ in requests)
    print(
        f"  {most_open} open at once, {run.turns} answered in {seconds:.0f} s, {twice} sent twice; worker {megabytes:.0f} MB"
    )


def scale(rig: Rig) -> None:
    """10,000 turns and 10,000 items, each beside a tenth as many; one run of each"""
    for name, flow_of in (("turns", chain_of), ("items", _items)):
        figures = []
        for size in (1000, 10_000):
            run, seconds, megabytes = _on_a_fresh_worker(rig, flow_of(size))
            assert run.turns == len(rig.requests()) == size
            figures.append((seconds / size * 1000, megabytes))
            print(
                f"  {size:>6} {name}: {figures[-1][0]:.1f} ms a turn, worker {megabytes:.0f} MB", flush=True
            )
        print(
            f"  time {figures[1][0] / figures[0][0]:.2f}, memory {figures[1][1] / figures[0][1]:.2f} of the smaller"
        )


def commands(rig: Rig) -> None:
    """the commands, in seconds, with the engine already up"""
    (rig.folder / "flow.json").write_text(json.dumps({"model": MODEL, "steps": [{"prompt": "Hello"}]}))
    rig.rondel("run", "flow.json", "--id", "first")
    (rig.folder / "bare.py").write_text(_BARE_SCRIPT)
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(rig.repeats):
        for name, command in (
            ("a bare `openai` script, to its request", (sys.executable, "bare.py")),
            ("rondel run, to its first request", (*RONDEL, "run", "flow.json")),
        ):
            rig.requests()
            began = time.monotonic()
            subprocess.run(command, env=os.environ | rig.env, cwd=rig.folder, check=True, capture_output=True)
            seconds[name].append(rig.requests()[0][0] - began)
        seconds["rondel status"].append(rig.rondel("status", "first"))
    bare = statistics.median(next(iter(seconds.values())))
    for name, each in seconds.items():
        print(f"  {name:<42}{spread(each, 2):<24}{statistics.median(each) / bare:.2f} of the script's")


def _items(count: int, concurrency: int = 20) -> dict[str, Any]:
    each = {"over": "rows", "concurrency": concurrency, "steps": [{"prompt": "Item {{ item }}"}]}
    return {"model": MODEL, "inputs": {"rows": list(range(count))}, "steps": [{"for_each": each}]}


def _on_a_fresh_worker(rig: Rig, flow: dict[str, Any]) -> tuple[RunStatus, float, float]:
    """The run, its seconds, and the most memory that the worker held."""
    with ExitStack() as stack:
        client, worker = stack.enter_context(Client(env=rig.env)), rig.server("worker")
        stack.callback(worker.wait)
        stack.callback(worker.terminate)
        process, most, run = psutil.Process(worker.pid), 0, client.start(flow)
        while True:
            most = max(most, process.memory_info().rss)
            try:
                ended = run.result(timeout=0.5)
            except TimeoutError:
                continue
            assert ended.ended_at is not None
            return ended, (ended.ended_at - ended.created_at).total_seconds(), most / 1e6
