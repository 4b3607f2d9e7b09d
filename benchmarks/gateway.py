"""What the gateway adds to a program's calls, how quickly it replays them, and what it stores."""

from __future__ import annotations

import json
import os
import sqlite3
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.rig import MODEL, RONDEL, Rig

_CALLS, _CONVERSATION = 1000, 500


def overhead(rig: Rig) -> None:
    """a program on `openai`, alone, under `rondel exec` and in a durable function; one run of each"""
    alone, paid, replayed = (_figures(rig, "calls", way) for way in ("alone", "exec", "exec"))
    print(
        f"  a call, median of {_CALLS}: {alone['call']:.1f} ms alone, {paid['call']:.1f} ms through the gateway"
    )
    print(f"  replayed: {1000 / replayed['mean']:.0f} calls a second")
    hooked, replayed = (_figures(rig, "calls", "hook") for _ in range(2))
    print(
        f"  in a durable function: {hooked['call']:.1f} ms, and {1000 / replayed['mean']:.0f} replayed a second"
    )
    rig.requests(delay=0.4)
    alone, paid = (_figures(rig, "streams", way) for way in ("alone", "exec"))
    print(
        f"  the first token of a 400 ms stream: {alone['call']:.1f} ms alone, {paid['call']:.1f} ms through it"
    )
    rig.requests()
    before, talk = _stored(rig), _figures(rig, "conversation", "exec")
    ratio = (_stored(rig) - before) / talk["text"]
    print(f"  a conversation of {_CONVERSATION} streamed calls is stored in {ratio:.1f} times its text")
    print(
        f"  its calls: {_figures(rig, 'conversation', 'alone')['call']:.1f} ms alone, {talk['call']:.1f} ms through it"
    )


def _figures(rig: Rig, job: str, way: str) -> dict[str, float]:
    under = [*RONDEL, "exec", "--id", job] if way == "exec" else []
    root = str(Path(__file__).parent.parent)
    command = [*under, sys.executable, "-m", "benchmarks.gateway", job, way]
    done = subprocess.run(
        command,
        env=os.environ | rig.env | {"PYTHONPATH": root},
        input=b"",
        capture_output=True,
        cwd=rig.folder,
    )
    assert done.stdout, done.stderr
    return dict(json.loads(done.stdout))


def _stored(rig: Rig) -> int:
    with closing(sqlite3.connect(rig.folder / "home" / "rondel.db")) as store:
        store.execute("VACUUM")
        return int(
            store.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]
        )


def _program(job: str) -> None:
    import openai

    client, times, text = openai.OpenAI(), [], 0
    messages: list[Any] = []
    for number in range({"calls": _CALLS, "streams": 20, "conversation": _CONVERSATION}[job]):
        messages = [
            *(messages if job == "conversation" else []),
            {"role": "user", "content": f"Go on, {number}."},
        ]
        began = time.perf_counter()
        if job == "calls":
            client.chat.completions.create(model=MODEL, messages=messages)
            times.append(time.perf_counter() - began)
            continue
        chunks = client.chat.completions.create(model=MODEL, messages=messages, stream=True)
        first = next(chunks)
        first_came = time.perf_counter()
        reply = "".join(chunk.choices[0].delta.content or "" for chunk in (first, *chunks))
        times.append((first_came if job == "streams" else time.perf_counter()) - began)
        messages.append({"role": "assistant", "content": reply})
        text += len(reply) + len(messages[-2]["content"])
    print(
        json.dumps(
            {"call": 1000 * statistics.median(times), "mean": 1000 * statistics.mean(times), "text": text}
        )
    )
    sys.exit(1)  # A failed run, so that the same command replays it.


if __name__ == "__main__":
    if sys.argv[2] == "hook":
        import rondel

        rondel.durable(verbose=False)(_program).start(sys.argv[1], run_id="hooked")
    else:
        _program(sys.argv[1])
