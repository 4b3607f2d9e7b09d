"""Judges that vote, the `judge` step, and `idle` in a `repeat`."""

import re

import pytest

from support import flow


def votes(*said):
    return [{"answered": each, "reasoning": f"Reason {number}."} for number, each in enumerate(said, 1)]


@pytest.mark.parametrize(
    ("count", "said", "passed"),
    [
        (3, [True, True], True),
        (3, [False, True, False], False),
        (5, [False] * 3, False),
        (2, [True, False], False),
        (2, [False], False),
    ],
)
def test_a_majority_decides_and_no_needless_vote_is_paid_for(count, said, passed, client, model):
    model.script("A draft.", *votes(*said))
    source = flow({"id": "draft", "prompt": "Write it."}, {"judge": {"criteria": "Short.", "votes": count}})
    value = client.run(source).output
    assert (value["passed"], [vote["passed"] for vote in value["votes"]], len(model.requests)) == (
        passed,
        said,
        1 + len(said),
    )
    assert value["reasons"] == "\n\n".join(
        vote["reasons"] for vote in value["votes"] if vote["passed"] == passed
    )
    assert re.search("Write it.*A draft", model.requests[-1].prompt, re.S)
    assert client.validate(source).max_calls == 1 + count


def test_a_loops_judges_take_turns_and_a_fork_reuses_each_vote(client, model):
    model.script("One.", *votes(False, True, False), "Two.", *votes(True, True))
    until = {"judge": {"model": ["gpt-4o", "gpt-4o-mini", "gpt-4.1"]}}
    run = client.run(flow({"repeat": {"until": until, "steps": [{"prompt": "Write. {{ feedback }}"}]}}))
    assert (run.output, run.verdict, model.requests[4].prompt) == (
        "Two.",
        "passed",
        "Write. Reason 1.\n\nReason 3.",
    )
    assert [request.body["model"] for request in model.requests[1:4]] == until["judge"]["model"]
    assert client.get(run.id).fork().result().cost.calls == 0


def test_a_judge_step_that_cannot_judge_fails_and_is_no_no(client, model):
    model.script("Hard to say.")
    assert client.run(flow({"judge": {"ask": "Good?"}})).error.code == "UNREADABLE_REPLY"
    assert "nothing to judge" in client.run(flow({"judge": {"criteria": "Short."}})).error.message


@pytest.mark.parametrize(
    ("judge", "words"),
    [
        ({"model": ["a", "b"], "votes": 1}, "some would never vote"),
        ({"model": []}, "a list of them"),
        ({"vote": 3}, "`votes`"),
    ],
)
def test_validate_names_the_fault(judge, words, client):
    assert [words in error.message for error in client.validate(flow({"judge": judge})).errors] == [True]


def test_a_judges_whole_value_is_no_condition(client):
    with pytest.raises(Exception, match=r"Write `verdict\.passed`"):
        client.run(flow({"id": "verdict", "judge": {"ask": "Good?"}}, {"when": "verdict", "set": "1"}))


def test_idle_counts_iterations_since_the_last_gain_unless_the_flow_has_its_own(client):
    steps = [{"id": "seen", "set": "[[1, 3, 2, 3, 4, 1][iteration - 1], idle, iteration]"}]
    source = flow({"repeat": {"times": 6, "collect": True, "score": "seen[0]", "steps": steps}})
    assert [each[1] for each in client.run(source).output] == [0, 0, 0, 1, 2, 0]
    assert {each[1] for each in client.run(source | {"inputs": {"idle": "mine"}}).output} == {"mine"}
