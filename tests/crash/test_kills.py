"""Real processes, really killed. Each run must end as a clean one would."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest

from rondel.testing import Reply
from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_client.temporal.embedded.supervisor import read_state
from rondel_formats.settings_files import load_settings
from support import ONE_PROMPT, TAGLINE, echo, eventually, flow, tagline_answer

ANSWER = tagline_answer(5, 7, 10)
CLEAN = [
    (f"refine[{number}]/{step}", text)
    for number, score in enumerate((5, 7, 10), 1)
    for step, text in (("draft", f"draft {number}"), ("review", f'{{"score": {score}}}'))
]


def hold_third(model):
    release = threading.Event()
    model.script(ANSWER, ANSWER, Reply("draft 2", hold=release), ANSWER)
    return release


def turns(reader):
    return [(turn.path, turn.text) for turn in reader.transcript("r")]


def ledger(reader):
    return [call.state for call in reader.cost("r").calls]


def engine_pids(rondel_home):
    state = read_state(rondel_home / "engine")
    return state["supervisor_pid"], state["pid"]


@pytest.mark.parametrize("server_too", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.long
def test_a_killed_run_resumes_and_repeats_only_the_call_in_flight(
    cli, model, reader, rondel_home, server_too
):
    hold_third(model)
    running = cli.spawn("run", cli.file(TAGLINE), "--id", "r")
    model.wait_for(3)
    assert (cli.json("status", "r")["status"], turns(reader), ledger(reader)[2]) == (
        "running",
        CLEAN[:2],
        "in_flight",
    )
    running.kill()
    running.wait()
    for pid in engine_pids(rondel_home) if server_too else ():
        os.kill(pid, signal.SIGKILL)

    status = cli.json("status", "r")
    assert (status["status"], status["waiting_for"], status["cost"]["unconfirmed_calls"]) == (
        "waiting",
        "worker",
        1,
    )
    assert cli("resume", "r").stdout == "draft 3\n"
    assert turns(reader) == CLEAN
    assert ledger(reader) == ["answered"] * 2 + ["unconfirmed"] + ["answered"] * 4
    assert len(model.requests) == 7


@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
@pytest.mark.long
def test_a_survivor_takes_over_a_call_in_flight(cli, model, reader, client, ending):
    release, first = hold_third(model), cli.worker()
    run = client.start(TAGLINE, id="r")
    model.wait_for(3)
    second = cli.worker()
    first.send_signal(ending)
    began = time.monotonic()
    print(f"taken over after {model.wait_for(4).at - began:.1f} s")
    assert run.result().output == "draft 3"
    assert "took over" in second.log.read_text()
    assert ledger(reader)[2] == "unconfirmed"
    if ending == signal.SIGSTOP:
        release.set()
        time.sleep(0.3)
        first.send_signal(signal.SIGCONT)
        eventually(lambda: "call closed" in first.log.read_text() or ledger(reader)[2] == "answered")
        time.sleep(1)
        assert "Traceback" not in first.log.read_text()
    assert (turns(reader), len(ledger(reader)), len(model.requests)) == (CLEAN, 7, 7)


@pytest.mark.long
def test_an_answer_that_was_stored_before_temporal_heard_is_not_asked_for_again(cli, model, reader):
    dies_after_the_commit = """
import os
from rondel import Client
from rondel_activities import activities

async def die(*_):
    os.kill(os.getpid(), 9)

activities.with_verdict = die
Client().run("flow.yaml", id="r")
"""
    model.script(ANSWER)
    cli.file(TAGLINE)
    assert subprocess.run([sys.executable, "-c", dies_after_the_commit]).returncode == -9
    assert turns(reader) == CLEAN[:1]
    cli("resume", "r")
    assert (turns(reader), ledger(reader), len(model.requests)) == (CLEAN, ["answered"] * 6, 6)


@pytest.mark.long
def test_a_cancel_with_the_only_worker_dead_holds_when_another_starts(cli, model, reader, client):
    hold_third(model)
    first = cli.worker()
    client.start(TAGLINE, id="r")
    model.wait_for(3)
    first.kill()
    cancelled = cli.json("cancel", "r")
    assert (cancelled["status"], cancelled["output"]) == ("cancelled", "draft 1")
    cli.worker()
    eventually(lambda: ledger(reader)[2] == "unconfirmed")
    client.start(ONE_PROMPT).result()
    assert [request.prompt for request in model.requests[3:]] == ["Hello"]
    cli("wait", "r", status=4)


@pytest.mark.long
def test_calls_open_while_temporal_is_away_are_not_sent_twice(rondel_client, model, rondel_home):
    release = threading.Event()
    model.script(lambda request: Reply(request.prompt, hold=release))
    run = rondel_client.start(
        flow({"for_each": {"over": list(range(20)), "concurrency": 20, "steps": [{"prompt": "{{ item }}"}]}})
    )
    model.wait_for(20)
    server = engine_pids(rondel_home)[1]
    os.kill(server, signal.SIGSTOP)
    time.sleep(5)
    os.kill(server, signal.SIGKILL)
    release.set()
    assert run.result().output == [str(number) for number in range(20)]
    assert len(model.requests) == 20
    assert engine_pids(rondel_home)[1] != server


@pytest.mark.long
def test_sigterm_lets_a_workers_call_finish(cli, model, reader, client):
    release, first = hold_third(model), cli.worker()
    run = client.start(TAGLINE, id="r")
    model.wait_for(3)
    first.terminate()
    eventually(lambda: "Finishing" in first.log.read_text())
    release.set()
    assert first.wait(30) == 0
    assert (run.status().waiting_for, turns(reader)) == ("worker", CLEAN[:3])
    assert [each["output"] for each in cli.json("resume", "--all")] == ["draft 3"]
    assert (turns(reader), ledger(reader)) == (CLEAN, ["answered"] * 6)


@pytest.mark.long
def test_ctrl_c_says_how_to_go_on(cli, model, reader):
    hold_third(model)
    running = cli.spawn("run", cli.file(TAGLINE), "--id", "r")
    request = model.wait_for(3)
    running.send_signal(signal.SIGINT)
    assert running.wait(30) == 130
    assert "rondel resume r" in running.log.read_text()
    assert "Traceback" not in running.log.read_text()
    assert request.closed.wait(5)
    cli("run", "flow.yaml", "--id", "r")
    assert turns(reader) == CLEAN


@pytest.mark.sqlite
def test_with_a_full_disk_an_answer_waits_and_no_request_goes_without_its_row(
    client, model, monkeypatch, caplog
):
    full = threading.Event()
    driver = type(client._client._runner._store.driver)
    begin = driver.begin

    def begin_with_no_room(self, *, write, synced):
        connection = begin(self, write=write, synced=synced)
        # SQLite's own limit, so the error is the real "database or disk is full".
        connection.execute(f"PRAGMA max_page_count = {1 if full.is_set() else 2**30}")
        return connection

    def make_room():
        eventually(lambda: "disk is full" in caplog.text)
        seen.append(len(model.requests))
        full.clear()

    monkeypatch.setattr(driver, "begin", begin_with_no_room)
    model.script(lambda request: full.set() or "x" * 100_000, echo)
    seen, janitor = [], threading.Thread(target=make_room)
    janitor.start()
    run = client.run(flow({"prompt": "a"}, {"prompt": "b"}))
    janitor.join()
    assert (seen, run.output, run.cost.calls, len(model.requests)) == ([1], "b", 2, 2)
    with closing(sqlite3.connect("rondel.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)


@pytest.mark.long
def test_the_engine_is_shared_keeps_its_port_and_stops_when_idle(tmp_path):
    settings = load_settings({"RONDEL_IDLE_SECONDS": "1"})
    first, second = EmbeddedEngine(settings), EmbeddedEngine(settings)
    try:
        address = first.attach()
        assert second.attach() == address
        assert (tmp_path / "home").stat().st_mode & 0o777 == 0o700
        first.detach()
        time.sleep(2)
        assert first.address == address
        assert second.stop()
        assert second.ensure_running() == address
        second.detach()
        eventually(lambda: first.address is None)
    finally:
        first.stop()
