"""Runs find their own functions, and go on through a deploy that changes the code."""

import signal
import sys
import threading
from pathlib import Path

import pytest
from pydantic import BaseModel

import rondel
from rondel import Agent, AgentFlow, InputError
from rondel.testing import Reply
from support import eventually, flow

APP = """
import rondel
from pydantic import BaseModel

class Answer(BaseModel):
    text: str
    {field}

def look_up(word: str) -> str:
    return word

@rondel.function
def {unrelated}():
    pass

agent = rondel.Agent("gpt-4o-mini", "Be {manner}.", tools=[look_up], output_type=Answer)
"""
OLD = APP.format(field="", unrelated="tidy", manner="brief")
NEW = APP.format(field="mood: str | None = None", unrelated="clean_up", manner="kind")
NOTIFY = "import rondel\n@rondel.function\ndef notify():\n    return {!r}\n"
SUBMITS = """
import rondel

def shout(ctx):
    return ctx.previous_result.upper()

class Own(rondel.AgentFlow):
    pass

flow = Own(["Write.", shout], llm="gpt-4o-mini")
if __name__ == "__main__":
    flow.submit(run_id="sent").result()
"""


def save(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


class Verdict(BaseModel):
    good: bool


judge = Agent("gpt-4o-mini", output_type=Verdict)
doubling = AgentFlow([lambda ctx: ctx.input * 2])


@rondel.durable
def triple(number):
    return (number,) * 3


def test_a_client_starts_and_runs_agents_flows_and_durable_functions(rondel_client, client, model):
    model.script({"good": True})
    assert client.start(judge, "Well?", tags={"team": "a"}).result().output == Verdict(good=True)
    assert [client.start(each, 2).result().output for each in (doubling, triple)] == [4, (2, 2, 2)]
    assert client.run(Agent("gpt-4o-mini", output_type=Verdict), "Well?").output == Verdict(good=True)
    with pytest.raises(InputError, match="top level of a module"):
        client.start(Agent("gpt-4o-mini"), "Well?")
    with pytest.raises(InputError, match="A run has one input"):
        client.run(rondel.durable(lambda first, second: None), 1)


def test_an_agents_run_takes_tags(engine, model, reader):
    model.script("Fine.")
    assert reader.status(Agent("gpt-4o-mini").start("Well?", tags={"team": "a"}).run_id).tags == {"team": "a"}


@pytest.mark.long
def test_twenty_runs_finish_through_a_rolling_deploy_each_with_the_prompt_that_it_began_with(
    cli, client, model, reader
):
    gate = threading.Event()

    def answer(request):
        if sum(message["role"] == "tool" for message in request.messages) < 3:
            return Reply(tool_calls=[("look_up", {"word": "tea"})], hold=gate, delay=0.5)
        return {"text": request.system}

    model.script(answer)
    save("deployed.py", OLD)
    old = cli.worker("--app", "deployed.py")
    runs = [client.start("deployed.py:agent", str(number)) for number in range(20)]
    model.wait_for(20)
    save("deployed.py", NEW)
    cli.worker("--app", "deployed.py")
    later = cli("start", "deployed.py:agent", "later").stdout.strip()
    gate.set()
    model.wait_for(30)
    old.send_signal(signal.SIGTERM)
    outputs = [run.result().output for run in (*runs, client.get(later))]
    assert [output["text"][:8] for output in outputs] == ["Be brief"] * 20 + ["Be kind."]
    assert any("mood" in output for output in outputs[:20]), "the new worker finished none of the old runs"
    assert len(model.requests) == 21 * 4


@pytest.mark.long
def test_namesakes_in_two_modules_are_told_apart_and_a_run_waits_for_the_worker_that_has_its_own(cli, client):
    for name in "ab":
        save(f"{name}/tools.py", NOTIFY.format(name))
    file = cli.file(flow({"call": "notify"}))
    cli.worker("--app", "b/tools.py")
    first = client.get(cli("start", file, "--app", "a/tools.py").stdout.strip())
    waiting = eventually(lambda: (status := first.status()).waiting_for == "worker" and status)
    assert "the function `notify` from a/tools.py, which is not loaded" in waiting.waiting_reason
    cli.worker("--app", "a/tools.py", "--app", "b/tools.py")
    assert first.result().output == "a"


@pytest.mark.long
def test_a_clash_of_names_is_refused_and_a_full_name_settles_it(cli):
    for name in "ab":
        save(f"{name}/tools.py", NOTIFY.format(name))
    both = ("--app", "a/tools.py", "--app", "b/tools.py")
    assert (
        "in each of a.tools and b.tools"
        in cli("run", cli.file(flow({"call": "notify"})), *both, status=2).stderr
    )
    assert cli("run", cli.file(flow({"call": "a.tools:notify"})), *both).stdout == "a\n"


def killed_at_its_first_call(cli, model, script):
    model.script(Reply("held", hold=threading.Event()), "quiet")
    process = cli.spawn(command=[sys.executable, script])
    model.wait_for(1)
    process.kill()


@pytest.mark.long
def test_a_worker_takes_over_a_submitted_run_whose_process_is_gone(cli, client, model):
    save("submits.py", SUBMITS)
    cli.worker("--app", "submits.py")
    killed_at_its_first_call(cli, model, "submits.py")
    assert client.get("sent").result(timeout=90).output == "QUIET"


@pytest.mark.long
def test_a_script_below_a_folder_named_rondel_is_resumed_with_the_prompt_that_it_began_with(cli, model):
    save("rondel/jobs/submits.py", SUBMITS)
    killed_at_its_first_call(cli.but(PYTHONSAFEPATH="1"), model, "rondel/jobs/submits.py")
    save("rondel/jobs/submits.py", SUBMITS.replace("Write.", "Write more."))
    assert cli.but(PYTHONSAFEPATH="1")("resume", "sent").stdout == "QUIET\n"
    assert model.requests[1].prompt == "Write."
