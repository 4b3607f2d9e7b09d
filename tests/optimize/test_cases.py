"""`optimize` on labelled cases, with some held out."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

import rondel
from benchmarks.noise import START, Labelled, keep_if_better, optimize_cases
from git_repositories import FILES, git, make_repository, optimizing
from rondel import Agent, AgentFlow, InvalidFlowError, Task, optimize
from rondel.testing import Reply
from rondel_core.optimizing.cases import split_cases
from support import flow

ROWS = [{"message": f"ticket {number}.", "team": "abcd"[number % 4]} for number in range(40)]
SPLIT = split_cases(ROWS, 0.3)


def tuning(**options):
    Path("tickets.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    loop = {
        "start": "'knows a'",
        "cases": "tickets.jsonl",
        "propose": [
            {"prompt": "Improve #{{ iteration }}: {{ best }} Wrong: {{ failures }} Tried: {{ tries }}"}
        ],
        "measure": [
            {"id": "reply", "system": "{{ draft }}", "prompt": "{{ case.message }}", "max_tokens": 5}
        ],
        "maximize": "reply == case.team",
        "max_iterations": 2,
        "concurrency": 4,
    }
    return flow(
        {
            "id": "tuned",
            "optimize": {key: value for key, value in (loop | options).items() if value is not None},
        }
    )


def routing(*drafts):
    """A model that proposes these drafts, and routes right just the teams that its draft knows."""

    def answer(request):
        if not request.system:
            return drafts[int(re.search(r"#(\d+)", request.prompt)[1]) - 1]
        team = "abcd"[int(request.prompt[7:-1]) % 4]
        return team if team in request.system[6:] else "other"

    return answer


def measured(model):
    return Counter((request.system, request.prompt) for request in model.requests if request.system)


def test_a_gain_is_claimed_on_cases_that_the_proposer_never_saw(cli, model):
    confirm = [{"shell": "echo the secret of confirm; test -e second || ! touch second"}]
    model.script(routing("knows", "knows abc", "knows abcd"))
    done = cli("run", cli.file(tuning(confirm=confirm, max_iterations=3)), "--id", "job")

    status, tries = cli.json("status", "job"), cli.json("tries", "job")
    assert (status["output"]["value"], status["output"]["improved"]) == ("knows abcd", True)
    held_out = status["output"]["held_out"]
    assert held_out == status["gains"][0]["held_out"]
    assert (held_out["cases"], held_out["score"], held_out["low"] > 0) == (len(SPLIT.held_out), 1, True)
    assert held_out["start_score"] == pytest.approx(
        sum(row["team"] == "a" for row in SPLIT.held_out) / len(SPLIT.held_out)
    )
    assert (tries[0]["cases"] < len(SPLIT.tuning), tries[2]["cases"]) == (True, len(SPLIT.tuning))
    assert all(
        words in done.stderr for words in ("on the held-out cases", "95% interval", "only a large gain")
    )

    proposers = "".join(request.prompt for request in model.requests if not request.system)
    assert any(row["message"] in proposers for row in SPLIT.tuning)
    assert not any(row["message"] in proposers for row in SPLIT.held_out)
    assert ("did not pass `confirm`" in proposers, "secret" in proposers, "secret" in tries[1]["reason"]) == (
        True,
        False,
        True,
    )


@pytest.mark.long
def test_a_try_that_only_learns_its_cases_by_heart_is_no_gain(client, model):
    teams = {row["message"]: row["team"] for row in SPLIT.tuning}
    model.script(lambda request: teams.get(request.prompt, "a") if request.system == "by heart" else "a")
    model.when("Improve", "by heart")
    run = client.run(tuning(max_iterations=1))
    assert (run.output["score"], run.output["improved"], run.output["held_out"]["low"] < 0) == (
        1,
        False,
        True,
    )
    unguarded = client.run(tuning(max_iterations=1, held_out=0, cases=SPLIT.tuning))
    assert (unguarded.output["held_out"], "very cases" in unguarded.output["suspect"]) == (None, True)


@pytest.mark.parametrize("budget", [{"calls": 120}, {"usd": 0.006}, {"tokens": 3500}])
@pytest.mark.parametrize("whose", ["run", pytest.param("loop", marks=pytest.mark.long)])
@pytest.mark.long
def test_a_budget_leaves_enough_for_the_held_out_cases(budget, whose, client, model):
    model.script(routing("knows abc", *(f"knows abc {number}" for number in range(99))))
    source = tuning(
        max_iterations=99,
        budget=budget if whose == "loop" else None,
        propose=[{"prompt": "#{{ iteration }}", "max_tokens": 9}],
    )
    run = client.run(source | ({"budget": budget} if whose == "run" else {}), model="gpt-4o")
    assert (run.stop_reason, run.output["held_out"]["cases"]) == ("budget", len(SPLIT.held_out))
    assert run.cost.calls <= budget.get("calls", 999)
    assert run.cost.usd <= budget.get("usd", 1)


@pytest.mark.long
def test_a_time_budget_leaves_enough_for_the_held_out_cases(client, model):
    model.script(routing("knows abc", *(f"knows abc {number}" for number in range(999))))
    run = client.run(tuning(max_iterations=999, budget={"time": 20}))
    assert (run.stop_reason, run.output["held_out"]["cases"]) == ("budget", len(SPLIT.held_out))


@pytest.mark.long
def test_a_fork_pays_for_no_measured_case_again_and_decides_as_a_clean_run(client, model):
    model.script(routing("knows ab", "knows", "knows abcd"))
    source = tuning(max_iterations=3)
    clean = client.run(source)
    once = measured(model)
    model.requests.clear()

    cut = client.run(source, max_calls=115)
    assert (cut.stop_reason, cut.output["value"]) == ("budget", "knows ab")
    fork = client.get(cut.id).fork(max_calls=999)
    assert fork.result().output == clean.output
    assert [(made.score, made.reason) for made in fork.tries()] == [
        (made.score, made.reason) for made in client.get(clean.id).tries()
    ]
    assert measured(model) - once == Counter(("knows ab", row["message"]) for row in SPLIT.held_out)

    preview = fork.fork(dry_run=True)
    assert (preview.paid_from, preview.reused_turns) == ([], clean.cost.calls)
    assert fork.fork().result().cost.calls == 0
    assert fork.fork(model="gpt-4o").result().cost.calls == 2 * len(SPLIT.held_out)


@pytest.mark.long
def test_a_case_that_fails_counts_as_wrong_and_never_drops_out(client, model):
    hard = {SPLIT.tuning[0]["message"], SPLIT.held_out[0]["message"]}
    answer = routing("knows abcd")
    model.script(
        lambda request: (
            Reply.error(400) if request.prompt in hard and "abcd" in request.system else answer(request)
        )
    )
    run = client.run(tuning(max_iterations=1))
    assert run.output["held_out"]["score"] == pytest.approx(1 - 1 / len(SPLIT.held_out))
    assert "no score on 1 case" in run.gains[0].evidence

    numeric = client.run(tuning(max_iterations=1, maximize="reply == case.team ? 5 : 1"))
    assert "On the case" in client.get(numeric.id).tries()[0].reason
    assert client.run(tuning(maximize="reply")).error.code == "START_NOT_MEASURED"


@pytest.mark.long
def test_cases_of_a_repository_each_get_a_clean_copy(client):
    project = make_repository(files=FILES | {"src/limit": "5\n"})
    command = (
        'test ! -e mine && echo "$N" > mine && test "$(cat mine)" = "$N" && test "$N" -le "$(cat src/limit)"'
    )
    measure = [{"id": "check", "shell": command, "env": {"N": "{{ case }}"}}]
    options = {"cases": list(range(10)), "held_out": list(range(10, 17)), "concurrency": 2}
    source = optimizing(
        "echo 99 > src/limit", measure=measure, require=None, minimize=None, maximize="check.ok", **options
    )
    run = client.run(source)
    assert (run.output["start_score"], run.output["held_out"]["score"], run.output["improved"]) == (
        0.6,
        1,
        True,
    )
    assert git(project, "show", f"{run.output['branch']}:src/limit") == "99"


@pytest.mark.long
def test_in_python_cases_are_a_list_and_confirm_a_function(engine, model):
    model.script("12", "20")
    loop = optimize(
        Task(agent=Agent(), action="Raise {{best.value}}: {{failures}}"),
        start="3",
        cases=range(10),
        held_out=list(range(10, 18)),
        maximize=lambda context: context.variables["case"] < int(context.variables["draft"]),
        confirm=lambda context: context.variables["draft"] != "12",
        max_iterations=2,
    )
    output = AgentFlow([loop]).start().output
    assert (output["value"], output["improved"], output["held_out"]["start_score"]) == ("20", True, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cases": ROWS[:9]}, "at least 6"),
        (
            {"maximize": "reply == case.taem"},
            "`case.taem`, but tickets.jsonl has no such field. Did you mean `team`?",
        ),
        ({"cases": "lost.csv"}, "lost.csv"),
        ({"cases": {"file": "tickets.jsonl", "encodin": "utf-8"}}, "Did you mean `encoding`?"),
        ({"held_out": 30}, "a share from 0 to 0.9"),
        ({"samples": 3}, "Remove `samples`"),
        ({"maximize": None, "require": "true"}, "give each case a score"),
        (
            {"cases": None, "maximize": "1", "measure": [{"set": "1"}], "propose": [{"set": "1"}]},
            "`concurrency` is for `cases`",
        ),
        ({"propose": [{"prompt": "{{ best.reply }}"}]}, "`best` has no `reply`"),
        ({"propose": [{"id": "failures", "set": "1"}]}, "its own `failures`"),
        ({"cases": "rows.slice(1)", "propose": [{"prompt": "{{ rows }}"}]}, "has the held-out cases in it"),
        ({"propose": [{"prompt": "Look", "tools": ["read_file"]}]}, "the folder that `propose` can read"),
        ({"confirm": [{"prompt": "Is it good?"}]}, "neither true nor false"),
    ],
)
def test_what_would_go_wrong_is_refused_before_any_call(options, words, client, model):
    with pytest.raises(InvalidFlowError, match=re.escape(words)):
        client.run(tuning(**options) | {"inputs": {"rows": ROWS}})
    assert model.requests == []


def test_cases_that_a_step_makes_are_counted_before_the_loop_pays(client, model):
    source = tuning(cases="few")
    source["steps"].insert(0, {"id": "few", "set": ROWS[:7]})
    assert (client.run(source).error.code, model.requests) == ("TOO_FEW_CASES", [])


def test_a_proposer_in_a_repository_cannot_read_the_held_out_cases(client):
    make_repository(files=FILES | {"cases.txt": "".join(f"{number}\n" for number in range(60))})
    options = {"measure": [{"set": "1"}], "require": None, "minimize": "1"}
    with pytest.raises(InvalidFlowError, match="Move it out of the repository"):
        client.run(optimizing("true", cases="project/cases.txt", **options))
    outside = Path("outside.txt").absolute()
    outside.write_text("".join(f"{number}\n" for number in range(20)))
    run = client.run(optimizing(f"cat {outside}", cases=str(outside), held_out="50%", **options))
    assert "Permission denied" in client.get(run.id).tries()[0].reason


@pytest.mark.long
def test_in_simulation_a_race_buys_more_true_gain_and_claims_only_that():
    raced, plain = (
        [(world, rule(world)) for world in map(Labelled, range(30))]
        for rule in (optimize_cases, keep_if_better)
    )
    gains = [sum(world.true_gain(outcome.best) for world, outcome in some) for some in (raced, plain)]
    assert gains[0] > 1.15 * gains[1]
    assert sum(optimize_cases(Labelled(seed, edits_matter=False)).claims for seed in range(30)) <= 2


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_engine_decides_as_the_simulation_does(seed, client, model):
    expected, world = optimize_cases(simulated := Labelled(seed), calls=900), Labelled(seed)
    model.script(
        lambda request: (
            str(world.is_right(request.system, request.prompt)) if request.system else request.prompt
        )
    )
    source = tuning(
        start=f"'{START}'",
        cases=world.cases,
        propose=[{"prompt": "{{ best.value }}.{{ iteration }}"}],
        measure=[{"id": "reply", "system": "{{ draft }}", "prompt": "{{ case }}"}],
        maximize="reply == 'True'",
        max_iterations=900,
    )
    run = client.run(source, max_calls=900)
    assert expected.kept
    assert (run.output["value"], run.output["improved"]) == (expected.best, expected.claims)
    assert (run.output["held_out"], run.cost.calls) == (
        {"cases": run.output["held_out"]["cases"], **vars(expected.claim)},
        simulated.calls,
    )


@pytest.mark.long
def test_rows_that_differ_only_in_what_is_not_measured_are_on_one_side(client):
    rows = [{"id": number, **ROWS[number % 40]} for number in range(160)]
    memorise = {"set": "best.value + failures.map(f => f.case.message).join('')"}
    source = tuning(
        propose=[memorise], measure=[{"id": "hit", "set": "draft.includes(case.message)"}], maximize="hit"
    )
    Path("tickets.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    output = client.run(source).output
    assert (output["score"] > 0, output["held_out"]["score"], output["improved"]) == (True, 0, False)


@pytest.mark.parametrize(("cases", "read"), [("rows", "some"), ("some", "rows")])
def test_propose_cannot_read_a_copy_of_the_cases(cases, read, client):
    loop = tuning(cases=cases, propose=[{"set": f"{read}.join('')"}])["steps"][0]
    source = flow({"id": "rows", "set": "[1, 2]"}, {"id": "some", "set": "rows.filter(n => n > 0)"}, loop)
    with pytest.raises(rondel.RondelError, match="has the held-out cases in it"):
        client.run(source)
