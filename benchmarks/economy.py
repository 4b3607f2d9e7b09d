"""A large `for_each` under `economy`, against the tests' stand-in for the providers' batch APIs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.rig import RONDEL, Rig


def batches(rig: Rig) -> None:
    """items of two steps in providers' batches: the batches, the price, and the memory"""
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from providers.batch_desk import MODELS, BatchDesk, config_for

    steps = [{"prompt": "Sum up: {{ item }}"}, {"prompt": "Give a title to: {{ previous_result }}"}]
    flow = {
        "model": MODELS["responses"],
        "steps": [{"for_each": {"file": "items.txt", "concurrency": 16, "steps": steps}}],
    }
    (rig.folder / "flow.json").write_text(json.dumps(flow))
    (home := Path(rig.env["RONDEL_HOME"])).mkdir(mode=0o700, exist_ok=True)
    for count in (500, 5000):
        (rig.folder / "items.txt").write_text(
            "".join(f"Document {n}. {'Some words. ' * 40}\n" for n in range(count))
        )
        outputs, prices = [], []
        for economy in ("8h", "off"):
            with BatchDesk() as desk:
                desk.script(lambda request: f"About {request.prompt[:60]}")
                (home / "config.toml").write_text(config_for(desk.url))
                status, seconds, megabytes = _run(rig, economy)
                assert float(status["cost"]["usd"]) == float(desk.usd)
                outputs.append(status["output"])
                prices.append(desk.usd)
                print(
                    f"  {count:,}, {economy}: {len(desk.batches)} batches, ${desk.usd}, {seconds:.0f} s, {megabytes:.0f} MB"
                )
        print(
            f"  {prices[0] / prices[1]:.4f} of the usual price; the same outputs: {outputs[0] == outputs[1]}"
        )
    (home / "config.toml").unlink()


def _run(rig: Rig, economy: str) -> tuple[dict, float, float]:
    """The run's status, its seconds, and the most memory that its process held."""
    command, began, most = (
        [*RONDEL, "run", "flow.json", "--economy", economy, "--json", "--quiet"],
        time.monotonic(),
        0,
    )
    with (rig.folder / "status.json").open("w") as file:
        process = psutil.Popen(
            command, env=os.environ | rig.env, cwd=rig.folder, stdout=file, stdin=subprocess.DEVNULL
        )
        while process.poll() is None:
            most = max(most, process.memory_info().rss)
            time.sleep(0.1)
    return json.loads((rig.folder / "status.json").read_text()), time.monotonic() - began, most / 1e6
