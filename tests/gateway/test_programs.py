"""Unchanged programs on other makers' libraries are killed and resumed, under `rondel exec` and in functions."""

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
from support import eventually

PROGRAMS = Path(__file__).parent / "programs"
opt_in = pytest.mark.skipif(
    not os.environ.get("RONDEL_TEST_CLIENTS"), reason="opt in with `python3 dev.py test-clients`"
)


def answer(request):
    text = f"reply {hashlib.sha256(json.dumps(request.messages).encode()).hexdigest()[:8]}"
    return f"<better>{text}</better>" if "<better>" in request.system else text  # As DSPy asks.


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


def until_it_ends(command, env, model, is_fatal):
    """Run a script, kill it at each request that `is_fatal` picks, and start it again. Returns its last output."""
    script, held = model._default[0], []

    def holding(request):
        if not is_fatal(request):
            return script(request)
        held.append(request)
        return Reply("held", hold=threading.Event())

    model.script(holding)
    while True:
        before = len(held)
        with subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        ) as process:
            eventually(lambda before=before: process.poll() is not None or len(held) > before, seconds=200)
            if len(held) == before:
                assert process.returncode == 0
                return process.stdout.read()
            process.kill()


@opt_in
@pytest.mark.timeout(600)
@pytest.mark.parametrize("library", ["openai", "anthropic", "pydantic_ai", "agents", "langgraph"])
def test_a_library_is_billed_capped_and_replayed_with_no_change_to_its_client(
    library, bare_env, model, reader
):
    seen = set()

    def is_first_try_at_a_last_call(request):
        is_new = request.prompt not in seen
        seen.add(request.prompt)
        return is_new and request.prompt.endswith(" 2")

    model.script(lambda request: f"about {request.prompt}")
    until_it_ends(
        [sys.executable, PROGRAMS / "libraries.py", library], bare_env, model, is_first_try_at_a_last_call
    )
    runs = reader.runs()
    assert len(runs) == 16
    for run in map(reader.status, (each.id for each in runs)):
        sent = [request for request in model.requests if request.prompt.split()[0] == run.id]
        assert [call.output_tokens for call in reader.cost(run.id).calls if call.state == "answered"] == [
            request.usage["completion_tokens"] for request in sent if request.usage
        ]
        assert (run.cost.calls, run.cost.may_be_incomplete) == (len(sent), False), run.warnings
        assert {bool(request.body.get("stream")) for request in sent} == {"streamed" in run.id}
        if run.id.endswith("capped"):
            assert (run.stop_reason, len(sent)) == ("budget", 2)
        else:
            assert run.output == [f"about {run.id} {number}" for number in range(3)]
            assert [request.prompt[-1] for request in sent] == list("0122")


@opt_in
def test_an_agent_of_a_hundred_calls_with_tools_is_killed_twice_and_ends_as_a_clean_run_does(
    bare_env, model, reader
):
    def adding(request):
        squares = [int(each["content"]) for each in request.messages if each["role"] == "tool"]
        return (
            str(sum(squares))
            if len(squares) == 99
            else Reply(tool_calls=[("square", {"number": len(squares)})])
        )

    command = [sys.executable, PROGRAMS / "agent_with_tools.py"]
    model.script(adding)
    clean = until_it_ends([*command, "clean"], bare_env, model, lambda _: False)
    model.script(adding)
    killed = until_it_ends(
        [*command, "killed"], bare_env, model, lambda request: request.number in (130, 180)
    )
    assert killed == clean == f"{sum(number**2 for number in range(99))}\n"
    cost = reader.status("killed").cost
    assert (len(model.requests), cost.calls, cost.unconfirmed_calls) == (202, 102, 2)
