"""The page shows what is true now, as it is, and says so where it leaves something out."""

import csv
import json
import re
import shutil
import sys
import threading
from pathlib import Path

import pytest
from browsing import HOSTILE, holds_as_text, open_tab, press
from playwright.sync_api import expect

from rondel.testing import Reply
from support import ROOT, echo, eventually, flow

pytestmark = pytest.mark.long
AT_THE_END = "innerHeight + scrollY >= document.documentElement.scrollHeight - 2"


def scoring(name, score, *steps):
    steps = [*steps, {"id": "n", "set": score}]
    return flow({"id": name, "for_each": {"over": "input", "score": "n", "concurrency": 8, "steps": steps}})


def test_compare_follows_the_other_run_and_agrees_with_the_terminal(page, client, cli, model):
    release, rows = threading.Event(), list(range(40))
    model.script(lambda request: Reply("ok", hold=release if int(request.prompt) >= 12 else None))
    client.run(scoring("old", "5"), rows, id="a")
    other = client.start(scoring("new", "item < 12 ? 6 : 0", {"prompt": "{{ item }}"}), rows, id="b")
    eventually(lambda: other.status().items and other.status().items.passed == 12)
    page.goto("/#/runs/a/compare?to=b")
    expect(page.locator(".verdict")).to_contain_text("Neither a nor b can be called better yet")
    expect(page.locator("main")).to_contain_text("Left out, with no finished match: 28 of a and 28 of b.")
    release.set()
    other.result()
    expect(page.locator(".verdict")).to_have_text(
        cli.json("compare", "a", "b")["explanation"].replace("`", "")
    )
    expect(page.locator(".verdict")).to_contain_text("b is worse")
    page.get_by_role("link", name="Item 13").last.click()
    expect(page.get_by_role("heading", name="Item 13")).to_contain_text("score 0")


def test_a_batch_shows_its_spread_and_a_long_loop_its_best(page, client):
    client.run(scoring("rows", "item % 3 == 2 ? 0 : 1"), list(range(120)), id="batch")
    page.goto("/#/runs/batch")
    expect(page.locator(".range title")).to_have_text(["40 items scored 0", "80 items scored 1"])
    expect(page.locator(".chart .value")).to_have_text("Mean 0.666667")
    open_tab(page, "Worst first")
    expect(page.locator("tbody a").nth(1)).to_have_text("6")
    open_tab(page, "Next")
    expect(page.locator("tbody tr")).to_have_count(20)
    open_tab(page, "Previous")
    open_tab(page, "Item 120")
    open_tab(page, "Next item")
    expect(page.get_by_role("heading", name="Item 1 ")).to_contain_text("score 1")

    loop = {
        "times": 90,
        "minimize": "n",
        "steps": [{"id": "n", "set": "iteration % 2 ? 100 : iteration + 1"}],
    }
    client.run(flow({"repeat": loop}), id="loop")
    page.goto("/#/runs/loop")
    expect(page.locator(".chart .best .value")).to_have_text("★ 3 best")
    heights = [point.split(",")[1] for point in page.locator("polyline").get_attribute("points").split()]
    assert (len(heights), len(set(heights))) == (90, 46)
    page.get_by_role("spinbutton", name="Iteration").fill("91")
    page.keyboard.press("Enter")
    expect(page.locator(".draft")).to_have_text("There is no finished iteration 91. The latest is 90.")


PROGRAM = """
import re
from asking import *
from concurrent.futures import ThreadPoolExecutor
call = lambda name: {"id": name, "type": "function", "function": {"name": "look", "arguments": "{}"}}
asked = list(dict.fromkeys(re.findall(r'"id": ?"(call[^"]*)"', ask("tools", stream=True))))
results = [{"role": "tool", "tool_call_id": name, "content": f"result {n}"} for n, name in enumerate(asked)]
ask("", messages=[{"role": "assistant", "tool_calls": [call(name) for name in asked]}, *results[::-1]])
os.path.exists("go") or sys.exit(1)
list(ThreadPoolExecutor().map(lambda word: ask(word, stream=True), ["left", "right"]))
"""


def test_an_exec_has_results_under_its_calls_a_card_for_each_stream_and_marks_on_its_replays(
    page, cli, model
):
    shutil.copy(ROOT / "tests/gateway/programs/asking.py", ".")
    release = threading.Event()
    model.script(
        Reply(tool_calls=[("look", {}), ("look", {})]),
        "Seen",
        lambda asked: Reply(asked.prompt * 4, hold=release),
    )
    cli("exec", "--id", "r", "--", sys.executable, "-c", PROGRAM, status=1)
    page.goto("/#/runs/r")
    expect(page.locator(".tool")).to_have_text([re.compile("Resultresult 0$"), re.compile("Resultresult 1$")])
    Path("go").touch()
    resumed = cli.spawn("resume", "r")
    for word in ("left", "right"):
        expect(page.locator(".writing .text").filter(has_text=word)).to_have_text(word * 2)
    expect(page.locator("[data-kind=turn]").filter(has_text="replayed since")).to_have_count(2)
    release.set()
    assert resumed.wait(60) == 0


def test_the_timeline_has_a_talk_a_lost_worker_and_a_forks_reused_commands(page, client, cli, model):
    model.script("Hello", Reply("Half of a reply", hold=threading.Event()), "Bye")
    talk = {"id": "chat", "talk": {"parties": [{"name": "A"}, {"name": "B"}], "max_rounds": 1}}
    running = cli.spawn(
        "run", cli.file(flow({"id": "list", "shell": "echo listed"}, talk)), "tea", "--id", "r"
    )
    model.wait_for(2)
    running.kill()
    cli("resume", "r")
    page.goto("/#/runs/r/timeline")
    page.get_by_label("Step").select_option("chat")
    expect(page.locator("[data-kind=turn]")).to_have_count(2)
    expect(page.locator("[data-kind=wait]")).to_contain_text("Its worker was lost")
    fork = client.get("r").fork()
    fork.result()
    page.goto(f"/#/runs/{fork.id}/timeline")
    expect(page.locator("[data-kind=command]")).to_contain_text(
        re.compile("reused, not run again.*listed", re.S)
    )


def test_a_long_timeline_follows_a_reader_at_its_end_and_holds_still_for_another(page, client, model):
    gates = {number: threading.Event() for number in (20, 70, 260)}
    model.script(
        lambda request: Reply(f"Draft {request.number}\n" + "line\n" * 6, hold=gates.get(request.number))
    )
    run = client.start(flow({"repeat": {"times": 300, "steps": [{"prompt": "Go"}]}}), id="r")
    model.wait_for(20)
    page.goto("/#/runs/r/timeline")
    expect(page.locator(".writing")).to_be_visible()
    page.keyboard.press("End")
    page.wait_for_function(f"() => scrollY > 0 && {AT_THE_END}")
    gates[20].set()
    model.wait_for(70)
    expect(page.locator(".writing")).to_contain_text("Draft 70")
    assert (page.evaluate(AT_THE_END), "after" in page.url) == (True, False)

    page.mouse.wheel(0, -2000)
    page.wait_for_function(f"() => !({AT_THE_END})")
    first = page.locator(".turns article").first.inner_text()
    gates[70].set()
    model.wait_for(260)
    expect(page.get_by_role("link", name="Latest")).to_be_visible()
    assert page.locator(".turns article").first.inner_text() == first
    open_tab(page, "Latest")
    gates[260].set()
    run.result()
    expect(page.locator(".turns article").last).to_contain_text("Ended")
    expect(page.locator(".turns article").last).to_be_in_viewport()


def test_a_tools_failure_is_a_fact_and_its_text_is_as_it_was(page, client, model):
    files = {"log.txt": "Error: an old line", "data.json": '{"a": 1.0, "a": 2}'}
    for name, text in files.items():
        Path(name).write_text(text)
    model.script(
        Reply(tool_calls=[("read_file", {"path": name}) for name in (*files, "missing")]), files["data.json"]
    )
    twins = [
        {"id": name, "repeat": {"times": 1, "steps": [{"id": "check", "shell": f"echo {name}"}]}}
        for name in ("one", "two")
    ]
    client.run(flow({"prompt": "Read", "tools": ["read_file"]}, *twins), id="r")
    page.goto("/#/runs/r/timeline")
    expect(page.locator(".tool > h3:nth-of-type(2)")).to_have_text(["Result", "Result", "It failed"])
    expect(page.locator(".tool > .text").nth(1)).to_have_text(files["data.json"])
    expect(page.locator("[data-kind=turn] > .text")).to_have_text(files["data.json"])
    expect(page.locator("[data-kind=command]")).to_have_text(
        [re.compile(rf"Exit status 0.*\$ echo {name}") for name in ("one", "two")]
    )


def test_a_commands_output_is_shown_from_its_end_however_it_went(page, client):
    steps = [
        {
            "id": "running",
            "shell": 'echo "$SAID"; until test -e go; do sleep 0.1; done',
            "env": {"SAID": HOSTILE},
        },
        {"id": "late", "shell": "echo so far; sleep 60", "timeout": 1, "on_error": "continue"},
        {
            "id": "both",
            "shell": "echo 3 failed; echo oops >&2; exit 1",
            "as_text": True,
            "on_error": "continue",
        },
        {"id": "long", "shell": r"for n in $(seq 600); do printf '\033[31mline %s\033[0m\n' $n; done"},
    ]
    client.start(flow(*steps), id="r")
    page.goto("/#/runs/r")
    holds_as_text(page, ".running .log")
    Path("go").touch()
    failures = [re.compile("ran past.*so far", re.S), re.compile("oops.*Standard output3 failed", re.S)]
    expect(page.locator("[data-kind=failure]")).to_have_text(failures)
    log = page.locator("[data-kind=command] .log").last
    expect(log).to_have_text(re.compile(r"^This is the end. Show all 600 linesline 571\s.*line 600$", re.S))
    log.get_by_role("button").click()
    assert log.inner_text().splitlines() == [f"line {n}" for n in range(1, 601)]


def test_the_filter_stays_and_a_judges_reason_is_on_the_row_and_in_the_download(page, client, model):
    model.script(echo)
    model.when(
        "strict judge",
        lambda asked: {"answered": "good" in asked.prompt, "reasoning": f"Too long. {HOSTILE}"},
    )
    refine = {
        "max_iterations": 1,
        "until": {"judge": {"criteria": "Short"}},
        "steps": [{"prompt": "{{ item }}"}],
    }
    client.run(
        flow({"for_each": {"over": "input", "steps": [{"repeat": refine}]}}), ["bad", "good", "poor"], id="r"
    )
    page.goto("/#/runs/r/items?failed=true")
    holds_as_text(page, "tbody small")
    open_tab(page, "Item 1")
    open_tab(page, "Next item")
    expect(page.get_by_role("heading", name="Item 3")).to_be_visible()
    open_tab(page, "All items that did not pass")
    expect(page.locator("tbody tr")).to_have_count(2)
    with page.expect_download() as download:
        press(page, "CSV")
    rows = csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines())
    assert [row["error"].endswith(f"Too long. {HOSTILE}") for row in rows] == [True, True]


def test_nothing_is_left_out_in_silence(page, client, model):
    model.script(echo)
    steps = [{"id": "draft", "prompt": "Write"}, *({"prompt": f"Review {n}"} for n in range(24))]
    client.run(flow({"repeat": {"times": 1, "keep": "draft", "steps": steps}}), id="long")
    page.goto("/#/runs/long")
    press(page, "10 of 24 entries are shown. Show all")
    expect(page.locator(".review .turn")).to_have_count(24)

    asking = {"over": list(range(23)), "concurrency": 23, "steps": [{"approval": "Send {{ item }}?"}]}
    client.start(flow({"for_each": asking}), id="asking")
    page.goto("/#/runs/asking")
    press(page, "20 of 23 approvals are shown. Show all")
    expect(page.locator(".approval")).to_have_count(23)


def test_a_budget_is_a_filter_times_have_dates_and_a_long_number_keeps_its_digits(page, client, model):
    model.script(echo)
    twice = flow({"prompt": "{{ input }}"}, {"prompt": "More"})
    client.run(twice, "tea", id="whole")
    spent = client.run(twice, {"order": 1234567890123456789}, id="spent", max_calls=1)
    page.get_by_label("State").select_option(label="Out of budget")
    expect(page.locator("tbody tr")).to_have_text([re.compile("spent")])
    day = page.evaluate(
        "at => new Date(at).toLocaleDateString(undefined, {month: 'short', day: 'numeric'})",
        spent.created_at.isoformat(),
    )
    for view, shown in (("timeline", day), ("ledger", day), ("flow", "1234567890123456789")):
        page.goto(f"/#/runs/spent/{view}")
        page.reload()
        expect(page.locator(".turn, tbody, .fields").first).to_contain_text(shown)
    open_tab(page, "New run")
    page.get_by_label("Flow", exact=True).fill(json.dumps(flow({"set": "1"}, inputs={"order": 1})))
    page.get_by_label("order").fill("1234567890123456789")
    press(page, "Start")
    expect(page.locator("h1")).to_contain_text("Finished")
    assert client.get(client.list()[0].id).status().variables["order"] == 1234567890123456789
