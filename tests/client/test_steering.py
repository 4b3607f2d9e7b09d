"""Forks, steers, pauses, live text and deletion."""

import json
import threading
import time
from pathlib import Path

import pytest

from rondel import AgentFlow, Client, InputError, repeat
from rondel.testing import Reply
from support import ONE_PROMPT, TAGLINE, echo, eventually, flow, histories_of, tagline_answer

THREE = TAGLINE.replace("max_iterations: 4", "max_iterations: 3")


@pytest.fixture(params=["", pytest.param("1", marks=pytest.mark.long)], ids=["one history", "many"])
def client(request, rondel_env, monkeypatch):
    monkeypatch.setenv("RONDEL_ACTIVITIES_PER_HISTORY", request.param)
    with Client() as client:
        yield client


def sent_by(model, action):
    before = len(model.requests)
    return action().result(), [request.prompt.partition(" for")[0] for request in model.requests[before:]]


@pytest.mark.both_stores
def test_a_fork_with_a_higher_cap_sends_only_the_new_iterations(client, model):
    model.script(tagline_answer(1, 5, 2, 7, 3))
    original = client.run(THREE)
    fork, sent = sent_by(model, lambda: client.get(original.id).fork(max_iterations=5))
    assert sent == ["Write 4", "Rate draft 4", "Write 5", "Rate draft 5"]
    assert (fork.output, fork.forked_from, fork.turns, fork.cost.calls, fork.loops[0].scores) == (
        "draft 4",
        original.id,
        10,
        4,
        [1, 5, 2, 7, 3],
    )
    assert [turn.reused for turn in client.get(fork.id).transcript()] == [True] * 6 + [False] * 4
    assert client.get(original.id).status() == original.model_copy(update={"forks": {fork.id: fork.verdict}})


def test_so_does_a_fork_of_a_talk_and_of_a_run_stopped_by_its_budget(client, model):
    model.script(lambda request: f"turn {request.number}")
    original = client.run(flow({"talk": {"parties": [{"name": "a"}, {"name": "b"}]}}))
    fork, sent = sent_by(model, lambda: client.get(original.id).fork(max_iterations=5))
    assert (sent, fork.output["transcript"][:6]) == (
        ["b: turn 6", "a: turn 7", "b: turn 8", "a: turn 9"],
        original.output["transcript"],
    )
    model.script(tagline_answer(1, 5, 10))
    stopped = client.run(TAGLINE, max_calls=3)
    fork, sent = sent_by(model, lambda: client.get(stopped.id).fork(max_calls=10))
    assert (sent, fork.stop_reason) == (["Rate draft 2", "Write 3", "Rate draft 3"], "passed")


def test_another_model_applies_after_the_fork_point_and_an_edit_from_the_step_that_differs(client, model):
    model.script(tagline_answer(1, 5, 2))
    original = client.get(client.run(THREE + "  - {id: last, prompt: Write 9 for all}").id)
    fork, sent = sent_by(model, lambda: original.fork(after_iteration=2, model="gpt-4o"))
    assert sent == ["Write 3", "Rate draft 3", "Write 9"]
    assert [turn.model for turn in client.get(fork.id).transcript()] == ["gpt-4o-mini"] * 4 + ["gpt-4o"] * 3
    _, sent = sent_by(model, lambda: original.fork(flow=THREE.replace("after {{", "following {{")))
    assert sent == ["Write 2", "Rate draft 2", "Write 3", "Rate draft 3"]


def test_one_items_difference_does_not_spread_to_later_items_but_does_to_later_steps(client, model):
    model.script(echo)
    original = client.run(
        flow(
            {"for_each": {"over": ["a", "b", "c"], "steps": [{"prompt": "{{ item }}"}]}}, {"prompt": "after"}
        )
    )
    assert sent_by(model, lambda: client.get(original.id).fork(redo=[1]))[1] == ["a", "after"]


def test_a_fork_past_side_effects_warns_and_does_not_repeat_them(client):
    original = client.run(flow({"repeat": {"times": 2, "steps": [{"id": "note", "shell": "echo x >> log"}]}}))
    with pytest.warns(UserWarning, match=r"repeat_1\[1\]/note"):
        client.get(original.id).fork(max_iterations=3).result()
    assert Path("log").read_text() == "x\n" * 3


@pytest.mark.filterwarnings("ignore:The original ran")
def test_a_python_flow_forks_too(engine):
    seen = []
    run = AgentFlow(
        [
            repeat(
                lambda ctx: seen.append(ctx.variables["repeat_index"]),
                until=lambda ctx: False,
                max_iterations=2,
            )
        ]
    ).submit()
    run.result()
    assert (run.fork(max_iterations=3).result().loops[0].iterations, seen) == (3, [0, 1, 2])


@pytest.mark.filterwarnings("ignore:The original ran")
@pytest.mark.both_stores
@pytest.mark.long
def test_a_steer_a_pause_and_an_approval_wait_for_a_worker(client, model):
    model.script(Reply.error(500), echo)
    with Client(worker=True):
        run = client.start(flow({"approval": "?"}, {"prompt": "one"}, {"prompt": "two"}))
        eventually(lambda: run.status().approvals)
    run.steer("Be {{ brief }}.")
    run.pause()
    run.approve()
    with Client(worker=True):
        time.sleep(2.5)
        assert (run.status().waiting_for, model.requests) == ("unpause", [])
        run.unpause()
        assert run.result().turns == 2
    steered = "one\n\nA note from the person running this: Be {{ brief }}."
    assert [request.prompt for request in model.requests] == [steered, steered, "two"]
    assert (run.transcript()[0].model, run.transcript()[0].text) == (None, "Be {{ brief }}.")
    assert sent_by(model, run.fork)[1] == []
    with pytest.raises(InputError, match="has ended"):
        run.steer("Too late")


@pytest.mark.both_stores
@pytest.mark.long
def test_live_text_is_resumable_withdraws_a_retried_attempt_and_adds_nothing_to_the_history(
    rondel_client, model, reader
):
    heard = threading.Event()
    model.script(Reply("wrong words", breaks="midway", hold=heard), Reply("the right words", delay=2))
    run, text, events = rondel_client.start(ONE_PROMPT), "", []
    for event in run.follow(types=["text", "text_withdrawn"]):
        events.append(event)
        text = text + event.data["text"] if event.type == "text" else ""
        heard.set()
    assert (events[0].data["text"], events[1].type, text, len(events) > 4) == (
        "wrong",
        "text_withdrawn",
        "the right words",
        True,
    )
    assert list(run.follow(after=events[2].seq, types=["text"])) == events[3:]
    unwatched = rondel_client.start(ONE_PROMPT)
    unwatched.result()
    assert list(unwatched.follow(types=["text"])) == []
    scheduled = [
        sum(
            event.HasField("activity_task_scheduled_event_attributes")
            or event.HasField("workflow_execution_signaled_event_attributes")
            for event in histories_of(reader.row(each.id))[0].events
        )
        for each in (run, unwatched)
    ]
    assert scheduled == [1, 1]


@pytest.mark.long
def test_the_commands(cli, model):
    model.script(lambda request: Reply(tagline_answer(1, 5, 2, 10)(request), delay=0.2))
    cli("start", cli.file(THREE), "--id", "r", "--max-usd", "1")
    cli("pause", "r")
    cli("steer", "r", "```SECRET")
    watching = cli.spawn("watch", "r")
    assert cli("resume", "r", status=3).stdout == "draft 2\n"
    assert "── refine[2]/draft\ndraft 2\n" in watching.communicate(timeout=30)[0]
    assert json.loads(cli("watch", "r", "--json", status=3).stdout.splitlines()[-1])["type"] == "run_ended"
    assert cli("diff", "r", 1, 2).stdout == "draft [-1-]{+2+}\n"
    assert "````text\n```SECRET\n````" in cli("transcript", "r", "--markdown").stdout
    assert [turn["prompt"] for turn in cli.json("transcript", "r", "--prompts")[1:]] == [
        request.messages for request in model.requests
    ]
    assert cli.json("fork", "r", "--max-iterations", 4, "--id", "f")["cost"]["calls"] == 2

    before, fork = cli.json("status", "r"), cli.json("transcript", "f")
    after = cli.json("delete", "r")
    assert (after["output"], after["cost"], after["loops"], cli.json("transcript", "r")) == (
        None,
        before["cost"],
        before["loops"],
        [],
    )
    assert (cli.json("transcript", "f"), cli.json("prune")["runs"]) == (fork, [])
    assert "was deleted" in cli("fork", "r", status=2).stderr
    assert "30d or 30h" in cli("prune", "--older-than", "30", status=2).stderr
    assert cli.json("prune", "--older-than", "0.1s")["runs"] == ["f"]
    assert not any(b"SECRET" in file.read_bytes() for file in Path().glob("rondel.db*"))
