"""What each kind of step does, on a real Temporal server."""

import json
import threading
from pathlib import Path

import pytest

from rondel import Client
from rondel.testing import Reply
from support import TAGLINE, echo, flow, tagline_answer

REFUSED = Reply.error(400, "no")


@pytest.fixture(autouse=True, params=["one history", "a history for each activity, and no workflow cache"])
def _histories(request, monkeypatch):
    if request.param != "one history":
        monkeypatch.setenv("RONDEL_ACTIVITIES_PER_HISTORY", "1")
        monkeypatch.setenv("RONDEL_WORKFLOW_CACHE", "off")


def prompts(model):
    return [request.prompt for request in model.requests]


def test_a_loop_ends_when_its_condition_holds(client, model):
    model.script(tagline_answer(5, 7, 10))
    run = client.run(TAGLINE, variables={"product": "tea"})
    assert (run.status, run.stop_reason, run.output, run.turns) == ("completed", "passed", "draft 3", 6)
    (loop,) = run.loops
    assert (loop.iterations, loop.max_iterations, loop.scores, loop.best_iteration) == (3, 4, [5, 7, 10], 3)
    assert run.variables == {
        "product": "tea",
        "draft": "draft 3",
        "review": {"score": 10},
        "refine": "draft 3",
    }
    assert prompts(model)[:3] == ["Write 1 for tea", "Rate draft 1", "Write 2 for tea after draft 1"]
    turn = client.get(run.id).transcript(after=2)[0]
    assert (turn.n, turn.step, turn.path, turn.iteration, turn.party) == (
        3,
        "draft",
        "refine[2]/draft",
        2,
        None,
    )
    assert [(step.name, step.status) for step in run.steps][:2] == [
        ("refine", "completed"),
        ("draft", "completed"),
    ]


@pytest.mark.parametrize(
    ("scores", "reason", "best"),
    [((6, 9, 4, 5), "max_iterations", 2), ((7, 7, 3, 7), "max_iterations", 1), ((1, 1, 1, 10), "passed", 4)],
)
def test_at_the_cap_the_best_draft_is_kept(client, model, scores, reason, best):
    model.script(tagline_answer(*scores))
    run = client.run(TAGLINE)
    assert (run.stop_reason, run.output, run.loops[0].best_iteration) == (reason, f"draft {best}", best)


@pytest.mark.parametrize(
    ("steps", "replies"),
    [(2, ["first", "NOT DONE", "second", "**DONE**"]), (1, ["first", "second", "DONE"])],
)
def test_a_bare_marker_gives_the_draft_that_it_approved(client, model, steps, replies):
    model.script(*replies)
    run = client.run(flow({"repeat": {"until": {"marker": "DONE"}, "steps": [{"prompt": "go"}] * steps}}))
    assert (run.stop_reason, run.output, run.turns) == ("passed", "second", len(replies))


def test_best_feedback_and_collect(client, model):
    model.script("3", "9", "oops", "4")
    body = [{"id": "n", "prompt": "best={{ best.n }} feedback={{ feedback }}"}]
    run = client.run(flow({"repeat": {"times": 4, "score": "n", "collect": True, "steps": body}}))
    assert (run.stop_reason, run.output, run.loops[0].scores) == (
        "finished",
        ["3", "9", "oops", "4"],
        [3, 9, None, 4],
    )
    assert prompts(model) == [
        "best= feedback=",
        "best=3 feedback=3",
        "best=9 feedback=9",
        "best=9 feedback=oops",
    ]


def test_no_state_leaks_between_loops_iterations_or_items(client, model):
    model.script(echo)
    say = {"id": "say", "prompt": "{{ item }}{{ iteration }}<{{ previous.say }}|{{ once }}>"}
    once = {"id": "once", "when": "iteration == 2", "set": "'x'"}
    inner = {"id": "inner", "repeat": {"times": 2, "keep": "say", "steps": [say, once]}}
    outer = {"id": "outer", "repeat": {"times": 2, "collect": True, "steps": [inner]}}
    run = client.run(
        flow({"id": "rows", "for_each": {"over": ["a", "b"], "concurrency": 2, "steps": [outer]}})
    )
    assert run.output == [["a2<a1<|>|>"] * 2, ["b2<b1<|>|>"] * 2]
    assert list(run.variables) == ["rows"]
    assert "rows[2]/outer[2]/inner[1]/say" in [turn.path for turn in client.get(run.id).transcript()]


def test_three_parties_each_see_alternating_roles(client, model):
    model.script(lambda request: f"turn {request.number}" if request.number < 5 else "AGREED")
    parties = [{"name": name, "instructions": f"Be {name}."} for name in "abc"]
    parties[1] |= {"model": "other", "temperature": 0.5}
    talk = {"parties": parties, "instructions": "Round {{ iteration }}.", "until": {"marker": "AGREED"}}
    run = client.run(flow({"id": "chat", "talk": talk}), "The topic")
    said = ["turn 1", "turn 2", "turn 3", "turn 4", "AGREED"]
    turns = [{"party": n % 3, "name": "abc"[n % 3], "text": text} for n, text in enumerate(said)]
    assert run.output == {"final": "turn 4", "transcript": turns, "rounds": 2, "stopped": True}
    assert model.requests[4].messages == [
        {"role": "system", "content": "Round 2.\n\nBe b."},
        {"role": "user", "content": "The topic\n\na: turn 1"},
        {"role": "assistant", "content": "turn 2"},
        {"role": "user", "content": "c: turn 3\n\na: turn 4"},
    ]
    assert [request.model for request in model.requests[:2]] == ["gpt-4o-mini", "other"]
    assert [turn.party for turn in client.get(run.id).transcript()] == [0, 1, 2, 0, 1]


def test_a_talk_that_reaches_its_cap(client, model):
    model.script("no")
    talk = {"parties": [{"name": "a"}, {"name": "b"}], "max_rounds": 2, "until": "text == 'yes'"}
    run = client.run(flow({"set": "'Earlier value'"}, {"talk": talk}))
    assert (run.stop_reason, run.output["stopped"], run.turns) == ("max_iterations", False, 4)
    assert prompts(model)[0] == "Earlier value"


def test_branches_and_sub_flows(client, model):
    model.script(echo)
    Path("parts").mkdir()
    Path("parts/twice.yaml").write_text(
        "inputs: {n: , by: 2}\nsteps: [{id: r, set: n * by}]\noutput: '[r, input]'"
    )
    Path("main.yaml").write_text(
        """
        inputs: {n: 4}
        steps:
          - id: both
            parallel:
              - {id: z, prompt: "z {{ n }}"}
              - {id: a, flow: parts/twice.yaml, with: {n: "{{ n }}"}}
          - id: pick
            if: a[0] > 5
            then: [{set: "z + '!'"}]
            else: [{prompt: never}]
          - {id: skipped, when: n < 0, prompt: never}
        output: "{both: both, last: previous_result, skipped: skipped, id: run.id}"
        """
    )
    run = client.run("main.yaml", "in", id="the-id")
    assert (
        json.dumps(run.output)
        == '{"both": {"z": "z 4", "a": [8, "in"]}, "last": "z 4!", "skipped": null, "id": "the-id"}'
    )
    assert (run.steps[-1].status, len(model.requests)) == ("skipped", 1)


def test_a_later_step_reads_why_a_loop_stopped(client):
    count = {
        "id": "loop",
        "repeat": {"max_iterations": 3, "until": "n > 9", "steps": [{"id": "n", "set": "n + 1"}]},
    }
    run = client.run(flow(count, {"set": "[n, loops.loop.stop_reason]"}, inputs={"n": 0}))
    assert (run.output, run.stop_reason) == ([3, "max_iterations"], "max_iterations")


def test_items_keep_their_order_and_a_bad_one_gives_null(client, model):
    Path("rows.csv").write_text("word\nslow\nbad\nquick\n")
    model.script(echo)
    model.when("slow", Reply("slow", delay=0.3))
    model.when("bad", REFUSED)
    each = {"file": "rows.csv", "concurrency": 3, "steps": [{"prompt": "{{ item.word }}"}]}
    run = client.run(flow({"for_each": each, "on_error": "continue"}))
    assert (run.status, run.output) == ("completed", ["slow", None, "quick"])
    assert (run.items.total, run.items.passed, run.items.failed) == (3, 2, 1)


def test_an_item_whose_loop_never_passed_is_not_a_success(client):
    inner = {"repeat": {"max_iterations": 2, "until": "iteration == item", "steps": [{"set": "item"}]}}
    run = client.run(flow({"for_each": {"over": [1, 5], "steps": [inner]}}))
    assert (run.output, run.items.passed, run.items.failed) == ([1, 5], 1, 1)


def test_a_bad_item_fails_the_loop_after_those_in_flight_and_resume_redoes_only_what_is_left(
    rondel_env, model, monkeypatch
):
    monkeypatch.setenv("RONDEL_ACTIVITIES_PER_HISTORY", "4")  # Both items must be in flight together.
    with Client() as client:
        fail_and_resume(client, model)


def fail_and_resume(client, model):
    second_sent = threading.Event()
    model.script(echo)
    model.when("1", Reply(status=400, body={"error": "no"}, hold=second_sent), "1")
    model.when("2", lambda request: second_sent.set() or Reply("2", delay=0.5))
    run = client.run(
        flow(
            {
                "id": "rows",
                "for_each": {
                    "over": [1, 2, 3],
                    "concurrency": 2,
                    "steps": [{"id": "say", "prompt": "{{ item }}"}],
                },
            }
        )
    )
    assert (run.status, run.error.step, run.error.path, run.output) == (
        "failed",
        "say",
        "rows[1]/say",
        [None, "2", None],
    )
    assert sorted(call.state for call in client.get(run.id).cost().calls) == ["answered", "refused"]
    run = client.resume(run.id)
    assert (run.output, run.error, run.items.failed, run.loops[0].stop_reason) == (
        ["1", "2", "3"],
        None,
        0,
        "finished",
    )
    assert sorted(prompts(model)) == ["1", "1", "2", "3"]


def test_a_resume_meets_the_failures_that_the_flow_went_past(client, model):
    model.script(REFUSED, "b", REFUSED, "c")
    steps = [{"id": "a", "prompt": "a", "on_error": "continue"}, {"prompt": "b{{ a }}"}, {"prompt": "c"}]
    failed = client.run(flow(*steps))
    assert (failed.status, failed.output) == ("failed", "b")
    run = client.resume(failed.id)
    assert (run.output, run.variables["a"], prompts(model)) == ("c", None, ["a", "b", "c", "c"])


def test_a_failed_iteration_can_be_passed_over(client, model):
    model.script("one", REFUSED, "three")
    run = client.run(
        flow({"on_error": "continue", "repeat": {"times": 3, "collect": True, "steps": [{"prompt": "go"}]}})
    )
    assert run.output == ["one", None, "three"]


def test_retrying_an_iteration_keeps_its_finished_steps(client, model):
    model.script("a", Reply("cut", finish_reason="length"), "b")
    run = client.run(
        flow({"retries": 1, "repeat": {"times": 1, "steps": [{"prompt": "a"}, {"prompt": "b"}]}})
    )
    assert (run.output, prompts(model)) == ("b", ["a", "b", "b"])


@pytest.mark.long
def test_a_loops_timeout_closes_its_call_and_no_inner_step_can_swallow_it(client, model):
    model.script(Reply("slow", hold=threading.Event()), "after")
    loop = {"times": 50, "steps": [{"prompt": "go", "on_error": "continue"}]}
    run = client.run(
        flow({"id": "slow", "timeout": 3, "on_error": "continue", "repeat": loop}, {"prompt": "next"})
    )
    assert (run.output, run.variables["slow"], prompts(model)) == ("after", None, ["go", "next"])
    assert (run.cost.unconfirmed_calls, run.loops[0].stop_reason) == (1, "failed")


@pytest.mark.parametrize(
    ("step", "code"),
    [
        ({"for_each": {"over": "'words'", "steps": [{"set": 1}]}}, "NOT_A_LIST"),
        ({"set": "(3).trim()"}, "EXPRESSION_FAILED"),
        ({"prompt": "{{ input }}"}, "EMPTY_PROMPT"),
        (
            {"repeat": {"until": "JSON.parse(previous_result)", "steps": [{"prompt": "x"}]}},
            "EXPRESSION_FAILED",
        ),
    ],
)
def test_an_error_while_running_fails_the_run_and_names_the_step(client, model, step, code):
    model.script("words")
    run = client.run(flow({"id": "here", **step}))
    assert (run.status, run.stop_reason, run.error.code, run.error.step) == ("failed", "failed", code, "here")
