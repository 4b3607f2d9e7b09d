"""Runs that an earlier release began, and was killed in, are finished by today's. That code comes from git."""

import os
import re
import subprocess
import sys
import threading
from contextlib import closing
from itertools import takewhile

import pytest

from crash.test_scripts import CLEAN_RESULT, SCRIPT, printed, python
from crash.test_scripts import answer as script_answer
from formats.dialects.samples import ITERATE, RUNTYPE, ZEN_UNTIL
from rondel import Client
from rondel.testing import Reply
from rondel_store import Store
from support import ROOT, TAGLINE, eventually, flow, in_bash, sized, tagline_answer

COMMITS = {"0.1.0": "1740aa6", "0.2.0": "79e9384"}
FOLDERS = ("", "core", "store", "workflows", "activities", "client", "worker", "formats", "server", "cli")
of_the_last_release = pytest.mark.parametrize("old_code", ["0.2.0"], indirect=True)
of_every_release = pytest.mark.parametrize("old_code", COMMITS, indirect=True)


@pytest.fixture(scope="session")
def old_code(request, tmp_path_factory):
    release = getattr(request, "param", "0.1.0")
    folder = tmp_path_factory.mktemp(release)
    archive = subprocess.run(["git", "archive", COMMITS[release]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no git history back to {COMMITS[release]}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return os.pathsep.join(str(folder / each) for each in FOLDERS)


@pytest.fixture
def old_cli(cli, old_code):
    where = in_bash("python -c 'import rondel; print(rondel.__file__)'", PYTHONPATH=old_code)
    assert where.startswith(old_code.split(os.pathsep)[0])
    return cli.but(PYTHONPATH=old_code)


JUDGED_AGENT = """
import json
from rondel import Agent, AgentLoopMiddleware, Message

def now() -> str:
    return "noon"

loop = AgentLoopMiddleware.with_judge("gpt-4o-mini", criteria=["Brief."], instructions="You judge. {{criteria}}")
given = [Message("user", "Hello"), Message("assistant", "Hi"), {"role": "user", "content": "Write"}]
response = Agent("gpt-4o-mini", tools=[now], middleware=[loop]).start(given, run_id="judged")
print(json.dumps(response.stop_reason))
"""


def kill_in_request(number, model, answer, start):
    model.script(*[answer] * (number - 1), Reply("held", hold=threading.Event()), answer)
    process = start()
    model.wait_for(number)
    process.kill()
    process.wait()


def asked(requests):
    return [request.messages for request in requests]


DIALECTS = {
    "native": (TAGLINE, [], tagline_answer(1, 3, 2, 10)),
    "zen": (ZEN_UNTIL, ["--var", "SUBJECT=tea"], lambda request: f"No. {len(request.prompt)}"),
    "runtype": (RUNTYPE, ["--var", "text=tea"], lambda request: {"notes": len(request.prompt)}),
    "iterate": (ITERATE, ['{"thing": "a cat"}'], lambda request: f"Turn {len(request.messages)}"),
}


@pytest.mark.parametrize("old_code", ["0.1.0", pytest.param("0.2.0", marks=pytest.mark.long)], indirect=True)
@pytest.mark.parametrize("dialect", sized(["runtype"], DIALECTS))
@pytest.mark.long
def test_a_flow_of_each_dialect(dialect, cli, old_cli, client, model):
    source, arguments, answer = DIALECTS[dialect]
    file = cli.file(source)
    kill_in_request(3, model, answer, lambda: old_cli.spawn("run", file, *arguments, "--id", "old"))
    resumed = client.resume("old")
    before = list(model.requests)
    clean = cli.json("run", file, *arguments, status=(0, 3))
    assert (resumed.output, resumed.stop_reason) == (clean["output"], clean["stop_reason"])
    assert asked(before[:2] + before[3:]) == asked(model.requests[len(before) :])


@of_every_release
@pytest.mark.long
def test_a_python_script(cli, old_cli, model):
    cli.file(SCRIPT, "script.py")
    kill_in_request(6, model, script_answer, lambda: python(old_cli))
    assert printed(python(cli)) == CLEAN_RESULT
    assert len(model.requests) == 9


@pytest.mark.parametrize("how", ["script", "resume"])
@pytest.mark.long
def test_the_readmes_python_example_goes_on_with_its_old_prompts(how, cli, old_cli, model):
    def answer(request):
        return (
            f"draft {request.number}"
            if "tagline" in request.system
            else "DONE"
            if request.number > 5
            else "Shorter."
        )

    cli.file(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1], "script.py")
    kill_in_request(3, model, answer, lambda: python(old_cli))
    assert "draft 6" in (
        in_bash("python script.py") if how == "script" else cli("resume", "kettle-py").stdout
    )
    assert len(model.requests) == 7
    assert asked(model.requests[2:3]) == asked(model.requests[3:4])
    assert [len(request.messages) for request in model.requests] == [2] * 7


@pytest.mark.long
def test_an_agents_loop_goes_on_as_it_began(cli, old_cli, model):
    def answer(request):
        return (
            {"answered": request.number > 4, "reasoning": "More."} if "judge" in request.system else "draft"
        )

    cli.file(JUDGED_AGENT, "script.py")
    kill_in_request(3, model, answer, lambda: python(old_cli))
    assert printed(python(cli)) == "passed"
    assert len(model.requests) == 5
    assert asked(model.requests[2:3]) == asked(model.requests[3:4])
    assert model.requests[4].system == model.requests[1].system


@pytest.mark.long
def test_a_run_that_overflowed_is_rescued_with_its_turns(cli, old_cli, model):
    def answer(request):
        if len(str(request.messages)) > 8000:
            return Reply.error(
                400, "This model's maximum context length is 2000 tokens.", code="context_length_exceeded"
            )
        return "They differ." if "Write the summary now" in request.prompt else "and so on " * 80

    model.script(answer)
    talk = {"topic": "Tea?", "parties": [{"name": "Ada"}, {"name": "Bo"}], "max_rounds": 10}
    file = cli.file({"model": "gpt-4o-mini", "steps": [{"talk": talk}]})
    assert old_cli.json("run", file, "--id", "old", status=1)["error"]["code"] == "CONTEXT_OVERFLOW"
    assert "resume old --compact" in cli.json("resume", "old", status=1)["error"]["message"]
    assert cli.json("resume", "old", "--compact", status=(0, 3))["error"] is None
    assert (
        sum(bool(request.usage) and "the summary now" not in request.prompt for request in model.requests)
        == 20
    )


@pytest.mark.parametrize("old_code", [pytest.param("0.1.0", marks=pytest.mark.long), "0.2.0"], indirect=True)
@pytest.mark.long
def test_an_open_approval_and_a_loops_deadline_outlast_the_upgrade(cli, old_cli, rondel_env, model):
    model.script("draft")
    asking = [{"prompt": "Write"}, {"id": "ok", "approval": "Go?"}]
    timed = {"repeat": {"times": 1, "budget": {"time": "1h"}, "steps": asking}}
    old_cli("start", cli.file(flow(timed, {"set": "ok.comment"})), "--id", "old")
    worker = old_cli.worker()
    eventually(lambda: old_cli.json("status", "old")["approvals"])
    worker.kill()
    worker.wait()

    with Client(worker=True) as client, closing(Store(rondel_env["RONDEL_DATABASE_URL"])) as store:
        (began,) = (
            event.at
            for event in takewhile(lambda each: each.seq < 3, client.get("old").follow())
            if event.step
        )
        with store.read() as tx:
            assert tx.value("SELECT MIN(began_at) FROM clocks") == pytest.approx(began.timestamp(), abs=1)
        client.get("old").approve(comment="Late")
        assert (client.get("old").result().output, len(model.requests)) == ("Late", 1)


NOW_COMPILED_OTHERWISE = """
import json
from rondel import Agent, AgentFlow, Task

def close(ctx):
    return ctx.previous_result + "!"

writer = Agent(name="Lead Writer", llm="gpt-4o-mini")
flow = AgentFlow([writer, Task("edit", action="Edit {{Lead Writer_output}}", agent=writer), close])
if __name__ == "__main__":
    print(json.dumps(flow.start("tea", run_id="script").output))
"""


@of_the_last_release
@pytest.mark.parametrize("how", ["script", "resume"])
@pytest.mark.long
def test_a_python_run_keeps_its_flow_though_the_program_now_compiles_to_another(how, cli, old_cli, model):
    script = cli.file(NOW_COMPILED_OTHERWISE, "script.py")
    kill_in_request(2, model, "text", lambda: python(old_cli))
    if how == "resume":
        script.write_text(NOW_COMPILED_OTHERWISE.replace("Edit", "Praise"))
    assert "text!" in (in_bash("python script.py") if how == "script" else cli("resume", "script").stdout)
    assert asked(model.requests[1:2]) == asked(model.requests[2:])


PARENT = """
import asyncio, os, sys
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from rondel.temporal import RondelPlugin, run_flow

@workflow.defn
class Launch:
    @workflow.run
    async def run(self) -> str:
        steps = [{"id": "draft", "prompt": "Write"}, {"id": "ok", "approval": "Go?"}, {"prompt": "{{ ok.comment }} {{ draft }}"}]
        return (await run_flow({"model": "gpt-4o-mini", "steps": steps}, id="child")).output

async def main():
    client, queue = await Client.connect(os.environ["TEMPORAL_ADDRESS"]), os.environ["RONDEL_TASK_QUEUE"] + "-shop"
    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue=queue, workflows=[Launch], plugins=[RondelPlugin()], workflow_runner=runner):
        if sys.argv[1] == "start":
            await client.start_workflow(Launch.run, id=queue, task_queue=queue)
        print(await client.get_workflow_handle(queue).result())

asyncio.run(main())
"""


@of_every_release
@pytest.mark.team
@pytest.mark.long
def test_a_users_workflow_that_waits_for_a_run_gets_its_result(cli, old_cli, model):
    model.script("draft", "final")
    command = [sys.executable, cli.file(PARENT, "parent.py")]
    old = old_cli.spawn(command=[*command, "start"])
    eventually(lambda: old_cli.json("status", "child", status=(0, 2)).get("approvals"))
    old.kill()
    old.wait()
    new = cli.spawn(command=[*command, "wait"])
    cli("approve", "child", "--comment", "Late")
    assert new.communicate(timeout=120)[0] == "final\n"
    assert [request.prompt for request in model.requests] == ["Write", "Late draft"]


ASKING = f"{sys.executable} {ROOT / 'tests/gateway/programs/asking.py'}"


@of_the_last_release
@pytest.mark.both_stores
@pytest.mark.long
def test_a_program_a_fork_and_a_reuse_that_were_in_flight_pay_for_no_recorded_turn(cli, old_cli, model):
    def answer(request):
        return f"On {request.prompt}"

    kill_in_request(
        3, model, answer, lambda: old_cli.spawn("exec", "--id", "program", *ASKING.split(), *"abcd")
    )
    batch = {"for_each": {"over": "items", "concurrency": 1, "steps": [{"prompt": "Item {{ item }}"}]}}
    first, second = (
        cli.file(flow(batch, inputs={"items": items}), f"{items[0]}.yaml") for items in ([1, 2], [3, 1, 2])
    )
    old_cli("run", first, "--id", "source")
    for arguments in (
        ("run", second, "--reuse", "source", "--id", "reusing"),
        ("fork", "source", "--redo", 1, "--id", "fork"),
    ):
        sent = len(model.requests)
        model.script(Reply("held", hold=threading.Event()), answer)
        process = old_cli.spawn(*arguments)
        model.wait_for(sent + 1)
        process.kill()
        process.wait()

    sent = len(model.requests)
    assert cli("resume", "program").stdout == "On a\nOn b\nOn c\nOn d\n"
    assert cli.json("resume", "reusing")["output"] == ["On Item 3", "On Item 1", "On Item 2"]
    assert cli.json("resume", "fork")["output"] == ["On Item 1", "On Item 2"]
    assert [request.prompt for request in model.requests[sent:]] == ["c", "d", "Item 3", "Item 1"]
    assert cli.json("status", "reusing")["cost"]["reused_usd"] == cli.json("status", "source")["cost"]["usd"]


@of_every_release
@pytest.mark.both_stores
@pytest.mark.long
def test_a_fork_finds_the_turns_of_an_agent_with_file_tools(cli, old_cli, model):
    model.script(Reply(tool_calls=[("read_file", {"path": "notes.txt"})]), "Read.")
    cli.file("Some notes.", "notes.txt")
    old_cli(
        "run", cli.file(flow({"prompt": "Read", "workspace": ".", "tools": ["read_file"]})), "--id", "old"
    )
    assert (cli.json("fork", "old")["output"], len(model.requests)) == ("Read.", 2)


@of_every_release
@pytest.mark.long
def test_a_wait_for_a_quota_outlasts_the_upgrade(cli, old_cli, model):
    model.script("first", Reply.error(429, "Daily usage limit reached.", retry_after=8), "second")
    process = old_cli.spawn("run", cli.file(flow({"prompt": "One"}, {"prompt": "Two"})), "--id", "old")
    model.wait_for(2)
    eventually(lambda: "Daily" in old_cli("status", "old", "--json").stdout)
    process.kill()
    process.wait()
    assert (cli.json("resume", "old")["output"], len(model.requests)) == ("second", 3)
    assert model.requests[2].at - model.requests[1].at >= 8


@of_the_last_release
@pytest.mark.long
def test_an_optimize_goes_on(cli, old_cli, model):
    search = {
        "start": "'a long first draft'",
        "propose": [{"prompt": "Shorten {{ best.value }}"}],
    }
    search |= {"measure": [{"id": "size", "set": "draft.length"}], "minimize": "size", "max_iterations": 4}
    file = cli.file(flow({"optimize": search}))
    kill_in_request(
        3, model, lambda request: request.prompt[10:], lambda: old_cli.spawn("run", file, "--id", "old")
    )
    assert (cli.json("resume", "old")["output"]["value"], len(model.requests)) == ("irst draft", 5)
