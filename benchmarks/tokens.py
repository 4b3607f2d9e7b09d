"""The CPU of a turn whose reply comes in a chunk for each token, beside the makers' own streaming loops."""

from __future__ import annotations

import asyncio
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from benchmarks.rig import MODEL, TOKENS, Rig, chain_of, spread
from rondel import Client

_AT_ONCE, _TURNS = 4, 2
_PROTOCOLS = ("chat", "responses", "messages")
_PROGRAM = (
    "import json, os, urllib.request\n"
    "for turn in range({turns}):\n"
    "    body = dict(model='{model}', stream=True, messages=[dict(role='user', content=str(turn))])\n"
    "    headers = dict(authorization='Bearer ' + os.environ['OPENAI_API_KEY'])\n"
    "    url = os.environ['OPENAI_BASE_URL'] + '/chat/completions'\n"
    "    urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).read()\n"
)


def cpu(rig: Rig) -> None:
    """replies of 500 chunks 2 ms apart, 4 at once, in ms of CPU a turn"""
    (home := Path(rig.env["RONDEL_HOME"])).mkdir()
    urls = {"chat": rig.url, "responses": rig.url, "messages": rig.url.removesuffix("/v1")}
    (home / "config.toml").write_text(
        "".join(
            f'[providers.{name}]\nbase_url = "{url}"\nprotocol = "{name}"\n' for name, url in urls.items()
        )
    )
    worker, client = (
        psutil.Process(rig.server("worker", "--allow-shell").pid),
        rig.enter_context(Client(env=rig.env)),
    )
    (rig.folder / "program.py").write_text(_PROGRAM.format(turns=_TURNS, model=MODEL))
    metered = {"steps": [{"shell": f"python3 -S {rig.folder}/program.py", "metered": True}]}

    def on_the_worker(flow: dict[str, Any]) -> float:
        before = sum(worker.cpu_times()[:2])
        assert [run.result().turns for run in [client.start(flow) for _ in range(_AT_ONCE)]] == [
            _TURNS
        ] * _AT_ONCE
        return float(sum(worker.cpu_times()[:2]) - before)

    def in_a_loop(pipe: Connection, protocol: str) -> float:
        pipe.send(protocol)
        return float(pipe.recv())

    plain, tuned = (rig.spawn(_makers_loops, rig.url, is_tuned) for is_tuned in (False, True))
    measures: dict[tuple[str, str], Callable[[], float]] = {
        ("chat", "Rondel's gateway"): partial(on_the_worker, metered)
    }
    for protocol in _PROTOCOLS:
        measures[protocol, "the maker's loop"] = partial(in_a_loop, plain, protocol)
        measures[protocol, "the same on uvloop and aiohttp"] = partial(in_a_loop, tuned, protocol)
        measures[protocol, "Rondel"] = partial(on_the_worker, chain_of(_TURNS, f"{protocol}/{MODEL}"))
    for measure in measures.values():  # To warm up.
        measure()
    rig.stream_each_token()
    figures = defaultdict(list)
    for _ in range(rig.repeats):
        for name, measure in measures.items():
            figures[name].append(measure() * 1000 / (_AT_ONCE * _TURNS))
    for (protocol, who), each in sorted(figures.items()):
        ratio = statistics.median(each) / statistics.median(figures[protocol, "the maker's loop"])
        print(f"  {protocol:<11}{who:<32}{spread(each):<26}{ratio:.2f} of the maker's loop")


def _makers_loops(pipe: Connection, url: str, is_tuned: bool) -> None:
    import anthropic
    import openai
    import uvloop

    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        del os.environ[name]
    asked: Any = [{"role": "user", "content": "Go on."}]

    async def serve() -> None:
        def options(sdk: Any) -> dict[str, Any]:
            return {"api_key": "none", "http_client": sdk.DefaultAioHttpClient() if is_tuned else None}

        gpt = openai.AsyncOpenAI(base_url=url, **options(openai))
        claude = anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), **options(anthropic))
        streams: dict[str, Callable[[], Awaitable[Any]]] = {
            "chat": partial(gpt.chat.completions.create, model=MODEL, messages=asked, stream=True),
            "responses": partial(gpt.responses.create, model=MODEL, input=asked, stream=True),
            "messages": partial(
                claude.messages.create, model=MODEL, messages=asked, max_tokens=TOKENS, stream=True
            ),
        }

        async def chain(protocol: str) -> None:
            for _ in range(_TURNS):
                async for _ in await streams[protocol]():
                    pass

        async with gpt, claude:
            while True:
                protocol = await asyncio.to_thread(pipe.recv)
                began = time.process_time()
                await asyncio.gather(*(chain(protocol) for _ in range(_AT_ONCE)))
                pipe.send(time.process_time() - began)

    with suppress(EOFError):
        (uvloop.run if is_tuned else asyncio.run)(serve())
