"""Unchanged programs under `rondel exec` are killed at their fifth call, and resumed."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rondel.testing import Reply
from rondel_client.temporal.embedded.binary import installed_binary
from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_formats.settings_files import load_settings

PROGRAMS = Path(__file__).parent / "programs"
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "LANGSMITH_TRACING": "false", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
opt_in = pytest.mark.skipif(
    not os.environ.get("RONDEL_TEST_CLIENTS"), reason="opt in with `python3 dev.py test-clients`"
)


def answer(request):
    text = f"reply {hashlib.sha256(json.dumps(request.messages).encode()).hexdigest()[:8]}"
    return f"<better>{text}</better>" if "<better>" in request.system else text  # As DSPy asks.


@pytest.fixture
def bare_env(rondel_env, model, tmp_path):
    """Nothing of this machine's but its PATH."""
    # Starting the engine here finds or fetches its binary, which a program with another HOME could not.
    (engine := EmbeddedEngine(settings := load_settings())).attach()
    engine.detach()
    claude = {"ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"), "ANTHROPIC_API_KEY": "scripted-model-key"}
    own = {
        "HOME": str(tmp_path),
        "PATH": os.environ["PATH"],
        "RONDEL_TEMPORAL_BIN": str(installed_binary(settings)),
    }
    return rondel_env | claude | NO_TELEMETRY | own


@pytest.mark.parametrize(
    "program",
    [
        *(f"on_openai.py {way}" for way in ("plain", "awaited", "streamed")),
        "on_anthropic.py",
        pytest.param("on_openai.py responses", marks=pytest.mark.long),
        *(
            pytest.param(name, marks=opt_in)
            for name in ("on_pydantic_ai.py", "on_langgraph.py", "on_dspy.py", "on_node.mjs")
        ),
    ],
)
@pytest.mark.long
def test_four_calls_are_replayed_and_the_output_is_a_clean_runs(program, bare_env, model, reader):
    name, *arguments = program.split()
    command = [
        "node" if name.endswith(".mjs") else sys.executable,
        shutil.copy(PROGRAMS / name, "."),
        *arguments,
    ]
    if name.endswith(".mjs"):
        subprocess.run(
            ["npm", "install", "--silent", "--ignore-scripts", "--prefix", ".", "openai"], check=True
        )
    options = {"env": bare_env, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    rondel = [sys.executable, "-m", "rondel"]
    model.script(answer)
    clean = subprocess.run(command, check=True, **options).stdout
    assert len(clean.splitlines()) == len(model.requests) == 7

    model.requests.clear()
    model.script(*[answer] * 4, Reply("held", hold=threading.Event()), answer)
    with subprocess.Popen([*rondel, "exec", "--id", "job", "--", *command], **options) as running:
        model.wait_for(5)
        running.kill()
    resumed = subprocess.run([*rondel, "resume", "job"], stderr=subprocess.PIPE, **options)

    assert (resumed.returncode, resumed.stdout) == (0, clean), resumed.stderr
    assert "Replayed 4 calls, which saved $" in resumed.stderr
    assert "differs" not in resumed.stderr
    assert len(model.requests) == 8
    assert model.requests[5].messages == model.requests[4].messages
    calls = reader.cost("job").calls
    assert [call.state for call in calls] == [*["answered"] * 4, "unconfirmed", *["answered"] * 3]
    assert [call.output_tokens for call in calls] == [
        request.usage and request.usage["completion_tokens"] for request in model.requests
    ]
    assert [turn.text.count("reply ") for turn in reader.transcript("job")] == [1] * 7
