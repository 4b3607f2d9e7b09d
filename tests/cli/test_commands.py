"""The commands, as a user or a script meets them."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from rondel.testing import Reply
from support import EXAMPLES, ONE_PROMPT, TAGLINE, echo, flow, histories_of, history_bytes, tagline_answer


def test_the_demo_needs_no_key_and_is_labelled(cli, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    done = cli("demo")
    assert done.stdout == "One cup. No waiting. No waste.\n"
    for said in ("scripted", "refine 2/5 · review", "score 7", "for 6 calls"):
        assert said in done.stderr
    assert "\x1b" not in done.stderr


def test_a_run_and_every_way_to_read_it(cli, model):
    model.script(tagline_answer(6, 9, 4, 5))
    run = cli.json("run", cli.file(TAGLINE), "--id", "kettle-1", "--tag", "team=a", status=3)
    contract = "id flow status stop_reason created_at ended_at tags flow_hash forked_from output variables error turns items"
    assert {*contract.split(), "waiting_for", "approvals", "loops", "steps", "cost"} <= run.keys()
    assert (run["output"], run["loops"][0]["scores"], run["tags"]) == ("draft 2", [6, 9, 4, 5], {"team": "a"})
    assert cli.json("status", "ket") == run
    assert (
        "reached its cap without passing after 4 iterations, keeping iteration 2"
        in cli("status", "ket").stdout
    )
    only_in_status = {
        "output",
        "variables",
        "input",
        "model",
        "budget",
        "explanation",
        "steers",
        "program",
        "gains",
        "repository",
        "commands",
        "forks",
        "last_event",
    }
    assert cli.json("list") == [{key: value for key, value in run.items() if key not in only_in_status}]
    assert "completed (max_iterations)" in cli("list").stdout
    assert [turn["n"] for turn in cli.json("transcript", "ket", "--after", 6)] == [7, 8]
    assert "#3 refine[2]/draft" in cli("transcript", "ket").stdout
    assert cli.json("cost", "ket")["usd"] == run["cost"]["usd"]
    assert f"${run['cost']['usd']} for 8 calls" in cli("cost", "ket").stdout
    assert cli("resume", "kettle-1", status=3).stdout == cli("wait", "ket", status=3).stdout == "draft 2\n"
    assert "already ended" in cli("cancel", "kettle-1").stdout
    assert len(model.requests) == 8


def test_reads_import_nothing_heavy_and_start_no_server(cli, client, model, monkeypatch, tmp_path):
    model.script("x")
    client.run(ONE_PROMPT, id="r")
    monkeypatch.setenv("RONDEL_HOME", str(tmp_path / "other"))
    for command in ("status", "transcript", "cost"):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "rondel", command, "r"], capture_output=True, text=True
        )
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
        assert (done.returncode, "rondel_store" in imported) == (0, True)
        assert imported.isdisjoint({"openai", "rondel_worker", "rondel_activities", "temporalio"})
    assert not (tmp_path / "other").exists()


@pytest.mark.long
def test_input_and_variables(cli):
    cli.file("from a file\n", "text.txt")
    source = cli.file(
        flow(
            {"set": "[input, text, count, at, file]"}, inputs={"text": None, "count": 1, "at": "", "file": ""}
        )
    )
    variables = ("--var", "text=007", "--var", "count=7", "--var", "at=@@me", "--var", "file=@text.txt")
    assert cli.json("run", source, "-", *variables, stdin="piped\n")["output"] == [
        "piped",
        "007",
        7,
        "@me",
        "from a file",
    ]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("run", "flow.yml"), "Did you mean `flow.yaml`"),
        (("run", "flow.yaml"), "--var count"),
        (("run", "flow.yaml", "--var", "count"), "NAME=VALUE"),
        (("run", "flow.yaml", "--var", "count=1", "--model", "azure/x"), "AZURE_OPENAI"),
        (("run", "flow.yaml", "--var", "count=1", "--no-such-flag"), "No such option"),
        (("status", "nothing"), "rondel list"),
        (("resume",), "--all"),
    ],
)
@pytest.mark.long
def test_bad_input_exits_2_with_a_fix_and_starts_nothing(cli, reader, config, arguments, said):
    config("")
    cli.file(flow({"prompt": "{{ count }}"}, inputs=["count"]))
    done = cli(*arguments, status=2)
    assert said in done.stderr
    assert "Traceback" not in done.stderr
    assert reader.runs() == []


@pytest.mark.long
def test_validate(cli):
    assert cli.json("validate", cli.file(TAGLINE)) == {
        "valid": True,
        "errors": [],
        "warnings": [],
        "max_calls": 8,
        "calls_functions": False,
    }
    cli.file("steps:\n  - prompt: x\n    modle: y\n")
    assert (
        "flow.yaml:3: `modle` is not a key here. Did you mean `model`?"
        in cli("validate", "flow.yaml", status=2).stdout
    )
    assert cli.json("run", "flow.yaml", status=2)["error"]["problems"][0]["line"] == 3


@pytest.mark.long
def test_the_key_is_nowhere_and_json_logs_say_where_they_are(cli, model, reader, rondel_env, rondel_home):
    key = rondel_env["OPENAI_API_KEY"]
    model.script("draft 1", Reply.error(500, f"Oops {key}"), Reply.error(401, f"Incorrect key {key}"))
    done = cli(
        "run",
        cli.file(TAGLINE),
        "--id",
        "r",
        "--json",
        "--log-level",
        "debug",
        "--log-format",
        "json",
        status=1,
    )
    assert "Incorrect key [redacted]" in json.loads(done.stdout)["error"]["message"]
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    assert all({"run", "step", "iteration", "attempt", "level", "timestamp"} <= line.keys() for line in lines)
    sent = [
        (line["run"], line["step"], line["iteration"], line["attempt"])
        for line in lines
        if line["event"] == "request sent"
    ]
    assert sent == [("r", "draft", 1, 1), ("r", "review", 1, 1), ("r", "review", 1, 2)]
    files = [*Path().glob("rondel.db*"), *rondel_home.glob("logs/*")]
    everything = [done.stdout.encode(), done.stderr.encode(), history_bytes(histories_of(reader.row("r")))]
    assert not any(key.encode() in data for data in everything + [file.read_bytes() for file in files])


@pytest.mark.long
def test_replay_logs_nothing_twice(cli, monkeypatch):
    monkeypatch.setenv("RONDEL_WORKFLOW_CACHE", "off")
    source = flow(
        {"repeat": {"times": 1, "steps": [{"set": 1}]}}, *[{"prompt": "x", "on_error": "continue"}] * 2
    )
    assert cli("run", cli.file(source), "--log-level", "info").stderr.count("loop ended") == 1


@pytest.mark.long
def test_escape_codes_are_printed_safely(cli, model):
    model.script("a\x1b]0;title\x07b")
    done = cli("run", cli.file(ONE_PROMPT), "--id", "r")
    for text in (done.stdout, done.stderr, cli("transcript", "r").stdout, cli("status", "r").stdout):
        assert "a\\x1b]0;title\\x07b" in text


@pytest.mark.long
def test_on_a_terminal_the_speaker_is_shown_live(cli, model, monkeypatch):
    model.script(lambda request: Reply(tagline_answer(10)(request), delay=1))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("CI", raising=False)
    ours, theirs = pty.openpty()
    screen = b""
    with subprocess.Popen(
        [sys.executable, "-m", "rondel", "run", cli.file(TAGLINE)], stdout=theirs, stderr=theirs
    ):
        os.close(theirs)
        with suppress(OSError):
            while block := os.read(ours, 4096):
                screen += block
    os.close(ours)
    assert "refine 1/4 · review speaking · $0.0" in screen.decode()


@pytest.mark.long
def test_start_worker_wait(cli, model):
    model.script(echo)
    run_id = cli("start", cli.file(ONE_PROMPT)).stdout.strip()
    assert "waiting for a worker" in cli("status", run_id).stdout
    assert "1 with no worker" in cli("doctor").stdout
    cli.worker()
    assert cli("wait", run_id).stdout == "Hello\n"
    assert {check["state"] for check in cli.json("doctor")["checks"]} == {"ok"}


def test_doctor_names_what_is_broken_and_down_is_harmless(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("RONDEL_HOME", str(tmp_path / "other"))
    monkeypatch.setenv("RONDEL_TEMPORAL_BIN", "/no/such/program")
    assert "RONDEL_TEMPORAL_BIN" in cli("doctor", status=1).stdout
    assert cli.json("down")["stopped"] is False


@pytest.mark.long
def test_the_examples(cli, model):
    model.script("Some text.")
    model.when("Score this essay", {"advice": "Cut.", "score": 6}, {"advice": "None.", "score": 9})
    model.when("biggest risk", "The lift may be booked.", "AGREED")
    model.when("Summarise this review", {"summary": "Fine.", "feeling": "mixed"})
    model.when("backpack", Reply.error(400))
    assert cli.json("run", EXAMPLES / "essay.yaml", f"@{EXAMPLES / 'essay.md'}")["loops"][0]["scores"] == [
        6,
        9,
    ]
    assert "Libraries are" in model.requests[0].prompt
    assert "asked for this: Cut." in model.requests[2].prompt
    assert cli.json("run", EXAMPLES / "plan.yaml", "Move house")["turns"] == 5
    assert "Sceptic: The lift may be booked." in model.requests[-1].prompt
    rows = cli.json("run", EXAMPLES / "reviews.yaml", status=3)["output"]
    assert (rows[0], rows[2]) == ({"product": "kettle", "summary": "Fine.", "feeling": "mixed"}, None)


def test_validate_checks_functions_when_it_is_given_their_module(cli):
    cli.file("import rondel\n\n@rondel.function\ndef word_count(): ...", "mine.py")
    (error,) = cli.json("validate", cli.file("steps:\n  - call: wordcount"), "--app", "mine.py", status=2)[
        "errors"
    ]
    assert (error["code"], error["line"], "`word_count`" in error["message"]) == (
        "FUNCTION_NOT_FOUND",
        2,
        True,
    )
