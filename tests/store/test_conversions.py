"""Rows that only 0.1.0 wrote, and that its recorded store lacks, are converted when the store is opened."""

import hashlib
import json
from contextlib import closing, contextmanager

import pytest

from rondel_store import Store
from rondel_store.db import migrations
from rondel_store.runs import erasure, sessions

pytestmark = pytest.mark.both_stores


@pytest.fixture
def url(rondel_env):
    return rondel_env["RONDEL_DATABASE_URL"]


@contextmanager
def today(url):
    with closing(Store(url)) as store, store.write() as tx:
        yield tx


@contextmanager
def first_release(url):
    """A transaction on a new store that has only the tables of 0.1.0."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(migrations, "MIGRATIONS", {"runs_and_ledger": migrations.MIGRATIONS["runs_and_ledger"]})
        with today(url) as tx:
            yield tx


def add_run(tx, run_id, submission=None, session=None):
    place = {"epoch": 0, "queue": "queue", "own_queue": 0, "created_at": 0}
    what = {"flow": "agent", "flow_hash": "hash", "submission_key": "submission", "status": "completed"}
    tx.insert("runs", id=run_id, stamp="stamp", **what, **place)
    body = json.dumps(submission or {}, separators=(",", ":"))
    tx.insert("texts", run_id=run_id, key="submission", body=body)
    if session:
        tx.insert("tags", run_id=run_id, name="session", value=session)


def add_todo(tx, session, run_id):
    """Its key is the idempotency key of the tool call that added it, and its position in that call."""
    tx.insert("results", run_id=run_id, address="call", outcome="{}", state="completed")
    call_key = hashlib.sha256(f"{run_id} stamp call".encode()).hexdigest()[:32]
    add_item(tx, session, "todo", f"{call_key}.0", {"title": f"Todo of {run_id}"})


def add_item(tx, session, kind, key, data):
    tx.insert("session_items", session_id=session, kind=kind, key=key, data=json.dumps(data))


def submission_of(tx, run_id):
    sql = "SELECT body FROM runs JOIN texts ON run_id = id AND key = submission_key WHERE id = ?"
    return json.loads(tx.value(sql, run_id))


def test_a_background_task_still_spends_its_parents_budget(url):
    budget = {"usd": 5.0, "calls": 3}
    others = {
        "parent": {"budget": budget},
        "lookalike": {"budget": budget, "flow": {"inputs": {"payer": "Ada"}}},
    }
    with first_release(url) as tx:
        add_run(tx, "task", {"input": "key", "budget": budget, "payer": "parent stamp"})
        for run_id, submission in others.items():
            add_run(tx, run_id, submission)
    with today(url) as tx:
        assert submission_of(tx, "task") == {
            "input": "key",
            "budget": budget,
            "parents_budgets": [["parent stamp", budget]],
        }
        assert {run_id: submission_of(tx, run_id) for run_id in others} == others


def test_a_deleted_run_takes_its_own_session_items_and_tasks_along(url):
    with first_release(url) as tx:
        add_item(tx, "chat", "created", "", {"agent": "writer"})
        for run_id in ("first", "second"):
            add_run(tx, run_id, session="chat")
            add_run(tx, f"task-{run_id}")
            add_item(tx, "chat", "messages", run_id, [])
            add_item(tx, "chat", "task", f"task-{run_id}", {"parent": run_id})
            add_todo(tx, "chat", run_id)
    with today(url) as tx:
        erasure.erase(tx, "first")
        assert list(sessions.items(tx, "chat", "messages")) == ["second"]
        assert list(sessions.items(tx, "chat", "task")) == ["task-second"]
        assert list(sessions.items(tx, "chat", "todo").values()) == [{"title": "Todo of second"}]
        assert sessions.items(tx, "chat", "created") == {"": {"agent": "writer"}}
        assert tx.column("SELECT id FROM runs WHERE deleted = 1 ORDER BY id") == ["first", "task-first"]


def test_a_deleted_run_that_was_given_no_session_takes_its_todos_along(url):
    with first_release(url) as tx:
        add_run(tx, "alone")
        add_todo(tx, "run-alone", "alone")
    with today(url) as tx:
        assert sessions.exists(tx, "run-alone")
        erasure.erase(tx, "alone")
        assert not sessions.exists(tx, "run-alone")
