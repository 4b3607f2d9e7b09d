"""What a machine does to a run: its limits, its name, its disk, its pipes and the servers around it."""

import errno
import os
import resource
import secrets
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from rondel import Client, InputError, UnavailableError
from rondel.testing import Reply
from servers import webhook_receiver
from support import ONE_PROMPT, echo, eventually, flow, sized

RONDEL = [sys.executable, "-m", "rondel"]


def checks_of(cli):
    return {check["name"]: check for check in cli.json("doctor")["checks"]}


# The limit on open files

LIMIT, WIDE = sized((128, 140), (256, 300))


@pytest.fixture
def answer_all(model):
    """No request is answered until this is called."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft, 1024), hard)
    )  # The model's ends are in this process.
    model.script(Reply("done", hold=(released := threading.Event())))
    return released.set


def run_wide(cli, limit):
    steps = [{"prompt": "{{ item }}"}]
    batch = cli.file(flow({"for_each": {"over": list(range(WIDE)), "concurrency": WIDE, "steps": steps}}))
    return cli.spawn(command=["sh", "-c", f'ulimit {limit}; exec "$@"', "sh", *RONDEL, "run", batch])


@pytest.mark.long
def test_a_low_soft_limit_on_open_files_is_raised(cli, model, answer_all):
    running = run_wide(cli, f"-Sn {LIMIT}")
    model.wait_for(WIDE)
    answer_all()
    assert running.stdout.read().count("done") == WIDE
    assert running.wait() == 0
    assert "ulimit" not in running.log.read_text()


@pytest.mark.long
def test_a_low_hard_limit_on_open_files_is_named_once_and_fails_nothing(cli, model, answer_all):
    running = run_wide(cli, f"-n {LIMIT}")
    eventually(lambda: "ulimit -n" in running.log.read_text(), seconds=60)
    answer_all()
    assert running.stdout.read().count("done") == WIDE
    assert running.wait() == 0
    assert running.log.read_text().count("ulimit -n") == 1
    assert len(model.requests) == WIDE


# The host's name

WITH_A_SHELL = flow({"prompt": "Hello"}, {"shell": "echo here", "as_text": True})


@pytest.fixture
def renamed(client, model, monkeypatch):
    """The run `failed` has failed and `queued` has had no worker, and then the host gets another name."""
    model.script(Reply.error(401), echo)
    client.run(WITH_A_SHELL, id="failed")
    client.start(WITH_A_SHELL, id="queued")
    monkeypatch.setattr("platform.node", lambda: "laptop.on-another-network")


@pytest.mark.both_stores
def test_a_run_with_a_shell_step_resumes_after_the_host_is_renamed(renamed):
    with Client() as client:
        assert client.resume("failed").output == "here"


@pytest.mark.both_stores
def test_a_run_with_a_shell_step_forks_after_the_host_is_renamed(renamed):
    with Client(worker=True, allow_shell=True) as client:
        assert client.get("failed").fork().result(timeout=30).output == "here"


@pytest.mark.both_stores
def test_a_worker_takes_the_runs_of_its_hosts_former_name(renamed):
    with Client(worker=True, allow_shell=True) as client:
        assert client.get("queued").result(timeout=30).output == "here"


@pytest.mark.postgresql
def test_a_host_with_another_name_and_another_home_is_another_host(renamed, tmp_path):
    with (
        Client(env={"RONDEL_HOME": str(tmp_path / "elsewhere")}) as client,
        pytest.raises(InputError) as raised,
    ):
        client.resume("failed")
    assert raised.value.code == "WRONG_HOST"


# The embedded engine's file


@pytest.fixture
def own_home(cli, tmp_path):
    """A command whose engine no other test uses."""
    own = cli.but(RONDEL_HOME=str(tmp_path / "own"))
    yield own
    for process in cli.processes:
        process.kill()
        process.wait()
    own("down")


@pytest.mark.parametrize("length", sized([0], [0, 10_000, 400_000]))
@pytest.mark.long
def test_an_engine_file_that_is_cut_short_is_set_aside_and_runs_go_on(own_home, model, tmp_path, length):
    model.script(echo, Reply("two", hold=threading.Event()), echo)
    running = own_home.spawn("run", own_home.file(flow({"prompt": "one"}, {"prompt": "two"})), "--id", "r")
    model.wait_for(2)
    running.kill()
    running.wait()
    own_home("down")
    file = tmp_path / "own/engine/temporal.db"
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # Else SQLite mends the file from its log.
    os.truncate(file, length)

    assert checks_of(own_home)["temporal"]["state"] == "warning"
    resumed = own_home("resume", "r")
    assert resumed.stdout == "two\n"
    assert "damaged.db" in resumed.stderr
    assert (tmp_path / "own/engine/damaged.db").exists()
    assert [request.prompt for request in model.requests] == ["one", "two", "two"]


# The store's disk


@pytest.mark.sqlite
def test_prune_gives_the_disk_back_even_while_a_worker_runs(rondel_env, model, tmp_path):
    def size():
        return sum(file.stat().st_size for file in tmp_path.glob("rondel.db*"))

    model.script(lambda request: secrets.token_hex(200_000))
    with Client(worker=True) as client:
        for _ in range(5):
            client.run(ONE_PROMPT)
        before = size()
        client.prune("0.001s")
        assert size() < before / 4


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True)
    if mount.returncode:
        pytest.skip(f"a tmpfs cannot be mounted here: {mount.stderr.decode().strip()}")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)), (disk / "filler").open("ab", 0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.sqlite
@pytest.mark.long
def test_status_names_a_full_disk_and_the_run_goes_on_once_there_is_room(small_disk, cli, model):
    cli = cli.but(RONDEL_DATABASE_URL=f"sqlite:///{small_disk}/rondel.db")
    model.script(Reply("done", hold=(released := threading.Event())))
    running = cli.spawn("run", cli.file(ONE_PROMPT), "--id", "r")
    model.wait_for(1)
    fill(small_disk)
    released.set()
    reason = eventually(lambda: cli.json("status", "r")["waiting_reason"])
    assert "The disk that holds the store is full" in reason
    (small_disk / "filler").unlink()
    assert running.stdout.read() == "done\n"
    assert len(model.requests) == 1


@pytest.mark.sqlite
def test_a_store_that_a_full_disk_keeps_from_opening_says_so(small_disk, rondel_env):
    env = {"RONDEL_DATABASE_URL": f"sqlite:///{small_disk}/rondel.db"}
    with Client(env=env) as client:
        client.list()
    fill(small_disk)
    with Client(env=env) as client, pytest.raises(UnavailableError, match="holds the store is full"):
        client.list()


# A reader that leaves early


def status_with_no_reader(*arguments):
    """As `rondel ... 2>&1 | head`, once `head` has had enough."""
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        # Buffered, as it is for a user.
        env = os.environ | {"PYTHONUNBUFFERED": ""}
        return subprocess.run([*RONDEL, *arguments], stdout=pipe, stderr=pipe, env=env).returncode


@pytest.mark.long
def test_a_run_piped_into_head_exits_as_a_success(cli, model):
    model.script("a line\n" * 30_000)
    pipeline = ["bash", "-o", "pipefail", "-c", '"$@" | head -2', "bash", *RONDEL]
    done = subprocess.run([*pipeline, "run", "-q", cli.file(ONE_PROMPT)], capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stdout == "a line\na line\n"
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("fork failed", 0),
        ("wait failed --json", 1),
        ("transcript failed", 0),
        ("status unknown --json", 2),
        ("--help", 0),
    ],
)
@pytest.mark.long
def test_a_closed_pipe_changes_no_exit_status(client, model, command, status):
    model.script("one", Reply.error(401), "two")
    client.run(flow({"prompt": "one"}, {"prompt": "two"}), id="failed")
    assert status_with_no_reader(*command.split()) == status


def test_an_export_whose_last_row_does_not_fit_on_the_disk_fails(client):
    client.run(flow({"prompt": "one"}))
    export, unbuffered = [*RONDEL, "cost", "--csv"], os.environ | {"PYTHONUNBUFFERED": "1"}
    room = len(subprocess.check_output(export)) + 1_000_000 - 10
    with Path("bill.csv").open("ab") as file:
        file.truncate(1_000_000)
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
        done = subprocess.run(export, stdout=file, stderr=subprocess.PIPE, env=unbuffered, preexec_fn=limit)
    assert (done.returncode, b"File too large" in done.stderr) == (1, True)


# Settings that no wait will put right


def refusal_of_a_worker(cli, **env):
    worker = cli.but(**env).spawn("worker")
    eventually(lambda: worker.poll() is not None or "Trying again" in worker.log.read_text())
    assert "Trying again" not in worker.log.read_text()
    assert worker.returncode == 1
    return worker.log.read_text()


@pytest.mark.long
def test_a_worker_with_a_wrong_password_does_not_wait(cli, postgres):
    url = postgres.new_database().replace("//rondel@", f"//{postgres.new_user('right')}:mistyped@")
    assert "password authentication failed" in refusal_of_a_worker(cli, RONDEL_DATABASE_URL=url)


@pytest.mark.long
def test_a_worker_with_a_wrong_database_does_not_wait(cli, postgres):
    assert "RONDEL_DATABASE_URL" in refusal_of_a_worker(cli, RONDEL_DATABASE_URL=f"{postgres.url}/mistyped")


@pytest.mark.long
def test_a_worker_with_a_malformed_temporal_address_does_not_wait(cli):
    assert "TEMPORAL_ADDRESS" in refusal_of_a_worker(cli, TEMPORAL_ADDRESS="127.0.0.1:72330")


# Webhook receivers


@pytest.fixture
def receiver(config, model, monkeypatch):
    model.script(echo)
    config('[notify.shop]\nurl_env = "SHOP_URL"\n')
    with webhook_receiver() as receiver:
        monkeypatch.setenv("SHOP_URL", receiver.url)
        yield receiver


@pytest.mark.long
def test_a_receiver_that_takes_six_seconds_is_told_once(receiver, cli):
    receiver.seconds = 6
    said = cli("run", cli.file(ONE_PROMPT), "--notify", "shop").stderr
    assert "not delivered" not in said
    assert len(receiver.messages) == 1


def test_a_receiver_that_answers_410_is_sent_nothing_until_its_url_changes(receiver, cli):
    receiver.status = 410
    with Client() as client:
        for name in ("first", "second"):
            client.run(ONE_PROMPT, id=name, notify=["shop"])
    with Client(env={"SHOP_URL": f"{receiver.url}/new"}) as client:
        client.run(ONE_PROMPT, id="third", notify=["shop"])
    assert [message["data"]["id"] for message in receiver.messages] == ["first", "third"]
    assert "410 Gone" in checks_of(cli)["store"]["detail"]
