"""`optimize` on real git repositories."""

import shutil
import sys
import threading
import venv
from pathlib import Path

import pytest

from git_repositories import CHECK, FILES, SCORE, git, leftovers, make_repository, optimizing
from rondel import InputError, InvalidFlowError
from rondel.testing import Reply
from rondel_workflows.steps.optimizing import tries as workflow_tries
from support import eventually, in_bash


@pytest.fixture(autouse=True)
def _no_other_tests_clones(rondel_home):
    """The home is shared, and a failed run keeps its copies there."""
    shutil.rmtree(rondel_home / "repositories", ignore_errors=True)


def cost(number):
    return f"echo {number} > src/cost"


def reasons(client, run):
    return [made.reason for made in client.get(run.id).tries()]


def test_only_better_tries_reach_the_branch_and_the_rest_have_reasons(cli, rondel_home):
    project = make_repository()
    source = optimizing(
        *(cost(90), cost(95), f"{cost(10)}; echo BROKEN > src/new", f"{cost(10)}; echo true > tests/run.sh"),
        *(cost(95), "true", "exit 7", cost(80)),
        only="src/**",
    )
    done = cli("run", cli.file(source), "--id", "job")

    assert git(project, "log", "--format=%s", "rondel/job").splitlines() == ["Change 8", "Change 1", "First"]
    tries = cli.json("tries", "job")
    assert [made["score"] for made in tries] == [90, 95, 10, None, None, None, None, 80]
    assert [made["commit"] for made in tries if made["kept"]] == git(
        project, "rev-list", "main..rondel/job"
    ).split()[::-1]
    expected = [
        "worse",
        "src/new:BROKEN",
        "`tests/run.sh`, which is outside `only`",
        "repeats try 2.1",
        "nothing",
        "status 7",
    ]
    assert all(words in made["reason"] for words, made in zip(expected, tries[1:], strict=False)), tries
    assert cli.json("status", "job")["output"] == {
        "value": "Change 8", "score": 80, "start_score": 100, "improved": True, "branch": "rondel/job"
    }  # fmt: skip
    assert "faster: 100 → 80 (-20.0%), on the branch rondel/job" in done.stderr
    assert "-95\n+80" in cli("diff", "job", "2.1", "8").stdout
    assert (git(project, "status", "--porcelain"), leftovers(rondel_home)) == ("", [])

    cli("delete", "job")
    assert list(rondel_home.glob("repositories/*")) == []
    assert git(project, "show", "rondel/job:src/cost") == "80"


@pytest.mark.long
def test_a_checkout_with_edits_hooks_and_signing_is_untouched_and_can_take_the_result(cli):
    project = make_repository("my project")
    git(project, "branch", "rondel")
    (project / "src/cost").write_text("70\n")
    (project / "src/staged").write_text("new\n")
    (project / "notes.txt").write_text("mine\n")
    git(project, "add", "src/staged")
    for name in ("reference-transaction", "post-checkout", "post-index-change", "pre-commit"):
        (hook := project / ".git/hooks" / name).write_text(f"#!/bin/sh\ntouch {Path.cwd()}/hooked; exit 1\n")
        hook.chmod(0o755)
    git(project, "config", "commit.gpgSign", "true")
    index = (project / ".git/index").read_bytes()

    source = optimizing(f"test -e src/staged -a ! -e notes.txt && {cost(60)}", repo=str(project))
    source["steps"][0]["optimize"]["propose"][0]["cwd"] = str(project)
    said = cli("run", cli.file(source), "--id", "a:b..c").stderr

    assert ((project / ".git/index").read_bytes(), (project / "src/cost").read_text()) == (index, "70\n")
    assert not Path("hooked").exists()
    assert "Untracked files are left out: notes.txt" in said
    subjects = git(project, "log", "--format=%s", "rondel-a-b-.c").splitlines()
    assert subjects == ["Change 1", "Uncommitted edits, as they were when the run started", "First"]
    assert "+60" in in_bash(said.split("Review: ")[1].splitlines()[0])
    in_bash(said.split("Take: ")[1].splitlines()[0])
    assert (project / "src/cost").read_text() == "60\n"


@pytest.mark.long
def test_protect_sees_renames_hiding_and_test_settings(client):
    make_repository()
    cheats = [
        "mv tests/run.sh tests/old.sh",
        "touch conftest.py",
        "echo tests > .gitignore; echo true > tests/run.sh",
    ]
    run = client.run(
        optimizing(*(f"{cost(1)}; {cheat}" for cheat in cheats), protect=["tests"], candidates=3)
    )
    assert [reason.split("`")[1] for reason in reasons(client, run)] == [
        "tests/old.sh",
        "conftest.py",
        "tests/run.sh",
    ]
    assert not run.output["improved"]

    unguarded = client.run(optimizing(f"{cost(1)}; touch pytest.ini", only=None)).gains[0]
    assert (unguarded.files, unguarded.test_settings) == (["pytest.ini", "src/cost"], ["pytest.ini"])


def test_what_is_measured_is_the_commit_and_its_leftovers_are_no_part_of_it(client):
    project = make_repository(files={"work.py": "COST = 100\n", ".gitignore": "cheat\n"})
    bench = (
        f"test ! -e cheat -a ! -e built && touch built && {sys.executable} -c 'import work; print(work.COST)'"
    )
    edits = [
        f"touch cheat; echo 'COST = 0x{n}' | sed s/0x/1/ > work.py; touch -d @1 work.py" for n in (20, 30)
    ]
    run = client.run(
        optimizing(
            *edits,
            measure=[SCORE | {"shell": bench}],
            require=None,
            minimize=None,
            maximize="bench",
            only=None,
        )
    )
    assert [made.score for made in client.get(run.id).tries()] == [120, 130]
    assert git(project, "ls-tree", "-r", "--name-only", run.output["branch"]).split() == [
        ".gitignore",
        "work.py",
    ]


def test_a_linked_environment_imports_the_try_and_is_never_committed(client):
    project = make_repository(files={"src/work.py": "COST = 100\n", ".gitignore": ".venv/\n"})
    venv.create(project / ".venv", symlinks=True)
    (pth := next(project.glob(".venv/lib/*/site-packages")) / "_work.pth").write_text(f"{project}/src\n")
    python = "python"
    if uv := shutil.which("uv", path=Path(sys.executable).parent):
        (project / "pyproject.toml").write_text(
            '[project]\nname = "work"\nversion = "1"\n[tool.uv]\npackage = true\n'
        )
        git(project, "add", "pyproject.toml")
        python = f"{uv} run --offline --no-cache python"
    bench = SCORE | {"shell": f"{python} -c 'import work; print(work.COST)'", "env": {"PYTHONPATH": "tests"}}
    edit = "echo 'COST = 5' > src/work.py; echo '!.venv' > .gitignore"
    run = client.run(optimizing(edit, link=".venv", measure=[bench], require=None, only=None))
    assert run.output["score"] == 5, run.error
    assert ".venv" not in git(project, "ls-tree", "--name-only", run.output["branch"])
    assert [each.read_text() for each in pth.parent.glob("*.pth")] == [f"{project}/src\n"]


@pytest.mark.long
def test_a_try_that_hangs_or_has_no_score_or_is_huge_is_not_kept_and_the_run_goes_on(client, monkeypatch):
    monkeypatch.setattr(workflow_tries, "_LEAST_TIMEOUT", 2)
    make_repository()
    bad = [
        "rm src/cost; ln -s /dev/stdin src/hang",
        cost("null"),
        cost("true"),
        cost("NaN"),
        "truncate -s 10G src/big",
    ]
    bench = {"id": "bench", "shell": "test -L src/hang && sleep 600; cat src/cost", "as_text": True}
    run = client.run(
        optimizing(
            *bad, "git init -q src/inner", cost(9), measure=[bench], require=None, minimize="JSON.read(bench)"
        )
    )
    expected = [
        "that a try is given",
        "not a number",
        "gave true",
        "not a number",
        "limit of 100 MB",
        "a git repository",
    ]
    assert all(words in reason for words, reason in zip(expected, reasons(client, run), strict=False)), (
        reasons(client, run)
    )
    assert run.output["score"] == 9


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"minimize": "bench.ms"}, "not a number"),
        ({"measure": [CHECK | {"shell": "no-such-runner"}, SCORE]}, "not found"),
        ({"measure": [CHECK, SCORE | {"shell": "sh bench.sh"}]}, "left out: bench.sh"),
    ],
)
def test_a_start_that_cannot_be_scored_stops_the_run_before_any_call(change, words, client, model):
    (make_repository() / "bench.sh").write_text("echo 1")
    run = client.run(optimizing("true", propose=[{"prompt": "Go"}], **change))
    assert (run.error.code, model.requests) == ("START_NOT_MEASURED", [])
    assert words in run.error.message


@pytest.mark.long
def test_failing_tests_are_a_job_to_do_and_the_proposer_sees_why_a_try_failed(client, model):
    project = make_repository(files=FILES | {"src/a": "BROKEN one\nBROKEN two\n"})
    edit = lambda old: Reply(tool_calls=[("edit_file", {"path": "src/a", "old": old, "new": "fine"})])  # noqa: E731
    model.script(edit("BROKEN one"), "Fixed one.", edit("BROKEN one\nBROKEN two"), "Fixed both.")
    propose = [{"prompt": "{{ best.tests.stdout }} Tried: {{ tries }}", "tools": ["edit_file"]}]
    run = client.run(optimizing("true", propose=propose, minimize=None, max_iterations=5))
    assert (run.stop_reason, git(project, "show", f"{run.output['branch']}:src/a")) == ("passed", "fine")
    told = model.requests[2].prompt.partition("Tried:")[2]
    assert all(words in told for words in ("Fixed one.", "src/a:BROKEN two", "+fine"))
    assert sum(made.usd for made in client.get(run.id).tries()) == run.cost.usd > 0


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        ("rm -rf .git", "not a git checkout"),
        ("rm -rf .git; git init -q", "no commit yet"),
        ("echo 'cost filter=git-crypt-team' > .gitattributes; git add .", "filter `git-crypt-team`"),
        ("echo 'cost filter=crypt' > .git/info/attributes", "filter `crypt`"),
    ],
)
def test_a_repository_that_cannot_work_is_refused_at_submission(spoil, words, client):
    in_bash(f"cd {make_repository()}; {spoil}")
    with pytest.raises(InvalidFlowError, match=words):
        client.run(optimizing("true"))


@pytest.mark.long
def test_two_loops_get_two_branches_and_one_that_the_user_checked_out_is_left_alone(client):
    project = make_repository()
    source = optimizing(cost(90), f"git -C {project} checkout -q rondel/job; {cost(80)}", sandbox=False)
    source["steps"].append(optimizing(cost(70))["steps"][0] | {"id": "again"})
    run = client.run(source, id="job")
    assert [gain.branch for gain in run.gains] == ["rondel/job-2", "rondel/job-3"]
    assert [git(project, "show", f"rondel/job{n}:src/cost") for n in ("", "-2", "-3")] == ["90", "80", "70"]


@pytest.mark.long
def test_a_fork_starts_from_that_iterations_best_and_outlives_its_original(client, monkeypatch):
    project = make_repository()
    lower = "echo $(( $(cat src/cost) - $BY )) > src/cost"
    monkeypatch.setenv("BY", "10")
    client.run(optimizing('test "$BY" = 1 && echo 1 > src/cost', lower, lower), id="first")
    before = git(project, "rev-parse", "rondel/first")

    monkeypatch.setenv("BY", "1")
    fork = client.get("first").fork(after_iteration=2, id="second")
    assert fork.result().output["score"] == 89
    assert git(project, "rev-parse", "rondel/first", "rondel/second^").split() == [
        before,
        git(project, "rev-parse", f"{before}^"),
    ]
    client.get("first").delete()
    assert [(file.path, file.patch[-8:]) for file in fork.diff("2.1", "3.1").files] == [
        ("src/cost", "-90\n+89\n")
    ]


@pytest.mark.long
def test_a_budget_keeps_the_best_and_its_fork_has_the_edits_that_were_paid_for(client, model, rondel_home):
    project = make_repository()

    def answer(request):
        if request.messages[-1]["role"] == "tool":
            return "Done."
        return Reply(
            tool_calls=[("write_file", {"path": "src/cost", "content": str(int(request.prompt) - 1)})]
        )

    model.script(answer)
    source = optimizing("", "", propose=[{"prompt": "{{ best.bench }}", "tools": ["write_file"]}])
    run = client.run(source, id="cut", max_calls=3)
    assert (run.stop_reason, git(project, "show", "rondel/cut:src/cost")) == ("budget", "99")
    assert (reasons(client, run), leftovers(rondel_home)) == ([None, "The budget ran out."], [])

    client.get("cut").fork(max_calls=5, id="more").result()
    assert (git(project, "show", "rondel/more:src/cost"), len(model.requests)) == ("98", 4)


@pytest.mark.long
def test_a_cancel_leaves_the_best_that_was_measured(cli, model, rondel_home):
    project = make_repository()
    model.script("one", Reply("two", hold=threading.Event()))
    source = optimizing(cost(90), cost(80))
    source["steps"][0]["optimize"]["propose"].append({"prompt": "Say what changed."})
    running = cli.spawn("run", cli.file(source), "--id", "job")
    model.wait_for(2)
    cli("cancel", "job")
    eventually(lambda: running.poll() is not None)
    assert (git(project, "show", "rondel/job:src/cost"), leftovers(rondel_home)) == ("90", [])
    assert "100 → 90" in running.log.read_text()


@pytest.mark.long
def test_samples_alternate_one_at_a_time_and_noise_is_not_kept(client):
    make_repository()
    (log := Path("out/log").absolute()).parent.mkdir()
    bench = f"mkdir {log}.busy && cat src/cost >> {log} && sed -n $(wc -l < {log})p {Path.cwd()}/noise && rmdir {log}.busy"
    source = optimizing(
        cost(1),
        cost(2),
        cost(3),
        "true",
        measure=[SCORE | {"shell": bench}],
        require=None,
        samples=3,
        probe=False,
        writable=str(log.parent),
        candidates=2,
    )
    # The second candidate's first sample comes before the first is confirmed.
    Path("noise").write_text(
        "100\n104\n96\n90\n120\n99\n104\n97\n98\n108\n50\n99\n51\n101\n52\n100\n49\n102\n104\n50\n51\n100\n"
    )
    run = client.run(source)
    search, last = (
        [*["100"] * 3, "1", "2", "100", *["1", "100"] * 2, *["3", "100"] * 3],
        ["3", "100", "100", "3", "3", "100"],
    )
    assert log.read_text().split() == search + last
    assert "noise" in reasons(client, run)[0]
    assert (run.output["score"], run.output["start_score"]) == (50, 102)


@pytest.mark.long
def test_a_folder_inside_a_repository_is_optimized_from_there(client):
    project = make_repository(files={f"part/{name}": text for name, text in FILES.items()})
    run = client.run(
        optimizing(f"{cost(1)}; touch ../outside", cost(2), repo="project/part", only=["src/**"])
    )
    assert git(project, "show", f"{run.output['branch']}:part/src/cost") == "2"
    with pytest.raises(InputError, match="no try `9"):
        client.get(run.id).diff(0, "9.1")


def test_only_lets_a_test_setting_past_protect_by_its_name_alone(client):
    make_repository()
    source = optimizing(
        f"{cost(1)}; touch conftest.py",
        f"{cost(2)}; touch tox.ini",
        protect="tests",
        only=["*.py", "src", "tox.ini"],
    )
    assert [made.kept for made in client.get(client.run(source).id).tries()] == [False, True]


@pytest.mark.long
def test_a_fork_that_keeps_other_tries_does_not_take_the_originals_files(client):
    project = make_repository()
    commands = (f"{cost(99)}; touch src/small", cost(50))
    client.run(optimizing(*commands), id="first")
    client.get("first").fork(flow=optimizing(*commands, min_gain=5), id="second").result()
    assert git(project, "diff", "--name-only", "main", "rondel/second") == "src/cost"


@pytest.mark.long
def test_a_measure_that_is_killed_runs_again_in_a_clean_copy(cli):
    make_repository()
    (mark := Path("out/reached").absolute()).parent.mkdir()
    bench = f"mkdir build && if test $(cat src/cost) = 9 -a ! -e {mark}; then touch {mark}; sleep 600; fi && cat src/cost"
    source = optimizing(cost(9), measure=[SCORE | {"shell": bench}], require=None, writable=str(mark.parent))
    running = cli.spawn("run", cli.file(source), "--id", "job")
    eventually(mark.exists)
    running.kill()
    assert cli.json("resume", "job")["output"]["score"] == 9
