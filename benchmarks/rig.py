"""What every benchmark stands on: a folder, an endpoint in a process of its own, and Rondel's commands."""

from __future__ import annotations

import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

MODEL = "gpt-4o-mini"
REPLY_BYTES = 2048
TOKENS, SECONDS_A_TOKEN = 500, 0.002
RONDEL = (sys.executable, "-m", "rondel")


class Rig(ExitStack):
    def __init__(self, repeats: int, only: Sequence[str] | None) -> None:
        super().__init__()
        self.repeats, self.only = repeats, only

    def __enter__(self) -> Self:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._endpoint = self.spawn(_endpoint)
        self.url: str = self._endpoint.recv()
        self.env = settings_for(self.url, self.folder / "home")
        self.callback(
            lambda: subprocess.run([*RONDEL, "down"], env=os.environ | self.env, capture_output=True)
        )
        return self

    def spawn(self, serve: Callable[..., None], *arguments: Any) -> Connection:
        """`serve` gets the other end of the pipe, and returns when that is closed."""
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, *arguments))
        process.start()
        theirs.close()
        self.callback(process.join)
        self.callback(ours.close)
        return ours

    def requests(self, delay: float = 0, chunks: int | None = None) -> list[tuple[float, str]]:
        """When each request since the last call came, and how it began. Later replies take `delay` seconds."""
        self._endpoint.send((delay, chunks))
        return list(self._endpoint.recv())

    def stream_each_token(self) -> None:
        """From now on reply as real providers do, though faster."""
        self.requests(TOKENS * SECONDS_A_TOKEN, TOKENS)

    def rondel(self, *arguments: str) -> float:
        """The seconds that a command took."""
        began = time.monotonic()
        subprocess.run(
            [*RONDEL, *arguments], env=os.environ | self.env, cwd=self.folder, check=True, capture_output=True
        )
        return time.monotonic() - began

    def server(self, *arguments: str) -> subprocess.Popen[str]:
        """A command that runs until the benchmark ends, once it is ready."""
        log = self.folder / f"{os.urandom(4).hex()}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*RONDEL, *arguments, "--log-level", "info"],
                env=os.environ | self.env,
                cwd=self.folder,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
            )
        self.callback(process.communicate)
        self.callback(process.terminate)
        while "worker ready" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        return process


def settings_for(url: str, home: Path) -> dict[str, str]:
    """Whatever the shell has set, nothing here reaches a real provider or a real store."""
    unset = ("TEMPORAL_ADDRESS", "TEMPORAL_PROFILE", "RONDEL_DATABASE_URL", "RONDEL_MODEL")
    return dict.fromkeys(unset, "") | {
        "RONDEL_HOME": str(home),
        "OPENAI_BASE_URL": url,
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": "none",
    }


def chain_of(turns: int, model: str = MODEL) -> dict[str, Any]:
    body = [{"id": "draft", "prompt": "Improve: {{ previous.draft }}"}]
    return {
        "model": model,
        "steps": [{"repeat": {"max_iterations": turns, "until": {"marker": "DONE"}, "steps": body}}],
    }


def spread(figures: Sequence[float], digits: int = 1) -> str:
    return f"{statistics.median(figures):.{digits}f} ({min(figures):.{digits}f} to {max(figures):.{digits}f})"


def _endpoint(pipe: Connection) -> None:
    from rondel.testing import Reply, Request, ScriptedModel

    seen: list[tuple[float, str]] = []
    delay, chunks, chance = 0.0, None, random.Random(1)
    words = [chance.randbytes(chance.randint(1, 4)).hex() for _ in range(200_000)]

    def answer(request: Request) -> Reply:
        seen.append((request.at, request.prompt[:40]))
        model.requests.clear()  # A long conversation's requests would fill the memory.
        first = chance.randrange(len(words) - 500)
        return Reply(
            " ".join(words[first : first + 500])[: REPLY_BYTES - 1] + ".", delay=delay, chunks=chunks
        )

    with ScriptedModel(answer) as model:
        pipe.send(model.url)
        try:
            while True:
                delay, chunks = pipe.recv()
                pipe.send(seen)
                seen.clear()
        except EOFError:
            return
