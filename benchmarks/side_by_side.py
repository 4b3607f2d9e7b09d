"""Rondel beside its peers. Each has a process of its own, and they take turns within one run."""

from __future__ import annotations

import asyncio
import gc
import os
import statistics
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.contenders import STREAMING
from benchmarks.rig import REPLY_BYTES, Rig, spread
from rondel_cli.main import COLLECTOR_THRESHOLDS
from rondel_core import event_loop

CONTENDERS = (
    "bare",
    "langgraph",
    "dbos",
    "by_hand",
    "by_hand_as_rondel",
    "pydantic_ai",
    "rondel",
    "rondel_local",
)


def chain(rig: Rig) -> None:
    """one chain of 100 turns, in ms a turn"""
    seconds, _ = _race(rig, CONTENDERS, "chain", 100)
    _report({name: [each * 10 for each in times] for name, times in seconds.items()})


def many(rig: Rig) -> None:
    """200 runs of 6 turns at once, in turns a second"""
    seconds, _ = _race(rig, CONTENDERS, "chain", 6, runs=200)
    _report({name: [1200 / each for each in times] for name, times in seconds.items()})


def streamed(rig: Rig) -> None:
    """4 chains of 2 turns at once, in 500 chunks a reply, in ms of the contender's own CPU a turn"""
    os.environ[STREAMING] = "1"
    rig.callback(os.environ.pop, STREAMING)
    names = [name for name in CONTENDERS if name != "pydantic_ai"]
    seconds, _ = _race(rig, names, "chain", 2, runs=4)
    _report({name: [each * 1000 / 8 for each in times] for name, times in seconds.items()})


def conversation(rig: Rig) -> None:
    """a conversation of 300 turns, in ms a turn"""
    seconds, stored = _race(
        rig, [name for name in CONTENDERS if name != "by_hand_as_rondel"], "conversation", 300
    )
    _report({name: [each / 0.3 for each in times] for name, times in seconds.items()})
    for name in seconds:
        size = statistics.median(stored[name])
        print(f"  {name:<16}stores {size / 1e6:.2f} MB, {size / (300 * REPLY_BYTES):.2f} times the text")


def latency(rig: Rig) -> None:
    """50 turns that each take the model 1 s, in seconds"""
    pipes = [_enter(rig, name) for name in ("bare", "rondel")]
    rig.requests(delay=1)
    seconds: dict[str, list[float]] = {"bare": [], "rondel": []}
    for _ in range(rig.repeats):
        for pipe in pipes:  # Both at once, since they mostly wait.
            pipe.send(("chain", 50, 1))
        for times, pipe in zip(seconds.values(), pipes, strict=True):
            times.append(pipe.recv()[0])
    _report(seconds)


def _race(
    rig: Rig, names: Iterable[str], work: str, turns: int, runs: int = 1
) -> tuple[dict[str, list[float]], dict[str, list[int]]]:
    """The seconds and the stored bytes of each repeat. A contender that fails is out."""
    pipes = {name: _enter(rig, name) for name in names if name in (*(rig.only or CONTENDERS), "rondel")}
    seconds: dict[str, list[float]] = {name: [] for name in pipes}
    stored: dict[str, list[int]] = {name: [] for name in pipes}
    for _ in range(rig.repeats):
        for name in list(seconds):
            if STREAMING in os.environ:
                rig.stream_each_token()
            else:
                rig.requests()
            pipes[name].send((work, turns, runs))
            result, sent = pipes[name].recv(), len(rig.requests())
            if isinstance(result, str):
                print(f"  {name:<16}failed after {sent} turns: {result}")
                del seconds[name]
                continue
            if sent != turns * runs:
                print(f"  {name:<16}sent {sent} requests for {turns * runs} turns")
            seconds[name].append(result[0])
            stored[name].append(result[1])
    return seconds, stored


def _report(figures: dict[str, list[float]]) -> None:
    ours = {name: statistics.median(each) for name, each in figures.items() if name.startswith("rondel")}
    for name, each in figures.items():
        ratios = ", ".join(f"{own} {median / statistics.median(each):.3f}" for own, median in ours.items())
        print(f"  {name:<20}{spread(each):<28}against it: {ratios}")


def _enter(rig: Rig, name: str) -> Connection:
    (folder := rig.folder / name).mkdir()
    pipe = rig.spawn(_contend, name, rig.url, folder)
    pipe.send(("chain", 10, 1))  # To warm up.
    with suppress(EOFError, ConnectionError):
        if not isinstance(result := pipe.recv(), str):
            return pipe
        raise SystemExit(f"{name} failed: {result}")
    raise SystemExit(f"{name} did not start:\n{(folder / 'log').read_text()}")


def _contend(pipe: Connection, name: str, url: str, folder: Path) -> None:
    with (folder / "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    module = import_module(f"benchmarks.contenders.with_{name}")
    clock = time.process_time if STREAMING in os.environ else time.perf_counter

    async def serve() -> None:
        async with AsyncExitStack() as stack:
            contender = module.Contender()
            await contender.set_up(stack, url, folder)
            while True:
                work, turns, runs = await asyncio.to_thread(pipe.recv)
                weighed = work == "conversation"
                before, began = await contender.stored_bytes() if weighed else 0, clock()
                try:
                    await asyncio.gather(*(getattr(contender, work)(turns) for _ in range(runs)))
                except Exception as error:
                    pipe.send(f"{error.__cause__ or error}"[:200])
                    continue
                seconds = clock() - began
                pipe.send((seconds, await contender.stored_bytes() - before if weighed else 0))

    # Rondel is run as its commands run it. The peers are run as their docs show, but for the one that borrows that.
    is_as_rondel = name.startswith("rondel") or name == "by_hand_as_rondel"
    if is_as_rondel:
        gc.set_threshold(*COLLECTOR_THRESHOLDS)
    with suppress(EOFError):
        (event_loop.run if is_as_rondel else asyncio.run)(serve())
