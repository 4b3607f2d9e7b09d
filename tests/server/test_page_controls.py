"""Every control that changes something does so once, however it is pressed, and does nothing else."""

import math
import threading
from collections import Counter

import pytest
from browsing import open_tab, press, press_by_keyboard
from playwright.sync_api import expect
from providers.batch_desk import MODELS, BatchDesk, Plan, config_for

from rondel.testing import Reply
from support import ONE_PROMPT, echo, eventually, flow

CHANGES = (
    "run_started",
    "run_resumed",
    "run_paused",
    "run_unpaused",
    "run_hurried",
    "steered",
    "approval_answered",
)


def changes_so_far(reader):
    found = Counter(
        event.type for run in reader.runs() for event in reader.events(run.id, 0)[0] if event.type in CHANGES
    )
    found["cancelled"] = len(reader.runs(status="cancelled"))
    found["dismissed"] = sum(reader.row(run.id).dismissed for run in reader.runs())
    return found


def double_click(page, name):
    """With a real click's place and count, and slowly, so that the first click has had its effect by the second."""
    button = page.get_by_role("button", name=name, exact=True).first
    button.click(trial=True)
    box = button.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.wait_for_timeout(400)


def lose_the_reply(page, name):
    """The server acts, but the page hears nothing until the button is pressed again."""

    def answer(sent):
        if sent.request.method != "POST":
            return held.append(sent)
        if "/flows/" in sent.request.url or "dry_run" in sent.request.post_data:
            return sent.continue_()
        if lost:
            lost.append(reply := sent.fetch())
            return sent.fulfill(response=reply)
        lost.append(sent.fetch())
        return sent.abort()

    lost, held = [], []
    page.get_by_role("button", name=name, exact=True).first.click(trial=True)
    page.route("**/v1/**", answer)
    page.wait_for_timeout(300)  # For reads that are on their way.
    press(page, name)
    expect(page.locator(".refusal").filter(has_text="The server does not answer")).to_be_visible()
    press(page, name)
    eventually(lambda: page.wait_for_timeout(20) or len(lost) == 2)
    while held:
        held.pop().continue_()
    page.unroute_all(behavior="ignoreErrors")
    assert [reply.ok for reply in lost] == [True, True]


def twice_by_keyboard(page, name):
    press_by_keyboard(page, name)
    page.keyboard.press("Enter")


WAYS = pytest.mark.parametrize(
    "way",
    [
        double_click,
        pytest.param(lose_the_reply, marks=pytest.mark.long),
        pytest.param(twice_by_keyboard, marks=pytest.mark.long),
    ],
)


@pytest.fixture
def once(page, reader, way):
    def check(name, change):
        before = changes_so_far(reader)
        way(page, name)
        eventually(lambda: page.wait_for_timeout(20) or changes_so_far(reader) - before)
        expect(page.locator("dialog")).to_have_count(0)
        expect(page.locator("[aria-disabled], .trouble")).to_have_count(0)
        assert changes_so_far(reader) - before == {change: 1}, name

    return check


@WAYS
def test_the_controls_of_a_live_run(once, page, client, model):
    model.script(Reply("Half of a reply", hold=threading.Event()))
    client.start(ONE_PROMPT, id="r")
    page.goto("/#/runs/r")
    once("Pause", "run_paused")
    once("Unpause", "run_unpaused")
    press_by_keyboard(page, "Steer")
    page.keyboard.type("Be brief.")
    page.reload()
    expect(page.get_by_label("A note")).to_have_value("Be brief.")
    once("Send", "steered")
    press_by_keyboard(page, "Cancel")
    once("Cancel the run", "cancelled")
    press_by_keyboard(page, "Fork")
    once("Start the fork", "run_started")
    expect(page.locator(".title")).to_contain_text("forked from")
    page.go_back()
    expect(page.locator("h1")).to_contain_text("Cancelled")
    expect(page.locator("dialog")).to_have_count(0)


@pytest.mark.long
@WAYS
def test_starting_resuming_and_dismissing(once, page, client, model):
    open_tab(page, "New run")
    expect(page.locator("#findings")).to_contain_text("valid")
    once("Start", "run_started")
    model.script(Reply.error(401))
    for run_id in ("first", "second"):
        client.start(ONE_PROMPT, id=run_id).result()
    page.goto("/#/runs/first")
    once("Resume", "run_resumed")
    open_tab(page, "Runs")
    expect(page.locator(".needs [data-kind=key]")).to_have_count(2)
    once("Resume", "run_resumed")
    expect(page.locator(".needs [data-kind=key]")).to_have_count(2)
    once("Dismiss", "dismissed")
    assert len(model.requests) == 4


@pytest.mark.long
@WAYS
def test_answering_and_dismissing_approvals(once, way, page, client, model, reader):
    model.script(echo)
    steps = [
        {"id": "draft", "prompt": "Draft {{ iteration }}"},
        {"id": "ok", "approval": "Send it?", "edit": "draft"},
    ]
    run = client.start(flow({"repeat": {"times": 9, "steps": steps}}), id="r")
    page.goto("/#/runs/r")
    for number, name in enumerate(("Approve", "Reject"), 1):
        expect(page.get_by_label("The draft")).to_have_value(f"Draft {number}")
        once(name, "approval_answered")
    expect(page.get_by_label("The draft")).to_have_value("Draft 3")
    page.get_by_label("The draft").fill("Mine")
    run.reject()
    expect(page.locator(".approval")).to_have_count(2)
    (way if way is twice_by_keyboard else double_click)(page, "Dismiss")
    expect(page.get_by_label("The draft")).to_have_value("Draft 4")
    expect(page.locator("[aria-disabled]")).to_have_count(0)
    assert changes_so_far(reader)["approval_answered"] == 3


@pytest.fixture
def desk(rondel_env, config):
    with BatchDesk() as desk:
        config(config_for(desk.url))
        yield desk


@pytest.mark.long
@WAYS
def test_a_batch_shows_its_wait_and_is_hurried(desk, once, page, client):
    release = threading.Event()
    desk.plan = lambda batch: Plan(math.inf, 0.5)
    desk.script(lambda request: "Done" if request.number < 6 else Reply("Done", hold=release))
    items = {"over": list(range(9)), "steps": [{"prompt": "Item {{ item }}", "max_tokens": 50}]}
    run = client.start(flow({"for_each": items}, model=MODELS["chat"]), id="r", economy="8h")
    page.goto("/#/runs/r")
    expect(page.locator(".waits")).to_contain_text("Running · 8 requests at chat")
    until = page.locator(".waits .figures div").filter(has_text="for the batch until").locator("time")
    assert until.get_attribute("datetime") == run.status().model_dump(mode="json")["batches_until"]
    press_by_keyboard(page, "Hurry")
    once("Hurry the run", "run_hurried")
    release.set()
    expect(page.locator(".waits")).to_have_count(0)
    expect(page.locator(".figures")).to_contain_text("discounts saved $0.0")
    assert (run.result().verdict, len(desk.requests)) == ("done", 9)
