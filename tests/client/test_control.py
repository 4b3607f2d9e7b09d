"""Starting, following and cancelling runs, and keeping the store and Temporal in step."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from temporalio.client import WorkflowFailureError

from rondel import AsyncClient, Client, InputError, RunNotFoundError
from rondel.testing import Reply
from rondel_client.temporal.executions import Executions
from support import ONE_PROMPT, TAGLINE, eventually, flow, tagline_answer, with_temporal


def held():
    return Reply("never finished", hold=threading.Event())


@pytest.mark.both_stores
def test_the_same_id_is_one_run_paid_once(rondel_client, model):
    model.script("x")
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: rondel_client.start(ONE_PROMPT, id="same"), range(4)))
    assert [run.result().output for run in runs] == ["x"] * 4
    assert rondel_client.run(ONE_PROMPT, id="same").output == "x"
    assert (len(model.requests), len(rondel_client.list())) == (1, 1)
    with pytest.raises(InputError, match="its input differed"):
        rondel_client.start(ONE_PROMPT, "other", id="same")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"variables": {"prodct": "x"}}, "`product`"),
        ({"id": "a b"}, "run id"),
        ({"variables": {"product": object()}}, "`product`"),
    ],
)
def test_bad_input_starts_nothing(client, options, said):
    with pytest.raises(InputError, match=said):
        client.run(TAGLINE, **options)
    assert client.list() == []
    with pytest.raises(RunNotFoundError):
        client.get("a b")


@pytest.mark.both_stores
def test_cancel_closes_the_call_and_keeps_the_best_so_far(rondel_client, model):
    model.script(*[tagline_answer(8, 3)] * 4, held())
    run = rondel_client.start(TAGLINE + "output: refine + '!'")
    request = model.wait_for(5)
    assert run.cancel().status == "cancelled"
    assert request.closed.wait(10)
    eventually(lambda: run.cost().unconfirmed_calls == 1)
    ended = run.resume()
    assert (ended.stop_reason, ended.output, ended.turns, len(model.requests)) == (
        "cancelled",
        "draft 1!",
        4,
        5,
    )
    assert ended.loops[0].stop_reason == "cancelled"


def test_a_cancel_that_lands_as_a_turn_ends_lets_no_request_follow(rondel_client, model):
    model.script(lambda request: rondel_client.get("racing").cancel() and "the answer")
    run = rondel_client.start(flow({"repeat": {"times": 5, "steps": [{"prompt": "go"}]}}), id="racing")
    assert run.result().status == "cancelled"
    eventually(lambda: run.cost().calls[0].state != "in_flight")
    rondel_client.close()
    assert len(model.requests) == len(run.cost().calls) == 1


@pytest.mark.both_stores
def test_events_tell_the_story_and_resume_from_a_cursor(rondel_client, model):
    model.script(tagline_answer(3, 10))
    run = rondel_client.start(TAGLINE)
    events = list(run.follow())
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert (events[0].type, events[-1].type) == ("run_started", "run_ended")
    assert [event.data["score"] for event in run.follow(types=["iteration_ended"])] == [3, 10]
    assert list(run.follow(after=events[-3].seq)) == events[-2:]


def test_the_async_client(rondel_env, model):
    model.script("x")

    async def main():
        async with AsyncClient(worker=True) as client:
            shared = await client.start(ONE_PROMPT, tags={"team": "a"})
            own = await asyncio.gather(*(client.run(ONE_PROMPT) for _ in range(3)))
            return await shared.result(), own, await client.list(tags={"team": "a"}), await client.cost()

    shared, own, listed, bill = asyncio.run(main())
    assert [run.output for run in (shared, *own)] == ["x"] * 4
    assert ([run.id for run in listed], len(bill.calls)) == ([shared.id], 4)


def test_a_process_runs_only_what_it_was_asked_to_and_resume_adopts_a_stranded_run(client, model):
    model.script("x")
    stranded = client.start(ONE_PROMPT)
    client.run(ONE_PROMPT)
    assert (stranded.status().status, stranded.status().waiting_for, len(model.requests)) == (
        "waiting",
        "worker",
        1,
    )
    with pytest.raises(TimeoutError):
        stranded.result(timeout=0.1)
    assert stranded.resume().output == "x"
    with Client(worker=True) as worker:
        worker.start(ONE_PROMPT).result()
    assert len(model.requests) == 3


def test_a_worker_launches_a_run_that_temporal_never_heard_of(client, model, monkeypatch):
    model.script("x")
    with monkeypatch.context() as patch:
        patch.setattr(Executions, "launch", lambda self, run: asyncio.sleep(0))
        run = client.start(ONE_PROMPT)
    with Client(worker=True):
        eventually(lambda: run.status().output == "x")


@pytest.mark.team
@pytest.mark.parametrize(("action", "status"), [("cancel", "cancelled"), ("terminate", "failed")])
def test_on_a_shared_temporal_its_own_tools_see_progress_and_can_end_a_run(
    rondel_client, model, reader, action, status
):
    model.script("draft 1", held(), {"score": 10})
    run = rondel_client.start(TAGLINE)
    request = model.wait_for(2)

    async def use(temporal):
        handle = temporal.get_workflow_handle(reader.row(run.id).workflow_id)
        progress = await handle.query("progress")
        await getattr(handle, action)()
        return progress

    assert with_temporal(use)["turns_in_flight"] == {"refine[1]/review": "refine 1/4 · review"}
    assert run.result().status == status
    assert request.closed.wait(10)
    assert run.resume().stop_reason == ("passed" if status == "failed" else "cancelled")


@pytest.mark.parametrize("arguments", [[{"run": 3}], ["text"], []])
def test_a_malformed_start_fails_at_once(rondel_client, rondel_env, arguments):
    async def use(temporal):
        queue = rondel_env["RONDEL_TASK_QUEUE"]
        await temporal.execute_workflow("rondel.run", args=arguments, id=queue, task_queue=queue)

    with pytest.raises(WorkflowFailureError) as raised:
        with_temporal(use)
    assert ("not a Rondel start" if arguments else "argument") in str(raised.value.cause)
