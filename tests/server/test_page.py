"""The web page, in Chromium: a run from its start to its end."""

import re
import threading

import pytest
from browsing import HOSTILE, holds_as_text, open_tab, press, press_by_keyboard
from playwright.sync_api import expect

from rondel.testing import Reply
from support import TAGLINE, echo, flow, tagline_answer


@pytest.mark.long
def test_start_watch_steer_approve_diff_and_fork(page, model):
    release, answer = threading.Event(), tagline_answer(6, 9, 4, 5, 10)
    model.script(answer, answer, Reply("draft 2 with more words", hold=release), answer)
    page.evaluate("window.neverReloaded = true")
    assert "token" not in page.url
    open_tab(page, "Start the example")
    expect(page.locator("#findings")).to_have_text(
        re.compile(r"^The flow is valid\. It makes at most 10 calls[^.]*\.$")
    )

    editor, text = (
        page.get_by_label("Flow", exact=True),
        TAGLINE + "  - {id: publish, approval: 'Publish {{ refine }}?'}\n",
    )
    editor.fill(text.replace("keep:", "keeep:"))
    expect(page.locator(".gutter .bad")).to_have_text("12")
    press(page, "Line 12")
    assert "keeep" in editor.evaluate("area => area.value.slice(area.selectionStart, area.selectionEnd)")
    editor.fill(text)
    expect(page.locator("#findings")).to_contain_text("at most 8 calls")
    page.get_by_label("product").fill("a mug")
    press(page, "Start")

    expect(page.locator(".why")).to_have_text("refine is at iteration 2 of 4.")
    expect(page.locator(".writing .text")).to_have_text("draft 2 wit")
    expect(page.locator(".ring [aria-current]")).to_have_text("draft")
    press(page, "Steer")
    page.get_by_label("A note for the next turn").fill("Be brief")
    press(page, "Send")
    press(page, "Pause")
    expect(page.locator("h1")).to_contain_text("Paused")
    release.set()
    press(page, "Unpause")
    expect(page.locator(".approval")).to_contain_text("Publish draft 2 with more words?")
    press(page, "Approve")
    expect(page.locator("h1")).to_contain_text("Reached its cap")
    expect(page.locator(".chart .best .value")).to_have_text("★ 9 best")

    page.get_by_label("Changes since").select_option("1")
    expect(page.locator(".diff del")).to_have_text("1")
    expect(page.locator(".diff ins")).to_have_text("2 with more words")
    open_tab(page, "Timeline")
    page.get_by_label("Show").select_option("talk")
    expect(page.locator(".turn")).to_have_count(9)
    expect(page.locator(".steer")).to_contain_text("Be brief")
    page.get_by_text("Exact prompt").first.click()
    expect(page.locator(".prompt").first).to_contain_text("Write 1 for a mug")

    press(page, "Fork")
    page.get_by_label("New cap").fill("6")
    press(page, "Start the fork")
    expect(page.locator(".title")).to_contain_text("forked from")
    expect(page.locator(".approval")).to_contain_text("Publish draft 5?")
    press(page, "Cancel")
    press(page, "Cancel the run")
    expect(page.locator("h1")).to_contain_text("Cancelled")
    assert (len(model.requests), page.evaluate("window.neverReloaded")) == (10, True)


def test_html_and_scripts_stay_text_on_every_view_and_on_a_phone(page, model, client):
    model.script(Reply.error(500, HOSTILE), Reply(HOSTILE, delta={"reasoning_content": HOSTILE}))
    loop = {"id": "loop", "repeat": {"times": 2, "steps": [{"prompt": "{{ item }}"}]}}
    rows = {"id": "rows", "for_each": {"over": [HOSTILE], "steps": [loop]}}
    client.run(flow(rows, {"set": "rows[0]"}, name=HOSTILE[:100]), id="r", tags={"<b>": "<i>"})
    page.set_viewport_size({"width": 360, "height": 700})
    for view in (
        "",
        "runs/r",
        "runs/r/conversation",
        "runs/r/items/1",
        "runs/r/items",
        "runs/r/ledger",
        "runs/r/flow",
    ):
        page.goto(f"/#/{view}")
        page.reload()
        holds_as_text(page, "main .card, main .turn")
    page.goto("/#/runs/r")
    expect(page.locator(".markdown strong")).to_have_text("bold")
    expect(page.locator(".markdown")).to_contain_text("[image: pixel]")
    page.get_by_label("Plain text").check()
    expect(page.locator(".output")).to_have_text(HOSTILE)


@pytest.mark.long
def test_the_list_is_live_filtered_paged_and_works_by_keyboard(page, model, client):
    model.script(Reply.error(401), echo)
    expect(page.locator(".empty")).to_contain_text("no runs yet")
    client.start(flow({"prompt": "Hi"}), id="broken").result()
    for number in range(50):
        client.start(flow({"set": "1"}), id=f"run{number}")
    expect(page.locator("tbody tr").first).to_contain_text("run49")
    open_tab(page, "Older")
    expect(page.locator("tbody tr")).to_have_text([re.compile("broken")])
    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_label("State").select_option("failed")
    expect(page.locator("tbody tr")).to_have_count(1)

    page.get_by_label("Tags").focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".why")).to_contain_text("401")
    press_by_keyboard(page, "Resume")
    expect(page.locator("h1")).to_contain_text("Finished")
    open_tab(page, "Ledger")
    expect(page.locator("tbody .badge")).to_have_text(["Refused", "Answered"])

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    press(page, "Dark theme")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


@pytest.mark.long
def test_the_example_runs_with_no_key(page, model):
    open_tab(page, "New run")
    expect(page.locator("#findings")).to_contain_text("valid")
    press(page, "Start")
    expect(page.locator(".why")).to_have_text(
        "refine passed its check at iteration 3 of 5, with a score of 9."
    )
    assert model.requests == []


@pytest.mark.long
def test_the_form_gives_each_input_its_declared_type(page, client):
    open_tab(page, "New run")
    page.get_by_label("Flow", exact=True).fill(
        "inputs: {publish: null, count: null, tone: warm, zip: null}\n"
        "types: {publish: boolean, count: integer, tone: [warm, dry], zip: string}\n"
        "steps: [{set: '[publish, count, tone, zip]'}]\n"
    )
    page.get_by_label("publish").select_option("false")
    page.get_by_label("tone").select_option("dry")
    page.get_by_label("zip").fill("10115")
    page.get_by_label("count").fill("many")
    press(page, "Start")
    expect(page.get_by_text("takes a whole number")).to_be_visible()
    page.get_by_label("count").fill("3")
    press(page, "Start")
    expect(page.locator("h1")).to_contain_text("Finished")
    assert client.get(client.list()[0].id).status().output == [False, 3, "dry", "10115"]
