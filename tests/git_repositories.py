"""Real git repositories, and flows that optimize them."""

import os
import subprocess
from pathlib import Path

from support import flow

_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
SCORE = {"id": "bench", "shell": "cat src/cost", "json": True}
CHECK = {"id": "tests", "shell": "sh tests/run.sh"}
FILES = {"src/cost": "100\n", "tests/run.sh": "! grep -r BROKEN src\n"}


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@localhost", "-C", folder, *arguments]
    return subprocess.run(
        command, env=os.environ | _ENV, check=True, capture_output=True, text=True
    ).stdout.strip()


def make_repository(folder="project", files=FILES):
    for name, text in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    for arguments in (["init", "-b", "main"], ["add", "-A"], ["commit", "-m", "First"]):
        git(folder, *arguments)
    return Path(folder).absolute()


def optimizing(*commands, **options):
    """Each command is one try, in the order of iterations and then of candidates."""
    width = options.get("candidates", 1)
    cases = "".join(f"{number}) {command};;\n" for number, command in enumerate(commands, 1))
    number = f"{{{{ (iteration - 1) * {width} + candidate }}}}"
    change = {"id": "change", "shell": f"case $N in\n{cases}esac && echo Change $N", "env": {"N": number}}
    loop = {"repo": "project", "propose": [change | {"as_text": True}], "measure": [CHECK, SCORE]}
    loop |= {"require": "tests.ok", "minimize": "bench", "max_iterations": len(commands) // width}
    loop["only"] = None if options.keys() & {"protect", "repo"} else ["src"]
    return flow(
        {
            "id": "faster",
            "optimize": {key: value for key, value in (loop | options).items() if value is not None},
        }
    )


def leftovers(home):
    return [*Path(home).glob("repositories/*/*/copies"), *Path(home).glob("repositories/**/*.lock")]


def bytes_of(project):
    """All of a checkout but the branch and the objects that Rondel may add to it."""
    ours = (".git/objects", ".git/refs/heads/rondel", ".git/logs/refs/heads/rondel")
    files = (path for path in Path(project).rglob("*") if path.is_file() and not path.is_symlink())
    return {
        name: path.read_bytes()
        for path in files
        if not (name := str(path.relative_to(project))).startswith(ours)
    }


def shell(command, **more):
    return {"shell": command, "as_text": True, **more}


def working(change, check="sh tests/run.sh", attempts=2, **repo):
    """A flow like that of `rondel work`. `change` is a step, or a command that is given its task as `$TASK`."""
    if isinstance(change, str):
        change = shell(change, env={"TASK": "{{ item.title }}", "ATTEMPT": "{{ iteration }}"})
    steps = [{"id": "change", **change}, {"id": "tests", "shell": check}]
    repeat = {"id": "attempts", "repeat": {"max_iterations": attempts, "until": "tests.ok", "steps": steps}}
    tasks = {"id": "tasks", "on_error": "continue", "for_each": {"plan": "PLAN.md", "steps": [repeat]}}
    return flow(tasks, repo={"path": "project", **repo})


def with_plan(*titles, folder="project", files=FILES):
    return make_repository(folder, files | {"PLAN.md": "".join(f"- [ ] {title}\n" for title in titles)})
