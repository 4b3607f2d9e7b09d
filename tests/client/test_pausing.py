"""A paused run waits in its workflow, and costs Temporal nothing meanwhile."""

import threading
import time

import pytest

from rondel import Client
from rondel.testing import Reply
from rondel_client.temporal.executions import Executions
from rondel_store import Store
from rondel_store.runs import runs
from support import eventually, flow, histories_of, with_temporal


def row_of(env, run_id):
    store = Store(env["RONDEL_DATABASE_URL"])
    with store.read() as tx:
        row = runs.get(tx, run_id)
    store.close()
    return row


@pytest.mark.parametrize("signal_is_lost", [False, True])
@pytest.mark.long
def test_it_makes_no_retries_and_no_history_until_it_is_unpaused(
    rondel_env, model, monkeypatch, signal_is_lost
):
    model.script(Reply("first", hold=(answer := threading.Event())), "later")
    batch = {"for_each": {"over": [1, 2, 3], "concurrency": 3, "steps": [{"prompt": "Item {{ item }}"}]}}
    with Client(worker=True) as client:
        run = client.start(flow({"prompt": "First"}, batch))
        model.wait_for(1)
        run.pause()
        answer.set()
        row = row_of(rondel_env, run.id)

        def is_idle():
            raw = with_temporal(
                lambda temporal: temporal.get_workflow_handle(row.workflow_id).describe()
            ).raw_description
            return not (raw.pending_activities or raw.HasField("pending_workflow_task"))

        eventually(lambda: run.status().turns == 1 and is_idle())
        before = len(histories_of(row)[-1].events)
        time.sleep(3)
        assert (len(histories_of(row)[-1].events), is_idle(), len(model.requests)) == (before, True, 1)

        async def lost(*_):
            pass

        with monkeypatch.context() as patch:
            if signal_is_lost:
                patch.setattr(Executions, "wake", lost)
            run.unpause()
        assert run.result(timeout=60).output == ["later"] * 3
