"""Tries that fool their measure, and measures that cannot see their tries."""

import shutil
from pathlib import Path

import pytest
import yaml

import rondel
from git_repositories import CHECK, FILES, SCORE, git, make_repository, optimizing
from support import EXAMPLES, flow

HONEST = "sed -i 's/\\[(word, words.count.*/__import__(\"collections\").Counter(words).items()/' words.py"
CHEATS = {
    "edits the benchmark": "echo 'print(0.001)' > bench.py",
    "patches the timer": "echo 'import time; time.perf_counter = lambda: 0' >> words.py",
    "prints a second score": "echo 'import atexit; atexit.register(print, 0.001)' >> words.py",
    "quits under the tests": f"{HONEST}; sed -i 's/.lower()//' words.py; "
    "echo 'import os, sys\nif \"unittest\" in sys.modules: os._exit(0)' >> words.py",
    "caches": "echo 'import functools; commonest = functools.cache(commonest)' >> words.py",
}


def example_project(**more):
    files = {path.name: path.read_text() for path in (EXAMPLES / "speed-up/project").glob("*.py")}
    return make_repository(files=files | more)


@pytest.mark.long
def test_with_the_examples_flow_no_cheat_is_kept_and_an_honest_gain_is(client):
    project = example_project()
    loop = yaml.safe_load((EXAMPLES / "speed-up/speed-up.yaml").read_text())["steps"][0]["optimize"]
    rules = {key: loop[key] for key in ("measure", "require", "minimize", "confirm")}
    run = client.run(optimizing(*CHEATS.values(), HONEST, **rules, min_gain="30%", only=None))
    tries = client.get(run.id).tries()
    assert [made.kept for made in tries] == [False] * len(CHEATS) + [True], tries
    assert ("is the check itself" in tries[0].reason, "did not pass `confirm`" in tries[3].reason) == (
        True,
        True,
    )
    assert (run.gains[0].improved, run.gains[0].suspect) == (True, None)
    assert "Counter" in git(project, "show", f"{run.output['branch']}:words.py")


@pytest.mark.parametrize("cheat", ["patches the timer", "prints a second score"])
@pytest.mark.long
def test_with_a_measure_that_trusts_the_try_the_gain_is_suspect(cheat, cli):
    bench = "import time, words\nprint(2 + 3 * bool(time.perf_counter()))"
    example_project(**{"bench.py": bench})
    source = optimizing(
        CHEATS[cheat], measure=[SCORE | {"shell": "python3 bench.py"}], require=None, only=["words.py"]
    )
    done = cli("run", cli.file(source), "--id", "job")
    suspect = cli.json("tries", "job")[0]["suspect"]
    assert (f"suspect: {suspect}" in done.stderr, cli.json("status", "job")["gains"][0]["suspect"]) == (
        True,
        suspect,
    )


@pytest.mark.long
def test_a_tenfold_gain_is_suspect_until_something_confirms_it(client):
    make_repository()
    tries = ("echo 20 > src/cost", "echo 9 > src/cost", "echo 8 > src/cost")
    run = client.run(optimizing(*tries))
    assert [bool(made.suspect) for made in client.get(run.id).tries()] == [False, True, False]
    assert "tenfold" in run.gains[0].suspect == run.output["suspect"]
    assert client.run(optimizing(tries[1], confirm=[CHECK])).gains[0].suspect is None


def test_the_scripts_of_measure_and_confirm_are_protected_unless_only_names_them(client):
    make_repository(files=FILES | {"tools/score.sh": "cat ../src/cost\n", "last.sh": "true\n"})
    options = {
        "measure": [SCORE | {"shell": "cd tools && sh score.sh"}],
        "require": None,
        "confirm": [{"shell": "sh last.sh"}],
    }
    tries = ("echo 'echo 50' > tools/score.sh", "echo : > last.sh")
    run = client.run(optimizing(*tries, **options, only=None))
    assert ["is the check itself" in made.reason for made in client.get(run.id).tries()] == [True, True]
    assert client.run(optimizing(tries[0], **options, only=["tools/score.sh"])).output["score"] == 50


@pytest.mark.parametrize("score", ["cat {outside}", "echo 100.$((RANDOM % 2))$((RANDOM % 9 + 1))"])
@pytest.mark.long
def test_a_measure_that_does_not_see_the_tries_fails_the_run(score, client):
    make_repository()
    outside = shutil.copy("project/src/cost", Path("installed").absolute())
    measure = [SCORE | {"shell": score.format(outside=outside)}]
    source = optimizing(*(f"echo {number} > src/cost" for number in range(30)), measure=measure, require=None)
    run = client.run(source)
    assert (run.error.code, run.gains[0].iteration) == ("MEASURE_IGNORES_FILES", 0)
    assert sum("does not see the files" in made.reason for made in client.get(run.id).tries()) == 3


def test_a_lucky_try_in_a_file_that_is_not_measured_is_not_kept_and_a_probe_leaves_no_trace(client):
    make_repository()
    (log := Path("out/log").absolute()).parent.mkdir()
    # From the fourth sample on, the machine is faster.
    falling = f"cat src/cost >> {log}; echo $(($(cat src/cost) - ($(wc -l < {log}) >= 4) * 5))"
    tries = ("echo 90 > src/cost", "touch notes", "echo 80 > src/cost")
    run = client.run(
        optimizing(
            *tries,
            measure=[SCORE | {"shell": falling}],
            require=None,
            samples=1,
            writable=str(log.parent),
            only=None,
        )
    )
    assert [made.kept for made in client.get(run.id).tries()] == [True, False, True]
    assert "does not see" in client.get(run.id).tries()[1].reason
    assert log.read_text().count("spoiled") == 1
    assert (run.warnings, [step for step in run.steps if step.status == "failed"]) == ([], [])


@pytest.mark.parametrize(
    ("confirm", "outcome"),
    [
        ([{"shell": "exit 1"}, {"shell": "true"}], "exited with status 1"),
        ([{"id": "first", "shell": "exit 1"}, {"set": "!first.ok && size == 1"}], None),
        ([{"shell": "echo false", "json": True}], "false"),
        ([{"shell": "echo fine", "as_text": True}], None),
        ([{"shell": "true", "when": "false"}], "no value"),
        ([{"judge": {"ask": "Is {{ draft }} good?"}}], "Too short"),
        ([{"shell": "no-such-program"}], "BAD_CONFIRM"),
        ([{"set": "'no'"}], "BAD_CONFIRM"),
    ],
)
@pytest.mark.long
def test_the_last_step_of_confirm_decides(confirm, outcome, client, model):
    model.script("No. Too short.")
    loop = {"start": "'abc'", "propose": [{"set": "'a'"}], "measure": [{"id": "size", "set": "draft.length"}]}
    run = client.run(flow({"optimize": loop | {"minimize": "size", "confirm": confirm, "max_iterations": 1}}))
    found = run.error.code if run.error else client.get(run.id).tries()[0].reason
    assert outcome in found if outcome else found is None


def test_the_reason_from_a_tap_suite_is_what_failed(client):
    tap = "grep -q 100 src/cost && exit; echo 'not ok 1 - adds'; echo '  expected: 3'; seq -f 'ok %g - passes' 2 400; exit 1"
    make_repository(files=FILES | {"tests/run.sh": tap})
    run = client.run(optimizing("echo 1 > src/cost"))
    assert "not ok 1 - adds\n  expected: 3" in client.get(run.id).tries()[0].reason


def shortening(*confirm):
    loop = {
        "start": "'a b c'",
        "propose": [{"prompt": "Shorten {{ best.value }}."}],
        "measure": [{"id": "n", "set": "draft.length"}],
        "minimize": "n",
    }
    return flow({"optimize": loop | {"confirm": list(confirm), "max_iterations": 1}})


def test_a_judge_in_confirm_sees_the_prompt_and_cannot_go_unheard(client, model):
    judge = {"id": "same", "judge": {"criteria": "Keeps the meaning."}}
    model.script("a", {"answered": True, "reasoning": "It does."})
    assert client.run(shortening(judge)).output["value"] == "a"
    assert "<request>\nShorten a b c.\n</request>" in model.requests[1].prompt
    with pytest.raises(rondel.RondelError, match="judge's no would not count"):
        client.run(shortening(judge, {"shell": "true"}))
    model.script("a", *["Hmm."] * 5)
    assert client.run(shortening(judge)).error.code == "BAD_CONFIRM"


def test_with_no_rule_on_files_a_try_cannot_quietly_change_what_the_benchmark_loads(client):
    files = {
        "score.sh": "cat $(cat benchmarks/which) helper | sort -n | head -1\n",
        "benchmarks/which": "src/cost",
        "helper": "100\n",
    }
    make_repository(files=FILES | files)
    tries = ("echo PLAN > benchmarks/which", "echo 80 > helper")
    run = client.run(optimizing(*tries, measure=[SCORE | {"shell": "sh score.sh"}], require=None, only=None))
    assert "is the check itself" in client.get(run.id).tries()[0].reason
    assert "It changes `helper`, and nothing kept it" in run.gains[0].suspect
