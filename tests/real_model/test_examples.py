"""The examples against a real model, with a kill and a resume. Opt in with `python3 dev.py test-real`."""

import os
import re
import sys
import time
from collections import Counter

import pytest

from real_model import llama
from support import EXAMPLES, ROOT, eventually

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("RONDEL_TEST_REAL_MODEL"), reason="opt in with `python3 dev.py test-real`"
    ),
    pytest.mark.timeout(1800),
]


@pytest.fixture
def context():
    return 8192


@pytest.fixture
def server_log(context, tmp_path, rondel_env, monkeypatch):
    # With the cache off, its log counts every prompt token. The penalty keeps a small model from looping.
    options = ["-c", str(context), "--seed", "7", "--no-cache-prompt", "--repeat-penalty", "1.15", "-t", "1"]
    with llama.serving(log := tmp_path / "llama.log", *options) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("RONDEL_MODEL", "smollm2")
        yield log


def counted_in(log):
    found = re.findall(
        r"prompt eval time =.*?/\s+(\d+) tokens.*?\s+eval time =.*?/\s+(\d+) tokens", log.read_text(), re.S
    )
    return [(int(read), int(written)) for read, written in found]


def answered_tokens(calls):
    return [(call.input_tokens, call.output_tokens) for call in calls if call.state == "answered"]


@pytest.mark.parametrize(
    ("flow", "text", "protocol"),
    [
        # llama.cpp enforces a schema only on Chat Completions, and this model cannot follow one unaided.
        pytest.param("essay.yaml", f"@{EXAMPLES / 'essay.md'}", "chat", id="essay-chat"),
        *(
            pytest.param(
                "plan.yaml", "Move a 12-person office across town in one day", name, id=f"plan-{name}"
            )
            for name in ("chat", "responses", "messages")
        ),
    ],
)
def test_an_example_survives_a_kill_and_its_tokens_match_the_servers(
    flow, text, protocol, server_log, config, cli, reader
):
    config(f'[providers.openai]\nprotocol = "{protocol}"\n')
    began = time.monotonic()
    running = cli.spawn("run", EXAMPLES / flow, text, "--id", "real")
    eventually(lambda: server_log.read_text().count("processing task") == 2, seconds=600)
    time.sleep(0.3)
    running.kill()
    running.wait()

    run = cli.json("resume", "real", status=(0, 3), timeout=1500)

    calls = reader.cost("real").calls
    assert (answered := answered_tokens(calls)) == counted_in(server_log)
    assert [call.state for call in calls if call.state != "answered"] == ["unconfirmed"]
    assert len(calls) == server_log.read_text().count("processing task")
    assert run["status"] == "completed"
    assert run["turns"] == len(answered)
    assert len(run["output"].split()) > 5
    print(f"\n{flow} over {protocol}: {run['stop_reason']} in {time.monotonic() - began:.0f} s")
    print(run["cost"], run["loops"], run["output"], sep="\n")


def test_a_script_under_exec_survives_a_kill_and_its_tokens_match_the_servers(server_log, cli, reader):
    script = ROOT / "examples" / "own_loop.py"
    running = cli.spawn("exec", "--id", "real", sys.executable, script, "tea", "smollm2")
    eventually(lambda: server_log.read_text().count("processing task") == 3, seconds=600)
    time.sleep(0.3)
    running.kill()
    running.wait()
    resumed = cli("resume", "real", timeout=1500)
    calls = reader.cost("real").calls
    assert "Replayed 2 calls" in resumed.stderr
    assert answered_tokens(calls) == counted_in(server_log)
    assert len(calls) == server_log.read_text().count("processing task")
    print(f"\nown_loop.py: {reader.status('real').cost}\n{resumed.stdout}")


@pytest.mark.parametrize("candidates", [1, 3])
def test_an_optimize_survives_a_kill_and_ends_better_than_it_began(candidates, server_log, cli, reader):
    prompt = "Attempt {{ iteration }}.{{ candidate }}. Write one sentence about tea, like this one: {{ best.value }}"
    loop = {
        "start": "input",
        "propose": [{"prompt": prompt, "temperature": 1, "max_tokens": 30}],
        "measure": [{"id": "letters", "shell": "wc -c", "stdin": "{{ draft }}", "json": True}],
        "require": "draft.toLowerCase().includes('tea')",
        "minimize": "Math.abs(letters - 100)",
        "candidates": candidates,
        "max_iterations": 12 // candidates,
    }
    running = cli.spawn("run", cli.file({"steps": [{"optimize": loop}]}), "Tea is good.", "--id", "real")
    eventually(lambda: server_log.read_text().count("processing task") >= 5, seconds=600)
    running.kill()
    running.wait()
    run = cli.json("resume", "real", timeout=1500)
    assert run["output"]["score"] < run["output"]["start_score"]
    tries = reader.tries("real")
    assert run["turns"] == len(tries) == 12
    print(
        f"\n{candidates} candidates: {run['output']}, {sum(made.kept for made in tries)} kept, {run['cost']}"
    )


@pytest.mark.parametrize("context", [1024])
def test_a_talk_runs_to_three_times_the_context(context, server_log, client):
    parties = [
        {"name": name, "instructions": f"You argue for {drink}, in a few sentences.", "max_tokens": 120}
        for name, drink in (("Ada", "tea"), ("Bo", "coffee"))
    ]
    talk = {"topic": "Which is better, tea or coffee?", "parties": parties, "max_rounds": 30, "compact": True}
    status = client.run({"steps": [{"talk": talk}]})
    assert status.error is None, status.error
    calls, turns = client.get(status.id).cost().calls, client.get(status.id).transcript()
    assert answered_tokens(calls) == counted_in(server_log)
    # A party's own words are the last call at its path, after any summaries.
    spoken = {call.path: call.output_tokens for call in calls}
    said = sum(spoken.values())
    print(
        f"{said} tokens said in {len(spoken)} turns, of {len(calls)} calls; {Counter(turn.note for turn in turns)}"
    )
    assert said >= 3 * context
