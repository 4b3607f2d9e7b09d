"""A program of the user's own as a run: a flow of one metered command."""

from __future__ import annotations

import base64
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rondel_client.submit.new_run import NewRun
from rondel_client.submit.preparing import OpenedFlow, open_flow
from rondel_core import limits
from rondel_core.errors import InputError
from rondel_core.text import excerpt
from rondel_repositories.checkouts import read_checkout

LARGEST_INPUT = limits.VALUE_BYTES // 2


def open_program(
    command: Sequence[str], restarts: int = 0, repo: Mapping[str, Any] | None = None
) -> OpenedFlow:
    if shutil.which(command[0]) is None:
        hint = " For a line of shell, write: sh -c '...'" if " " in command[0] else ""
        hint = hint or (
            f" Put its interpreter first, as in: python {command[0]}" if Path(command[0]).exists() else ""
        )
        raise InputError(
            f"There is no program `{excerpt(command[0])}` that can be run.{hint}", code="COMMAND_NOT_FOUND"
        )
    script = next((word for word in command[1:2] if os.path.isfile(word)), command[0])  # noqa: PTH113
    step = {
        "id": "program",
        "shell": shlex.join(command),
        "metered": True,
        "as_text": True,
        "retries": restarts or None,
    }
    return replace(
        open_flow(
            {"name": Path(script).name[:200], "repo": repo and _with_script(repo, command), "steps": [step]},
            dialect="native",
        ),
        is_a_command=True,
    )


def _with_script(repo: Mapping[str, Any], command: Sequence[str]) -> dict[str, Any]:
    """The program starts in the copy, which lacks untracked files. Link those that its command line names."""
    folder = Path(repo["path"])
    checkout, links = read_checkout(folder, ()), list(repo.get("link", ()))
    for word in command:
        is_inside = not os.path.isabs(word) and ".." not in Path(word).parts and os.path.isfile(folder / word)  # noqa: PTH113, PTH117
        is_there = (
            not is_inside or any(map(Path(word).is_relative_to, links)) or Path(word).name.startswith(".env")
        )
        if not (is_there or checkout.git.paths("ls-files", "--", f":(literal){checkout.prefix}{Path(word)}")):
            links.append(str(Path(word)))
    return {**repo, "link": links}


def with_input(new: NewRun, piped: bytes | None) -> NewRun:
    if piped and len(piped) > LARGEST_INPUT:
        most = LARGEST_INPUT // limits.MEGABYTE
        raise InputError(
            f"Standard input is over the limit of {most} MB. Have the program read a file.",
            code="LIMIT_EXCEEDED",
        )
    key = new.values.add(base64.b64encode(piped).decode()) if piped else None
    return replace(new, submission=replace(new.submission, piped=key))
