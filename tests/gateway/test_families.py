"""A run and the runs that its steps start, fork or resume are paid for, go on and are kept as one."""

import sys
import threading
import time

import openai
import pytest

import rondel
from rondel import Client
from rondel.testing import Reply, ScriptedModel
from support import ONE_PROMPT, flow

pytestmark = pytest.mark.usefixtures("engine")


def turns(count):
    return flow({"id": "loop", "repeat": {"times": count, "steps": [{"prompt": "Turn {{ iteration }}"}]}})


@pytest.fixture(autouse=True)
def _numbered(model):
    model.script(lambda request: f"reply {request.number}")


@pytest.mark.both_stores
def test_a_fork_that_a_step_makes_spends_from_its_budget(client, model):
    @rondel.durable(budget={"calls": 5})
    def job():
        client.get(client.run(turns(4)).id).fork(max_iterations=24).result()

    run = job.start()
    assert (run.stop_reason, run.cost.calls, len(model.requests)) == ("budget", 5, 5)


@pytest.mark.long
def test_a_run_that_a_command_resumes_spends_from_its_budget(cli, client, model, reader):
    model.script("first", Reply.error(401), "more")
    assert client.run(turns(5), id="old").status == "failed"
    cli(
        "exec",
        "--id",
        "job",
        "--max-calls",
        1,
        "--",
        sys.executable,
        "-m",
        "rondel",
        "resume",
        "old",
        status=3,
    )
    assert (len(model.requests), reader.cost("job").total_calls, reader.cost("old").total_calls) == (3, 1, 3)
    assert (reader.status("job").stop_reason, reader.cost(None).total_calls) == ("budget", 3)


def test_a_named_child_that_its_parents_budget_stopped_goes_on_in_the_parents_forks(client, model):
    @rondel.durable(budget={"calls": 2})
    def job():
        return client.run(turns(5), id="named").output

    first = client.get(job.start().id).fork(max_calls=2).result()
    assert (first.stop_reason, len(model.requests)) == ("budget", 4)
    second = client.get(first.id).fork(max_calls=9).result()
    assert (second.stop_reason, second.output, second.cost.calls) == ("finished", "reply 5", 1)


def test_a_child_that_failed_goes_on_when_its_parent_is_resumed(client, model):
    @rondel.durable
    def job():
        child = client.run(turns(2))
        assert child.error is None, child.error.message
        return child.output

    model.script("first", Reply.error(401), "second")
    assert job.start(run_id="job").status == "failed"
    assert (job.start(run_id="job").output, len(model.requests)) == ("second", 3)


@pytest.mark.both_stores
def test_prune_keeps_the_children_of_a_parent_that_lives(client):
    child_ended, may_end = threading.Event(), threading.Event()

    @rondel.durable
    def job():
        output = client.run(ONE_PROMPT, id="child").output
        child_ended.set()
        may_end.wait(60)
        return output

    parent = threading.Thread(target=job.start, kwargs={"run_id": "parent"})
    parent.start()
    assert child_ended.wait(60)
    time.sleep(0.05)
    pruned = client.prune(older_than=0.01)
    may_end.set()
    parent.join()
    time.sleep(0.05)
    assert (pruned, client.prune(older_than=0.01)) == ([], ["child", "parent"])


def test_a_saving_counts_once_however_often_the_run_is_resumed(model):
    passes = []

    @rondel.durable
    def job():
        hello = [{"role": "user", "content": "Hello"}]
        openai.OpenAI(**rondel.endpoint()).chat.completions.create(model="gpt-4o-mini", messages=hello)
        passes.append(1)
        assert len(passes) == 3

    *_, run = (job.start(run_id="job") for _ in range(3))
    assert run.cost.reused_usd == run.cost.usd > 0


def test_reuse_says_before_the_run_that_a_models_name_now_leads_to_another_server(cli, client, model):
    client.run(ONE_PROMPT, id="old")
    file = cli.file(ONE_PROMPT)
    assert "now goes to" not in cli("run", file, "--reuse", "old", "--dry-run").stderr
    with ScriptedModel("other") as other:
        assert "now goes to" in cli.but(**other.env)("run", file, "--reuse", "old", "--dry-run").stderr


@rondel.function
def run_a_child(count: int, id: str = ""):
    with Client() as client:
        return client.run(turns(count), **({"id": id} if id else {})).output


@rondel.function
def resume_old():
    with Client() as client:
        return client.resume("old").output


def calling(count, id="", **more):
    return {"call": "run_a_child", "with": {"count": count, "id": id}, **more}


def test_a_child_that_the_daily_cap_cuts_short_stops_its_parent(config, model):
    config("[budget]\ndaily_usd = 0.0003\n")
    model.script(Reply("long", usage={"prompt_tokens": 10, "completion_tokens": 150}))
    with Client() as client:
        run = client.run(flow(calling(8)))
    assert (run.stop_reason, run.output) == ("budget", None)


def test_a_named_run_that_one_parents_budget_stopped_is_finished_for_another(client):
    assert client.run(flow(calling(4, "named")), max_calls=2).stop_reason == "budget"
    other = client.run(flow(calling(4, "named")))
    assert (other.output, other.cost.calls) == ("reply 4", 2)


@pytest.mark.both_stores
def test_a_resumed_run_is_billed_under_the_steps_tags_and_its_cut_output_is_never_a_result(client, model):
    model.script(Reply.error(401), "more")
    client.run(turns(4), id="old")
    run = client.run(flow({"call": "resume_old"}), max_calls=2, tags={"customer": "acme"})
    assert client.cost(tags={"customer": "acme"}).total_calls == 2
    assert [(group.key, group.calls) for group in client.cost(by="tag:customer").groups] == [
        ("acme", 2),
        (None, 1),
    ]
    assert "only part of its work" in client.get(run.id).fork(max_calls=50).result().error.message


@pytest.mark.long
def test_a_child_stops_when_its_step_runs_out_of_time_and_goes_on_when_that_is_tried_again(client, model):
    model.script("first", Reply("held", hold=threading.Event()), "later")
    run = client.run(flow(calling(3, "child", timeout=6)))
    assert (run.error.code, client.get("child").status().error.code) == ("TIMEOUT", "PARENT_TIMED_OUT")
    assert model.requests[1].closed.wait(30)
    assert (client.resume(run.id).output, len(model.requests)) == ("later", 4)


def test_a_detached_resume_of_a_run_that_a_budget_stopped_is_refused_inside_a_step_too(client):
    client.run(flow(calling(4, "named")), max_calls=2)

    @rondel.durable
    def job():
        client.get("named").resume(detach=True)

    assert "only part of its work" in job.start().error.message
