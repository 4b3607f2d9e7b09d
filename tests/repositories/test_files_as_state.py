"""`repo` on any kind of flow: which files each kind of step leaves, and what a copy holds."""

import shutil
import sys
from pathlib import Path

import pytest

import rondel
from git_repositories import FILES, bytes_of, git, make_repository, optimizing, shell
from rondel import AgentFlow
from rondel.testing import Reply, crash_at
from support import eventually, flow, in_bash


def on_branch(run, path):
    return git(run.repository.repo, "show", f"{run.repository.branch}:{path}")


def test_a_repeat_keeps_its_best_files_and_what_failed_or_only_checked_leaves_none(client):
    project = make_repository()
    edit = shell("echo $N > src/cost", env={"N": "{{ [5, 9, 7][iteration - 1] }}"})
    score = {"id": "score", "shell": "touch report; cat src/cost", "json": True}
    broken = {"id": "broken", "on_error": "continue", "flow": flow(shell("touch half"), shell("false"))}
    each = {"over": ["a", "b"], "steps": [shell('touch "$I"', env={"I": "{{ item }}"}), shell("test ! -e b")]}
    steps = [{"repeat": {"max_iterations": 3, "score": "score", "steps": [edit, score]}}, broken]
    run = client.run(flow(*steps, {"on_error": "continue", "for_each": each}), repo=project)
    assert (on_branch(run, "src/cost"), run.repository.files, run.repository.commits) == (
        "9",
        ["a", "src/cost"],
        2,
    )
    assert [file.path for file in client.get(run.id).diff(item=2).files] == ["b"]

    fork = client.get(run.id).fork(flow=flow(shell("touch edited"))).result()
    assert (fork.repository.files, Path("edited").exists()) == (["edited"], False)


@pytest.mark.long
def test_an_optimize_moves_the_flows_files_on_and_one_of_a_text_sees_them(client):
    project = make_repository()
    lower = optimizing("echo 40 > src/cost", "echo 60 > src/cost", repo=None)["steps"][0]
    words = {
        "start": "'a'",
        "propose": [shell("touch stray; cat src/cost")],
        "measure": [{"id": "n", "set": "draft.length"}],
    }
    text = {"id": "text", "optimize": words | {"maximize": "n", "max_iterations": 1}}
    run = client.run(
        flow(shell("echo 50 > src/cost"), lower, text, shell("cp src/cost copy"), repo="project")
    )
    assert (on_branch(run, "copy"), run.variables["text"]["value"], run.repository.files) == (
        "40",
        "40",
        ["copy", "src/cost"],
    )
    assert git(project, "log", "--format=%s", "-2", run.repository.branch).splitlines()[1] == "Change 1"
    assert (run.repository.commits, run.gains[0].start_score) == (3, 50)


@rondel.function
def append(line):
    with (rondel.workspace() / "src/cost").open("a") as file:
        file.write(f"{line}\n")


@pytest.mark.usefixtures("engine")
def test_python_code_makes_each_edit_once_through_a_crash():
    project = make_repository()

    @rondel.durable(repo=project)
    def job():
        append("marked")
        with (rondel.workspace() / "src/cost").open("a") as file:
            file.write("plain\n")
        append("again")

    with crash_at(2):
        assert on_branch(job.start(), "src/cost").split() == ["100", "marked", "plain", "again"]
    assert on_branch(AgentFlow([lambda _: append("step")], repo=project).start(), "src/cost").split() == [
        "100",
        "step",
    ]


@pytest.mark.usefixtures("engine")
def test_python_code_that_writes_in_the_checkout_by_mistake_is_stopped():
    before = bytes_of(project := make_repository())
    run = AgentFlow([lambda _: (project / "src/cost").write_text("lost")], repo=project).start()
    assert ("rondel.workspace()" in run.error.message, bytes_of(project)) == (True, before)


@pytest.mark.long
def test_a_program_edits_a_copy_and_is_told_of_what_git_ignores(cli, model):
    project = make_repository(files=FILES | {".gitignore": "out\n"})
    (project / "agent.py").write_text("open('src/cost', 'a').write('more'); open('out', 'w').write('x')")
    before = bytes_of(project)
    said = cli("exec", "--id", "job", "--repo", project, "--", sys.executable, "agent.py").stderr
    assert (git(project, "diff", "--name-only", "main", "rondel/job"), bytes_of(project)) == (
        "src/cost",
        before,
    )
    assert "Git ignores out" in said


def test_setup_runs_again_only_for_a_new_manifest_and_each_check_gets_what_it_left(client, model):
    make_repository(files=FILES | {".gitignore": "deps\n", "package.json": "1"})
    (runs := Path("runs").absolute()).touch()
    commands = ["echo spoilt > deps/version", "echo 2 > package.json"]
    model.script(
        *(
            each
            for command in commands
            for each in (Reply(tool_calls=[("run_command", {"command": command})]), "Done.")
        )
    )
    steps = [
        each
        for name in "ab"
        for each in ({"prompt": "Go", "tools": ["run_command"]}, shell("cat deps/version", id=name))
    ]
    setup = f"mkdir deps && cp package.json deps/version && echo ran >> {runs}"
    run = client.run(flow(*steps, repo={"path": "project", "setup": setup, "writable": [str(runs)]}))
    assert (run.variables["a"], run.variables["b"], runs.read_text().split()) == ("1", "2", ["ran"] * 2)


def test_a_models_command_is_bounded_and_a_file_keeps_its_encoding(client, model):
    project = make_repository(files=FILES | {"old.txt": ""})
    (project / "old.txt").write_bytes("Le café coûte très cher à Noël, déjà l'été\n".encode("cp1252"))
    calls = [
        ("run_command", {"command": "seq 100000; sleep 60", "timeout": 1}),
        ("edit_file", {"path": "old.txt", "old": "café", "new": "thé"}),
        ("write_file", {"path": "tests/run.sh", "content": "true"}),
    ]
    model.script(Reply(tool_calls=calls), "Done.")
    step = {"prompt": "Go", "tools": ["run_command", "edit_file", "write_file"]}
    run = client.run(flow(step, repo={"path": "project", "protect": "/tests"}))
    command, _, protected = (each["content"] for each in model.requests[1].messages[-3:])
    assert (command[:25], command[-6:], len(command) < 17_000) == (
        "It was stopped after 1 s.",
        "100000",
        True,
    )
    assert ("was undone" in protected, run.repository.files) == (True, ["old.txt"])
    git(project, "checkout", "-qf", run.repository.branch)
    assert (project / "old.txt").read_text("cp1252").startswith("Le thé coûte")


def test_a_copy_holds_what_git_means(client):
    project, library = make_repository(), make_repository("library", {"lib.txt": "shared"})
    git(project, "-c", "protocol.file.allow=always", "submodule", "add", str(library), "vendor")
    git(project, "commit", "-m", "Second")
    git(project, "update-index", "--assume-unchanged", "src/cost")
    (project / "src/cost").write_text("7\n")
    (project / ".git/info/exclude").write_text("*.tmp\n")
    run = client.run(
        flow(
            shell("touch a.tmp; echo x > vendor/lib.txt; cat vendor/lib.txt src/cost > seen; git status -s"),
            repo="project",
        )
    )
    assert (on_branch(run, "seen"), run.repository.files) == ("shared7", ["seen"])
    assert (project / "vendor/lib.txt").read_text() == "shared"


def test_a_file_in_git_lfs_is_there_and_stays_a_pointer(client):
    if not shutil.which("git-lfs"):
        pytest.skip("Git LFS is not installed.")
    project = make_repository()
    in_bash(
        f"cd {project}; git lfs install --local; git lfs track '*.bin'; echo weights > model.bin; git add ."
    )
    git(project, "commit", "-m", "Second")
    run = client.run(flow(shell("cat model.bin > seen"), repo="project"))
    assert (on_branch(run, "seen"), run.repository.files) == ("weights", ["seen"])
    assert on_branch(run, "model.bin").startswith("version ")


@rondel.function
def write_late():
    folder = rondel.workspace()
    eventually(Path("next step began").exists)
    try:
        (folder / "late").write_text("stray")
    finally:
        Path("tried").touch()


def test_a_function_that_ran_out_of_time_cannot_write_into_a_later_step(client):
    make_repository()
    late = {"call": "write_late", "timeout": 1, "on_error": "continue"}
    waits = shell(
        f"touch own '{Path.cwd()}/next step began'; until test -e '{Path.cwd()}/tried'; do sleep 0.05; done"
    )
    run = client.run(flow(late, waits, repo={"path": "project", "sandbox": False}))
    assert run.repository.files == ["own"]
