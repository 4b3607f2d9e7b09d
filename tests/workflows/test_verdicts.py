"""A run or an item passes only if none of its checks was left unmet, and every reader says the same."""

import json

import pytest

import rondel
from rondel import AgentFlow, InputError, StepResult, repeat
from rondel.testing import Reply
from rondel_client.submit.validation import validate
from support import echo, flow


def checked(name, passes, **keys):
    """A loop of one iteration, whose check reads the variable `NAME_ok`."""
    loop = {"max_iterations": 1, "until": f"{name}_ok", "steps": [{"id": f"{name}_ok", "set": passes}]}
    return {"id": name, "repeat": loop | keys.pop("loop", {}), **keys}


def batch(items, *steps, **keys):
    return {"id": "rows", "for_each": {"over": items, "steps": list(steps), **keys}}


def test_a_later_loop_that_passes_does_not_hide_an_items_missed_check(cli):
    """Also where the polish is a branch of its own, or the check is in a sub-flow."""
    cli.file(flow(checked("facts", False)), "facts.yaml")
    ways = [checked("facts", False), {"parallel": [checked("facts", False)]}, {"flow": "facts.yaml"}]
    chosen = [{"if": f"item == {number}", "then": [way]} for number, way in enumerate(ways)]
    file = cli.file(flow(batch([0, 1, 2, 3], *chosen, checked("polish", True))))

    last_line = cli("run", file, "--id", "r", status=3).stderr.splitlines()[-1]
    assert "not all passed" in last_line and "/facts` fell short" in last_line
    assert "4 items: 1 passed, 3 did not pass" in last_line
    rows = cli.json("items", "r")
    assert [row["stop_reason"] for row in rows] == ["max_iterations"] * 3 + ["passed"]
    assert all("`facts`" in row["error"] for row in rows[:3])


@pytest.mark.parametrize(
    ("search", "reason"),
    [({"require": "false"}, "max_iterations"), ({"minimize": "1", "patience": 1}, "stalled")],
)
@pytest.mark.long
def test_an_optimize_that_fell_short_decides_a_run_that_goes_on_to_a_batch(search, reason, cli):
    loop = {"start": "'a'", "propose": [{"set": "'b'"}], "measure": [{"set": "1"}], "max_iterations": 1}
    file = cli.file(flow({"id": "tuned", "optimize": loop | search}, batch([1, 2], {"set": "item"})))
    run = cli.json("run", file, status=3)
    assert run["stop_reason"] == reason
    assert run["explanation"].startswith("`tuned`")
    assert (run["verdict"], run["fell_short"]) == ("not_passed", "tuned")


@pytest.mark.long
def test_items_with_no_check_are_done_and_have_a_mean_score(cli):
    file = cli.file(flow(batch([1, 1, 0, 1], {"set": "item"}, score="item")))
    said = cli("run", file, "--id", "r").stderr + cli("status", "r").stdout
    assert "passed" not in said
    assert "4 done, with a mean score of 0.75" in said
    run = cli.json("status", "r")
    assert (run["verdict"], run["items"]["checked"], run["items"]["mean_score"]) == ("done", 0, 0.75)


MENDING = {
    "an unrelated loop": ([checked("second", True)], "max_iterations"),
    "mends": ([checked("second", True, loop={"mends": "first"})], "passed"),
    "mends, beside the loop's key": ([checked("second", True, mends="first")], "passed"),
    "a mender that misses too": (
        [checked("second", False, mends="first"), checked("third", True)],
        "max_iterations",
    ),
    "when, of its stop reason": (
        [checked("second", True, when="loops.first.stop_reason != 'passed'")],
        "passed",
    ),
    "if, of its check's variable": ([{"if": "!first_ok", "then": [checked("second", True)]}], "passed"),
    "when, of its count": ([checked("second", True, when="loops.first.iterations > 0")], "max_iterations"),
    "a batch that passes": ([batch([1], checked("second", True), mends="first")], "finished"),
}


def test_which_loops_mend_an_earlier_one(rondel_client):
    runs = {
        name: rondel_client.start(flow(checked("first", False), *rest)) for name, (rest, _) in MENDING.items()
    }
    for name, run in runs.items():
        reason, ended = MENDING[name][1], run.result()
        assert ended.stop_reason == reason, name
        assert ended.verdict == ("not_passed" if reason == "max_iterations" else "passed"), name


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ([checked("first", True, mends="second"), checked("second", True)], "no loop `second` ends before"),
        ([checked("first", True), batch([1], checked("second", True, mends="first"))], "in the same item"),
        ([checked("first", True), batch([1], {"set": "1"}, mends="first")], "no check to pass"),
    ],
)
def test_a_mends_that_could_never_take_effect_is_refused(steps, said):
    (error,) = validate(flow(*steps)).errors
    assert said in error.message


def test_only_the_kept_iterations_misses_and_items_count(client):
    def keeping(best):
        body = [batch([1, 2], checked("inner", "n == 2")), {"id": "mark", "set": f"n == {best}"}]
        return flow(
            {
                "repeat": {
                    "times": 2,
                    "score": "mark ? 1 : 0",
                    "steps": [{"id": "n", "set": "iteration"}, *body],
                }
            }
        )

    first, second = client.run(keeping(1)), client.run(keeping(2))
    assert (first.verdict, first.items.failed) == ("not_passed", 2)
    assert (second.verdict, second.items.failed) == ("passed", 0)
    assert len(client.get(first.id).items(failed=True)) == 2


def test_a_failure_that_is_passed_over_leaves_no_check_looking_met(client, model, tmp_path):
    model.script(Reply.error(400, "No."))
    asking = {"steps": [{"id": "fact", "prompt": "True?"}]}
    cut = {"if": "true", "on_error": "continue", "then": [{"repeat": asking | {"until": "fact"}}]}
    assert client.run(flow(cut, checked("polish", True))).verdict == "not_passed"

    all_failed = client.run(flow({"id": "drafts", "on_error": "continue", "repeat": asking | {"times": 2}}))
    assert (all_failed.verdict, all_failed.explanation) == (
        "not_passed",
        "Every iteration of `drafts` failed.",
    )

    (tmp_path / "inner.yaml").write_text(json.dumps(flow({"prompt": "Hi", "on_error": "continue"})))
    assert client.run(flow(batch([1], {"flow": str(tmp_path / "inner.yaml")}))).items.failed == 1


def test_a_step_that_stops_the_run_does_not_undo_a_miss(engine):
    def stop(ctx):
        return StepResult("enough", stop_workflow=True)

    result = AgentFlow([repeat(lambda ctx: "draft", until=lambda ctx: False, max_iterations=1), stop]).start()
    assert (result.stop_reason, result.output) == ("max_iterations", "enough")


def test_a_fork_that_passes_the_missed_check_passes(client, model):
    model.script(echo)
    facts = {
        "max_iterations": 1,
        "until": "fact == '2'",
        "steps": [{"id": "fact", "prompt": "{{ iteration }}"}],
    }
    run = client.run(flow({"id": "facts", "repeat": facts}, checked("polish", True)))
    fork = client.get(run.id).fork(max_iterations=2, loop="facts").result()
    assert (run.stop_reason, fork.stop_reason, fork.fell_short) == ("max_iterations", "passed", None)
    client.get(run.id).delete()
    deleted = client.get(run.id).status()
    assert (deleted.verdict, deleted.fell_short) == ("not_passed", "facts")


def scored(score, fails_from=99):
    step = {"set": "item", "when": f"item < {fails_from} || JSON.parse('broken')"}
    return flow(batch(list(range(12)), step, score=score) | {"on_error": "continue"})


def test_a_run_is_never_better_for_the_items_that_it_lost(client):
    plain = client.run(scored("0.5 + item / 100")).id
    for worse in (scored("0.6 + item / 100", fails_from=7), scored("item < 7 ? 0.6 + item / 100 : null")):
        found = client.compare(plain, other := client.run(worse).id)
        assert (found.verdict, found.wins, found.losses) == ("mixed", 7, 5)
        assert client.compare(other, plain).verdict == "mixed"
    assert client.compare(plain, client.run(scored("0.6 + item / 100")).id).verdict == "better"


def test_a_comparison_names_a_run_that_has_not_ended(rondel_client):
    def waiting_at(item, score):
        return flow(batch(list(range(12)), {"approval": "Go?", "when": f"item == {item}"}, score=score))

    whole = rondel_client.run(waiting_at(99, "0.5")).id
    live = rondel_client.start(waiting_at(10, "0.9"), id="live")
    next(iter(live.follow(types=["approval_requested"])))
    found = rondel_client.compare(whole, "live")
    assert "`live` has not ended, with 2 items left" in found.explanation
    assert found.verdict == "unfinished"
    live.cancel()
    assert "`live` was cut short (cancelled)" in rondel_client.compare(whole, "live").explanation


def test_in_python_a_loop_mends_the_pattern_that_it_names(engine):
    def attempt(passes, **options):
        return repeat(lambda ctx: "draft", until=lambda ctx: passes, max_iterations=1, **options)

    cheap = attempt(False)
    assert AgentFlow([cheap, attempt(True)]).start().stop_reason == "max_iterations"
    assert AgentFlow([cheap, attempt(True, mends=cheap)]).start().verdict == "passed"
    with pytest.raises(InputError, match="comes earlier"):
        AgentFlow([attempt(True, mends=cheap), cheap]).start()


REVIEW = {"id": "review", "prompt": "Any problems?", "json": True, "on_error": "continue"}
STALE = {"id": "tests", "set": "iteration == 1 || JSON.parse('broken')", "on_error": "keep"}
CHECKS = {
    "a failed step": ([REVIEW], "!review.problems", False),
    "one in a branch": ([{"parallel": [REVIEW, {"set": "1"}]}], "!review.problems", False),
    "a count of its findings": (
        [REVIEW, {"id": "n", "set": "toList(review.issues).length"}],
        "n == 0",
        False,
    ),
    "an earlier iteration's result": ([STALE], "tests && iteration == 2", False),
    "null as a number": ([{"id": "loss", "set": "null"}], "loss <= 0.1", False),
    "false as text": ([{"id": "said", "set": "{ok: 'false'}"}], "said.ok", False),
    "another check that holds": ([REVIEW], "!review.problems || iteration == 1", True),
    "a test for the failure": ([REVIEW], "review == null", True),
    "a default for it": ([REVIEW, {"id": "n", "set": "review?.count ?? 0"}], "n == 0", True),
}


def test_no_check_passes_by_a_value_that_is_missing(rondel_client, model):
    model.script(Reply.error(400, "No."))
    for name, (steps, until, passes) in CHECKS.items():
        run = rondel_client.run(flow({"repeat": {"until": until, "max_iterations": 2, "steps": steps}}))
        assert run.verdict == ("passed" if passes else "not_passed"), name
    no_draft = {"until": "true", "max_iterations": 1, "keep": "review", "steps": [REVIEW, {"set": "1"}]}
    assert rondel_client.run(flow({"repeat": no_draft})).verdict == "not_passed"
    search = {"start": "'a'", "propose": [{"set": "'b'"}], "measure": [REVIEW], "max_iterations": 1}
    assert (
        rondel_client.run(flow({"optimize": search | {"require": "!review.problems"}})).verdict
        == "not_passed"
    )


def test_a_test_of_whether_there_is_a_draft_mends_nothing(client):
    first = {"until": "draft == 'good'", "max_iterations": 1, "steps": [{"id": "draft", "set": "'bad'"}]}
    assert (
        client.run(flow({"repeat": first}, checked("translated", True, when="draft"))).verdict == "not_passed"
    )


def test_on_error_passes_over_no_required_approval(client):
    gate = {"id": "ok", "approval": "Go?", "required": True}
    broken = {"set": "JSON.parse('broken')"}
    for steps, more in (([gate], {"timeout": 0.5}), ([broken, gate], {})):
        run = client.run(
            flow({"if": "true", "then": steps, "on_error": "continue", **more}, {"id": "sent", "set": "1"})
        )
        assert run.status == "failed" and "sent" not in run.variables


@rondel.function
def says_no(how: str):
    return {"list": [False, "Too long."], "mapping": {"ok": False}, "text": "no: too long"}[how]


def test_a_function_that_says_no_in_another_form_never_passes(client):
    def verdict(how):
        loop = {
            "until": {"call": "says_no", "with": {"how": how}},
            "max_iterations": 1,
            "steps": [{"set": "1"}],
        }
        return client.run(flow({"repeat": loop})).verdict

    assert [verdict(how) for how in ("list", "mapping", "text")] == ["not_passed", "failed", "failed"]


def test_a_parent_is_told_of_a_child_that_did_not_pass(engine):
    def start_child(ctx):
        return (
            AgentFlow([repeat(lambda ctx: "draft", until=lambda ctx: False, max_iterations=1)]).start().output
        )

    assert "1 run that did not pass" in AgentFlow([start_child]).start().warnings[0]
