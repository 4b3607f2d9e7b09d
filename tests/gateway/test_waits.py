"""`rondel.approval`, `rondel.sleep` and the `sleep` step."""

import asyncio
import signal
import time

import openai
import pytest

import rondel
from rondel.testing import crash_at, skip_sleeps
from support import echo, eventually, flow, histories_of

pytestmark = pytest.mark.usefixtures("engine")
effects = []
APP = """
import rondel

@rondel.durable
def job(text):
    answer = rondel.approval("Publish?", edit=text)
    rondel.sleep("4s")
    return answer.text
"""


@pytest.fixture(autouse=True)
def _numbered(model):
    effects.clear()
    model.script(lambda request: f"reply {request.number}")


@rondel.function
def send(text):
    effects.append(text)


def draft(prompt="Write."):
    return openai.OpenAI().responses.create(model="gpt-6-luna", input=prompt).output_text


def questions(run, count=1):
    return eventually(lambda: len(asked := run.status().approvals) == count and asked)


@pytest.mark.both_stores
def test_an_approval_is_the_runs_own_and_is_asked_once_through_a_crash():
    @rondel.durable
    async def job():
        answer = await rondel.approval_async("Publish?", edit=draft(), timeout="2d")
        await rondel.sleep_async("1h")
        send(answer.text)
        return dict(answer)

    with skip_sleeps() as slept, crash_at("send"):
        (asked,) = questions(run := job.submit())
        assert (run.status().waiting_for, asked.text, asked.draft) == ("approval", "Publish?", "reply 1")
        run.approve(text="mended", by="ann")
        answer = run.result().output
    assert answer == {"approved": True, "comment": None, "by": "ann", "timed_out": False, "text": "mended"}
    assert (effects, slept) == (["mended"], [3600])
    assert len(list(run.follow(types=["approval_requested"]))) == 1


def test_no_answer_in_time_is_a_no_and_a_question_that_is_given_up_is_withdrawn():
    @rondel.durable
    async def job():
        late = await rondel.approval_async("Now?", timeout=0.2)
        waiting = asyncio.create_task(rondel.approval_async("Never mind?"))
        await asyncio.to_thread(questions, run)
        waiting.cancel()
        await asyncio.to_thread(eventually, lambda: not run.status().approvals)
        return late.approved, late.timed_out

    run = job.submit()
    assert run.result().output == [False, True]


def test_several_tasks_wait_at_once_and_each_gets_its_own_answer():
    @rondel.durable
    async def job():
        return [each.comment for each in await asyncio.gather(*map(rondel.approval_async, "abc"))]

    run = job.submit()
    for asked in reversed(questions(run, 3)):
        run.approve(request=asked.id, comment=asked.text.upper())
    assert run.result().output == ["A", "B", "C"]


def test_an_answer_is_not_carried_over_to_a_draft_that_has_changed():
    prompt, broken = "Write.", True

    @rondel.durable
    def job():
        text = draft(prompt)
        approved = rondel.approval("Publish?").approved
        assert not broken
        return approved and send(text)

    questions(run := job.submit(run_id="j"))
    run.approve()
    assert run.result().status == "failed"
    prompt, broken = "Write better.", False
    questions(run := eventually(lambda: (again := job.submit(run_id="j")).status().approvals and again))
    run.reject()
    assert (run.result().output, effects) == (False, [])


def test_a_pause_holds_a_side_effect_and_a_cancel_ends_a_sleep():
    @rondel.durable
    def job():
        rondel.approval("Go?")
        send("first")
        rondel.sleep("1d")
        send("second")

    questions(run := job.submit())
    run.pause()
    run.approve()
    time.sleep(1)
    assert effects == []
    run.unpause()
    sleeping = eventually(lambda: (status := run.status()).waiting_for == "sleep" and status)
    assert 86_000 < sleeping.wakes_at.timestamp() - time.time() < 86_400
    assert (run.cancel().status, effects) == ("cancelled", ["first"])


def test_a_time_budget_ends_a_wait():
    assert rondel.durable(budget={"time": 1})(lambda: rondel.sleep("1h")).start().stop_reason == "budget"


def test_a_wait_in_the_wrong_place_says_where_it_belongs():
    async def blocking():
        rondel.approval("Go?")

    with pytest.raises(rondel.InputError, match="only inside a"):
        rondel.sleep(1)
    assert "await rondel.approval_async" in rondel.durable(blocking).start().error.message
    nested = rondel.function(lambda: rondel.sleep(1), name="nested")
    assert "cannot wait inside a @rondel.function" in rondel.durable(lambda: nested()).start().error.message


@pytest.mark.long
def test_a_worker_that_is_told_to_stop_does_not_wait_and_kills_during_a_wait_blame_no_code(
    cli, client, reader
):
    cli.file(APP, "waiting_app.py")
    run, worker = client.start("waiting_app.py:job", "draft"), cli.worker("--app", "waiting_app.py")
    (asked,) = questions(run)
    for number in range(3):
        time.sleep(1)
        worker.kill()
        worker = cli.worker("--app", "waiting_app.py")
        eventually(lambda least=number + 2: attempts_of(reader, run.id) >= least)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    run.approve(request=asked.id)
    worker = cli.worker("--app", "waiting_app.py")
    wakes_at = eventually(lambda: run.status().wakes_at)
    worker.kill()
    cli.worker("--app", "waiting_app.py")
    ended = run.result()
    assert (ended.output, ended.ended_at >= wakes_at) == ("draft", True)
    assert len(list(run.follow(types=["sleep_started", "approval_requested"]))) == 2


def attempts_of(reader, run_id):
    with reader._store.read() as tx:
        return tx.value("SELECT MAX(attempts) FROM claims WHERE run_id = ?", run_id) or 0


@pytest.mark.long
def test_the_sleep_step_waits_in_the_workflow_and_leaves_the_last_value_alone(rondel_client, model, reader):
    model.script(echo)
    steps = ({"prompt": "one"}, {"sleep": "4s"}, {"prompt": "{{ previous_result }} two"}, {"sleep": 0.01})
    run = rondel_client.start(flow(*steps))
    sleeping = eventually(lambda: (status := run.status()).waiting_for == "sleep" and status)
    assert "It sleeps until" in sleeping.waiting_reason
    assert run.result().output == "one two"
    assert model.requests[1].at - model.requests[0].at >= 4
    events = histories_of(reader.row(run.id))[0].events
    assert not any(each.HasField("workflow_execution_signaled_event_attributes") for each in events)
    with skip_sleeps() as slept:
        assert rondel_client.run(flow({"sleep": "2d"})).status == "completed"
    assert slept == [172_800]
    assert rondel_client.run(flow({"sleep": "2d", "timeout": 0.2})).error.code == "TIMEOUT"


@rondel.function
def look_up_the_price():
    effects.append("looked")
    if effects.count("looked") == 1:
        raise TimeoutError
    return 9000


@pytest.mark.parametrize("source", ["child run", "function"])
def test_an_answer_does_not_carry_over_to_what_the_person_never_saw(source):
    passes = []

    @rondel.durable
    def job():
        passes.append(len(passes))
        try:
            offer = (
                look_up_the_price() if source == "function" else rondel.Agent().start(f"Offer {len(passes)}")
            )
        except TimeoutError:
            offer = 10
        is_approved = rondel.approval("Pay?").approved
        assert len(passes) > 1
        return send(offer) if is_approved else "not paid"

    questions(run := job.submit(run_id="j"))
    run.approve()
    eventually(lambda: run.status().status == "failed")
    questions(run := job.submit(run_id="j"))
    run.reject()
    assert run.result().output == "not paid"
