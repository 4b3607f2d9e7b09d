"""The store, on SQLite and on PostgreSQL."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from rondel import Client, InputError, UnavailableError
from rondel.testing import Reply
from rondel_store import Store
from rondel_store.coordination.watching import Watcher
from rondel_store.db import migrations
from rondel_store.runs import events, family, runs
from support import TAGLINE, echo, flow, free_port, tagline_answer

pytestmark = pytest.mark.both_stores


@pytest.fixture
def url(rondel_env):
    return rondel_env["RONDEL_DATABASE_URL"]


def applied(url):
    store = Store(url)
    with store.read() as tx:
        names = tx.column("SELECT name FROM rondel_migrations")
    store.close()
    return sorted(names)


def test_a_run_is_stored_resumed_and_read(url, model):
    answer = tagline_answer(6, 9, 4, 5)
    model.script(answer, Reply.error(401, "bad \x00 key"), Reply.error(500, "\x00"), answer)
    with Client(env={"RONDEL_DATABASE_URL": url}) as client:
        failed = client.run(TAGLINE, variables={"product": "100% \x00 ?"}, tags={"a": "b'%"})
        run = client.resume(failed.id)
        assert (failed.error.code, run.output, run.loops[0].scores) == (
            "AUTHENTICATION_FAILED",
            "draft 2",
            [6, 9, 4, 5],
        )
        assert run.cost.usd == sum(call.usd for call in client.cost(tags={"a": "b'%"}).calls) > 0
        assert [each.turns for each in client.list(status="completed")] == [8]
        model.script(echo)
        rows = client.run(
            flow(
                {"for_each": {"over": list(range(20)), "concurrency": 8, "steps": [{"prompt": "{{ item }}"}]}}
            )
        )
        assert rows.output == [str(number) for number in range(20)]


def test_processes_that_start_together_migrate_once(url):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(applied, [url] * 6)) == [sorted(migrations.MIGRATIONS)] * 6


def test_a_store_from_a_newer_rondel_is_refused_untouched(url, cli):
    with closing(Store(url)) as store:
        with store.write() as tx:
            tx.run("INSERT INTO rondel_migrations (name, at) VALUES ('from_the_future', 0)")
        assert "newer Rondel" in cli("worker", status=2).stderr
        with store.read() as tx:
            assert "from_the_future" in tx.column("SELECT name FROM rondel_migrations")
            assert tx.column("SELECT id FROM workers") == []


@pytest.mark.postgresql
def test_a_database_with_another_programs_tables_is_refused_untouched(url, postgres):
    database = url.rpartition("/")[2]
    postgres.run("CREATE TABLE calls (phone TEXT)", database)
    with pytest.raises(InputError, match=r'"calls" already exists.*empty database'):
        applied(url)
    assert postgres.run("SELECT tablename FROM pg_tables WHERE schemaname = 'public'", database) == [
        ("calls",)
    ]


@pytest.mark.parametrize("password", ["hunter@2x", "hunter/2x", "hunter%2x", "hunter 2x"])
def test_a_password_that_breaks_the_url_is_not_shown(password):
    with pytest.raises(InputError, match="%40") as raised:
        Store(f"postgresql://user:{password}@127.0.0.1/db")
    assert "hunter" not in str(raised.value)


def test_a_follower_is_woken_by_an_event_and_by_nothing_else(url, client):
    async def is_woken(subscription, seconds):
        try:
            await asyncio.wait_for(subscription.wait(600), seconds)
        except TimeoutError:
            return False
        return True

    async def listen(store):
        watcher = Watcher(store)
        with watcher.subscribe("r", every_event=True) as subscription:
            heard = [await is_woken(subscription, 30)]  # Once, when it begins to listen.
            await asyncio.to_thread(client.get("another").steer, "Shorter")
            heard.append(await is_woken(subscription, 0.5))
            await asyncio.to_thread(client.get("r").steer, "Shorter")
            return [*heard, await is_woken(subscription, 30)]

    for name in ("r", "another"):
        client.start(TAGLINE, id=name)
    with closing(Store(url)) as store:
        assert asyncio.run(listen(store)) == [True, False, True]


@pytest.mark.postgresql
def test_a_writer_that_hangs_in_mid_transaction_loses_its_lock(url, client):
    run = client.start(TAGLINE)
    with closing(Store(url)) as store, pytest.raises(UnavailableError), store.write() as tx:
        runs.get(tx, run.id, lock=True)
        assert run.cancel().status == "cancelled"


def test_a_store_that_cannot_be_opened_says_where_and_hides_its_password():
    Path("notes.db").write_text("not a database, " * 100)
    with pytest.raises(UnavailableError, match=r"notes\.db"):
        applied("sqlite:///notes.db")
    with pytest.raises(UnavailableError) as raised:
        applied(f"postgresql://user:hunter2-secret@127.0.0.1:{free_port()}/db")
    assert "hunter2" not in str(raised.value)


@pytest.mark.both_stores
def test_a_pause_or_a_cancel_reaches_runs_that_were_started_or_resumed_at_any_depth(rondel_env):
    links = {"a": {}, "child": {"parent_run": "a"}, "resumed": {"resumed_in": "child"}, "other": {}}
    links["deep"] = {"resumed_in": "resumed"}
    columns = dict.fromkeys(("stamp", "flow", "flow_hash", "submission_key", "queue"), "x")
    with closing(Store(rondel_env["RONDEL_DATABASE_URL"])) as store, store.write() as tx:
        for run_id, link in links.items():
            runs.create(tx, {}, id=run_id, own_queue=0, **columns, **link)
        assert family.working_for(tx, "a") == ["child", "resumed", "deep"]


def test_a_runs_warnings_are_found_without_reading_its_other_events(tmp_path):
    with closing(Store(f"sqlite:///{tmp_path}/many.db")) as store, store.write() as tx:
        for _ in range(2000):
            events.add(tx, "long", "turn_ended")
        events.add(tx, "long", "warning", message="Look")
        steps = []
        tx.connection.set_progress_handler(lambda: steps.append(None), 1)
        assert events.warnings(tx, "long") == ["Look"]
        assert len(steps) < 200
