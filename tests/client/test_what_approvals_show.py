"""An approval shows what the steps after it will use, in the terminal, over HTTP and in notifications."""

import json

import pytest

from rondel import Client
from servers import webhook_receiver
from support import eventually, flow

ASK = {"id": "ok", "approval": "Go?"}
PUBLISH = {"id": "publish", "when": "ok.approved", "set": "'Published: ' + draft"}


def text(name, value=None):
    return {"id": name, "set": json.dumps(value or f"the {name}")}


def shown(approval):
    return {each.step: each.value for each in approval.about}


def branch(name):
    return {"if": "true", "id": f"of_{name}", "then": [text(name), ASK | {"id": f"{name}_ok"}]}


def after_own_approval(name):
    return {"when": f"{name}_ok.approved", "set": name}


CASES = {
    "checks come between": (
        [
            text("draft"),
            *({"id": name, "set": "draft.length"} for name in ("tone", "facts", "size")),
            ASK,
            PUBLISH,
        ],
        [{"draft": "the draft"}],
    ),
    "each branch has its own": (
        [{"parallel": [branch("mail"), branch("post")]}, {"set": "[mail, post]"}],
        [{"mail": "the mail"}, {"post": "the post"}],
    ),
    "each answer lets one text through": (
        [
            *(text("mail"), text("post"), {"parallel": [ASK | {"id": "mail_ok"}, ASK | {"id": "post_ok"}]}),
            *(after_own_approval("mail"), after_own_approval("post")),
        ],
        [{"mail": "the mail"}, {"post": "the post"}],
    ),
    "it is an item's first step": (
        [
            text("drafts", ["one", "two"]),
            {
                "for_each": {
                    "over": "drafts",
                    "concurrency": 2,
                    "steps": [ASK, {"when": "ok.approved", "set": "item"}],
                }
            },
            {"set": "drafts.length"},
        ],
        [{"item": "one"}, {"item": "two"}],
    ),
    "the text is worked into another first": (
        [
            text("draft"),
            text("notes"),
            ASK,
            {"id": "page", "set": "'<p>' + draft"},
            PUBLISH | {"set": "page"},
        ],
        [{"draft": "the draft"}],
    ),
    "a no ends the run": (
        [text("draft"), text("title"), text("notes"), ASK | {"required": True}, {"set": "title + draft"}],
        [{"draft": "the draft", "title": "the title"}],
    ),
    "the loop keeps it": (
        [
            {
                "repeat": {
                    "until": "ok.approved",
                    "keep": "draft",
                    "steps": [text("draft"), text("review"), ASK],
                }
            }
        ],
        [{"draft": "the draft"}],
    ),
    "nothing uses anything": ([text("draft"), ASK, {"when": "ok.approved", "set": "'sent'"}], [{}]),
}


def test_what_is_shown_is_found_from_the_flow(rondel_client):
    runs = {name: rondel_client.start(flow(*steps)) for name, (steps, _) in CASES.items()}
    for name, run in runs.items():
        wanted = CASES[name][1]
        asked = eventually(lambda: len(found := run.status().approvals) == len(wanted) and found)  # noqa: B023
        assert sorted(map(shown, asked), key=str) == wanted, name


@pytest.fixture
def receiver(config, monkeypatch):
    config('[notify.json]\nurl_env = "HOOK_URL"\n[notify.slack]\nurl_env = "HOOK_URL"\nformat = "slack"\n')
    with webhook_receiver() as receiver:
        monkeypatch.setenv("HOOK_URL", receiver.url)
        yield receiver


@pytest.mark.long
def test_after_a_rejection_everyone_is_shown_the_revised_text_whole(receiver, cli):
    revised = "Revised. " * 300 + "The end."
    revise = text("revise", revised) | {"when": "!ok.approved", "save_as": "draft"}
    steps = [text("draft", "First."), {"repeat": {"until": "ok.approved", "steps": [ASK, revise]}}, PUBLISH]
    process = cli.spawn(
        "run", cli.file(flow(*steps)), "--id", "post", "--notify", "json", "--notify", "slack"
    )
    with Client() as client:
        eventually(lambda: "First." in process.log.read_text())
        (run := client.get("post")).reject()
        eventually(lambda: len(receiver.messages) == 4)
        assert shown(run.status().approvals[0]) == {"draft": revised}
        bodies = map(json.dumps, receiver.messages[2:])
        for said in (*bodies, cli("status", "post").stdout):
            assert revised in said and "First." not in said
        eventually(lambda: revised in process.log.read_text())
        run.approve()
        assert run.result().output == f"Published: {revised}"
