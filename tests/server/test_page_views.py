"""What the page tells of a run: its timeline, drafts, items, tries and calls."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from browsing import HOSTILE, holds_as_text, open_tab, press
from openpyxl import load_workbook
from PIL import Image
from playwright.sync_api import expect

from git_repositories import make_repository, optimizing
from rondel import AgentFlow
from rondel.testing import Reply
from support import ROOT, echo, flow


def kinds(page):
    return page.locator(".turns article").evaluate_all("all => all.map(each => each.dataset.kind)")


@pytest.mark.long
def test_the_timeline_tells_all_that_happened_in_order(page, client, model):
    Image.new("RGB", (8, 8), "red").save("scan.png")
    Path("notes.txt").write_text(f"line one\n{HOSTILE}")
    asks = Reply(f"I will look. {HOSTILE}", tool_calls=[("read_file", {"path": "notes.txt"})])
    model.script(Reply.error(429, HOSTILE, retry_after=0.1), asks, "Read it", Reply.error(400, HOSTILE))
    agent = {"id": "agent", "prompt": "Look", "tools": ["read_file"], "attach": ["scan.png"]}
    check = {"id": "check", "shell": 'echo "$SAID"; echo oops >&2; exit 2', "env": {"SAID": HOSTILE}}
    client.run(flow(agent, check, {"id": "last", "prompt": "More"}), id="r")

    page.goto("/#/runs/r/timeline")
    expect(page.locator("[data-kind=run]").last).to_contain_text("Failed")
    assert kinds(page) == ["run", "wait", "turn", "turn", "warning", "command", "run"]
    holds_as_text(
        page, "[data-kind=wait]", "[data-kind=turn]", ".tool", "[data-kind=command]", "[data-kind=run]"
    )
    assert "line one\n" in page.locator(".tool").inner_text()
    expect(page.locator("[data-kind=command]")).to_contain_text(
        re.compile("Exit status 2.*Standard error.*oops", re.S)
    )
    expect(page.locator(".attachment img")).to_have_js_property("naturalWidth", 8)
    page.get_by_text("Exact prompt").last.click()
    expect(page.locator(".prompt")).to_contain_text(
        re.compile(r'I will look.*read_file\(\{"path": ?"notes.txt"', re.S)
    )

    page.get_by_label("Show").select_option("trouble")
    expect(page.locator(".turns article")).to_have_count(4)
    assert kinds(page) == ["wait", "warning", "command", "run"]
    page.go_back()
    page.get_by_label("Step").select_option("check")
    page.reload()
    expect(page.locator(".turns article")).to_have_text(
        [re.compile("exited with status 2"), re.compile("Exit status 2")]
    )
    page.go_back()
    expect(page.locator(".turns article")).to_have_count(7)
    open_tab(page, "Overview")
    holds_as_text(page, ".failure")


def test_a_function_and_a_compaction_have_their_entries(page, client, model, rondel_env):
    def shout(context):
        return HOSTILE

    AgentFlow([shout]).start("tea", run_id="python")
    page.goto("/#/runs/python/timeline")
    holds_as_text(page, "[data-kind=function]")

    model.script(lambda request: f"{HOSTILE} {request.number} " + "word " * 300)
    talk = {"parties": [{"name": "A"}, {"name": "B"}], "max_rounds": 5, "compact": {"tokens": 2000}}
    client.run(flow({"talk": talk}), "tea", id="talk")
    page.goto("/#/runs/talk/timeline")
    holds_as_text(page, "[data-kind=compaction]")


@pytest.mark.long
def test_a_draft_has_its_review_and_a_failed_iteration_is_shown_as_one(page, client, model):
    model.script("First draft", Reply.error(400, HOSTILE), "Third draft")
    model.when(
        "strict judge", lambda request: {"answered": False, "reasoning": f"{HOSTILE} {request.number}"}
    )
    loop = {"max_iterations": 3, "until": {"judge": {"criteria": "Short"}}, "steps": [{"prompt": "Write"}]}
    client.run(flow({"id": "refine", "on_error": "continue", "repeat": loop}), id="r")
    page.goto("/#/runs/r")
    expect(page.locator(".draft")).to_have_text("Third draft")
    page.locator("select").first.select_option("1")
    page.reload()
    expect(page.locator(".draft")).to_have_text("First draft")
    expect(page.locator(".review dd").last).to_have_text(f"{HOSTILE} 2")
    page.locator("select").first.select_option("2")
    expect(page.locator(".draft")).to_contain_text("This iteration failed")
    holds_as_text(page, ".draft")


def two_batches(client, model, run_id, bad):
    model.script(lambda request: f"={HOSTILE} {request.prompt}")
    model.when(
        "strict judge",
        lambda request: {"answered": bad not in request.prompt, "reasoning": f"Why: {HOSTILE}"},
    )
    refine = {
        "max_iterations": 2,
        "until": {"judge": {"criteria": "Kind"}},
        "steps": [{"prompt": "On {{ item }}"}],
    }
    first = {"id": "sizes", "for_each": {"over": "input", "steps": [{"set": "item.length"}]}}
    second = {"id": "rows", "for_each": {"over": "input", "steps": [{"id": "refine", "repeat": refine}]}}
    client.run(flow(first, second), ["tea", "coffee", HOSTILE], id=run_id)


@pytest.mark.long
def test_a_bad_row_leads_to_its_page_and_the_results_download(page, client, model):
    two_batches(client, model, "r", "coffee")
    page.goto("/#/runs/r/items")
    expect(page.locator("tbody tr")).to_have_count(3)
    for label in ("CSV", "JSON lines", "Workbook"):
        with page.expect_download() as download:
            press(page, label)
        download.value.save_as(download.value.suggested_filename)
    assert [
        row["output"][:3] for row in csv.DictReader(Path("r.csv").read_text("utf-8-sig").splitlines())
    ] == ["'=<"] * 3
    assert [json.loads(line)["item"] for line in Path("r.jsonl").read_text().splitlines()] == [
        "tea",
        "coffee",
        HOSTILE,
    ]
    assert load_workbook("r.xlsx").active["C2"].data_type == "s"

    page.get_by_label("Only items that did not pass").check()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Item 2").press("Enter")
    page.reload()
    expect(page.get_by_role("heading", name="Item 2")).to_contain_text(
        re.compile(r"Reached its cap \$0\.0.*2 iterations")
    )
    expect(page.locator(".turns [data-kind=turn]")).to_have_count(4)
    holds_as_text(page, ".draft", ".review", ".turns")
    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Only items that did not pass").uncheck()
    page.get_by_label("Loop").select_option("sizes")
    expect(page.locator("tbody tr").nth(1)).to_contain_text("coffee6")


@pytest.mark.long
def test_two_batches_are_compared(page, client, model):
    two_batches(client, model, "before", "nothing like it")
    model.script(Reply.error(400, "No"), echo)
    rows = {
        "id": "rows",
        "on_error": "continue",
        "for_each": {"over": "input", "steps": [{"prompt": "{{ item }}"}]},
    }
    client.run(flow(rows), [HOSTILE, "tea", "coffee"], id="after")
    page.goto("/#/runs/before/compare")
    page.get_by_label("The other run").fill("after")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.locator(".verdict")).to_contain_text("too few items")
    expect(page.locator("tbody tr").first).to_contain_text("100.0%66.7%−33.3%")
    holds_as_text(page, "tbody")
    open_tab(page, "Item 1")
    expect(page.locator(".title")).to_contain_text("after")


@pytest.mark.long
def test_an_optimize_shows_each_try_with_its_reason_and_its_diff(page, client):
    make_repository()
    Path("said").write_text(HOSTILE)
    add = f"cat {Path('said').absolute()} > src/note"
    client.run(
        optimizing(
            f"echo 90 > src/cost; {add}", "echo 95 > src/cost", f"{add}; cat src/note >&2; exit 3", samples=2
        ),
        id="r",
    )
    page.goto("/#/runs/r")
    expect(page.locator(".card").first).to_contain_text(re.compile("Improved100 → 90.*merge rondel/r"))
    assert [page.locator(f".chart {part}").count() for part in (".best", ".discarded", ".sample")] == [
        1,
        2,
        4,
    ]
    expect(page.locator(".try summary")).to_have_text(["src/cost", "src/note"])
    holds_as_text(page, ".patch ins")
    page.locator(".tries button").nth(1).press("Enter")
    page.reload()
    expect(page.locator(".try")).to_contain_text("worse than the best: 95 against 90")
    expect(page.locator(".patch :is(del, ins)")).to_have_text(["-90", "+95"])
    page.locator(".tries button").first.click()
    holds_as_text(page, ".try", ".tries")
    open_tab(page, "All that happened in this try")
    expect(page.locator("[data-kind=failure]")).to_contain_text("exited with status 3")


@pytest.mark.long
def test_an_exec_shows_its_calls_which_were_replayed_and_its_output(page, cli, model):
    shutil.copy(ROOT / "tests/gateway/programs/asking.py", ".")
    model.script(HOSTILE)
    code = "from asking import *; print(ask('one')); os.path.exists('go') or sys.exit(1); ask('two')"
    cli("exec", "--id", "r", "--", sys.executable, "-c", code, status=1)
    Path("go").touch()
    assert cli("resume", "r").stdout == f"{HOSTILE}\n"
    page.goto("/#/runs/r")
    expect(page.locator(".card").first).to_contain_text("2 calls, with 1 replayed")
    holds_as_text(page, ".card .code", "[data-kind=program]")
    assert ["replayed" in text for text in page.locator("[data-kind=turn] header").all_inner_texts()] == [
        True,
        False,
    ]
