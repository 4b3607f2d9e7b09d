"""Worker processes that share a PostgreSQL and a Temporal."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from urllib.parse import urlsplit

import pytest

from rondel.testing import Reply
from servers import Link
from support import ONE_PROMPT, TAGLINE, echo, eventually, flow, free_port, sized, tagline_answer

pytestmark = pytest.mark.team

RUNS = sized(30, 300)
CHAIN = flow(
    {
        "id": "refine",
        "repeat": {
            "max_iterations": 3,
            "until": "iteration == 2",
            "steps": [
                {"id": "draft", "prompt": "{{ input }} draft {{ iteration }} [{{ previous.review }}]"},
                {"id": "review", "prompt": "{{ input }} review of ({{ draft }})"},
            ],
        },
    }
)
THREE_STEPS = flow({"prompt": "one"}, {"prompt": "two"}, {"prompt": "three"})


@pytest.mark.timeout(900)
@pytest.mark.long
def test_many_runs_outlast_killed_workers_and_a_crash_of_each_server(
    cli, client, model, reader, postgres, temporal, rondel_env
):
    model.script(echo)
    clean = [(turn.path, turn.text) for turn in reader.transcript(client.run(CHAIN, "NAME").id)]
    model.requests.clear()
    model.script(lambda request: Reply(request.prompt, delay=1))
    workers, chance = [cli.worker("--concurrency", 16) for _ in range(3)], random.Random(7)
    with ThreadPoolExecutor(8) as pool:
        runs = list(
            pool.map(
                lambda name: client.start(CHAIN, name, id=name), [f"run{number}" for number in range(RUNS)]
            )
        )

    def kill_a_worker():
        sql = "SELECT worker_id FROM calls WHERE state = 'in_flight'"
        busy = {
            int(name.partition("@")[0])
            for (name,) in postgres.run(sql, rondel_env["RONDEL_DATABASE_URL"].rpartition("/")[2])
        }
        victim = chance.choice(
            [number for number, each in enumerate(workers) if each.pid in busy] or range(3)
        )
        workers[victim].kill()
        workers[victim].wait()
        workers[victim] = cli.spawn("worker", "--concurrency", 16)

    blows = [
        kill_a_worker,
        kill_a_worker,
        postgres.crash,
        kill_a_worker,
        temporal.crash,
        kill_a_worker,
        kill_a_worker,
    ]
    for blow, request in zip(
        blows, sorted(chance.sample(range(RUNS // 3, RUNS * 11 // 3), len(blows))), strict=True
    ):
        model.wait_for(request, timeout=120)
        blow()

    assert {run.result().stop_reason for run in runs} == {"passed"}
    seen = Counter(request.prompt.split()[0] for request in model.requests)
    states = Counter()
    for run in runs:
        assert [(turn.path, turn.text.replace(run.id, "NAME")) for turn in run.transcript()] == clean
        calls = run.cost().calls
        states.update(call.state for call in calls)
        assert sum(call.state == "answered" for call in calls) <= seen[run.id] <= len(calls)
    print(f"{len(model.requests)} requests; ledger: {dict(states)}")
    assert set(states) == {"answered", "unconfirmed"}
    assert [worker.log.read_text() for worker in workers if worker.poll() is not None] == []


@pytest.mark.long
def test_a_budget_holds_across_workers(cli, client, model, config, postgres, rondel_env):
    config('[prices."gpt-4o-mini"]\ninput = 1000\noutput = 1000\n[budget]\ndaily_usd = 6\n')
    model.script(Reply("x" * 396, delay=0.2))
    for _ in range(3):
        cli.worker("--concurrency", 3)
    wide = flow(
        {
            "for_each": {
                "over": list(range(60)),
                "concurrency": 12,
                "steps": [{"prompt": "go", "max_tokens": 100}],
            }
        }
    )

    def billed():
        return Decimal(sum(request.usage["total_tokens"] for request in model.requests)) / 1000

    run = client.start(wide, max_usd=3).result()
    assert run.stop_reason == "budget"
    assert 2.5 < billed() == run.cost.usd <= 3
    database = rondel_env["RONDEL_DATABASE_URL"].rpartition("/")[2]
    assert postgres.run("SELECT COUNT(DISTINCT worker_id) FROM calls", database)[0][0] > 1
    assert {run.result().stop_reason for run in [client.start(wide) for _ in range(4)]} == {"budget"}
    assert 5.5 < billed() == client.cost().usd <= 6


@pytest.mark.long
def test_sigterm_during_a_call_loses_nothing_and_repeats_nothing(cli, client, model):
    release, first = threading.Event(), cli.worker()
    model.script(echo, Reply("two", hold=release), echo)
    run = client.start(THREE_STEPS)
    model.wait_for(2)
    cli.worker()
    first.terminate()
    time.sleep(4)  # Longer than a lease, which the stopping worker must go on renewing.
    release.set()
    assert (first.wait(30), run.result().output) == (0, "three")
    assert [request.prompt for request in model.requests] == ["one", "two", "three"]
    assert [call.state for call in run.cost().calls] == ["answered"] * 3


@pytest.mark.long
def test_a_worker_that_is_cut_off_and_restored_leaves_one_turn(
    cli, client, model, postgres, temporal, rondel_env
):
    network, release = threading.Event(), threading.Event()
    network.set()
    ports = (postgres.port, temporal.port, urlsplit(model.url).port)
    links = [Link(port, network) for port in ports]
    far = {
        name: rondel_env[name].replace(f":{port}", f":{link.port}")
        for name, port, link in zip(
            ("RONDEL_DATABASE_URL", "TEMPORAL_ADDRESS", "OPENAI_BASE_URL"), ports, links, strict=True
        )
    }
    try:
        model.script(echo, Reply("the late answer", hold=release), echo)
        first = cli.but(**far).worker()
        run = client.start(THREE_STEPS)
        model.wait_for(2)
        second = cli.worker()
        network.clear()
        release.set()
        eventually(lambda: len(run.transcript()) >= 2)
        network.set()
        assert run.result().output == "three"
        second.terminate()
        second.wait(30)
        assert (client.start(ONE_PROMPT).result().output, first.poll()) == ("Hello", None)
    finally:
        for link in links:
            link.close()
    assert [turn.text for turn in run.transcript()] == ["one", "two", "three"]
    assert [request.prompt for request in model.requests] == ["one", "two", "two", "three", "Hello"]
    assert len(run.cost().calls) == 4


@pytest.mark.long
def test_a_client_with_no_key_and_no_shared_disk(cli, model, tmp_path):
    release, answer = threading.Event(), tagline_answer(1, 2, 3, 4)
    model.script(
        Reply("draft 1", hold=release), '{"score": 1}', Reply("never ends", hold=threading.Event()), answer
    )
    cli.worker()
    laptop = cli.but(OPENAI_API_KEY="", OPENAI_BASE_URL="", RONDEL_HOME=str(tmp_path / "laptop"))
    laptop("start", file := cli.file(TAGLINE), "--id", "r")
    file.unlink()
    watching = laptop.spawn("watch", "r", "--json")
    events = map(json.loads, watching.stdout)
    assert next(event for event in events if event["type"] == "text")["data"]["text"] == "dra"
    laptop("steer", "r", "Be brief")
    release.set()
    assert "Be brief" in model.wait_for(2).prompt
    cut = model.wait_for(3)
    assert laptop.json("cancel", "r")["output"] == "draft 1"
    assert ([*events][-1]["type"] in ("run_ended", "attempt_failed"), watching.wait(30)) == (True, 4)
    assert cut.closed.wait(10)

    model.script(Reply.error(401), answer)
    assert laptop("fork", "r", "--detach", "--id", "f").stdout == "f\n"
    laptop("wait", "f", status=1)
    laptop("resume", "f", "--detach")
    assert laptop("wait", "f", status=3).stdout == "draft 4\n"
    checks = {check["name"]: check for check in laptop.json("doctor")["checks"]}
    assert {check["state"] for check in checks.values()} == {"ok"}
    assert ("1 worker" in checks["workers"]["detail"], "have its key" in checks["model"]["detail"]) == (
        True,
        True,
    )
    assert not (tmp_path / "laptop").exists()


@pytest.mark.long
def test_a_worker_with_another_store_leaves_the_run_unharmed_and_says_so(cli, client, model):
    model.script(echo)
    stranger = cli.but(RONDEL_DATABASE_URL="sqlite:///other.db").worker()
    run = client.start(flow({"id": "word", "set": "'Hi'"}, {"prompt": "{{ word }}"}))
    eventually(lambda: f"The run {run.id} is not in this worker's store" in stranger.log.read_text())
    assert (run.status().waiting_for, model.requests) == ("worker", [])
    assert f"a worker with another store ({stranger.pid}@" in cli("doctor").stdout
    cli.worker()
    assert (run.result().output, len(model.requests)) == ("Hi", 1)


@pytest.mark.long
def test_doctor_finds_a_worker_on_another_temporal_or_with_no_key(cli, model):
    assert "warning workers   None serves" in cli("doctor").stdout
    assert (
        "cannot be reached"
        in cli.but(OPENAI_BASE_URL=f"http://127.0.0.1:{free_port()}")("doctor", status=1).stdout
    )
    cli.but(TEMPORAL_ADDRESS="", OPENAI_API_KEY="", OPENAI_BASE_URL="").worker()
    cli.worker()
    said = cli("doctor").stdout
    assert "1 worker on this store, but not on this Temporal" in said
    assert "has no key or endpoint" in said
    assert (
        "TEMPORAL_NAMESPACE"
        in cli.but(TEMPORAL_NAMESPACE="nowhere")("start", cli.file(ONE_PROMPT), status=2).stderr
    )
    said = cli.but(RONDEL_DATABASE_URL="postgresql://a@b/c?sslmod=require")("doctor", status=1).stdout
    assert "`sslmod`" in said
    assert "Did you mean RONDEL_TASK_QUEUE?" in cli.but(RONDEL_TASK_QEUE="x")("doctor").stdout
