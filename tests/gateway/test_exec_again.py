"""A program that is started again: its files, its output, its restarts, and `--background`."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from git_repositories import git
from rondel.testing import Reply
from rondel_activities.builtin.own_addresses import sign_of_own_address
from rondel_formats.settings_files import load_settings
from support import eventually, flow

APPENDS = """
for number in range(3):
    reply = ask(f"Line {number}?")
    with open(sys.argv[1], "a") as file:
        print(reply, file=file)
"""
KEEPS_PROGRESS = """
with open("progress", "a+") as file:
    file.seek(0)
    for _ in range(4 - len(file.readlines())):
        print(ask("Next?"), file=file, flush=True)
"""


@pytest.fixture(autouse=True)
def _asking(model):
    shutil.copy(Path(__file__).parent / "programs" / "asking.py", ".")
    model.script(numbered)


def numbered(request):
    return f"reply {request.number}"


def program(code, *arguments):
    Path("job.py").write_text(f"from asking import *\n{code}")
    return ["--id", "job", "--", sys.executable, "job.py", *arguments]


def track(*files):
    git(".", "init", "-q")
    for each in files:
        Path(each).touch()
    git(".", "add", *files)


def kill_at_the_third_call(cli, model, arguments):
    model.script(numbered, numbered, Reply("held", hold=threading.Event()), numbered)
    process = cli.spawn("exec", *arguments)
    held = model.wait_for(3)
    process.kill()
    assert held.closed.wait(30)
    eventually(
        lambda: (
            not any(
                "job.py" in (each.info["cmdline"] or ()) and each.cwd() == str(Path.cwd())
                for each in psutil.process_iter(["cmdline"])
            )
        ),
        psutil.Error,
    )


@pytest.mark.long
def test_a_program_that_changed_a_tracked_file_is_not_replayed_until_the_file_is_put_back(cli, model):
    arguments = program(APPENDS, "notes.md")
    track("notes.md", "job.py")
    kill_at_the_third_call(cli, model, arguments)
    said = cli("resume", "job", status=1).stderr
    assert all(part in said for part in ("FILES_CHANGED", "notes.md", "--no-replay", "--allow-changed-files"))
    git(".", "checkout", "notes.md")
    cli("resume", "job")
    assert Path("notes.md").read_text() == "reply 1\nreply 2\nreply 4\n"


@pytest.mark.long
def test_a_log_and_a_mended_script_do_not_stop_a_replay(cli, model):
    arguments = program(APPENDS.replace("{number}", ""), "job.log")
    track("job.py", "asking.py")
    kill_at_the_third_call(cli, model, arguments)
    for name in ("job.py", "asking.py"):
        Path(name).write_text(Path(name).read_text() + "# mended\n")
    assert "Replayed 2 calls" in cli("resume", "job").stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("choice", "replies"), [("--no-replay", (1, 2, 4, 5)), ("--allow-changed-files", (1, 2, 1, 2))]
)
def test_a_program_that_keeps_its_own_progress_is_stopped_and_the_user_chooses(cli, model, choice, replies):
    kill_at_the_third_call(cli, model, program(KEEPS_PROGRESS))
    assert "keep its own progress" in cli("resume", "job", status=1).stderr
    cli("resume", "job", choice)
    assert Path("progress").read_text() == "".join(f"reply {number}\n" for number in replies)


@pytest.mark.long
def test_restarts_ask_again_for_the_last_reply_and_end(cli, model):
    model.script("tea", "many", "7")
    assert (
        cli("exec", "--restarts", 2, *program("print(ask('Name?'), int(ask('Number?')))")).stdout == "tea 7\n"
    )
    assert len(model.requests) == 3
    failing = program("ask('Go.'); print('tried'); sys.exit(9)")[2:]
    done = cli("exec", "--restarts", 1, *failing, status=9)
    assert (done.stdout, "--drop-last 1" in done.stderr) == ("tried\n" * 2, True)


@pytest.mark.long
def test_a_restart_with_nobody_there_goes_on_without_replay_and_says_so(cli, model):
    model.script(numbered, numbered, numbered, Reply.error(400), numbered)
    said = cli("exec", "--restarts", 1, *program(KEEPS_PROGRESS)).stderr
    assert "started again without replay" in said
    assert Path("progress").read_text() == "".join(f"reply {number}\n" for number in (1, 2, 3, 5))


@pytest.mark.long
def test_the_same_id_gives_the_same_bytes_is_refused_elsewhere_and_a_fork_runs_the_changed_script(
    cli, model, tmp_path
):
    arguments = program("sys.stdout.buffer.write(ask('Go.').encode() + b'\\xff\\n\\n')")
    command = [sys.executable, "-m", "rondel", "exec", *arguments]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True}
    assert [subprocess.run(command, **options).stdout for _ in range(2)] == [b"reply 1\xff\n\n"] * 2
    (tmp_path / "other").mkdir()
    elsewhere = subprocess.run(command, cwd="other", **options)
    assert (elsewhere.returncode, b"folder differed" in elsewhere.stderr) == (2, True)
    program("print(ask('Go.').upper())")
    assert (cli("fork", "job").stdout, len(model.requests)) == ("REPLY 1\n", 1)


@pytest.mark.long
def test_output_is_kept_from_a_terminal_and_when_a_budget_ends_the_program(rondel_env, reader):
    arguments = program("print(sys.stdout.isatty(), ask('One.'), flush=True); ask('Two.')")
    reading, terminal = pty.openpty()
    command = [sys.executable, "-m", "rondel", "exec", "-q", "--max-calls", "1", *arguments]
    assert (
        subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=terminal, stderr=subprocess.DEVNULL
        ).returncode
        == 3
    )
    assert os.read(reading, 100) == b"True reply 1\r\n"
    assert reader.status("job").program.output.startswith("True reply 1\n")
    os.close(reading)
    os.close(terminal)


@pytest.mark.long
def test_the_output_of_a_cancelled_program_is_kept(cli, model, reader):
    model.script(numbered, Reply("held", hold=threading.Event()))
    process = cli.spawn("exec", *program("print(ask('One.'), flush=True); ask('Two.')"))
    model.wait_for(2)
    cli("cancel", "job")
    process.wait(60)
    assert reader.status("job").program.output.startswith("reply 1\n")


@pytest.mark.parametrize(
    ("files", "sign"),
    [
        (
            {"job.py": "load_dotenv(override=True)", ".env": "OPENAI_BASE_URL=http://own/v1"},
            "lets `.env` override",
        ),
        ({"job.py": "load_dotenv()", ".env": "OPENAI_BASE_URL=http://own/v1"}, None),
        (
            {"job.py": "import settings", "settings.py": "URL = 'https://api.openai.com/v1'"},
            "settings.py has",
        ),
        ({"job.py": "open('own.json')", "own.json": '{"base_url": "http://own:1/v1"}'}, "own.json has"),
        ({"job.py": "os.getenv('OPENAI_BASE_URL', 'https://api.openai.com/v1')"}, None),
        ({"job.py": "# https://api.openai.com/v1", "other.py": "'https://api.openai.com/v1'"}, None),
    ],
)
def test_signs_that_a_program_has_an_address_of_its_own(files, sign, tmp_path):
    settings = load_settings()
    for name, text in files.items():
        Path(name).write_text(text)
    found = sign_of_own_address("python job.py", tmp_path, settings)
    assert sign in found if sign else found is None


@pytest.mark.long
def test_a_program_that_goes_around_the_gateway_has_a_flagged_bill_and_no_bound_is_claimed(
    cli, client, model, reader
):
    cli(
        "exec",
        "--max-calls",
        1,
        *program(f"ask('One.'); os.environ['OPENAI_BASE_URL'] = '{model.url}'; ask('Two.')"),
    )
    run = reader.status("job")
    assert (run.cost.calls, len(model.requests), run.cost.may_be_incomplete) == (1, 2, True)
    assert "job.py has a provider's address of its own" in run.warnings[0]
    assert client.validate(flow({"shell": "true", "metered": True})).max_calls is None


def processes_of(log, role=""):
    def is_ours(process):
        words = process.info["cmdline"] or ()
        return log in words and role in ("", *words)

    return list(filter(is_ours, psutil.process_iter(["cmdline"])))


@pytest.mark.long
def test_a_background_run_outlives_its_terminal_and_kills_of_each_of_its_processes(cli, client, model):
    holds = {number: threading.Event() for number in (2, 4, 6, 8)}
    model.script(lambda request: Reply(request.prompt, hold=holds.get(request.number)))
    arguments = program("print(*[ask(str(number)) for number in range(5)])")
    assert cli("exec", "--background", *arguments).stdout == "job\n"
    log = (run := client.get("job")).status().log
    assert log in cli("status", "job").stdout
    assert all(os.getsid(each.pid) == each.pid for each in processes_of(log))
    for number in holds:
        model.wait_for(number)
        (worker,) = processes_of(log, "worker")
        if number == 4:
            (guard,) = processes_of(log, "guard")
            guard.kill()
            eventually(lambda guard=guard: processes_of(log, "guard") not in ([], [guard]))
        victims = (
            [each for each in worker.children() if "job.py" in each.cmdline()] if number == 8 else [worker]
        )
        victims[0].send_signal(signal.SIGKILL)
    holds[8].set()  # Only the program was killed there, so its worker reads the reply to its end.
    assert (run.result(timeout=120).output, len(model.requests)) == ("0 1 2 3 4", 8)
    eventually(lambda: not processes_of(log))
    assert "0 1 2 3 4" in Path(log).read_text()
    run.delete()
    assert list(Path(log).parent.glob("job.*")) == []


@pytest.mark.long
def test_a_background_run_whose_process_always_dies_is_given_up(cli, client):
    cli.file(
        "import os, sys, rondel\nif 'worker' in sys.argv: os._exit(1)\nnothing = rondel.function(lambda: 0, name='f')",
        "app.py",
    )
    run = client.get(
        cli(
            "run", cli.file(flow({"call": "f"})), "--app", "app.py", "--background", status=(0, 1)
        ).stdout.strip()
    )
    ended = run.result(timeout=150)
    assert ended.error.code == "KEEPS_CRASHING"
    eventually(lambda: not processes_of(ended.log))
