"""Commands, file tools and approvals."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from git_repositories import git, make_repository
from rondel import Client, InputError
from rondel.testing import Reply
from support import EXAMPLES, eventually, flow

SLEEPER = "sleep 300 & echo $! > child.part; mv child.part child; wait"


def child_is_gone():
    status = Path(f"/proc/{eventually(Path('child').read_text, FileNotFoundError).strip()}/stat")
    return eventually(
        lambda: not status.exists() or status.read_text().split()[2] == "Z", OSError, seconds=10
    )


def test_values_stay_data_keys_stay_out_and_long_output_keeps_its_tail(client, monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "another-secret")
    text = "$(touch ran); '\""
    command = 'printf "%s|" "$V" "$(cat)" "$OPENAI_API_KEY$OTHER_API_KEY" "{{.Id}}"; seq 200000 >&2; exit 3'
    result = client.run(
        flow({"shell": command, "env": {"V": "{{ input }}"}, "stdin": "{{ input }}"}), text
    ).output
    assert (result["ok"], result["exit_code"], result["stdout"]) == (False, 3, f"{text}|{text}||{{{{.Id}}}}|")
    assert result["stderr"].endswith("\n200000\n")
    assert len(result["stderr"]) < 70_000
    assert not Path("ran").exists()
    with pytest.raises(InputError, match="not a template"):
        client.run(flow({"shell": "echo {{ input }}"}))


def test_a_timeout_ends_the_whole_process_group(client):
    assert client.run(flow({"shell": SLEEPER, "timeout": 1})).error.code == "TIMEOUT"
    assert child_is_gone()


@pytest.mark.parametrize("ending", ["cancel", "kill"])
@pytest.mark.long
def test_so_do_a_cancel_and_the_workers_death(cli, client, ending):
    running = cli.spawn("run", cli.file(flow({"shell": SLEEPER})), "--id", "r")
    eventually(Path("child").exists)
    running.kill() if ending == "kill" else client.get("r").cancel()
    assert child_is_gone()


def test_a_worker_needs_permission_and_spends_nothing_without_it(rondel_env, model, tmp_path):
    model.script("x")
    source = flow({"prompt": "x", "on_error": "continue"}, {"shell": "pwd", "as_text": True})
    with Client(worker=True) as plain:
        refused = plain.start(source).result()
        assert (refused.error.code, model.requests) == ("SHELL_NOT_ALLOWED", [])
        with Client(worker=True, allow_shell=True):
            assert [run.result().output for run in [plain.start(source) for _ in range(3)]] == [
                str(tmp_path)
            ] * 3
        assert plain.resume(refused.id).output == str(tmp_path)


def test_file_tools_keep_to_their_folder(client, model):
    Path("work/.git").mkdir(parents=True)
    Path("secret.txt").write_text("outside")
    Path("work/link").symlink_to("../secret.txt")
    refused = [
        ("read_file", {"path": path})
        for path in ("../secret.txt", str(Path("secret.txt").absolute()), "link", ".env")
    ]
    refused += [
        ("write_file", {"path": path, "content": "x"}) for path in ("link", "../new.txt", ".git/config")
    ]
    refused += [("list_files", {"path": ".."}), ("read_file", {"path": "a", "folder": "/"})]
    allowed = [
        ("write_file", {"path": "a/b.txt", "content": "one"}),
        ("edit_file", {"path": "a/b.txt", "old": "n", "new": "pen"}),
    ]
    model.script(
        Reply(tool_calls=[*refused, *allowed, ("read_file", {"path": "a/b.txt"}), ("list_files", {})]), "done"
    )
    client.run(
        flow(
            {
                "prompt": "x",
                "workspace": "work",
                "tools": ["read_file", "write_file", "edit_file", "list_files"],
            }
        )
    )
    answers = [message["content"] for message in model.requests[1].messages[2:]]
    assert [answer.startswith("Error") for answer in answers] == [True] * len(refused) + [False] * 4
    assert (answers[-2:], Path("secret.txt").read_text(), Path("new.txt").exists()) == (
        ["opene", "a/\nlink"],
        "outside",
        False,
    )


@pytest.mark.long
def test_the_example_repairs_a_function_on_a_branch(cli, model, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shutil.copytree(EXAMPLES / "fix-tests" / "project", "project")
    make_repository(files={})

    def edit(old, new):
        return Reply(tool_calls=[("edit_file", {"path": "median.py", "old": old, "new": new})])

    model.script(
        Reply(tool_calls=[("read_file", {"path": "median.py"})]),
        edit("    return", "    values = sorted(values)\n    return"),
        "Sorted the values.",
        edit("values[len(values) // 2]", "(values[len(values) // 2] + values[(len(values) - 1) // 2]) / 2"),
        "Averaged the middle two.",
    )
    run = cli.json("run", EXAMPLES / "fix-tests" / "fix.yaml", "--var", "folder=project")
    assert (run["stop_reason"], "2 passed" in run["variables"]["tests"]["stdout"]) == ("passed", True)
    assert ("2 failed" in model.requests[0].prompt, "1 failed" in model.requests[3].prompt) == (True, True)
    assert "sorted(values)" in git("project", "diff", "main", run["repository"]["branch"])
    assert git("project", "status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("answer", "required", "reason", "output"),
    [
        ("approve", True, "finished", [True, "Why"]),
        ("reject", False, "finished", [False, "Why"]),
        ("reject", True, "rejected", "draft"),
    ],
)
def test_the_approval_step(rondel_client, answer, required, reason, output):
    gate = {"id": "gate", "approval": "Send {{ previous_result }}?", "required": required}
    run = rondel_client.start(flow({"set": "'draft'"}, gate, {"set": "[gate.approved, gate.comment]"}))
    (pending,) = eventually(lambda: run.status().approvals)
    assert (pending.step, pending.text, run.status().waiting_for) == ("gate", "Send draft?", "approval")
    getattr(run, answer)(comment="Why", by="lead")
    ended = run.result()
    assert (ended.status, ended.stop_reason, ended.output, ended.variables["gate"]["by"]) == (
        "completed",
        reason,
        output,
        "lead",
    )


def test_an_approval_that_runs_out_is_a_no(client):
    assert client.run(flow({"approval": "?", "timeout": 0.5})).output == {
        "approved": False,
        "comment": None,
        "by": None,
        "timed_out": True,
    }


def test_a_pending_approval_does_not_hold_up_continue_as_new(rondel_env, monkeypatch):
    monkeypatch.setenv("RONDEL_ACTIVITIES_PER_HISTORY", "2")
    busy = {"id": "busy", "repeat": {"times": 8, "steps": [{"set": "iteration"}]}}
    with Client(worker=True) as client:
        run = client.start(
            flow({"parallel": [{"id": "gate", "approval": "?"}, busy]}, {"set": "[gate.approved, busy]"})
        )
        eventually(lambda: [loop.stop_reason for loop in run.status().loops] == ["finished"])
        run.approve()
        assert run.result().output == [True, 8]
