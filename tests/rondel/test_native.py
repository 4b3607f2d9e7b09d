"""Functions, tools and judges in flow files, and Python flows from the command line."""

import pytest

from rondel import Client, InputError
from rondel.testing import Reply
from support import eventually, flow

APP = '''
import rondel

@rondel.function
def double(n: int) -> int:
    return n * 2

@rondel.function(name="long_enough")
async def check(text: str):
    return len(text) > 3, "Longer, please."

@rondel.tool(approval_mode="always_require")
def send(to: str) -> str:
    """Send the letter."""
    with open("sent.txt", "a") as file:
        file.write(to)
    return "sent"

shout = rondel.AgentFlow([lambda ctx: ctx.input.upper() * ctx.variables["times"]], variables={"times": 1})
'''


@pytest.mark.long
def test_calls_and_a_list_of_conditions(cli, model):
    model.script("no", "long", "longer")
    model.when(
        "strict judge",
        {"answered": False, "reasoning": "Add an ending."},
        {"answered": True, "reasoning": "Fine."},
    )
    until = [
        {"call": "long_enough", "with": {"text": "{{ draft }}"}},
        {"judge": {"criteria": ["At most {{ most }} words"]}},
        "iteration > 1",
    ]
    source = flow(
        {"id": "most", "call": "double", "with": {"n": "{{ input }}"}},
        {"repeat": {"until": until, "steps": [{"id": "draft", "prompt": "Write. {{ feedback }}"}]}},
    )
    run = cli.json("run", cli.file(source), "21", "--app", cli.file(APP, "shop.py"), "--id", "r")
    assert (run["output"], run["variables"]["most"], run["turns"]) == ("longer", 42, 5)
    assert [model.requests[n].prompt for n in (1, 3)] == ["Write. Longer, please.", "Write. Add an ending."]
    assert "At most 42 words" in model.requests[2].system
    assert "<request>\nWrite. Longer, please.\n" in model.requests[2].prompt
    assert cli.json("transcript", "r")[2]["path"] == "repeat_1[2]/judge"
    assert cli.json("validate", "flow.yaml")["max_calls"] == 20


def test_an_unreadable_judge_is_asked_twice_more_and_has_not_passed(client, model):
    model.script("a draft")
    model.when("strict judge", "Yes, but no")
    run = client.run(
        flow({"repeat": {"max_iterations": 1, "until": {"judge": {}}, "steps": [{"prompt": "Write"}]}})
    )
    assert (run.status, run.stop_reason, run.output, run.cost.calls) == (
        "completed",
        "max_iterations",
        "a draft",
        4,
    )


def test_a_missing_function_is_refused_before_any_call(client, model):
    with pytest.raises(InputError, match="--app"):
        client.run(flow({"prompt": "x"}, {"call": "nowhere"}))
    assert model.requests == []


@pytest.mark.long
def test_an_approval_outlives_every_process_and_resume_remembers_the_app(cli, model, reader):
    model.script(Reply(tool_calls=[("send", {"to": "Ada"})]), "Sent")
    cli.file(APP, "shop.py")
    running = cli.spawn(
        "run", cli.file(flow({"prompt": "Send it", "tools": ["send"]})), "--app", "shop", "--id", "r"
    )
    eventually(lambda: "rondel approve r" in running.log.read_text())
    running.kill()
    running.wait()
    cli("down")
    assert 'send({"to": "Ada"})' in cli("status", "r").stdout
    assert "rondel resume r" in cli("approve", "r").stderr
    assert cli("resume", "r").stdout == "Sent\n"
    assert ((cli.folder / "sent.txt").read_text(), len(model.requests)) == ("Ada", 2)
    assert "no pending approval" in cli("reject", "r", status=2).stderr


@pytest.mark.long
def test_a_python_flow_by_name_here_and_on_a_worker(cli):
    cli.file(APP, "shop.py")
    assert cli("run", "shop.py:shout", "hi", "--var", "times=2").stdout == "HIHI\n"
    assert "`shout`" in cli("run", "shop.py:shuot", status=2).stderr
    cli.worker("--app", "shop.py")
    with Client() as client:
        assert client.start("shop.py:shout", "far").result().output == "FAR"
