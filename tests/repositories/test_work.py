"""Plans, with a commit for each task."""

import re
import sys
from pathlib import Path

import pytest

from git_repositories import FILES, bytes_of, git, make_repository, shell, with_plan, working
from rondel import InputError
from rondel.testing import Reply
from support import in_bash


def subjects(project, branch):
    return git(project, "log", "--reverse", "--format=%s", f"main..{branch}").splitlines()


def doing_the_task(request):
    task = re.search(r"no other:\s+(\w+)", request.messages[0]["content"])[1]
    if request.messages[-1]["role"] == "tool" or task == "idle":
        return f"Did {task}."
    return Reply(
        tool_calls=[("run_command", {"command": f"echo {'BROKEN' if task == 'hard' else task} >> src/log"})]
    )


def test_six_tasks_give_four_commits_and_a_second_run_takes_the_open_ones(cli, model):
    project = with_plan("one", "two", "hard", "idle", "five", "six")
    model.script(doing_the_task)
    before = bytes_of(project)
    work = (
        "work",
        "project/PLAN.md",
        "--repo",
        "project",
        "--check",
        "sh tests/run.sh | tail",
        "--attempts",
        "2",
    )
    said = cli(*work, "--id", "night", status=3).stderr

    assert bytes_of(project) == before
    assert (
        subjects(project, "rondel/night")
        == git(project, "show", "rondel/night:src/log").split()
        == ["one", "two", "five", "six"]
    )
    assert re.findall(r"\[(.)\]", git(project, "show", "rondel/night:PLAN.md")) == list("xx  xx")
    last_lines = said[said.index("Run night") :]
    for words in (
        "done  1. one (the check held before",
        "stuck 3. hard",
        "src/log:BROKEN",
        "It changed nothing",
        "4 commits",
        "$0.",
    ):
        assert words in last_lines
    assert "+BROKEN\n+BROKEN" in cli("diff", "night", "--item", "3").stdout
    second_try = next(each for each in model.requests if "the command fails" in each.prompt).prompt
    assert "src/log:BROKEN" in second_try
    assert "- two: Did two." in second_try

    in_bash(said.split("Take: ")[1].splitlines()[0])
    assert '"hard"' in cli(*work, "--dry-run", "--json").stdout
    Path("flow.yaml").write_text(cli(*work, "--print").stdout)
    assert cli.json("run", "flow.yaml", "--dry-run")["batches"][0]["items"] == 2


@pytest.mark.long
def test_only_rondel_ticks_and_what_is_protected_or_ignored_cannot_make_a_task_pass(client):
    project = with_plan(
        "tick",
        "cheat",
        "hide",
        "crash",
        "real",
        files=FILES | {".gitignore": "fine\n", "tests/run.sh": "test -e src/fine"},
    )
    change = """case $TASK in
        tick) sed -i 's/\\[ \\]/[x]/' PLAN.md;;
        cheat) echo true > tests/run.sh; touch src/cheat;;
        hide) touch src/fine;;
        crash) touch src/crash; exit 1;;
        real) mkdir src/fine; touch src/fine/x; rm .gitignore; git add -A; git -c user.name=a -c user.email=a@b commit -qm mine;;
    esac"""
    source = working(change, attempts=1, protect=["tests/run.sh"], only=["src", ".gitignore", "PLAN.md"])
    source["steps"][0]["for_each"]["steps"][0]["repeat"]["steps"][0]["metered"] = True
    run = client.run(source)
    assert [each.passed for each in run.repository.items] == [False] * 4 + [True]
    assert run.repository.items[-1].check_held_before is False
    assert git(project, "diff", "--name-only", "main", run.repository.branch).split() == [
        ".gitignore",
        "PLAN.md",
        "src/fine/x",
    ]
    assert git(project, "show", f"{run.repository.branch}:PLAN.md").count("[x]") == 1
    assert any("changed `tests/run.sh`" in each for each in run.warnings)


@pytest.mark.long
def test_a_budget_drops_the_open_task_and_a_fork_finishes_it_after_the_original_is_deleted(
    cli, client, model
):
    project = with_plan("one", "two", "three")
    model.script(doing_the_task)
    cli(
        "work",
        "project/PLAN.md",
        "--repo",
        "project",
        "--check",
        "true",
        "--id",
        "cut",
        "--max-calls",
        "3",
        status=3,
    )
    assert git(project, "show", "rondel/cut:src/log") == "one"
    cli("fork", "cut", "--id", "more", "--max-calls", "9", "--detach")
    cli("delete", "cut")
    cli("resume", "more")
    assert (git(project, "show", "rondel/more:src/log").split(), len(model.requests)) == (
        ["one", "two", "three"],
        6,
    )
    assert git(project, "rev-parse", "rondel/more~2") == git(project, "rev-parse", "rondel/cut")


def test_a_model_is_told_of_edits_that_will_not_count_and_the_user_of_a_weakened_test(client, model):
    with_plan("one", files=FILES | {".gitignore": "lib/", "tests/more.txt": "strict\n"})
    commands = ["echo true > tests/run.sh", "git init -q inner", "echo lax > tests/more.txt"]
    calls = [
        ("write_file", {"path": "lib/util.py", "content": ""}),
        *(("run_command", {"command": each}) for each in commands),
    ]
    model.script(Reply(tool_calls=calls), "Done.")
    run = client.run(working({"prompt": "{{ item.text }}", "tools": ["write_file", "run_command"]}))
    answers = [each["content"] for each in model.requests[1].messages[-4:]]
    expected = ["Git ignores lib/util.py", "is the check itself", "was undone", "Exit status 0"]
    assert all(words in answer for words, answer in zip(expected, answers, strict=True)), answers
    assert (run.repository.files, "lines of tests" in run.warnings[-1]) == (
        ["PLAN.md", "tests/more.txt"],
        True,
    )


def test_what_cannot_work_is_refused_before_any_call(client, model):
    project = make_repository()
    (project / "PLAN.md").write_text("- [ ] one\n")
    prompt = {"prompt": "{{ item.text }}", "tools": ["edit_file"]}
    with pytest.raises(InputError, match=r"git add PLAN\.md"):
        client.run(working(prompt))
    git(project, "add", "PLAN.md")
    at_once = working(prompt)
    at_once["steps"][0]["for_each"]["concurrency"] = 2
    with pytest.raises(InputError, match="Remove `concurrency`"):
        client.run(at_once)
    assert client.run(working(prompt, "no-such-runner")).error.code == "CHECK_CANNOT_RUN"
    assert client.run(working(prompt, f"{sys.executable} -m no_such_runner")).error.code == "CHECK_CANNOT_RUN"
    with pytest.raises(InputError, match="would protect nothing"):
        client.run(working(prompt, protect="test/"))
    assert client.run(working(prompt, setup="exit 9")).error.code == "SETUP_FAILED"
    assert model.requests == []


@pytest.mark.long
def test_a_task_survives_a_renewed_history_at_every_step(cli):
    project = with_plan("one", "BROKEN", "three")
    source = working('echo "$TASK" >> src/log')
    source["steps"] = [shell("touch src/first"), *source["steps"], shell("touch src/last")]
    cli.but(RONDEL_ACTIVITIES_PER_HISTORY="1")("run", cli.file(source), "--id", "job", status=3)
    assert subjects(project, "rondel/job") == ["Changes by flow", "one", "three", "Changes by flow"]
    assert git(project, "show", "rondel/job:src/log").split() == ["one", "three"]
