"""A loop says why its marker did not pass, and what that makes of an item."""

import pytest

import rondel
from rondel import Agent
from rondel.testing import Reply
from support import flow


def to(name):
    return lambda ctx: name


UNTIL_DONE = {"max_iterations": 2, "until": {"marker": "DONE"}, "steps": [{"prompt": "Work"}]}
TALK_UNTIL_DONE = {"max_rounds": 1, "until": {"marker": "DONE"}, "parties": [{"name": "a"}, {"name": "b"}]}
WHY = "2 replies held the marker without passing: in the last, it is part of a sentence"


@pytest.mark.parametrize("step", [{"repeat": UNTIL_DONE}, {"talk": TALK_UNTIL_DONE}], ids=["repeat", "talk"])
def test_a_loop_at_its_cap_says_why_its_marker_did_not_pass(client, model, step):
    model.script("I think we are DONE here.")
    assert WHY in client.run(flow(step)).explanation


def test_an_item_at_its_cap_says_why_its_marker_did_not_pass(client, model):
    model.script("I think we are DONE here.")
    run = client.run(flow({"for_each": {"over": [1], "steps": [{"repeat": UNTIL_DONE}]}}))
    assert WHY in client.get(run.id).items()[0].error


def test_an_agent_at_its_cap_says_why_its_marker_did_not_pass(engine, client, model):
    model.script("I think we are DONE here.")
    agent = rondel.LoopAgent(Agent("gpt-4o-mini"), rondel.CompletionMarkerLoopEvaluator("DONE"), 2)
    assert WHY in client.get(agent.start("Work").run_id).status().explanation


@pytest.mark.parametrize("replies", [("More to do.",), ("Not DONE", "DONE")], ids=["never said", "passed"])
def test_nothing_is_said_of_a_marker_that_was_never_given_or_passed_in_the_end(client, model, replies):
    model.script(*replies)
    assert "marker" not in client.run(flow({"repeat": UNTIL_DONE})).explanation


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        ({"times": 1}, "max_iterations"),
        ({"until": "true"}, "max_iterations"),
        ({"until": "true", "mends": "first"}, "passed"),
    ],
)
def test_an_item_that_missed_its_check_passes_only_if_a_later_loop_mends_it(client, later, reason):
    missed = {"id": "first", "repeat": {"max_iterations": 1, "until": "false", "steps": [{"set": "1"}]}}
    steps = [missed, {"repeat": later | {"steps": [{"set": "2"}]}}]
    run = client.run(flow({"for_each": {"over": [1], "steps": steps}}))
    assert client.get(run.id).items()[0].stop_reason == reason


def test_an_item_that_is_null_because_its_step_failed_has_failed(client, model):
    model.script(Reply.error(400, "too odd"))
    run = client.run(flow({"for_each": {"over": [1], "steps": [{"prompt": "x", "on_error": "continue"}]}}))
    assert run.items.failed == 1
    assert "too odd" in client.get(run.id).items()[0].error
