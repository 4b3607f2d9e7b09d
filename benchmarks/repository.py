"""What a try of `optimize` costs on a repository of 5,000 files, beside plain git, and what the sandbox costs."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

from benchmarks.rig import RONDEL, Rig
from rondel_repositories.sandbox.confining import Wrapper, wrapper_for
from rondel_repositories.sandbox.policy import Policy, usually_writable

_FILES, _TRIES = 5000, 30


def tries(rig: Rig) -> None:
    """an `optimize` whose steps take no time and whose every try is kept"""
    project = rig.folder / "project"
    for number in range(_FILES):
        (folder := project / f"part{number % 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(os.urandom(1000).hex())
    (project / "score").write_text("0")
    for arguments in (("init",), ("add", "--all"), ("commit", "-m", "First")):
        _git(project, *arguments)
    plain = statistics.median(_by_hand(project, rig.folder / "worktree") for _ in range(rig.repeats))
    loop = {
        "repo": "project",
        "propose": [{"shell": 'echo "$N" > score', "env": {"N": "{{ iteration }}"}}],
        "measure": [{"id": "bench", "shell": f"date +%s.%N >> {rig.folder}/times; cat score", "json": True}],
        "writable": str(rig.folder / "times"),
        "maximize": "bench",
    }
    sizes = []
    for count in (_TRIES // 3, _TRIES):
        (rig.folder / "times").write_text("")
        flow = {"steps": [{"optimize": loop | {"max_iterations": count}}]}
        (rig.folder / "flow.json").write_text(json.dumps(flow))
        rig.rondel("run", "flow.json", "--id", f"tries{count}")
        sizes.append(_own_bytes(rig.folder / "home" / "repositories"))
        subprocess.run(
            [*RONDEL, "delete", f"tries{count}"], env=os.environ | rig.env, check=True, capture_output=True
        )
    times = [float(line) for line in (rig.folder / "times").read_text().split()]
    ours = (times[-1] - times[0]) / _TRIES
    print(f"  plain git adds a worktree, commits and removes it in {1000 * plain:.0f} ms")
    print(f"  a whole try, mean of {_TRIES}: {1000 * ours:.0f} ms, {ours / plain:.2f} times that")
    print(f"  each further try leaves {(sizes[1] - sizes[0]) / (_TRIES - _TRIES // 3) / 1000:.1f} KB")


def sandbox(rig: Rig) -> None:
    """what the sandbox adds to a command, and what the size of a link adds to a try"""
    (project := rig.folder / "project").mkdir()
    (project / "score").write_text("0")
    for arguments in (("init",), ("add", "--all"), ("commit", "-m", "First")):
        _git(project, *arguments)
    for count in (30, 30_000):
        for number in range(count):
            (package := project / f"link{count}" / f"package{number // 30}").mkdir(
                parents=True, exist_ok=True
            )
            (package / f"{number}.js").touch()
        (project / f"link{count}" / "own").symlink_to("../score")
    (rig.folder / "score").write_text("0")
    stamp = {"id": "bench", "shell": f"date +%s.%N >> {rig.folder}/times; cat score", "json": True}

    def milliseconds_each(flow: dict[str, object]) -> float:
        (times := rig.folder / "times").write_text("")
        (rig.folder / "flow.json").write_text(json.dumps(flow))
        rig.rondel("run", "flow.json")
        moments = [float(line) for line in times.read_text().split()]
        return 1000 * statistics.median(later - earlier for earlier, later in pairwise(moments))

    rules, commands = (
        {"writable": str(rig.folder / "times")},
        [{"repeat": {"times": _TRIES, "steps": [stamp]}}],
    )
    plain = milliseconds_each({"steps": commands})
    free, confined = (
        milliseconds_each({"repo": rules | {"path": "project", "sandbox": on}, "steps": commands})
        for on in (False, True)
    )
    print(
        f"  a command step, median of {_TRIES}: {plain:.0f} ms with no repo, {free:.0f} ms in a copy, {confined:.0f} ms confined"
    )
    policy = Policy([project, *usually_writable(os.environ)], [rig.folder / "home"], [])
    bare, wrapped = (
        statistics.median(_one_command(each, project) for _ in range(100)) for each in (None, policy)
    )
    print(
        f"  `true` alone, median of 100: {1000 * bare:.1f} ms bare, {1000 * wrapped:.1f} ms under the sandbox and its reaper"
    )
    propose = [{"shell": 'echo "$N" > score', "env": {"N": "{{ iteration }}"}}]
    loop = rules | {
        "repo": "project",
        "propose": propose,
        "measure": [stamp],
        "maximize": "bench",
        "max_iterations": _TRIES,
    }
    small, large = (
        milliseconds_each({"steps": [{"optimize": loop | {"link": f"link{count}"}}]})
        for count in (30, 30_000)
    )
    print(
        f"  a try: {small:.0f} ms with a link of 30 files, {large:.0f} ms with 30,000, {large / small:.2f} times as long"
    )


def _one_command(policy: Policy | None, folder: Path) -> float:
    began = time.monotonic()
    with wrapper_for(policy, folder / "scratch") if policy else nullcontext(Wrapper()) as wrapper:
        subprocess.run([*wrapper.words, "sh", "-c", "true"], check=True, pass_fds=wrapper.descriptors)
    return time.monotonic() - began


def _git(folder: Path, *arguments: str) -> None:
    identity = ("-c", "user.name=Bench", "-c", "user.email=bench@localhost")
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    subprocess.run(["git", *identity, *arguments], cwd=folder, env=env, check=True, capture_output=True)


def _by_hand(project: Path, worktree: Path) -> float:
    began = time.monotonic()
    _git(project, "worktree", "add", "--detach", str(worktree))
    (worktree / "score").write_text("1")
    _git(worktree, "add", "--all")
    _git(worktree, "commit", "-m", "A try")
    _git(project, "worktree", "remove", str(worktree))
    return time.monotonic() - began


def _own_bytes(folder: Path) -> int:
    """Without the files that are hard links to the project's."""
    return sum(
        found.st_size for path in folder.rglob("*") if path.is_file() and (found := path.stat()).st_nlink == 1
    )
