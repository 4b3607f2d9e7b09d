"""Runs the benchmarks that are named, or all of them, and prints their figures."""

from __future__ import annotations

import argparse
import platform
from importlib.metadata import version

from benchmarks import (
    alone,
    batches,
    economy,
    gateway,
    growth,
    noise,
    page,
    repository,
    side_by_side,
    team,
    tokens,
)
from benchmarks.rig import Rig

BENCHMARKS = {
    "chain": side_by_side.chain,
    "many": side_by_side.many,
    "conversation": side_by_side.conversation,
    "latency": side_by_side.latency,
    "tokens": tokens.cpu,
    "streamed": side_by_side.streamed,
    "streams": alone.streams,
    "scale": alone.scale,
    "growth": growth.ledger,
    "export": growth.export,
    "commands": alone.commands,
    "gateway": gateway.overhead,
    "repository": repository.tries,
    "noise": noise.simulate,
    "sandbox": repository.sandbox,
    "batches": batches.sizes,
    "economy": economy.batches,
    "page": page.opening,
    "team": team.sizing,
    "commits": team.commits,
}
_PACKAGES = ("temporalio", "openai", "pydantic-ai-slim", "dbos", "langgraph")

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python3 dev.py bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--only", action="append", choices=side_by_side.CONTENDERS, help="Leave out the other peers."
    )
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark `{min(unknown)}`; choose from {', '.join(BENCHMARKS)}")
    print(
        f"Python {platform.python_version()}, " + ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    )
    for name in options.names or BENCHMARKS:
        print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
        with Rig(options.repeats, options.only) as rig:
            BENCHMARKS[name](rig)
