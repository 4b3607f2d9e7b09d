"""What one turn costs on an instant endpoint: Rondel beside a hand-written Temporal loop.

Each contender runs one chain of turns with 2 KB replies. They take turns, and the medians are printed.
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from multiprocessing.connection import Connection

from by_hand import Chain, Turns
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import Worker

from rondel import AsyncClient
from rondel._settings import load_settings
from rondel.testing import ScriptedModel
from rondel_worker.binary import find_or_fetch_binary
from rondel_worker.embedded import TUNING, EmbeddedEngine

Contender = Callable[[int], Awaitable[object]]


def endpoint(pipe: Connection) -> None:
    with ScriptedModel(lambda request: f"{request.number:8} " * 228) as model:
        pipe.send(model.url)
        pipe.recv()


async def by_hand(stack: AsyncExitStack, url: str, database: str, tuning: Sequence[str]) -> Contender:
    server = await WorkflowEnvironment.start_local(
        dev_server_existing_path=str(find_or_fetch_binary(load_settings())),
        dev_server_database_filename=database,
        dev_server_extra_args=tuning,
        dev_server_log_level="never",
    )
    await stack.enter_async_context(server)
    await stack.enter_async_context(
        Worker(server.client, task_queue="chain", workflows=[Chain], activities=[Turns(url).turn])
    )
    return lambda turns: server.client.execute_workflow(
        Chain.run, turns, id=str(uuid.uuid4()), task_queue="chain"
    )


async def rondel(stack: AsyncExitStack, url: str, home: str) -> Contender:
    env = {"RONDEL_HOME": home, "OPENAI_BASE_URL": url, "TEMPORAL_ADDRESS": "", "RONDEL_DATABASE_URL": ""}
    stack.callback(EmbeddedEngine(load_settings(env)).stop)
    client = await stack.enter_async_context(AsyncClient(worker=True, env=env))

    async def chain(turns: int) -> None:
        body = [{"id": "draft", "prompt": "Improve: {{ previous.draft }}"}]
        loop = {"max_iterations": turns, "until": {"marker": "DONE"}, "steps": body}
        run = await (await client.start({"model": "gpt-4o-mini", "steps": [{"repeat": loop}]})).result()
        assert run.turns == run.cost.calls == turns

    return chain


async def measure(url: str, turns: int, repeats: int) -> None:
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        contenders = {
            "by hand, default server": await by_hand(stack, url, f"{folder}/default.db", ()),
            "by hand, tuned server": await by_hand(stack, url, f"{folder}/tuned.db", TUNING),
            "Rondel": await rondel(stack, url, f"{folder}/home"),
        }
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for contender in contenders.values():
            await contender(10)
        for _ in range(repeats):
            for name, contender in contenders.items():
                began = time.perf_counter()
                await contender(turns)
                times[name].append((time.perf_counter() - began) / turns * 1000)
    ours = statistics.median(times["Rondel"])
    for name, each in times.items():
        median = statistics.median(each)
        print(
            f"{name:<25}{median:6.1f} ms a turn ({min(each):.1f} to {max(each):.1f}); Rondel takes {ours / median:.2f} of that"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=endpoint, args=(theirs,), daemon=True)
    process.start()
    asyncio.run(measure(ours.recv(), options.turns, options.repeats))
    ours.send("stop")
    process.join()
