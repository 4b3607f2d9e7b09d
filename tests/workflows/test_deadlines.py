"""Time limits go by the store's clock, and none is lost."""

import threading
import time

import pytest

import rondel
from rondel.testing import Reply
from support import eventually, flow, with_temporal


@rondel.tool(approval_mode="always_require")
def publish_now() -> str:
    return "published"


@rondel.tool
def look_around() -> str:
    return "nothing"


@pytest.mark.long
def test_a_tool_that_waits_for_approval_keeps_its_deadline_beside_an_ordinary_one(rondel_client, model):
    model.script(Reply(tool_calls=[("publish_now", {}), ("look_around", {})]))
    run = rondel_client.start(
        flow({"prompt": "Go", "tools": ["publish_now", "look_around"]}, budget={"time": 4})
    )
    assert run.result(timeout=40).stop_reason == "budget"


@pytest.mark.postgresql
def test_a_workers_clock_that_jumps_ends_no_budget(client, model, monkeypatch):
    real = time.time

    def jump(request):
        monkeypatch.setattr(time, "time", lambda: real() + 7200)
        return "ok"

    model.script(jump)
    loop = {"times": 3, "budget": {"time": "1h"}, "steps": [{"prompt": "Hi"}, {"set": "1"}]}
    assert client.run(flow({"repeat": loop}, budget={"time": "1h"})).stop_reason == "finished"
    assert len(model.requests) == 3


@pytest.mark.long
def test_a_new_epoch_gives_a_loop_no_more_time_and_keeps_what_it_did_in_time(rondel_client, model, reader):
    model.script("first", Reply("second", hold=(answer := threading.Event())))
    early = {"id": "early", "timeout": 5, "if": "true", "then": [{"set": "1"}]}
    loop = {"times": 9, "budget": {"time": 5}, "steps": [{"set": "1"}, {"prompt": "Hi"}]}
    run = rondel_client.start(flow(early, {"id": "late", "repeat": loop}))
    model.wait_for(2)
    run.pause()
    answer.set()
    eventually(lambda: len(run.transcript()) == 2)
    with_temporal(lambda temporal: temporal.get_workflow_handle(reader.row(run.id).workflow_id).terminate())
    time.sleep(5)
    run.unpause()
    ended = run.result()
    assert (ended.stop_reason, ended.output, len(model.requests)) == ("budget", "second", 2)
