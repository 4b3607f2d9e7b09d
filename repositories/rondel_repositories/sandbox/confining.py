"""Putting a command into this system's sandbox, and finding out whether that sandbox works."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rondel_repositories.sandbox import landlock
from rondel_repositories.sandbox.policy import Policy

_REAPER = Path(__file__).with_name("reaper.py")


@dataclass(frozen=True)
class Wrapper:
    """The words to put before a command, and the descriptors that it must inherit."""

    words: Sequence[str] = ()
    descriptors: Sequence[int] = ()


@contextmanager
def wrapper_for(policy: Policy | None, scratch: Path, own_prefix: Sequence[str] = ()) -> Iterator[Wrapper]:
    """With no `policy`, the command is not confined, but on Linux its processes still end with it."""
    if sys.platform != "linux":
        yield Wrapper(["sandbox-exec", "-p", seatbelt_profile(policy)] if policy else own_prefix)
        return
    ruleset = landlock.ruleset_for(policy) if policy else -1
    try:
        words = [sys.executable, "-I", "-S", str(_REAPER), str(ruleset), str(scratch), *own_prefix]
        yield Wrapper(words, [ruleset] if policy else [])
    finally:
        if policy:
            os.close(ruleset)


def seatbelt_profile(policy: Policy) -> str:
    """The policy for macOS. There the last rule that fits wins, so the deepest paths come last."""
    rules = [(path, "deny file-read-data file-write*") for path in policy.hidden]
    rules += [(path, "allow file-read-data") for path in policy.readable]
    rules += [(path, "allow file-read-data file-write*") for path in policy.writable]
    rules.sort(key=lambda rule: len(rule[0].parts))
    lines = (f"({action} (subpath {json.dumps(str(path), ensure_ascii=False)}))" for path, action in rules)
    opening = [
        "(version 1)",
        "(allow default)",
        "(deny file-write*)",
        '(allow file-write* (regex #"^/dev/(fd/|ttys)"))',
    ]
    return "\n".join([*opening, *lines])


@cache
def sandbox_works() -> bool:
    """Try the sandbox on a scratch folder: one write must succeed, and another write and a read must fail."""
    with tempfile.TemporaryDirectory() as made:
        folder = Path(made).resolve()
        for name in ("open", "hidden"):
            (folder / name).mkdir()
        (folder / "hidden" / "secret").write_text("seen")
        script = "echo > open/written; echo > written; cat hidden/secret"
        try:
            with wrapper_for(Policy([folder / "open"], [folder / "hidden"], []), folder / "open") as wrapper:
                command = [*wrapper.words, "/bin/sh", "-c", script]
                done = subprocess.run(
                    command, cwd=folder, env={}, capture_output=True, pass_fds=wrapper.descriptors
                )
        except OSError:
            return False
        return (
            (folder / "open" / "written").exists() and not (folder / "written").exists() and not done.stdout
        )
