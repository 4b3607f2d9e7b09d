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
    return flow(
        {
            "id": "faster",
            "optimize": {key: value for key, value in (loop | options).items() if value is not None},
        }
    )


def leftovers(home):
    return [*Path(home).glob("repositories/*/*/copies"), *Path(home).glob("repositories/**/*.lock")]
