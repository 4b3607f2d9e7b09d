"""A function that kills its worker is found and blamed, and nothing else is."""

import signal
import threading
from pathlib import Path

import pytest

from rondel.testing import Reply
from support import eventually, flow

APP = '''
import os, pathlib, time
import rondel

@rondel.function
def poison() -> str:
    """Waits until the others are in flight, and ends the process."""
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    time.sleep(0.2)
    os._exit(1)

@rondel.function
def harmless() -> str:
    with open("started", "a") as file:
        print("one", file=file)
    while not pathlib.Path("restarted").exists():
        time.sleep(0.01)
    time.sleep(0.1)
    return "fine"
'''


def calling(name):
    return flow({"id": f"call_{name}", "call": name})


def started():
    return len(Path("started").read_text().split()) if Path("started").exists() else 0


@pytest.fixture
def app_client(cli, client, monkeypatch):
    monkeypatch.syspath_prepend(cli.file(APP, "poison_app.py").parent)
    __import__("poison_app")
    return client


@pytest.mark.long
def test_a_function_that_kills_its_worker_is_blamed_and_twenty_runs_beside_it_finish(cli, app_client, model):
    model.script(Reply("answered", hold=(restarted := threading.Event())))
    workers = [cli.worker("--app", "poison_app.py")]
    poisoned = app_client.start(calling("poison"))
    functions = [app_client.start(calling("harmless")) for _ in range(10)]
    turns = [app_client.start(flow({"prompt": f"run {number}"})) for number in range(10)]
    model.wait_for(10)
    eventually(lambda: started() == 10)
    Path("go").touch()

    def supervise():
        if workers[-1].poll() is not None:
            assert len(workers) < 7, "the worker dies without end"
            Path("restarted").touch()
            restarted.set()
            workers.append(cli.spawn("worker", "--app", "poison_app.py"))
        return all(run.status().stop_reason for run in [poisoned, *functions, *turns])

    eventually(supervise, seconds=200)
    error = poisoned.status().error
    assert error.code == "STEP_CRASHED_WORKER"
    assert error.step == "call_poison"
    assert [run.result().output for run in functions] == ["fine"] * 10
    assert [run.result().output for run in turns] == ["answered"] * 10
    assert len(model.requests) <= 30


@pytest.mark.long
def test_a_long_function_whose_worker_is_redeployed_three_times_is_not_blamed(cli, app_client):
    run = app_client.start(calling("harmless"))
    for deployment in (1, 2, 3):
        worker = cli.worker("--app", "poison_app.py")
        eventually(lambda: started() == deployment)  # noqa: B023
        worker.send_signal(signal.SIGTERM)
        eventually(lambda: "Finishing" in worker.log.read_text())  # noqa: B023
        worker.kill()  # As a platform does once its grace period is over.
        worker.wait()
    Path("restarted").touch()
    cli.worker("--app", "poison_app.py")
    assert run.result().output == "fine"
