"""The store, on SQLite and on PostgreSQL."""

import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rondel import Client, InputError, UnavailableError
from rondel.testing import Reply
from rondel_store import Store, migrations
from support import TAGLINE, echo, flow, free_port, tagline_answer


@pytest.fixture(scope="module")
def postgres():
    initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if initdb is None:
        pytest.skip("PostgreSQL's server programs are not installed")
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def call(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        call("initdb", "-U", "rondel", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
        call("pg_ctl", "-w", "-l", "log", "-o", f"-p {port} -k {folder} -h 127.0.0.1", "start")
        yield f"postgresql://rondel@127.0.0.1:{port}"
        call("pg_ctl", "-w", "-m", "immediate", "stop")


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, rondel_env):
    if request.param == "sqlite":
        return rondel_env["RONDEL_DATABASE_URL"]
    import psycopg

    server, name = request.getfixturevalue("postgres"), rondel_env["RONDEL_TASK_QUEUE"].replace("-", "_")
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server}/{name}"


def applied(url):
    store = Store(url)
    with store.read() as tx:
        names = tx.column("SELECT name FROM migrations")
    store.close()
    return names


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
        assert list(pool.map(applied, [url] * 6)) == [list(migrations.MIGRATIONS)] * 6


def test_a_store_from_a_newer_rondel_is_refused(url):
    store = Store(url)
    with store.write() as tx:
        tx.insert("migrations", name="from_the_future", at=0)
    store.close()
    with pytest.raises(InputError, match="newer Rondel"):
        applied(url)


def test_a_store_that_cannot_be_opened_says_where_and_hides_its_password():
    Path("notes.db").write_text("not a database, " * 100)
    with pytest.raises(UnavailableError, match=r"notes\.db"):
        applied("sqlite:///notes.db")
    with pytest.raises(UnavailableError) as raised:
        applied(f"postgresql://user:hunter2-secret@127.0.0.1:{free_port()}/db")
    assert "hunter2" not in str(raised.value)
