"""`RONDEL_TURNS=local`. The crash matrix kills such runs too."""

import threading
import time
from collections import Counter

import pytest

from rondel import Client, InputError
from rondel.testing import Reply
from rondel_activities.execution import in_flight
from support import ONE_PROMPT, echo, eventually, flow, histories_of


@pytest.fixture
def local(rondel_env):
    with Client(worker=True, env={"RONDEL_TURNS": "local", "RONDEL_ACTIVITIES_PER_HISTORY": "8"}) as client:
        yield client


def queued(reader, run):
    """How many turns went through a task queue, and how many histories the run had."""
    histories = histories_of(reader.row(run.id))
    events = (event for history in histories for event in history.events)
    return Counter(event.HasField("activity_task_scheduled_event_attributes") for event in events)[True], len(
        histories
    )


def chain(turns):
    return flow({"repeat": {"times": turns, "steps": [{"prompt": "Turn {{ iteration }}"}]}})


def test_quick_turns_never_reach_a_queue_and_the_history_is_renewed(local, model, reader):
    model.script(echo)
    run = local.start(chain(20)).result()
    assert (run.turns, run.cost.calls, len(model.requests)) == (20, 20, 20)
    turns, histories = queued(reader, run)
    assert turns == 0 and histories > 1


def test_a_retry_waits_in_the_queue_and_the_next_turn_is_local_again(local, model, reader):
    model.script(Reply.error(429, retry_after=0.5), echo)
    run = local.start(chain(3)).result()
    assert [call.state for call in local.get(run.id).cost().calls] == ["refused", *["answered"] * 3]
    assert model.requests[1].at - model.requests[0].at >= 0.5
    assert queued(reader, run)[0] == 1


def test_a_long_call_is_handed_over_and_not_sent_again(local, model, reader, monkeypatch):
    monkeypatch.setattr(in_flight, "_LONGEST_LOCAL_SECONDS", 0.2)
    model.script(Reply("At last", hold=(release := threading.Event())))
    run = local.start(ONE_PROMPT)
    eventually(lambda: model.requests and queued(reader, run)[0] == 1)
    release.set()
    assert (run.result().output, len(model.requests)) == ("At last", 1)


def test_pause_holds_the_next_turn_and_cancel_closes_the_call(local, model, reader):
    first = threading.Event()
    model.script(Reply("One", hold=first), Reply("Two", hold=threading.Event()))
    run = local.start(chain(3))
    eventually(lambda: model.requests)
    run.pause()
    first.set()
    eventually(lambda: run.status().turns == 1)
    time.sleep(1)
    assert (len(model.requests), bool(queued(reader, run)[0])) == (1, False)
    run.unpause()
    eventually(lambda: len(model.requests) == 2)
    assert run.cancel().status == "cancelled"
    assert model.requests[1].closed.wait(30)
    eventually(lambda: [call.state for call in run.cost().calls] == ["answered", "unconfirmed"])


@pytest.mark.long
def test_a_workers_concurrency_still_holds(cli, model, reader):
    model.script(Reply("Done", delay=0.2))
    cli.spawn("worker", "--concurrency", 1)
    with Client(env={"RONDEL_TURNS": "local"}) as client:
        each = {"over": [1, 2, 3], "concurrency": 3, "steps": [{"prompt": "{{ item }}"}]}
        assert client.start(flow({"for_each": each})).result().turns == 3
    times = sorted(request.at for request in model.requests)
    assert min(times[1] - times[0], times[2] - times[1]) >= 0.2


def test_an_unknown_kind_is_refused(rondel_env):
    with (
        Client(env={"RONDEL_TURNS": "fast"}) as client,
        pytest.raises(InputError, match="`regular` or `local`"),
    ):
        client.start(ONE_PROMPT)
