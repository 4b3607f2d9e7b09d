"""Faults that are no outage: a statement that the store refuses, and a worker's duty that raises."""

import sqlite3
import threading
from contextlib import closing, contextmanager

import httpx2
import pytest

from rondel import Client, RondelError
from rondel.testing import Reply
from servers import webhook_receiver
from support import ONE_PROMPT, echo, eventually, free_port, with_temporal


@pytest.fixture
def alter(rondel_env):
    def alter(sql):
        with closing(sqlite3.connect(rondel_env["RONDEL_DATABASE_URL"].removeprefix("sqlite:///"))) as store:
            store.execute(f"ALTER TABLE {sql}")

    return alter


@pytest.mark.sqlite
def test_a_missing_column_is_no_outage(client, alter):
    client.list()
    alter("runs RENAME COLUMN created_at TO mislaid")
    with pytest.raises(RondelError, match="no such column") as raised:
        client.list()
    assert raised.value.code == "STORE_ERROR"


@pytest.mark.sqlite
def test_a_missing_column_fails_the_run_which_resumes_once_it_is_back(rondel_env, model, alter):
    model.script(echo)
    with Client(worker=True) as client:
        client.list()
        alter("calls RENAME COLUMN provider TO mislaid")
        failed = client.start(ONE_PROMPT).result(timeout=30)
        assert failed.error.code == "STORE_ERROR"
        assert "provider" in failed.error.message
        alter("calls RENAME COLUMN mislaid TO provider")
        assert client.resume(failed.id).output == "Hello"


class Watched:
    """A worker process, and its health check."""

    def __init__(self, cli):
        port = free_port()
        self._url, self.log = f"http://127.0.0.1:{port}/healthz", cli.worker("--monitor", port).log

    def require_trouble_with(self, duty):
        def complaint():
            reply = httpx2.get(self._url, timeout=30)
            return reply if f"Its {duty} raised" in reply.text else None

        assert eventually(complaint, seconds=30).status_code == 503
        eventually(lambda: f"duty={duty}" in self.log.read_text())
        assert "does not exist" in self.log.read_text()


@pytest.fixture
def without_table(postgres, rondel_env):
    database = rondel_env["RONDEL_DATABASE_URL"].rpartition("/")[2]

    @contextmanager
    def without_table(name):
        postgres.run(f"ALTER TABLE {name} RENAME TO mislaid", database)
        yield
        postgres.run(f"ALTER TABLE mislaid RENAME TO {name}", database)

    return without_table


@pytest.mark.postgresql
@pytest.mark.long
def test_a_takeover_that_raises_is_shown_and_tried_again(cli, client, model, without_table):
    model.script(Reply("lost", hold=threading.Event()), echo)
    run, doomed = client.start(ONE_PROMPT), cli.spawn("worker")
    model.wait_for(1)
    survivor = Watched(cli)
    with without_table("claims"):
        doomed.kill()
        doomed.wait()
        survivor.require_trouble_with("takeover")
    eventually(lambda: "took over from a lost worker" in survivor.log.read_text())
    assert run.result(timeout=90).output == "Hello"


@pytest.mark.postgresql
@pytest.mark.long
def test_reconciling_that_raises_is_shown_and_tried_again(cli, client, model, reader, without_table):
    model.script(Reply("never", hold=threading.Event()))
    run, worker = client.start(ONE_PROMPT), Watched(cli)
    model.wait_for(1)
    with without_table("approvals"):
        worker.require_trouble_with("reconciling")
    with_temporal(lambda temporal: temporal.get_workflow_handle(reader.row(run.id).workflow_id).terminate())
    # On the embedded engine, reconciling starts the next epoch. Not `result`, which would do that itself.
    assert eventually(lambda: reader.row(run.id).epoch == 2)


@pytest.mark.postgresql
@pytest.mark.long
def test_notifying_that_raises_is_shown_and_tried_again(cli, config, model, without_table):
    model.script(echo)
    config('[notify.shop]\nurl_env = "SHOP_URL"\n')
    with webhook_receiver() as receiver, Client() as client:
        worker = Watched(cli.but(SHOP_URL=receiver.url))
        with without_table("notices"):
            worker.require_trouble_with("notifying")
        client.start(ONE_PROMPT, id="r", notify=["shop"])
        assert eventually(lambda: receiver.messages)[0]["data"]["id"] == "r"
