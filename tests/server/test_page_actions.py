"""The page is safe to act on, and loses nothing that the reader is doing."""

import re
import threading
from pathlib import Path

import pytest
from browsing import HOSTILE, holds_as_text, open_tab, press
from playwright.sync_api import expect

from rondel.testing import Reply
from support import ONE_PROMPT, echo, eventually, flow

CLICK_THE_NEXT_APPROVE_AT_ONCE = """() => {
    const first = document.querySelector(".approval .primary");
    new MutationObserver(() => {
        const next = document.querySelector(".approval .primary");
        if (next && next !== first && !window.clicked) window.clicked = !next.click();
    }).observe(document.body, {childList: true, subtree: true});
}"""


def approving(**approval):
    steps = [
        {"id": "draft", "prompt": "Draft {{ iteration }}"},
        {"id": "ok", "approval": "Send it?", **approval},
    ]
    return flow({"id": "refine", "repeat": {"until": "ok.approved", "keep": "draft", "steps": steps}})


@pytest.mark.long
def test_the_draft_in_question_is_shown_and_a_double_click_is_one_answer(page, client, model):
    model.script(lambda request: f"{request.prompt} {HOSTILE}")
    run = client.start(approving(timeout="2h"), id="r")
    page.goto("/#/runs/r")
    expect(page.locator(".approval")).to_contain_text(re.compile("no answer by .* in [12] h.*Draft 1", re.S))
    holds_as_text(page, ".about")
    page.evaluate(CLICK_THE_NEXT_APPROVE_AT_ONCE)
    press(page, "Reject")
    expect(page.locator(".about")).to_contain_text("Draft 2")
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    assert page.evaluate("window.clicked")
    assert run.status().waiting_for == "approval"
    page.get_by_role("button", name="Approve").press("Enter")
    open_tab(page, "Timeline")
    expect(page.locator("[data-kind=answer] strong")).to_have_text(["Rejected by web", "Approved by web"])


@pytest.mark.long
def test_an_answer_from_elsewhere_leaves_a_notice_and_the_typed_text(page, client, model):
    model.script(echo)
    run = client.start(approving(edit="draft"), id="r")
    page.goto("/#/runs/r")
    page.get_by_label("Comment").fill("Half a thought")
    page.get_by_label("The draft").fill("My version")
    run.reject(comment=HOSTILE)
    closed, waiting = page.locator(".approval.closed"), page.locator(".approval:not(.closed)")
    expect(waiting.get_by_label("The draft")).to_have_value("Draft 2")
    holds_as_text(page, ".closed .notice")
    expect(closed.get_by_label("Comment")).to_have_value("Half a thought")
    expect(closed.get_by_label("The draft")).to_have_value("My version")
    waiting.get_by_label("The draft").fill("Corrected")
    press(page, "Approve")
    expect(page.locator(".figures")).to_contain_text("Took")
    assert run.status().variables["ok"]["text"] == "Corrected"
    press(page, "Dismiss")
    expect(page.locator(".approval")).to_have_count(0)


@pytest.mark.long
def test_a_fork_says_what_it_would_pay_for_and_offers_the_limit_that_stopped_the_run(page, client, model):
    model.script(echo)
    client.run(
        flow({"for_each": {"over": [1, 2, 3, 4], "steps": [{"prompt": "{{ item }}"}]}}), id="limited", limit=1
    )
    loop = {"times": 4, "steps": [{"prompt": "{{ iteration }}"}]}
    client.run(flow({"repeat": loop}), id="calls", max_calls=2)
    client.run(flow({"repeat": loop | {"budget": {"calls": 2}}}), id="loop")
    for run_id, said, label, calls in (
        ("limited", "work on 3.*pays for all the rest", "Only the first", 2),
        ("calls", "reuse 2 turns", "Most calls", 2),
        ("loop", "reuse 2 turns", "The loop's most calls", 2),
    ):
        page.goto(f"/#/runs/{run_id}")
        press(page, "Fork")
        expect(page.locator(".preview")).to_contain_text(re.compile(said))
        page.get_by_label(re.compile(f"^{label}")).fill("3")
        press(page, "Start the fork")
        expect(page.locator(".title")).to_contain_text("forked from")
        assert client.get(client.list()[0].id).result().cost.calls == calls


@pytest.mark.long
def test_a_turn_whose_worker_is_killed_is_no_longer_being_written(page, cli, model):
    model.script(Reply("Half of a reply", hold=threading.Event()))
    running = cli.spawn("run", cli.file(ONE_PROMPT), "--id", "r")
    eventually(lambda: model.requests)
    page.goto("/#/runs/r")
    expect(page.locator(".writing")).to_contain_text("is writing")
    running.kill()
    expect(page.locator("h1")).to_contain_text("No worker")
    expect(page.locator(".writing")).to_have_count(0)


@pytest.mark.long
def test_the_form_loses_nothing_and_speaks_in_its_own_words(page, client):
    client.run(flow({"set": "1"}), id="taken")
    open_tab(page, "New run")
    editor, mine = page.get_by_label("Flow", exact=True), "inputs: {city: null}\nsteps: [{set: city}]\n"
    expect(page.locator("#findings")).to_contain_text("valid")
    editor.fill(mine)
    page.get_by_label("city").fill("Oslo")
    page.get_by_label("Budget").fill("0")
    page.get_by_label("Run id").fill("taken")
    press(page, "Use the example")
    open_tab(page, "Runs")
    page.goto("/?token=the-to#/new")
    press(page, "Put back my flow")
    expect(editor).to_have_value(mine)
    expect(page.get_by_label("city")).to_have_value("Oslo")

    press(page, "Start")
    expect(page.locator(".refusal")).to_have_text("Budget in dollars should be greater than 0.")
    page.get_by_label("Budget").fill("1")
    press(page, "Start")
    expect(page.locator(".refusal")).to_have_text(
        "Another run has that id. Choose a new one, or leave it empty."
    )
    for text in ("steps: [{set: \"'é'\"}]", "steps: [{set: '2'}]"):
        Path("flow.yaml").write_text(text, encoding="utf-16")
        page.locator("[type=file]").set_input_files("flow.yaml")
        expect(editor).to_have_value(text)
    page.goto("/#/runs/unknown")
    expect(page.locator(".trouble")).to_have_text("No run has that id.")


@pytest.mark.long
def test_updates_leave_typing_open_things_and_the_scroll_alone(page, client, model):
    slowly = Reply("word " * 50, delay=0.3)
    model.script(lambda request: f"Draft {request.number}" if request.number < 28 else slowly)
    run = client.start(flow({"repeat": {"times": 500, "steps": [{"prompt": "Go"}]}}), id="loop")
    eventually(lambda: len(model.requests) > 28)
    page.goto("/#/runs/loop?draft=1")
    picker = page.get_by_role("spinbutton", name="Iteration")
    picker.fill("")
    for key in ("2", "6", "Enter"):
        shown = page.locator(".why").inner_text()
        expect(page.locator(".why")).not_to_have_text(shown)
        page.keyboard.press(key)
    expect(page.locator(".draft")).to_have_text("Draft 26")
    run.cancel()

    run = client.start(
        flow({"for_each": {"over": "input", "steps": [{"prompt": "Go"}]}}), list(range(250)), id="rows"
    )
    page.goto("/#/runs/rows/items")
    page.locator("summary").first.click()
    expect(page.locator("summary")).not_to_have_count(page.locator("summary").count())
    expect(page.locator("details").first).to_have_attribute("open", "")
    run.cancel()
    page.get_by_role("link", name="Next").scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    open_tab(page, "Next")
    expect(page.locator("tbody a").first).to_have_text("101")
    assert eventually(lambda: page.evaluate("scrollY") == 0 < top, seconds=10)
    page.go_back()
    eventually(lambda: abs(page.evaluate("scrollY") - top) < 100, seconds=10)


def test_runs_are_found_by_part_of_a_name_or_id_and_by_two_tags(page, client):
    client.run(flow({"set": "1"}, name="Études 100%"), id="first-one", tags={"team": "a b", "env": "live"})
    client.run(flow({"set": "1"}, name="other 1000"), id="second", tags={"team": "a b"})
    for label, text in (
        ("Flow or id", "études"),
        ("Flow or id", "ST-ON"),
        ("Flow or id", "0%"),
        ("Tags", "team=a b, env=live"),
    ):
        open_tab(page, "Runs")
        expect(page.locator("tbody tr")).to_have_count(2)
        page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr")).to_have_text([re.compile("first-one")])


@pytest.mark.long
def test_an_edit_outlasts_a_reload_and_a_rejection_and_anothers_edit_is_shown(page, client, model):
    model.script(echo)
    run = client.start(approving(edit="draft"), id="r")
    page.goto("/#/runs/r")
    page.get_by_label("The draft").fill("My version")
    page.reload()
    expect(page.get_by_label("The draft")).to_have_value("My version")
    press(page, "Reject")
    expect(page.locator(".approval:not(.closed)").get_by_label("The draft")).to_have_value("Draft 2")
    expect(page.locator(".closed").get_by_label("The draft")).to_have_value("My version")
    run.approve(text=HOSTILE)
    expect(page.locator(".closed").last).to_contain_text("The text that was approved")
    holds_as_text(page, ".closed .about")


@pytest.mark.long
def test_by_default_a_fork_of_a_batch_pays_for_no_recorded_turn(page, client, model):
    model.script(echo)
    steps = [{"prompt": "{{ item }} a"}, {"prompt": "{{ item }} b"}]
    client.run(flow({"for_each": {"over": [1, 2], "steps": steps}}), id="r", max_calls=3)
    page.goto("/#/runs/r")
    press(page, "Fork")
    press(page, "Start the fork")
    expect(page.locator(".title")).to_contain_text("forked from")
    assert (client.get(client.list()[0].id).result().verdict, len(model.requests)) == ("done", 4)
