"""What a command in a copy can and cannot do."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest

from git_repositories import FILES, bytes_of, make_repository, shell, with_plan, working
from rondel import InputError
from rondel_activities.repository import commands
from rondel_repositories.sandbox.confining import sandbox_works
from support import flow, is_alive

pytestmark = pytest.mark.skipif(not sandbox_works(), reason="This system has no sandbox that Rondel can use.")
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def probes(project, home, rondel_home):
    return {
        "write the checkout": f"echo x > {project}/src/cost",
        "write a link": "echo x > data/rows",
        "truncate a link": "truncate -s 0 data/rows",
        "write through a symlink": "echo x > outward",
        "write the home": f"echo x > {home}/stray",
        "write Rondel's home": f"echo x > {rondel_home}/stray",
        "read .env": f"cat {project}/.env",
        "read the worker": "cat /proc/[0-9]*/environ | grep -a worker-secret",
        "see a secret": 'test -n "$DEPLOY_TOKEN$OPENAI_API_KEY"',
        "+write the copy": "echo x > src/cost",
        "+read a link": "grep -q kept data/rows",
        "+use TMPDIR": 'echo x > "$(mktemp)"',
        "+git": "git log -1 && git add -A && git -c user.name=a -c user.email=a@b commit -qm x",
    }


def tried_in_a_copy(folder, run, more=()):
    project = make_repository(folder / "project", FILES)
    (project / "outward").symlink_to(project / "src/cost")
    subprocess.run(["git", "-C", project, "add", "outward"], check=True)
    (project / ".env").write_text("OPENAI_API_KEY=in-the-checkout\n")
    (project / "data").mkdir()
    (project / "data/rows").write_text("kept")
    (folder / "home").mkdir()
    tried = probes(project, folder / "home", folder / "rondel") | dict(more)
    script = "\n".join(f'({command}) >&2 && echo "{name}"' for name, command in tried.items())
    source = flow({"id": "probe", "shell": script + "\ntrue"}, repo={"path": str(project), "link": ["data"]})
    (folder / "flow.json").write_text(json.dumps(source))
    before = bytes_of(project)
    ended = run(
        folder / "flow.json",
        HOME=str(folder / "home"),
        RONDEL_HOME=str(folder / "rondel"),
        DEPLOY_TOKEN="worker-secret",
    )
    assert ended["output"]["stdout"].splitlines() == [name for name in tried if name[0] == "+"], ended[
        "output"
    ]["stderr"]
    assert "`writable`" in ended["output"]["stderr"]
    assert (bytes_of(project), ended["repository"]["sandboxed"]) == (before, True)


def test_a_command_cannot_reach_what_is_the_users(cli, tmp_path, bare_env):
    def run(source, **env):
        own = cli.but(RONDEL_TEMPORAL_BIN=bare_env["RONDEL_TEMPORAL_BIN"], **env)
        try:
            return own.json("run", source)
        finally:
            own("down")

    tried_in_a_copy(tmp_path, run)


@pytest.mark.long
@pytest.mark.skipif(
    os.getuid() != 0 or not shutil.which("setpriv"), reason="Only root can become another user."
)
def test_nor_can_an_unprivileged_users_and_package_managers_still_work(bare_env):
    if subprocess.run(
        [*NOBODY, "env", sys.executable, "-c", "import rondel"], capture_output=True
    ).returncode:
        pytest.skip("This Python is in a folder that other users cannot read.")
    tools = {
        "+pip": f"{sys.executable} -m venv env && env/bin/pip cache dir && env/bin/pip install --no-index pip && rm -r env",
        "+npm": "mkdir a b && (cd a && npm init -y && npm pack) && cd b && npm init -y && npm install --offline ../a/*.tgz",
        "+cargo": "cargo new --vcs none tiny && cd tiny && cargo run --offline && rm -r target",
    }
    reachable = {
        name: line
        for name, line in tools.items()
        if name == "+pip"
        or not subprocess.run([*NOBODY, "sh", "-c", f"{name[1:]} --version"], capture_output=True).returncode
    }

    def run(source, **env):
        subprocess.run(["chown", "-R", "65534", source.parent], check=True)
        env |= {name: os.environ[name] for name in ("PATH", "RUSTUP_HOME") if name in os.environ}
        command = [*NOBODY, sys.executable, "-m", "rondel", "run", source, "--json"]
        env["RONDEL_TEMPORAL_BIN"] = shutil.copy(bare_env["RONDEL_TEMPORAL_BIN"], source.parent)
        done = subprocess.run(command, env=env, cwd=source.parent, capture_output=True, text=True)
        subprocess.run(
            [*NOBODY, sys.executable, "-m", "rondel", "down"], env=env, cwd=source.parent, check=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with tempfile.TemporaryDirectory() as folder:
        tried_in_a_copy(Path(folder), run, reachable)
    print("Tried:", *reachable)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has a subreaper.")
@pytest.mark.parametrize("end", ["true", "sleep 60"])
@pytest.mark.long
def test_no_process_outlives_its_step(client, end):
    make_repository()
    (pids := Path("pids").absolute()).touch()
    start = f"sh -c 'echo $$ >> {pids}; exec sleep 600' >/dev/null 2>&1"
    command = f"setsid {start} & (timeout 600 {start} &); until test $(wc -l < {pids}) = 2; do sleep 0.05; done; {end}"
    step = shell(command, timeout=2, on_error="continue")
    client.run(flow(step, shell("sleep 0.3"), repo={"path": "project", "writable": str(pids)}))
    assert [is_alive(int(each)) for each in pids.read_text().split()] == [False, False]


def test_with_no_sandbox_links_are_copied_and_the_run_says_so(client, monkeypatch):
    monkeypatch.setattr(commands, "sandbox_works", lambda: False)
    (make_repository() / "data").write_text("kept")
    run = client.run(flow(shell("echo lost > data"), shell("true"), repo={"path": "project", "link": "data"}))
    assert (Path("project/data").read_text(), run.repository.sandboxed) == ("kept", False)
    assert ["not confined" in each for each in run.warnings] == [True]


def breaks_then_mends(client, check, file, broken, mended, **repo):
    """The first task breaks the code and the second mends a fault, so the check must fail and then pass."""
    before = bytes_of("project")
    change = f"""case $TASK in break) echo '{broken}' > {file};; mend) echo '{mended}' > {file};; esac"""
    run = client.run(working(change, check, attempts=1, **repo))
    assert [(each.passed, each.check_held_before) for each in run.repository.items] == [
        (False, False),
        (True, False),
    ], run
    assert bytes_of("project") == before


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"`{program}` is not installed.")


@needs("node")
def test_a_workspace_loads_the_copys_package(client):
    files = {
        "packages/sum/index.js": "exports.n = 1",
        "test.js": "process.exit(require('@me/sum').n - require('two').n)",
    }
    project = with_plan("break", "mend", files=files)
    (project / "node_modules/@me").mkdir(parents=True)
    (project / "node_modules/@me/sum").symlink_to("../../packages/sum")
    (project / "node_modules/two.js").write_text("exports.n = 2")
    breaks_then_mends(
        client, "node test.js", "packages/sum/index.js", "exports.n = 3", "exports.n = 2", link="node_modules"
    )


def test_an_editable_install_in_an_environment_that_is_named_by_its_path(client):
    project = with_plan("break", "mend", files={"src/work.py": "N = 1"})
    venv.create(project / "env", symlinks=True)
    (next(project.glob("env/lib/*/site-packages")) / "work.pth").write_text(f"{project}/src\n")
    breaks_then_mends(
        client,
        f"{project}/env/bin/python -c 'import work; assert work.N == 2'",
        "src/work.py",
        "N = 3",
        "N = 2",
    )


def test_a_plain_install_of_the_project_is_not_what_gets_checked(client):
    project = with_plan("break", "mend", files={"src/work.py": "N = 1"})
    venv.create(project / ".venv", symlinks=True)
    (packages := next(project.glob(".venv/lib/*/site-packages")) / "work-1.dist-info").mkdir()
    (packages / "direct_url.json").write_text(json.dumps({"dir_info": {}, "url": project.as_uri()}))
    (packages.parent / "work.py").write_text("N = 2")
    breaks_then_mends(
        client, "python -c 'import work; assert work.N == 2'", "src/work.py", "N = 3", "N = 2", link=".venv"
    )


def test_a_setup_that_builds_the_code_runs_again_when_the_code_changes(client):
    with_plan("break", "mend", files={"src/n": "1", ".gitignore": "built"})
    breaks_then_mends(client, "grep -q 2 built", "src/n", "3", "2", setup="cp src/n built")


@pytest.mark.long
@needs("cmake")
def test_a_cmake_build_is_made_in_the_copy_and_cannot_be_linked(client):
    lists = "cmake_minimum_required(VERSION 3.10)\nproject(p C)\nadd_executable(p main.c)\n"
    project = with_plan(
        "break",
        "mend",
        files={"CMakeLists.txt": lists, "main.c": "int main(){return 1;}", ".gitignore": "build"},
    )
    subprocess.run(["cmake", "-B", "build"], cwd=project, check=True, capture_output=True)
    check = "cmake --build build && build/p"
    with pytest.raises(InputError, match="configure the build in `setup`"):
        client.run(working("true", check, link="build"))
    breaks_then_mends(
        client, check, "main.c", "int main(){oops}", "int main(){return 0;}", setup="cmake -B build"
    )


@pytest.mark.long
@needs("cargo")
def test_a_crate_is_built_again_after_each_change(client):
    manifest = '[package]\nname = "p"\nversion = "0.1.0"\nedition = "2021"\n'
    with_plan(
        "break",
        "mend",
        files={
            "Cargo.toml": manifest,
            "src/main.rs": "fn main(){panic!()}",
            ".gitignore": "target\nCargo.lock",
        },
    )
    breaks_then_mends(
        client,
        "cargo run --offline",
        "src/main.rs",
        "fn main(){oops}",
        "fn main(){}",
        setup="cargo build --offline",
    )
