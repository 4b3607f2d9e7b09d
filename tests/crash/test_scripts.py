"""Ordinary scripts, with no guard and no set-up, killed and started again."""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rondel.testing import Reply
from support import eventually

SCRIPT = """
import json, sys
from dataclasses import dataclass
from rondel import Agent, AgentFlow, StepResult, repeat

NAME = "r"

def log(what):
    with open(f"{NAME}.log", "a") as file:
        print(what, file=file)

@dataclass
class Tally:
    count: int

class Counter:
    def count(self, ctx):
        tally = Tally(ctx.variables.get("tally", Tally(0)).count + 1)
        log(f"method {tally.count}")
        return StepResult(f"round {tally.count}", variables={"tally": tally})

def closure(mark):
    return lambda ctx: log(f"closure {ctx.previous_result}") or ctx.previous_result + mark

def look(text: str) -> str:
    log(f"tool {text}")
    return text

steps = [Counter().count, closure("!"), Agent(tools=[look])]
flow = AgentFlow([repeat(steps, until=lambda ctx: ctx.variables["tally"].count == 4)])
result = flow.start(NAME, run_id=NAME)
print(json.dumps([result.output, result.variables["tally"].count, result.turns]))
"""
CLEAN_LOG = [line for n in range(1, 5) for line in (f"method {n}", f"closure round {n}", f"tool round {n}!")]
CLEAN_RESULT = ["saw round 4!", 4, 8]


def answer(request):
    if request.messages[-1]["role"] == "tool":
        return f"saw {request.prompt}"
    return Reply(tool_calls=[("look", {"text": request.prompt.splitlines()[-1]})])


def python(cli, name="script.py"):
    return cli.spawn(command=[sys.executable, name])


def printed(process):
    output = process.communicate(timeout=90)[0]
    assert process.returncode == 0, process.log.read_text()
    return json.loads(output)


def stopped_in_iteration_3(cli, model, ending, script=SCRIPT):
    model.script(*[answer] * 5, Reply("held", hold=threading.Event()), answer)
    cli.file(script, "script.py")
    process = python(cli)
    model.wait_for(6)
    process.send_signal(ending)
    process.wait(30)
    return process


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.long
def test_a_script_started_again_repeats_nothing_that_had_finished(cli, model, ending):
    stopped = stopped_in_iteration_3(
        cli, model, ending, "import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT
    )
    assert ('run_id="r", or run: rondel resume r' in stopped.log.read_text()) == (ending == signal.SIGINT)
    assert printed(python(cli)) == CLEAN_RESULT
    assert (Path("r.log").read_text().splitlines(), len(model.requests)) == (CLEAN_LOG, 9)


@pytest.mark.long
def test_rondel_resume_loads_the_script_and_refuses_one_that_was_edited(cli, model, reader):
    unnamed = SCRIPT.replace(", run_id=NAME", "")
    stopped_in_iteration_3(cli, model, signal.SIGKILL, unnamed)
    (run,) = reader.runs()
    cli.file(unnamed.replace('closure("!"), ', ""), "script.py")
    assert "has no function `lambda:step` any more" in cli("resume", run.id, status=2).stderr
    cli.file(unnamed, "script.py")
    cli.folder = Path("elsewhere")
    cli.folder.mkdir()
    assert cli("resume", run.id).stdout == "saw round 4!\n"
    assert (Path("r.log").read_text().splitlines(), len(model.requests), len(reader.runs())) == (
        CLEAN_LOG,
        9,
        1,
    )


@pytest.mark.long
def test_two_scripts_at_once_keep_to_their_own_steps(cli, model):
    model.script(
        lambda request: (
            Reply(answer(request), delay=0.5) if request.messages[-1]["role"] == "tool" else answer(request)
        )
    )
    for name in "ab":
        cli.file(SCRIPT.replace('"r"', f'"{name}"'), f"{name}.py")
    assert [printed(process) for process in [python(cli, "a.py"), python(cli, "b.py")]] == [CLEAN_RESULT] * 2
    assert Path("a.log").read_text().splitlines() == Path("b.log").read_text().splitlines() == CLEAN_LOG


@pytest.mark.long
def test_the_script_in_a_jupyter_kernel(rondel_env, model):
    from jupyter_client.manager import run_kernel

    model.script(answer)
    shown = []
    with run_kernel(stderr=subprocess.DEVNULL) as kernel:
        for _ in range(2):
            reply = kernel.execute_interactive(
                SCRIPT, timeout=90, output_hook=lambda message: shown.append(message["content"])
            )
            assert reply["content"]["status"] == "ok", reply
    output = "".join(each["text"] for each in shown if each.get("name") == "stdout")
    assert [json.loads(line) for line in output.splitlines()] == [CLEAN_RESULT] * 2
    assert Path("r.log").read_text().splitlines() == CLEAN_LOG


APPROVING = """
import asyncio, json, time
from rondel import Agent, AgentLoopMiddleware, tool

@tool(approval_mode="always_require")
def pay(amount: int) -> str:
    with open("paid.txt", "a") as file:
        print(amount, file=file)
    return "paid"

agent = Agent(tools=[pay], middleware=[AgentLoopMiddleware(lambda last_result: "DONE" not in last_result.text)])
session = agent.create_session("shop")
if requests := session.user_input_requests:
    response = asyncio.run(agent.run(requests[0].to_function_approval_response(True), session=session))
    print(json.dumps(response.text))
else:
    asyncio.run(agent.run("Pay", session=session))
    open("asked", "w").close()
    time.sleep(100)
"""


@pytest.mark.long
def test_a_new_process_approves_after_every_process_was_killed(cli, model):
    model.script(Reply(tool_calls=[("pay", {"amount": 5})]), "Paid", "DONE")
    cli.file(APPROVING, "script.py")
    asking = python(cli)
    eventually(Path("asked").exists)
    asking.kill()
    cli("down")
    assert printed(python(cli)) == "Paid\nDONE"
    assert (Path("paid.txt").read_text(), len(model.requests)) == ("5\n", 3)


def test_a_program_that_closes_nothing_still_ends(cli):
    source = "import rondel, rondel.testing\nkept = rondel.Client(), rondel.testing.ScriptedModel()\nprint(kept[0].list())"
    cli.file(source, "script.py")
    assert printed(python(cli)) == []
