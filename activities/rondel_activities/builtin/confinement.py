"""What surrounds a command that runs in a copy of a repository."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rondel_activities.builtin.command_output import TAIL_BYTES, Printed
from rondel_activities.builtin.command_value import Ended
from rondel_repositories.mirroring import remove
from rondel_repositories.sandbox.confining import Wrapper, wrapper_for
from rondel_repositories.sandbox.policy import Policy

REFUSAL_HINT = (
    "A command in the repository's copy was denied a file. It runs in a sandbox, where it can write only in the copy, "
    "in TMPDIR and to the paths under `writable`, and can read of the checkout only what is under `link`."
)
_DENIED = re.compile(rb"Permission denied|EACCES|Operation not permitted|Read-only file system")


@dataclass(frozen=True)
class Confinement:
    policy: Policy | None
    own_prefix: Sequence[str]
    pass_env: Collection[str]

    @contextmanager
    def around(self, key: str) -> Iterator[tuple[Wrapper, Path]]:
        """Yield the wrapper of one command, and its private temporary folder.

        The folder has the same name in each attempt, since a coding agent may put that name in its requests.
        """
        remove(scratch := Path(tempfile.gettempdir()).resolve() / f"rondel-{key[:16]}")
        scratch.mkdir(0o700)
        policy = self.policy and replace(self.policy, writable=[*self.policy.writable, scratch])
        try:
            with wrapper_for(policy, scratch, self.own_prefix) as wrapper:
                yield wrapper, scratch
        finally:
            remove(scratch)

    def explaining_refusals(self, ended: Ended) -> Ended:
        """Add a hint to the standard error of a command that the sandbox seems to have stopped."""
        said = ended.stderr.data + (ended.stdout.data[-TAIL_BYTES:] if ended.code else b"")
        if not (self.policy and _DENIED.search(said)):
            return ended
        return replace(
            ended,
            stderr=Printed(ended.stderr.data + f"\nrondel: {REFUSAL_HINT}\n".encode(), ended.stderr.dropped),
        )
