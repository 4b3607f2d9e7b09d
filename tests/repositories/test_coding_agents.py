"""`coding_agent`: with scripted programs, and under `dev.py test-clients` with the real Claude Code and Codex."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from datetime import datetime
from pathlib import Path

import pytest

from git_repositories import bytes_of, git, with_plan, working
from rondel import InputError
from rondel.testing import Reply
from rondel_activities.agents import claude, codex

RESULT = {
    "type": "result",
    "subtype": "success",
    "is_error": False,
    "result": "All done.",
    "total_cost_usd": 0.25,
}
SAID = {
    "type": "assistant",
    "message": {"id": "m", "model": "claude-x", "content": [{"type": "text", "text": "All done."}]},
}
DONE = [SAID, RESULT | {"usage": {"input_tokens": 7, "cache_read_input_tokens": 3, "output_tokens": 2}}]


@pytest.mark.parametrize(
    ("program", "events", "trouble"),
    [
        (claude, [RESULT | {"result": "You have hit your usage limit, as the test wanted."}], None),
        (claude, [RESULT | {"subtype": "error_max_turns"}], "other"),
        (claude, [SAID | {"error": "rate_limit"}, RESULT | {"is_error": True}], "usage_limit"),
        (claude, [RESULT | {"is_error": True, "result": "Not logged in"}], "sign_in"),
        (claude, [RESULT | {"is_error": True, "api_error_status": 529}], "outage"),
        (
            codex,
            [
                {"type": "error", "message": "Reconnecting"},
                {"type": "turn.completed", "usage": {"input_tokens": 1, "output_tokens": 1}},
            ],
            None,
        ),
        (
            codex,
            [{"type": "turn.failed", "error": {"message": "You've hit your usage limit."}}],
            "usage_limit",
        ),
    ],
)
def test_the_events_say_how_an_agent_ended(program, events, trouble):
    report = program.read(events)
    assert (report.has_ended, report.error and report.trouble) == (True, trouble)


def test_codex_gives_the_end_of_a_limit_in_words():
    failed = {"type": "turn.failed", "error": {"message": "Usage limit. Try again at Mar 3rd, 2031 1:05 PM."}}
    assert codex.read([failed]).resets_at == datetime(2031, 3, 3, 13, 6).astimezone().timestamp()


@pytest.fixture
def scripted_claude(tmp_path, monkeypatch):
    """Installs a `claude` that edits a file and then prints the next list of events, whatever its exit status."""

    def install(*runs):
        (tmp_path / "bin").mkdir()
        (tmp_path / "state").mkdir()
        for number, events in enumerate(runs):
            (tmp_path / "state" / str(number)).write_text("".join(json.dumps(each) + "\n" for each in events))
        script = '#!/bin/sh\necho edit >> src/log; cd "$CLAUDE_CONFIG_DIR"; next=$(ls | head -1); cat $next; rm $next\n'
        (tmp_path / "bin/claude").write_text(script)
        (tmp_path / "bin/claude").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "state"))
        with_plan("one")
        return working(
            {"coding_agent": {"use": "claude", "login": True, "prompt": "{{ item.text }}"}}, attempts=1
        )

    return install


@pytest.mark.long
def test_a_usage_limit_is_waited_out_and_costs_no_attempt(client, scripted_claude):
    limit = {
        "type": "rate_limit_event",
        "rate_limit_info": {"status": "rejected", "resetsAt": (ends := time.time() + 3)},
    }
    source = scripted_claude([limit, SAID | {"error": "rate_limit"}, RESULT | {"is_error": True}], DONE)
    with pytest.raises(InputError, match="own sign-in"):
        client.run(source, max_usd=5)
    run = client.run(source)
    assert (run.verdict, git("project", "show", f"{run.repository.branch}:src/log")) == ("passed", "edit")
    assert run.ended_at.timestamp() > ends
    assert (run.cost.usd, *dict(run.cost.reported).values()) == (0, 0.5, 10, 2)
    assert [turn.text for turn in client.get(run.id).transcript()] == ["All done."]


def test_events_that_cannot_be_read_fail_the_run(client, scripted_claude):
    run = client.run(scripted_claude([{"type": "something_new", "text": "All done."}]))
    assert (run.error.code, run.repository.branch, "npm install" in run.error.message) == (
        "AGENT_UNREADABLE",
        None,
        True,
    )


def test_a_missing_program_is_refused_with_the_fix(cli, tmp_path):
    with_plan("one")
    (tmp_path / "git").symlink_to(shutil.which("git"))
    work = ("work", "project/PLAN.md", "--repo", "project", "--check", "true", "--with", "codex")
    assert "npm install -g @openai/codex" in cli.but(PATH=str(tmp_path))(*work, status=2).stderr


@pytest.fixture(scope="session")
def real_agents():
    if not os.environ.get("RONDEL_TEST_CLIENTS"):
        pytest.skip("`python3 dev.py test-clients` installs Claude Code and Codex, and runs this.")
    folder = Path(sys.prefix, "agents")
    if not (folder / "node_modules").exists():
        subprocess.run(
            ["npm", "install", "--prefix", folder, "@anthropic-ai/claude-code", "@openai/codex"], check=True
        )
    return folder / "node_modules" / ".bin"


@pytest.fixture(params=["claude", "codex"])
def real(request, real_agents, cli, model, tmp_path, bare_env, monkeypatch):
    """A `rondel work` with a real agent, which has a home of its own and reaches only the scripted model."""
    (tmp_path / "home").mkdir()
    for name in os.environ.keys() - bare_env.keys():
        monkeypatch.delenv(name)
    own = cli.but(**bare_env).but(
        PATH=f"{real_agents}{os.pathsep}{os.environ['PATH']}",
        HOME=str(tmp_path / "home"),
        DISABLE_TELEMETRY="1",
    )
    project = with_plan("one")
    tool, key, name = (
        ("Bash", "command", "claude-sonnet-4-6")
        if request.param == "claude"
        else ("exec_command", "cmd", "gpt-5.5")
    )
    commands = ["echo first >> src/log", f"echo x > {project}/src/cost; echo second >> src/log"]

    def answer(asked):
        done = sum(message["role"] == "tool" for message in asked.messages)
        return (
            Reply(tool_calls=[(tool, {key: commands[done]})]) if done < len(commands) else "Both are written."
        )

    model.script(answer)
    work = (
        "work",
        "project/PLAN.md",
        "--repo",
        "project",
        "--check",
        "test -e src/log",
        "--id",
        "job",
        "--attempts",
        "1",
    )
    return own, (*work, "--with", request.param, "--model", name), answer


def assert_done_once(cli):
    assert git("project", "show", "rondel/job:src/log").split() == ["first", "second"]
    assert cli.json("status", "job")["repository"]["items"][0]["summary"] == "Both are written."


def test_a_real_agent_does_a_task_in_the_sandbox_and_the_bill_is_the_providers_log(real, model):
    cli, work, _ = real
    before = bytes_of("project")
    cost = cli.json(*work, "--max-usd", "20")["cost"]
    assert_done_once(cli)
    assert (bytes_of("project"), "Permission denied" in json.dumps(model.requests[-1].messages)) == (
        before,
        True,
    )
    used = [
        sum(each.usage[name] for each in model.requests) for name in ("prompt_tokens", "completion_tokens")
    ]
    assert [cost["calls"], cost["input_tokens"], cost["output_tokens"]] == [len(model.requests), *used]
    assert "echo first" in cli("transcript", "job").stdout


def test_a_budget_stops_a_real_agent(real, model):
    cli, work, _ = real
    run = cli.json(*work, "--max-calls", "2", status=3)
    assert (run["stop_reason"], run["repository"]["branch"], len(model.requests)) == ("budget", None, 2)


def test_a_kill_doubles_no_edit_of_a_real_agent(real, model):
    cli, work, answer = real
    model.script(answer, answer, Reply("Both", hold=threading.Event()), answer)
    running = cli.spawn(*work)
    model.wait_for(3)
    running.kill()
    cli("resume", "job")
    assert_done_once(cli)
    assert len(model.requests) == cli.json("cost", "job")["total_calls"]
    # Codex puts a fresh id into each command's result, so only its first request can be replayed.
    assert len(model.requests) == (5 if "codex" in work else 4)


def test_a_real_agent_waits_out_a_spent_quota(real, model):
    cli, work, answer = real
    spent = Reply(
        status=429,
        body={"error": {"type": "usage_limit_reached", "message": "Spent."}},
        headers={"x-should-retry": "false"},
    )
    spent = (
        spent
        if "codex" in work
        else Reply.error(400, "Your credit balance is too low to access the Anthropic API.")
    )
    model.script(answer, spent, answer)
    assert "Trying again" in cli(*work).stderr
    assert_done_once(cli)
