"""`optimize` on a text, from Python, and what `validate` says of it."""

from pathlib import Path

import pytest

import rondel
from git_repositories import git, make_repository, optimizing
from rondel import Agent, AgentFlow, Task, optimize, repeat
from rondel.testing import Reply
from support import flow


def shortening(**options):
    propose = [
        {"id": "rewrite", "prompt": "{{ iteration }}.{{ candidate }} idle {{ idle }}: {{ best.value }}"}
    ]
    loop = {
        "start": "input",
        "propose": propose,
        "measure": [{"id": "size", "set": "draft.length"}],
        "minimize": "size",
    }
    return flow({"id": "short", "optimize": loop | options})


def test_the_best_of_several_candidates_is_kept_until_patience_runs_out(client, model):
    drafts = {"1.1": "abcd", "1.2": "abc", "1.3": " abcd ", "2.1": "abc", "2.2": " ", "2.3": "abcde"}
    model.script(lambda request: drafts.get(request.prompt[:3], "xyz"))
    run = client.run(shortening(candidates=3, patience=2), "abcdef")
    assert run.stop_reason == "stalled"
    assert run.output == {"value": "abc", "score": 3, "start_score": 6, "improved": True, "branch": None}
    tries = client.get(run.id).tries()
    expected = ["Try 1.2 did", None, "repeats try 1.1", "changed nothing", "", "worse", "no better"]
    assert all(
        made.kept if words is None else words in made.reason
        for words, made in zip(expected, tries, strict=False)
    ), tries
    assert "3.1 idle 1: abc" in [request.prompt for request in model.requests]
    assert client.get(run.id).diff(0, 1).texts == ["abcdef", "abc"]


def test_until_ends_the_loop_and_a_start_that_meets_it_costs_nothing(client, model):
    model.script("abcde", "a")
    run = client.run(shortening(until="best.score <= 2", min_gain="20%"), "abcdef")
    assert (run.stop_reason, run.output["value"], run.loops[0].scores) == ("passed", "a", [6, 1])
    assert client.run(shortening(until="size <= 2"), "ab").cost.calls == 0


@pytest.mark.long
def test_a_providers_fault_fails_the_run_and_is_no_tries(client, model, cli):
    model.script(Reply.error(401), "a")
    assert client.run(shortening(max_iterations=1), "abc", id="job").error.code == "AUTHENTICATION_FAILED"
    assert cli.json("resume", "job")["output"]["value"] == "a"


def test_python_functions_and_agents_are_steps(engine, model):
    model.script("abc", "abcd")
    writer = Task(agent=Agent(llm="gpt-4o-mini"), action="Shorten {{best.value}}. Tried: {{tries}}")
    steps = [optimize(writer, minimize=lambda context: len(context.variables["draft"]), max_iterations=2)]
    assert AgentFlow(steps).start("abcdef").output["value"] == "abc"
    assert model.requests[1].prompt.startswith("Shorten abc. Tried: [")

    def lower(context):
        (rondel.workspace() / "src/cost").write_text(str(context.variables["best"]["score"] - 1))

    project, bench = make_repository(), {"id": "bench", "shell": "cat src/cost", "json": True}
    run = AgentFlow([optimize(lower, bench, repo=project, minimize="bench", max_iterations=2)]).start()
    assert float(git(project, "show", f"{run.output['branch']}:src/cost")) == 98


def test_repeat_keeps_the_lowest_with_minimize(engine, client):
    sizes = iter(["abc", "a", "ab"])
    steps = [
        repeat(lambda _: next(sizes), max_iterations=3, minimize=lambda context: len(context.previous_result))
    ]
    run = AgentFlow(steps).start()
    assert (run.output, run.loops[0].scores) == ("a", [3, 1, 2])
    assert [row.mean_gain for row in client.stats()[0].iterations] == [None, 2, 0]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (shortening(repo="."), "exactly one of `repo`"),
        (shortening(maximize="size"), "one of `minimize` and `maximize`"),
        (shortening(minimize=None), "Say what is better"),
        (shortening(only="src"), "`only` is for a `repo`"),
        (shortening(min_gain="3 percent"), "such as 3%"),
        (shortening(minimize="rewrite.length"), "`rewrite` has no value here"),
        (shortening(propose=[{"prompt": "{{ best.sise }}"}]), "`size`"),
        (shortening(propose=[{"id": "draft", "prompt": "Go"}]), "its own `draft`"),
        (shortening(measure=[{"id": "score", "set": "1"}], minimize="score"), "its own `score`"),
        (shortening() | {"inputs": {"tries": 3}}, "its own `tries`"),
        (optimizing("", require="tests"), "Write `tests.ok`"),
        (shortening(propose=shortening()["steps"]), "inside another"),
        (optimizing("", link="../data"), "inside the repository"),
        (
            optimizing("", propose=[{"parallel": [{"shell": "true"}, {"shell": "true"}]}]),
            "several steps at once",
        ),
    ],
)
def test_validate_names_the_fault(source, words, client):
    assert words in " ".join(error.message for error in client.validate(source).errors)


def test_validate_points_a_scored_repeat_that_changes_files_to_optimize(client):
    def codes(command):
        steps = [{"id": "edit", "shell": command}, {"id": "bench", "shell": "bench", "json": True}]
        found = client.validate(flow({"repeat": {"steps": steps[command is None :], "score": "bench"}}))
        return [warning.code for warning in found.warnings]

    assert (codes("python edit.py"), codes(None)) == (["BEST_IS_NOT_THE_FILES"], [])


def test_file_tools_search_read_ranges_and_say_why_an_edit_failed(client, model):
    Path("work").mkdir()
    Path("work/a.py").write_text("def f():\n    return 1\n\ndef g():\n    return 1\n")
    Path("work/.env").write_text("return 1\n")
    asked = [
        ("search_files", {"text": "return 1"}),
        ("read_file", {"path": "a.py", "first_line": 4, "last_line": 4}),
        ("read_file", {"path": "a.py", "first_line": 9}),
        ("edit_file", {"path": "a.py", "old": "return 1", "new": ""}),
        ("edit_file", {"path": "a.py", "old": "def g():\n  return 1", "new": ""}),
    ]
    model.script(Reply(tool_calls=asked), "Done.")
    client.run(
        flow({"prompt": "Look", "tools": ["search_files", "read_file", "edit_file"], "workspace": "work"})
    )
    found, line, past, twice, spaced = (message["content"] for message in model.requests[1].messages[-5:])
    assert (found, line) == ("a.py:2: return 1\na.py:5: return 1", "def g():\n")
    assert "has 5 lines" in past
    assert "at lines 2, 5" in twice
    assert "white space from this, from line 4" in spaced


def test_a_fork_reuses_the_tries_that_a_budget_let_finish_with_their_measures(client, model):
    model.script(lambda request: "x" * request.number)
    measure = [{"id": "size", "shell": "tee -a measured | wc -c", "stdin": "{{ draft }}", "json": True}]
    run = client.run(
        shortening(measure=measure, candidates=3, max_iterations=1, samples=1), "start", max_calls=2
    )
    assert (run.stop_reason, run.output["score"]) == ("budget", 1)
    assert client.get(run.id).fork(dry_run=True).reused_turns == 2
    assert client.get(run.id).fork(max_calls=5).result().stop_reason == "finished"
    assert (len(model.requests), Path("measured").read_text().count("x")) == (3, 6)


def test_a_goal_that_is_met_counts_though_another_candidate_ran_out_of_budget(client, model):
    model.script("a")
    run = client.run(shortening(minimize=None, require="size < 2", candidates=2), "abc", max_calls=1)
    assert (run.stop_reason, run.output["value"]) == ("passed", "a")


def test_a_fork_with_another_model_makes_the_failed_tries_again(client, model):
    model.script(Reply.error(400), "a")
    run = client.run(shortening(max_iterations=1), "abc")
    assert not client.get(run.id).fork().result().output["improved"]
    assert client.get(run.id).fork(model="gpt-4o").result().output["improved"]


def test_a_command_proposes_what_it_printed_and_one_that_fails_proposes_nothing(client):
    def run_with(command):
        return client.run(shortening(propose=[{"shell": command}], max_iterations=1), "a long start")

    assert run_with("echo abc").output["value"] == "abc"
    failed = run_with("echo a; no-such-program")
    assert (failed.stop_reason, failed.output["improved"]) == ("stalled", False)
    assert "not found" in client.get(failed.id).tries()[0].reason
