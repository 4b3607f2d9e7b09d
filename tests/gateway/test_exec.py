"""`rondel exec` and metered commands."""

import os
import random
import re
import shutil
import signal
import sys
import threading
from decimal import Decimal
from pathlib import Path

import pytest

from rondel import Client, InputError
from rondel.testing import Reply
from support import EXAMPLES, ROOT, eventually, flow, in_bash, is_alive

ASKING = Path(__file__).parent / "programs" / "asking.py"
SWARM = """
import threading
from asking import ask

def insist(number):
    for round in range(100):
        while True:
            try:
                ask(f"Question {number}, round {round}. " * 40, max_tokens=None if round else 200)
                break
            except Exception:
                pass

threads = [threading.Thread(target=insist, args=(number,)) for number in range(50)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
"""


@pytest.fixture(autouse=True)
def _asking(model):
    shutil.copy(ASKING, ".")
    model.script(lambda request: f"reply {request.number}")


def python(code):
    return [sys.executable, "-c", f"from asking import *\n{code}"]


def metered(code, **more):
    Path("program.py").write_text(f"from asking import *\n{code}")
    return {"id": "own", "shell": f"{sys.executable} program.py", "metered": True, "as_text": True, **more}


@pytest.mark.long
def test_input_output_and_status_pass_through_and_no_real_key_does(cli, reader, model):
    code = "print(ask(sys.stdin.read()), json.dumps(dict(os.environ))); print('note', file=sys.stderr); sys.exit(7)"
    own = {
        "SEARCH_API_KEY": "search-key-123",
        "GROQ_API_KEY": "groq-key-12345",
        "COPY": model.env["OPENAI_API_KEY"],
    }
    done = cli.but(**own)("exec", "--id", "job", "--tag", "a=b", *python(code), stdin="Piped.", status=7)
    assert done.stdout.startswith("reply 1 {")
    assert "note\n" in done.stderr
    assert [key in done.stdout for key in own.values()] == [True, False, False]
    assert model.requests[0].headers["authorization"] == "Bearer scripted-model-key"
    run = reader.status("job")
    assert (run.status, run.program.exit_code, run.tags) == ("failed", 7, {"a": "b"})
    assert reader.transcript("job", prompts=True)[0].prompt == [{"role": "user", "content": "Piped."}]
    assert b"search-key-123" not in b"".join(path.read_bytes() for path in Path().glob("rondel.db*"))

    assert cli("resume", "job", status=7).stdout.startswith("reply 1 {")
    assert len(model.requests) == 1
    assert "cannot be steered" in cli("steer", "job", "Shorter.", status=2).stderr


@pytest.mark.long
def test_fifty_calls_that_retry_on_every_error_never_pass_the_budget_and_a_fork_goes_on(cli, model, reader):
    pick, all_in_flight = random.Random(0), threading.Event()

    def answer(request):
        usage = {"prompt_tokens": len(request.prompt), "completion_tokens": request.body["max_tokens"] // 2}
        if request.number == 50:
            all_in_flight.set()
        return Reply("reply", usage=usage, delay=pick.random() / 5, hold=all_in_flight)

    model.script(answer)
    done = cli("exec", "--id", "job", "--max-usd", 0.05, sys.executable, "-c", SWARM, status=3)
    billed = sum(
        each.usage["prompt_tokens"] * Decimal("0.15") + each.usage["completion_tokens"] * Decimal("0.6")
        for each in model.requests
    )
    assert Decimal("0.04") < billed / 10**6 <= Decimal("0.05")
    assert reader.cost("job").usd == billed / 10**6
    assert "rondel fork job --max-usd" in done.stderr

    paid = [request.prompt for request in model.requests]
    cli("fork", "job", "--max-usd", 0.06, "--id", "more", status=3)
    assert reader.status("more").cost.reused_usd > 0
    assert not set(paid) & {request.prompt for request in model.requests[len(paid) :]}


@pytest.mark.long
def test_a_changed_prompt_replays_what_came_before_and_strict_pays_nothing(cli, model, reader):
    command = (
        "exec",
        "--id",
        "job",
        "sh",
        "-c",
        f"{sys.executable} asking.py $(cat prompts) && test -e enough",
    )
    Path("prompts").write_text("one two three four")
    cli(*command, status=1)
    Path("prompts").write_text("one two THREE four")
    Path("enough").touch()

    stopped = cli("resume", "job", "--strict", status=1)
    said = 'Call 3 differs from the record at `messages[0].content`: it was "three", and is now "THREE".'
    assert said in stopped.stderr
    assert (stopped.stdout, len(model.requests)) == ("reply 1\nreply 2\n", 4)

    resumed = cli("resume", "job", "--no-strict")
    assert resumed.stdout.split("\n") == ["reply 1", "reply 2", "reply 5", "reply 4", ""]
    assert said in resumed.stderr
    assert "Replayed 3 calls" in resumed.stderr


@pytest.mark.long
def test_a_program_that_makes_no_call_and_one_that_is_not_there(cli):
    assert "made no call" in cli("exec", "true").stderr
    assert "as in: python asking.py" in cli("exec", "asking.py", status=2).stderr


@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
@pytest.mark.long
def test_a_program_does_not_outlive_its_worker_or_run_beside_its_successor(cli, reader, ending):
    script = "if test -e first; then cat /proc/$(cat first)/stat > seen || true; else echo $$ > first; exec sleep 600; fi"
    worker = cli.spawn("exec", "--id", "job", "sh", "-c", script)
    first = eventually(lambda: int(Path("first").read_text()), (OSError, ValueError))
    worker.send_signal(ending)
    eventually(lambda: reader.status("job").waiting_for == "worker")
    assert eventually(
        lambda: [is_alive(first)] if ending == signal.SIGSTOP or not is_alive(first) else None
    ) == [ending == signal.SIGSTOP]
    cli("resume", "job")
    assert Path("seen").read_text().rpartition(") ")[2][:1] in ("", "Z")


@pytest.mark.both_stores
@pytest.mark.parametrize("replay", [True, False])
def test_twenty_identical_requests_replay_as_twenty_different_replies(client, model, replay):
    code = """
from concurrent.futures import ThreadPoolExecutor
print(json.dumps(sorted(ThreadPoolExecutor(5).map(ask, ["Sample."] * 20))))
sys.exit(not os.path.exists("enough"))"""
    run = client.run(flow(metered(code, replay=replay, json=True)))
    Path("enough").touch()
    run = client.resume(run.id)
    assert len(set(run.output)) == 20
    assert (len(model.requests), run.program.replayed_calls) == ((20, 20) if replay else (40, 0))
    assert run.cost.reused_usd == (run.cost.usd if replay else 0)


def test_pause_holds_the_next_call_and_cancel_ends_the_program(rondel_env, model):
    model.script(Reply("first", hold=(release := threading.Event())), Reply("held", hold=threading.Event()))
    with Client(worker=True, allow_shell=True) as client:
        run = client.start(flow(metered("open('pid', 'w').write(str(os.getpid())); ask('a'); ask('b')")))
        model.wait_for(1)
        run.pause()
        release.set()
        eventually(lambda: run.status().turns == 1)
        with pytest.raises(TimeoutError):
            model.wait_for(2, timeout=1)
        run.unpause()
        model.wait_for(2)
        run.cancel()
        assert model.requests[1].closed.wait(20)
        eventually(lambda: not is_alive(Path("pid").read_text()))
        eventually(lambda: [call.state for call in run.cost().calls] == ["answered", "unconfirmed"])


def test_an_answer_is_read_to_its_end_after_the_program_has_died(client, model):
    model.script(Reply("slow", delay=1.5))
    code = "import threading\nif not os.path.exists('enough'): threading.Timer(0.5, os._exit, [1]).start()\nprint(ask('a'))"
    run = client.run(flow(metered(code)))
    assert (run.status, run.turns, run.cost.unconfirmed_calls) == ("failed", 1, 0)
    Path("enough").touch()
    assert (client.resume(run.id).output, len(model.requests)) == ("slow", 1)


def test_the_daily_cap_and_a_loops_budget_hold(config, model):
    loop = {"repeat": {"times": 5, "budget": {"calls": 3}, "steps": [metered("print(ask('a'), ask('b'))")]}}
    with Client() as client:
        run = client.run(flow(loop))
    assert (run.loops[0].stop_reason, run.output, len(model.requests)) == ("budget", "reply 1 reply 2", 3)
    config("[budget]\ndaily_usd = 0.000001\n")
    with Client() as client:
        assert client.run(flow(metered("try: ask('a')\nexcept Exception: pass"))).stop_reason == "budget"
    assert len(model.requests) == 3


def test_a_command_with_a_key_of_its_own_makes_the_bill_say_so(client, cli):
    assert not client.run(flow({"shell": "true"})).cost.may_be_incomplete
    run = client.run(flow({"shell": "true", "env": {"OPENAI_API_KEY": "{{ input }}"}}), "a-key")
    assert run.cost.may_be_incomplete
    assert "may not be whole" in cli("cost").stdout


def test_json_is_what_a_command_printed_last(client):
    assert client.run(
        flow({"shell": """echo 'loading [1/2]'; echo '{"ms": 12.5}'""", "json": True})
    ).output == {"ms": 12.5}
    assert client.run(flow({"shell": "echo slow", "json": True})).error.code == "COMMAND_FAILED"
    assert client.run(flow({"shell": "echo 1; exit 1", "json": True})).error.code == "COMMAND_FAILED"


@pytest.mark.parametrize("shares_store", [True, False])
@pytest.mark.long
def test_a_flow_inside_a_program_is_on_its_bill_once_and_within_its_budget(cli, model, reader, shares_store):
    cli.file(flow({"repeat": {"times": 2, "steps": [{"prompt": "Hello"}]}}))
    other = "" if shares_store else f"RONDEL_DATABASE_URL=sqlite:///{os.getcwd()}/other.db "  # noqa: PTH109
    script = f"for n in 1 2; do {other}{sys.executable} -m rondel run -q flow.yaml; done; true"
    done = cli("exec", "--id", "job", "--max-calls", 3, "sh", "-c", script, status=3)
    assert done.stdout.startswith("reply 2\n")
    assert (len(model.requests), reader.cost("job").total_calls, reader.cost(None).total_calls) == (3, 3, 3)
    assert [run.parent for run in reader.runs()] == (["job", "job", None] if shares_store else [None])


@pytest.mark.long
def test_the_how_to_page(rondel_env, model, reader):
    shutil.copytree(EXAMPLES, "examples")
    model.script(
        *[Reply("Text.")] * 3,
        Reply("held", hold=threading.Event()),
        lambda request: f"Text {request.number}.",
    )
    said = in_bash(
        "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/how-to/run-your-script.md").read_text(), re.S))
    )
    assert "exit status 3" in said
    assert [(run.stop_reason, run.turns) for run in reader.runs()] == [
        ("finished", 7),
        ("budget", 3),
        ("finished", 7),
    ]


def test_a_fork_cannot_choose_a_programs_model(cli, client):
    cli("exec", "--id", "job", "true")
    with pytest.raises(InputError, match="chooses its models"):
        client.get("job").fork(model="other")
