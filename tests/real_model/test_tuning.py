"""One prompt is tuned on a public labelled set, by `optimize` and by GEPA, with the same model, cases and calls.

The set is CLINC150 (Larson and others, 2019; CC BY 3.0). Set RONDEL_TEST_CLINC to the folder `data` of its
repository, `clinc/oos-eval` on GitHub.
"""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest

from real_model import llama
from rondel_core.optimizing.cases import split_cases

HERE, DATA = Path(__file__).parent, os.environ.get("RONDEL_TEST_CLINC")
START, CALLS = "Say whether the message is about banking, travel or food.", 500
TOPICS = {"banking": "banking", "travel": "travel", "kitchen_and_dining": "food"}

pytestmark = [
    pytest.mark.skipif(not DATA, reason="set RONDEL_TEST_CLINC, and run `python3 dev.py test-real`"),
    pytest.mark.timeout(3600),
]


@pytest.fixture
def split(tmp_path, rondel_env, monkeypatch):
    intents, data = (json.loads(Path(DATA, name).read_text()) for name in ("domains.json", "data_full.json"))
    cases = [
        {"text": text, "topic": topic}
        for domain, topic in TOPICS.items()
        for text in random.Random(0).sample(
            [text for text, intent in data["test"] if intent in intents[domain]], 40
        )
    ]
    Path("topics.jsonl").write_text("".join(f"{json.dumps(case)}\n" for case in cases))
    with llama.serving(
        tmp_path / "llama.log", "-c", "4096", "-t", "1", model="HuggingFaceTB/SmolLM2-360M-Instruct"
    ) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("RONDEL_MODEL", "smollm2")
        yield split_cases(cases, 0.3)


def test_with_optimize(split, cli):
    run = cli.json(
        "run",
        shutil.copy(HERE / "topics.yaml", "."),
        START,
        "--max-calls",
        str(CALLS),
        "--id",
        "job",
        status=3,
        timeout=3000,
    )
    print(cli("tries", "job").stdout, run["output"], run["cost"], sep="\n")
    assert (run["output"]["held_out"]["cases"], run["cost"]["calls"] <= CALLS) == (len(split.held_out), True)


def test_with_gepa(split, cli):
    Path("split.json").write_text(json.dumps([split.tuning, split.held_out]))
    cli(
        "exec",
        "--id",
        "job",
        "--",
        sys.executable,
        str(HERE / "with_gepa.py"),
        START,
        str(CALLS),
        timeout=3000,
    )
    run = cli.json("status", "job")
    print(run["output"], run["cost"], sep="\n")
    assert run["cost"]["calls"] >= CALLS
    assert 0 <= json.loads(run["output"])["score"] <= 1
