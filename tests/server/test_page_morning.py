"""The page in the morning: what needs me, what did I get, and can I take it?"""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from browsing import HOSTILE, holds_as_text, open_tab, press, press_by_keyboard
from playwright.sync_api import expect

import rondel
from git_repositories import make_repository, optimizing, with_plan, working
from rondel.testing import Reply
from support import ONE_PROMPT, echo, eventually, flow

CHECK = f"! grep -rq BROKEN src || {{ cat <<'END'; exit 1; }}\n{HOSTILE}\n1 test failed\nEND\n"
CHANGE = 'echo "$TASK" >> src/log; case $TASK in *stuck*) test -e "$MENDED" || echo BROKEN >> src/log;; esac; echo Did it'


def run_plan(client, run_id):
    with_plan(f"Quote {HOSTILE}", "Get stuck", "Finish", files={"src/log": "", "tests/run.sh": CHECK})
    return client.run(working(CHANGE.replace("$MENDED", str(Path("mended").absolute()))), id=run_id)


@pytest.mark.long
def test_what_needs_a_person_comes_first_each_with_what_mends_it(page, client, cli, model):
    model.script(echo)
    client.run(ONE_PROMPT, id="fine")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator(".needs")).to_have_count(0)
    client.start(flow({"approval": f"Send {HOSTILE}?"}), id="asking")
    client.run(flow({"prompt": "One"}, {"prompt": "Two"}), id="spent", max_calls=1)
    run_plan(client, "plan")
    model.script(Reply.error(401))
    client.run(ONE_PROMPT, id="refused")
    running = cli.spawn(
        "run", cli.file(flow({"shell": "touch began; test -e mended || sleep 60"})), "--id", "killed"
    )
    eventually(Path("began").exists)
    running.kill()

    def need(kind):
        return page.locator(f"main > .needs:first-child [data-kind={kind}]")

    expect(page.locator(".needs [data-kind] code").filter(has_text=re.compile(r"^\w+$"))).to_contain_text(
        ["killed", "asking", "refused", "plan", "spent"]
    )
    holds_as_text(page, "[data-kind=approval]")
    model.script(echo)
    Path("mended").touch()
    for kind in ("worker", "key"):
        need(kind).get_by_role("button", name="Resume").click()
        expect(need(kind)).to_have_count(0)
    for link, button, ending in (
        ("Answer", "Approve", "Finished"),
        ("Raise the budget", "Start the fork", "Finished"),
        ("Try again", "Start the fork", "Passed"),
    ):
        press_by_keyboard(page, link, "link")
        press_by_keyboard(page, button)
        expect(page.locator("h1")).to_contain_text(ending)
        open_tab(page, "Runs")
    expect(page.locator("tbody tr")).to_have_count(8)
    expect(page.locator(".needs")).to_have_count(0)
    page.goto("/#/runs/plan?do=fork")
    expect(page.locator(".forks")).to_contain_text("Passed")
    expect(page.locator(".preview")).to_contain_text(re.compile("reworded a task.*forked before", re.S))
    assert [client.get(run_id).result().verdict for run_id in ("killed", "refused")] == ["done", "done"]


@pytest.mark.long
def test_a_plan_shows_each_task_and_the_command_that_takes_the_branch(page, client):
    run_plan(client, "plan")
    press_by_keyboard(page, "2. Get stuck", "link")
    expect(page.get_by_role("heading", name="Task 2")).to_contain_text("Stuck $0.00 · 2 attempts")
    expect(page.locator(".failure")).to_contain_text("1 test failed")
    expect(page.locator(".patch")).to_contain_text("+BROKEN")
    holds_as_text(page, ".failure")
    open_tab(page, "Overview")
    expect(page.locator("tbody :is(.badge, [data-label=Attempts])")).to_have_text(
        ["Done", "1", "Stuck", "2", "Done", "1"]
    )
    holds_as_text(page, "tbody .name")
    subprocess.run(page.locator(".command code").last.inner_text(), shell=True, check=True)
    assert Path("project/src/log").read_text() == f"Quote {HOSTILE}\nFinish\n"
    open_tab(page, "Item 1")
    holds_as_text(page, ".patch ins")


@pytest.mark.long
def test_a_coding_agents_usage_limit_and_its_turns_are_shown(page, client, tmp_path, monkeypatch):
    result = {
        "type": "result",
        "subtype": "success",
        "is_error": False,
        "result": "Done.",
        "total_cost_usd": 0.25,
    }
    limit = {
        "type": "rate_limit_event",
        "rate_limit_info": {"status": "rejected", "resetsAt": time.time() + 12},
    }
    call = {"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": "make"}}
    answer = {"type": "tool_result", "tool_use_id": "t", "content": HOSTILE, "is_error": True}
    said = [
        {"type": "assistant", "message": {"id": "m", "content": [call]}},
        {"type": "user", "message": {"content": [answer]}},
    ]
    Path("state").mkdir()
    for name, events in (
        ("1", [limit, result | {"is_error": True, "result": "Usage limit"}]),
        ("2", [*said, result]),
    ):
        Path("state", name).write_text("".join(json.dumps(each) + "\n" for each in events))
    Path("claude").write_text(
        '#!/bin/sh\necho edit >> src/log; cd "$CLAUDE_CONFIG_DIR"; next=$(ls | head -1); cat $next; rm $next\n'
    )
    Path("claude").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "state"))
    with_plan("One")
    client.start(working({"coding_agent": {"use": "claude", "login": True, "prompt": "Go"}}), id="r")
    page.goto("/#/runs/r")
    expect(page.locator(".waits")).to_contain_text(re.compile(r"The next attempt.*in \d+ s"))
    expect(page.locator(".why")).to_contain_text("Usage limit")
    expect(page.locator("h1")).to_contain_text("Passed")
    expect(page.locator(".figures")).to_contain_text("the agent reports $0.5")
    open_tab(page, "One")
    expect(page.locator(".tool.bad")).to_contain_text("It failed")
    holds_as_text(page, ".tool.bad")


@pytest.mark.long
def test_an_optimize_shows_its_noise_its_doubts_and_when_no_gain_was_shown(page, client):
    make_repository()
    client.run(optimizing("echo 9 > src/cost"), id="suspect")
    page.goto("/#/runs/suspect")
    expect(page.locator(".gain .badge")).to_have_text(["Suspect"])
    expect(page.locator(".try")).to_contain_text("Why it is suspectThe gain is tenfold")

    Path("scores").write_text(
        "".join(f"{score}\n" for score in (100, 101, 90, 100, 91, 101, 95, 100, 104, 96))
    )
    scores = Path("scores").absolute()
    measure = [
        {"id": "bench", "shell": f'head -1 {scores}; echo "$(tail -n +2 {scores})" > {scores}', "json": True}
    ]
    loop = {"start": "'first'", "propose": [{"set": "'second'"}], "measure": measure, "minimize": "bench"}
    (gain,) = client.run(flow({"optimize": loop | {"samples": 2, "max_iterations": 1}}), id="lucky").gains
    page.goto("/#/runs/lucky")
    expect(page.locator(".gain .badge")).to_have_text(["No gain shown"])
    expect(page.locator("h1 .badge")).to_have_text(["Finished", "No gain shown"])
    expect(page.locator(".claim")).to_have_text(gain.explanation)
    assert re.match(r"No gain could be shown.*between -\S+ and \d", gain.explanation)
    expect(page.locator(".chart .sample")).to_have_count(4)
    expect(page.locator(".interval .span:not(.shown)")).to_have_count(1)


@pytest.mark.long
def test_with_cases_it_shows_which_got_better_and_which_worse(page, client):
    cases = [{"n": n, "text": HOSTILE} for n in range(40)]
    loop = {
        "start": "'old'",
        "cases": "input.slice(0, 20)",
        "held_out": "input.slice(20)",
        "propose": [{"set": "'new'"}],
        "measure": [{"id": "right", "set": "draft == 'old' ? case.n % 20 < 3 : case.n % 20 > 0"}],
        "maximize": "right",
        "max_iterations": 1,
    }
    run = client.run(flow({"optimize": loop}), cases, id="r")
    page.goto("/#/runs/r")
    expect(page.locator(".gain .changes p")).to_have_text(
        "On 20 held-out cases, against the start: 17 better, 1 worse, 2 the same."
    )
    expect(page.locator(".gain .worse li")).to_contain_text(re.compile("n: 20.*1 → 0", re.S))
    expect(page.locator(".try .changes p")).to_contain_text(
        f"On {client.get(run.id).tries()[0].cases} cases, against the start"
    )
    holds_as_text(page, ".gain .cases", ".try .cases")


@rondel.durable
def announce(text):
    answer = rondel.approval("Publish?", edit=text)
    Path("published").write_text(answer.text)
    rondel.sleep("2h")


@pytest.mark.long
def test_a_durable_functions_approval_is_answered_and_its_sleep_is_shown(page, client):
    run = client.start(announce, HOSTILE, id="r")
    page.goto("/#/runs/r")
    expect(page.locator(".approval")).to_contain_text("Your function is given the answer")
    expect(page.get_by_label("The draft")).to_have_value(HOSTILE)
    page.get_by_label("The draft").fill(f"Mine {HOSTILE}")
    press(page, "Approve")
    expect(page.locator(".waits")).to_contain_text(re.compile("The sleep ends.*in [12] h"))
    holds_as_text(page, "[data-kind=answer]")
    assert Path("published").read_text() == f"Mine {HOSTILE}"
    run.cancel()


@pytest.mark.long
@pytest.mark.parametrize("as_a_step", [False, True])
def test_a_judges_votes_are_counted(as_a_step, page, client, model):
    model.script("A draft")
    model.when(
        "strict judge",
        {"answered": True, "reasoning": "Fine"},
        "Hm",
        {"answered": False, "reasoning": HOSTILE},
    )
    judge, draft = {"criteria": "Short", "votes": 3}, {"id": "draft", "prompt": "Write"}
    loop = (
        {"until": "review.passed", "steps": [draft, {"id": "review", "judge": judge}]}
        if as_a_step
        else {"until": {"judge": judge}, "steps": [draft]}
    )
    run = client.run(
        flow(
            {"for_each": {"over": [1], "steps": [{"repeat": loop | {"max_iterations": 1, "keep": "draft"}}]}}
        ),
        id="r",
    )
    page.goto("/#/runs/r/items/1")
    expect(page.locator(".review .badge")).to_have_text(["Passed", "Did not pass", "Did not pass"])
    expect(page.locator(".review .votes").last).to_have_text("With this, vote 3: 1 for, 2 against.")
    holds_as_text(page, ".review", ".failure")
    assert "Fine" not in client.get(run.id).items()[0].error


@rondel.durable
def delegate():
    return rondel.AgentFlow([rondel.Agent(llm="gpt-4o-mini")]).start("Hello").output


@pytest.mark.long
def test_a_run_that_went_on_without_its_failed_child_needs_a_person(page, client, model, engine):
    model.script(Reply.error(401), "Hi")
    client.run(delegate, id="parent")
    expect(page.locator(".needs li")).to_have_text([re.compile("A part failed.*parent.*401")])
    expect(page.locator("tbody tr").filter(has_text="parent").last).to_contain_text("With warnings")
    open_tab(page, "Run it again")
    press(page, "Start the fork")
    expect(page.locator(".output")).to_have_text("Hi")
